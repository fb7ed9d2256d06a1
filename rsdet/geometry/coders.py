"""Boxes to regression targets and back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rsdet.geometry.boxes import canonical, corners, hull_sizes, wrap_angle

# Bounds a predicted log size ratio, so that exp() cannot overflow.
MAX_LOG_RATIO = abs(math.log(0.016))


@dataclass(frozen=True)
class MidpointCoder:
    """Codes a box against an upright anchor as its hull plus where two corners touch that hull."""

    stds: tuple[float, ...] = (1, 1, 1, 1, 0.5, 0.5)

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        anchor_centre, anchor_size = _centre_and_size(anchors)
        centre, size = boxes[:, :2], hull_sizes(boxes)
        x, y = corners(boxes).unbind(-1)
        # An almost upright box has two top corners and two right ones; the choice must be stable.
        top_x = x.masked_fill(y - y.amin(1, keepdim=True) > 0.1, -math.inf).amax(1)
        right_y = y.masked_fill(x.amax(1, keepdim=True) - x > 0.1, -math.inf).amax(1)
        touch = (torch.stack([top_x, right_y], 1) - centre) / size
        deltas = torch.cat([(centre - anchor_centre) / anchor_size, (size / anchor_size).log(), touch], 1)
        return deltas / deltas.new_tensor(self.stds)

    def decode(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        deltas = deltas * deltas.new_tensor(self.stds)
        centre, size = _moved(anchors, deltas)
        width, height = size.unbind(1)
        top, right = deltas[:, 4:].clamp(-0.5, 0.5).unbind(1)
        # A parallelogram becomes a rectangle once its diagonals are equally long.
        diagonals = torch.stack([top * width, -height / 2, width / 2, right * height], 1).unflatten(1, (2, 2))
        lengths = diagonals.norm(dim=2, keepdim=True)
        p, q = (diagonals * (lengths.amax(1, keepdim=True) / lengths)).unbind(1)
        first, second = q - p, -q - p
        first_length, second_length = first.norm(dim=1), second.norm(dim=1)
        long_side = torch.where((first_length > second_length)[:, None], first, second)
        shape = [
            torch.maximum(first_length, second_length),
            torch.minimum(first_length, second_length),
            wrap_angle(torch.atan2(long_side[:, 1], long_side[:, 0])),
        ]
        return torch.cat([centre, torch.stack(shape, 1)], 1)


@dataclass(frozen=True)
class RotatedCoder:
    """Codes a box against a rotated RoI, in the RoI's own axes."""

    stds: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2, 0.1)

    def encode(self, rois: Tensor, boxes: Tensor) -> Tensor:
        px, py, pw, ph, roi_angle = rois.unbind(1)
        cx, cy, w, h, angle = boxes.unbind(1)
        cos, sin = roi_angle.cos(), roi_angle.sin()
        turn, quarter_turn = wrap_angle(angle - roi_angle), wrap_angle(angle - roi_angle + math.pi / 2)
        keep_sides = turn.abs() < quarter_turn.abs()
        deltas = [
            ((cx - px) * cos + (cy - py) * sin) / pw,
            ((cy - py) * cos - (cx - px) * sin) / ph,
            (torch.where(keep_sides, w, h) / pw).log(),
            (torch.where(keep_sides, h, w) / ph).log(),
            torch.where(keep_sides, turn, quarter_turn),
        ]
        return torch.stack(deltas, 1) / rois.new_tensor(self.stds)

    def decode(self, rois: Tensor, deltas: Tensor, image_size: tuple[int, int] | Tensor | None = None) -> Tensor:
        """Canonical boxes. With a (height, width), for all or for each, their centres are held within it."""
        px, py, pw, ph, roi_angle = rois.unbind(1)
        dx, dy, dw, dh, turn = (deltas * deltas.new_tensor(self.stds)).unbind(1)
        cos, sin = roi_angle.cos(), roi_angle.sin()
        cx, cy = px + dx * pw * cos - dy * ph * sin, py + dx * pw * sin + dy * ph * cos
        if image_size is not None:
            height, width = torch.as_tensor(image_size, device=rois.device).unbind(-1)
            cx, cy = cx.clamp(min=0).minimum(width - 1), cy.clamp(min=0).minimum(height - 1)
        boxes = [
            cx,
            cy,
            pw * dw.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp(),
            ph * dh.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp(),
            roi_angle + turn,
        ]
        return canonical(torch.stack(boxes, 1))


def decode_hulls(anchors: Tensor, deltas: Tensor, stds: tuple[float, ...]) -> Tensor:
    """Upright boxes from upright anchors."""
    centre, size = _moved(anchors, deltas * deltas.new_tensor(stds))
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def _moved(anchors: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
    centre, size = _centre_and_size(anchors)
    return centre + size * deltas[..., :2], size * deltas[..., 2:4].clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _centre_and_size(hulls: Tensor) -> tuple[Tensor, Tensor]:
    return (hulls[..., :2] + hulls[..., 2:]) / 2, hulls[..., 2:] - hulls[..., :2]
