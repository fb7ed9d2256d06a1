"""Crops as a sampler plans them, and as the network gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rsdet.models.assignment.targets import Targets
from rsdet.training.data.augment import CropTransform, crop_targets
from rsdet.training.data.photometric import imitate_sensor
from rsdet.training.data.scene import TrainingScene

_FILLS = (0, 116)  # nodata, and a batch's padding


class Crop(NamedTuple):
    scene: TrainingScene
    transform: CropTransform
    colour_seed: int | None  # None keeps the colours


class CropSampler(Protocol):
    epoch_steps: float

    def plan(self, step: int) -> list[Crop]:
        """Depends on the seed and the step alone, so that every process, and a resumed run, see the same."""


@dataclass(frozen=True)
class Batch:
    """Each field of the targets is one tensor, as every tensor costs a transfer between processes and devices."""

    pixels: Tensor  # (B, H, W, C), 8-bit
    fields: list[Tensor]
    lengths: list[list[int]]  # of each crop's part of each field

    @property
    def targets(self) -> list[Targets]:
        columns = (field.split(lengths) for field, lengths in zip(self.fields, self.lengths, strict=True))
        return [Targets(*row) for row in zip(*columns, strict=True)]

    @staticmethod
    def of(crops: Sequence[Crop]) -> "Batch":
        pictures, targets = [], crop_targets([crop.scene for crop in crops], [crop.transform for crop in crops])
        for (scene, transform, seed), target in zip(crops, targets, strict=True):
            pixels = transform.render(scene, 0 if seed is None else _FILLS[seed % len(_FILLS)])
            if seed is not None:
                shortest_px = np.percentile(target.boxes[:, 2].numpy(), 20) if len(target.boxes) else np.inf
                enlargement = transform.zoom * scene.enlargement
                pixels = imitate_sensor(pixels, np.random.default_rng(seed), enlargement, float(shortest_px))
            pictures.append(pixels)
        columns = list(zip(*(vars(target).values() for target in targets), strict=True))
        lengths = [[*map(len, column)] for column in columns]
        return Batch(torch.from_numpy(np.stack(pictures)), [*map(torch.cat, columns)], lengths)

    def to(self, device: torch.device) -> "Batch":
        pixels, *fields = (tensor.to(device, non_blocking=True) for tensor in (self.pixels, *self.fields))
        return Batch(pixels, fields, self.lengths)

    def pin_memory(self) -> "Batch":
        """`DataLoader` calls this."""
        return Batch(self.pixels.pin_memory(), [field.pin_memory() for field in self.fields], self.lengths)
