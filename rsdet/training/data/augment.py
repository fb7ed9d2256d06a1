"""Turns, mirrors and zooms a part of a scene, and its boxes with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsdet.geometry.boxes import canonical, corners, enclose_along
from rsdet.geometry.overlap import intersection_area
from rsdet.models.assignment.targets import IGNORED, Targets
from rsdet.support.image_ops import resize, warp
from rsdet.training.data.scene import ReadWindow, TrainingScene

_MIN_VISIBLE_SHARE = 0.4
_WHOLE_SHARE = 0.9
_MIN_SIDE_PX = 2.5
_MIN_LENGTH_PX, _MIN_SHRUNK_LENGTH_PX = 6, 10  # objects that were shrunk to specks would teach false alarms
_SHRINKING_ZOOM = 0.9


@dataclass(frozen=True)
class CropTransform:
    """A square of `size` pixels whose middle shows the scene at `centre`."""

    centre: NDArray[np.float64]
    zoom: float
    turn_rad: float
    mirrored: bool
    size: int

    @property
    def linear(self) -> NDArray[np.float64]:
        cos, sin = math.cos(self.turn_rad), math.sin(self.turn_rad)
        return self.zoom * np.array([[cos, -sin], [sin, cos]]) * (-1 if self.mirrored else 1, 1)

    def render(self, scene: TrainingScene, fill: int = 0) -> NDArray[Any]:
        stored = replace(self, centre=self.centre / scene.enlargement, zoom=self.zoom * scene.enlargement)
        return stored._render(scene.read, *scene.stored_size, fill)

    def _render(self, read: ReadWindow, width: int, height: int, fill: int) -> NDArray[Any]:
        reach = np.abs(np.linalg.inv(self.linear)).sum(1) * (self.size / 2 + 2)
        start = np.floor(self.centre - reach).clip(0, (width - 1, height - 1)).astype(int)
        extent = np.ceil(self.centre + reach).clip(start + 1, (width, height)).astype(int) - start
        pixels: NDArray[Any] = read(*start.tolist(), *extent.tolist())
        if self.zoom < 0.7:  # warping alone would alias
            shrunk = np.ceil(extent * self.zoom * 1.2).astype(int)
            pixels = resize(pixels, int(shrunk[0]), int(shrunk[1]), cv2.INTER_AREA)
        linear = self.linear * extent / pixels.shape[1::-1]
        # OpenCV counts from pixel centres, and boxes from pixel corners.
        shift = self.linear @ (start - self.centre) + linear.sum(1) / 2 + self.size / 2 - 0.5
        method = cv2.INTER_CUBIC if self.zoom > 1.3 else cv2.INTER_LINEAR  # detection enlarges by cubic too
        return warp(pixels, np.column_stack([linear, shift]), self.size, self.size, method, fill)

    def move(self, boxes: Tensor) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """The boxes that may reach the crop, in its pixels, and their indices."""
        rows = boxes.numpy()
        centres = (rows[:, :2] - self.centre) @ self.linear.T
        near = np.flatnonzero(np.abs(centres).max(1) < self.size / 2 + rows[:, 2] * self.zoom * 0.71)
        angles = self.turn_rad + rows[near, 4] * (-1 if self.mirrored else 1)
        return np.column_stack([centres[near] + self.size / 2, rows[near, 2:4] * self.zoom, angles]).astype("f"), near


def crop_targets(scenes: Sequence[TrainingScene], transforms: Sequence[CropTransform]) -> list[Targets]:
    """For crops of one size. An object cut by the edge is taught as the part in view, as a tile will show it."""
    box_parts, label_parts, size = [], [], transforms[0].size
    for scene, transform in zip(scenes, transforms, strict=True):
        (moved, near), (ignored, _) = map(transform.move, (scene.targets.boxes, scene.targets.ignore_boxes))
        classes = scene.targets.labels.numpy()[near]
        moved[scene.round_classes.numpy()[classes], 4] = 0  # turning a round object does not turn its box
        box_parts.append(np.concatenate([moved, ignored]))
        label_parts.append(np.concatenate([classes, np.full(len(ignored), IGNORED)]))
    boxes, labels = (torch.from_numpy(np.concatenate(parts)) for parts in (box_parts, label_parts))
    frame = boxes.new_tensor([0.5, 0.5, 1, 1, 0]) * size
    share = intersection_area(frame.expand_as(boxes), boxes) / boxes[:, 2:4].prod(1)
    cut = (share > 0) & (share < _WHOLE_SHARE)
    boxes[cut] = _trim(boxes[cut], size)
    boxes = canonical(boxes)
    clear = (labels != IGNORED) & (share >= _MIN_VISIBLE_SHARE)
    counts = [*map(len, box_parts)]
    shrunk = torch.from_numpy(np.repeat([transform.zoom < _SHRINKING_ZOOM for transform in transforms], counts))
    clear &= (boxes[:, 3] >= _MIN_SIDE_PX) & (boxes[:, 2] >= torch.where(shrunk, _MIN_SHRUNK_LENGTH_PX, _MIN_LENGTH_PX))
    columns = (column.split(counts) for column in (boxes, labels, clear, ~clear & (share > 0)))
    return [
        Targets(boxes[taught], labels[taught], scene.targets.labelled, boxes[ignored])
        for scene, boxes, labels, taught, ignored in zip(scenes, *columns, strict=True)
    ]


def _trim(boxes: Tensor, size: int) -> Tensor:
    """Shrinks each box, at its own angle, to its outline's part in view."""
    start = corners(boxes)
    steps = torch.linspace(0, 1, 33)[:, None, None, None]
    outline = torch.lerp(start, start.roll(1, 1), steps).transpose(0, 1).flatten(1, 2)
    outside = ((outline < 0) | (outline > size)).any(2, keepdim=True)
    in_view = outline.gather(1, outside.byte().argmin(1, keepdim=True).expand(-1, 1, 2))
    return enclose_along(torch.where(outside, in_view, outline), boxes[:, 4])
