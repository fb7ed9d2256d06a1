"""Turns, mirrors, zooms and recolours a part of a scene, and its boxes with it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsdet.geometry.boxes import canonical, corners, enclose_along, hulls
from rsdet.geometry.overlap import intersection_area
from rsdet.models.assignment.targets import Targets
from rsdet.support.image_ops import resize, warp

ReadWindow = Callable[[int, int, int, int], NDArray[np.uint8]]  # x, y, width, height to (height, width, bands)

_MIN_VISIBLE_SHARE = 0.4
_WHOLE_SHARE = 0.9
_MIN_SIDE_PX = 2.5
_MIN_LENGTH_PX = 6


@dataclass(frozen=True)
class View:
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

    def render(self, read: ReadWindow, width: int, height: int, fill: int) -> NDArray[Any]:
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
        return warp(pixels, np.column_stack([linear, shift]), self.size, self.size, fill=fill)

    def targets(self, scene: Targets, round_classes: Tensor) -> Targets:
        """An object cut by the edge is taught as the part in view, which is what a tile will show."""
        boxes = self._move(scene.boxes)
        # Turning a round object does not turn its box.
        boxes[round_classes[scene.labels], 4] = 0
        share = self._visible_share(boxes)
        seen = share > 0
        boxes, labels, share = boxes[seen], scene.labels[seen], share[seen]
        cut = share < _WHOLE_SHARE
        boxes[cut] = self._trim(boxes[cut])
        boxes = canonical(boxes)
        clear = (share >= _MIN_VISIBLE_SHARE) & (boxes[:, 3] >= _MIN_SIDE_PX) & (boxes[:, 2] >= _MIN_LENGTH_PX)
        unsure = self._move(scene.unsure)
        unsure = torch.cat([boxes[~clear], unsure[self._visible_share(unsure) > 0]])
        return Targets(boxes[clear], labels[clear], scene.labelled, unsure)

    def _move(self, boxes: Tensor) -> Tensor:
        centres = (boxes[:, :2] - boxes.new_tensor(self.centre)) @ boxes.new_tensor(self.linear).T + self.size / 2
        angles = self.turn_rad + (-boxes[:, 4:] if self.mirrored else boxes[:, 4:])
        return torch.cat([centres, boxes[:, 2:4] * self.zoom, angles], 1)

    def _visible_share(self, boxes: Tensor) -> Tensor:
        outline = hulls(boxes)
        near = (outline[:, 2:] > 0).all(1) & (outline[:, :2] < self.size).all(1)
        frame = boxes.new_tensor([0.5, 0.5, 1, 1, 0]) * self.size
        area = intersection_area(frame.expand(int(near.sum()), 5), boxes[near])
        return boxes.new_zeros(len(boxes)).masked_scatter_(near, area / boxes[near, 2:4].prod(1))

    def _trim(self, boxes: Tensor) -> Tensor:
        """Shrinks each box, at its own angle, to its outline's part in view."""
        start = corners(boxes)
        steps = torch.linspace(0, 1, 33)[:, None, None, None]
        outline = torch.lerp(start, start.roll(1, 1), steps).transpose(0, 1).flatten(1, 2)
        outside = ((outline < 0) | (outline > self.size)).any(2, keepdim=True)
        in_view = outline.gather(1, outside.byte().argmin(1, keepdim=True).expand(-1, 1, 2))
        return enclose_along(torch.where(outside, in_view, outline), boxes[:, 4])


def recolour(pixels: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Imitates other sensors: their tone, colour balance and sharpness, and panchromatic ones."""
    saturation = 0 if rng.random() < 0.12 else rng.uniform(0.6, 1.5)
    if pixels.shape[2] == 3:
        pixels = cv2.transform(pixels, saturation * np.eye(3) + (1 - saturation) * np.array([[0.3, 0.59, 0.11]]))
    gamma = np.exp(rng.uniform(-0.35, 0.35) + rng.uniform(-0.06, 0.06, pixels.shape[2]))
    tone = np.linspace(0, 1, 256)[:, None] ** gamma
    tone = (tone - 0.4) * math.exp(rng.uniform(-0.3, 0.3)) + 0.4 + rng.uniform(-0.08, 0.08)
    pixels = cv2.LUT(pixels, (tone.clip(0, 1) * 255).round().astype(np.uint8)[None])
    if rng.random() < 0.2:
        pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.4, 1.2))
    return pixels
