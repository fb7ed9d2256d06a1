"""HA-RDet's hybrid-anchor proposal network.

An anchor-free stage gives each cell an upright box. O-AwareConv then reads the features at that
box's corners, edge midpoints and centre, for an anchor-based stage that scores and refines it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.boxes import hulls, upright
from rsdet.geometry.coders import decode_hulls
from rsdet.geometry.overlap import paired_hull_iou
from rsdet.models.assignment.targets import IGNORED, NEGATIVE, AssignerConfig, Size, Targets
from rsdet.models.fpn import STRIDES
from rsdet.models.ops.bilinear import as_rows
from rsdet.models.ops.deform_conv import DeformableConv, tap_grid
from rsdet.models.proposals import LevelOutput, ProposalNetwork, grid_anchors, sample_anchors

FREE_STDS, ANCHORED_STDS = (0.1, 0.1, 0.5, 0.5), (0.05, 0.05, 0.1, 0.1)
_CELL_BOX_SCALE = 4
_REGIONS = ((0.25, False), (0.4, True))  # share trimmed from each side of a hull, and whether what is left is positive
_BOX_WEIGHT, _CLASS_WEIGHT = 7, 0.7
_CELLS_PER_EXAMPLE = 200


class HybridAnchorRpn(ProposalNetwork):
    nms_iou = 0.7
    keeps_flat_boxes = False

    def __init__(self, width: int) -> None:
        super().__init__()
        self.free_conv = nn.Conv2d(width, width, 3, padding=3, dilation=3)
        self.free_activation = nn.ReLU(inplace=True)
        self.free_deltas = nn.Linear(width, 4)
        self.aware_conv = DeformableConv(width)
        self.objectness = nn.Linear(width, 1)
        self.deltas = nn.Linear(width, 4)
        self.initialise()

    def forward(self, maps: Sequence[Tensor], sizes: Sequence[Size]) -> list[LevelOutput]:
        levels, limits = [], torch.tensor(sizes, device=maps[0].device)[:, None]
        for feature_map, stride in zip(maps, STRIDES, strict=True):
            features = self.free_activation(self.free_conv(feature_map))
            with torch.no_grad():
                boxes = _clip(self._free_boxes(features, stride), limits)
                image = torch.arange(len(boxes), device=boxes.device).repeat_interleave(boxes.shape[1])
                logits, deltas = self._anchored(features, image, *tap_positions(boxes.flatten(0, 1) / stride))
            levels.append(LevelOutput(boxes, logits.view(len(boxes), -1), deltas.view_as(boxes), features))
        return levels

    def decode(self, anchors: Tensor, deltas: Tensor, sizes: Tensor) -> Tensor:
        return upright(_clip(decode_hulls(anchors, deltas, ANCHORED_STDS), sizes))

    def losses(
        self, levels: Sequence[LevelOutput], sizes: Sequence[Size], targets: Sequence[Targets], assigner: AssignerConfig
    ) -> dict[str, Tensor]:
        shapes = [(level.source.shape[2], level.source.shape[3]) for level in levels]
        assigned = [assign_cells(hulls(target.boxes), shapes) for target in targets]
        positive = torch.stack(assigned) >= 0
        objects = torch.cat([target.boxes[own[own >= 0]] for target, own in zip(targets, assigned, strict=True)])
        free = torch.cat(
            [self._free_boxes(level.source, stride) for level, stride in zip(levels, STRIDES, strict=True)], 1
        )
        free_loss = _iou_loss(free[positive], objects) * _CELLS_PER_EXAMPLE / positive.numel()

        sampled = sample_anchors(levels, sizes, targets, assigner)
        angles = torch.zeros_like(free[..., 0]).masked_scatter_(positive, objects[:, 4] * assigner.rotate_taps)
        logits, deltas, first = angles.new_zeros(len(sampled.anchor)), angles.new_zeros(len(sampled.anchor), 4), 0
        for level, stride in zip(levels, STRIDES, strict=True):
            here = (sampled.anchor >= first) & (sampled.anchor < first + level.anchors.shape[1])
            image, cell = sampled.image[here], sampled.anchor[here]
            taps = tap_positions(level.anchors[image, cell - first] / stride, angles[image, cell])
            logits[here], deltas[here] = self._anchored(level.source, image, *taps)
            first += level.anchors.shape[1]
        class_loss = F.binary_cross_entropy_with_logits(logits, sampled.positive.float(), reduction="sum")
        box_loss = _iou_loss(decode_hulls(sampled.anchors, deltas[sampled.positive], ANCHORED_STDS), sampled.boxes)
        return {
            "rpn_free_box": free_loss,
            "rpn_class": _CLASS_WEIGHT * class_loss / sampled.divisor,
            "rpn_box": box_loss / sampled.divisor,
        }

    def _free_boxes(self, features: Tensor, stride: int) -> Tensor:
        batch, _, height, width = features.shape
        squares = grid_anchors(height, width, stride, _CELL_BOX_SCALE, (1.0,), features.device)
        return decode_hulls(squares, self.free_deltas(as_rows(features)).float().view(batch, -1, 4), FREE_STDS)

    def _anchored(self, features: Tensor, image: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.aware_conv(features, image, x[..., None], y[..., None]).relu_()
        return self.objectness(hidden)[:, 0].float(), self.deltas(hidden).float()


def tap_positions(outlines: Tensor, angle_rad: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(N, 9) x and y of the corners, edge midpoints and centre of hulls, turned about that centre."""
    cx, cy, w, h, _ = upright(outlines)[..., None].unbind(1)
    tap_x, tap_y = tap_grid(outlines)
    dx, dy = tap_x * w / 2, tap_y * h / 2
    if angle_rad is None:
        return cx + dx, cy + dy
    cos, sin = angle_rad.cos()[:, None], angle_rad.sin()[:, None]
    return cx + dx * cos - dy * sin, cy + dx * sin + dy * cos


def assign_cells(outlines: Tensor, shapes: Sequence[Size]) -> Tensor:
    """For every cell of every level, the object whose middle it lies in. Later objects cover earlier ones."""
    grids = [torch.full(shape, NEGATIVE) for shape in shapes]
    outlines, device = outlines.cpu(), outlines.device
    side = (outlines[:, 2:] - outlines[:, :2]).prod(1).sqrt()
    levels = (torch.log2(side / (_CELL_BOX_SCALE * STRIDES[0])) + 0.5).floor().clamp(0, len(shapes) - 1).long()
    cells = outlines / torch.tensor(STRIDES)[levels, None]
    regions = [
        ((1 - trim) * cells + trim * cells.roll(2, 1)).round().clamp(min=0).long().tolist() for trim, _ in _REGIONS
    ]
    for index, level in enumerate(levels.tolist()):
        for region, (_, is_positive) in zip(regions, _REGIONS, strict=True):
            left, top, right, bottom = region[index]
            grids[level][top : bottom + 1, left : right + 1] = index if is_positive else IGNORED
    return torch.cat([grid.flatten() for grid in grids]).to(device)


def _clip(outlines: Tensor, sizes: Tensor) -> Tensor:
    return outlines.clamp(min=0).minimum(torch.cat([sizes.flip(-1)] * 2, -1).to(outlines.dtype))


def _iou_loss(predicted: Tensor, objects: Tensor) -> Tensor:
    return _BOX_WEIGHT * (1 - paired_hull_iou(predicted, hulls(objects)).clamp(min=1e-6)).sum()
