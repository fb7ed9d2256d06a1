"""Boxes with their scores and classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rsdet.geometry.nms import rotated_nms, where

NMS_IOU = 0.1  # the papers' value, within a tile and between tiles


@dataclass(frozen=True)
class Detections:
    boxes: Tensor  # (N, 5)
    scores: Tensor
    labels: Tensor

    @staticmethod
    def join(parts: Sequence["Detections"]) -> "Detections":
        if not parts:
            return Detections.from_rows(torch.zeros(0, 7, dtype=torch.float64))
        columns = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
        return Detections(*map(torch.cat, columns))

    @staticmethod
    def of_batch(by_image: Sequence["Detections"]) -> "Detections":
        """A batch's boxes together, each labelled `class * images + image`, so that one NMS serves them all."""
        count = len(by_image)
        return Detections.join([replace(own, labels=own.labels * count + image) for image, own in enumerate(by_image)])

    def by_image(self, count: int) -> list["Detections"]:
        """Undoes `of_batch`, and keeps the order within each image."""
        if count == 1:
            return [self]
        image, order = (self.labels % count).sort(stable=True)
        starts = torch.searchsorted(image, torch.arange(1, count, device=image.device)).tolist()
        columns = (column[order].tensor_split(starts) for column in (self.boxes, self.scores, self.labels // count))
        return [Detections(*own) for own in zip(*columns, strict=True)]

    @staticmethod
    def from_rows(rows: Tensor) -> "Detections":
        return Detections(rows[:, :5], rows[:, 5], rows[:, 6].long())

    def rows(self) -> Tensor:
        """(N, 7) on the CPU, in double precision: box, score, label."""
        return torch.column_stack([column.cpu().double() for column in (self.boxes, self.scores, self.labels)])

    def scaled(self, x: float, y: float) -> "Detections":
        """For factors that are equal but for rounding: angles stay as they are."""
        return Detections(self.boxes * self.boxes.new_tensor([x, y, x, y, 1]), self.scores, self.labels)

    def suppress(self, iou_threshold: float) -> "Detections":
        """What NMS within each class keeps, best first."""
        return self[rotated_nms(self.boxes, self.scores, iou_threshold, self.labels)]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Tensor) -> "Detections":
        index = where(index) if isinstance(index, Tensor) and index.dtype == torch.bool else index
        return Detections(self.boxes[index], self.scores[index], self.labels[index])
