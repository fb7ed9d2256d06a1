"""Crops as a sampler plans them, and as the network gets them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsdet.models.assignment.targets import Targets
from rsdet.training.data.augment import ReadWindow, View, recolour

_FILLS = (0, 116)  # nodata, and a batch's padding


@dataclass(frozen=True)
class TrainingScene:
    name: str
    source: str  # the dataset that it comes from
    width: int
    height: int
    read: ReadWindow
    targets: Targets
    labelled_boxes: NDArray[np.float64]  # (N, 4) upright boxes that cover the labelled part
    round_classes: Tensor
    is_tile: bool = False  # already cut from a larger scene

    @property
    def areas(self) -> NDArray[np.float64]:
        return np.asarray((self.labelled_boxes[:, 2:] - self.labelled_boxes[:, :2]).prod(1))


class Crop(NamedTuple):
    scene: TrainingScene
    view: View
    colour_seed: int | None  # None keeps the colours


class CropSampler(Protocol):
    epoch_steps: float

    def plan(self, step: int) -> list[Crop]:
        """Depends on the seed and the step alone, so that every process, and a resumed run, see the same."""


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # (B, H, W, C), 8-bit
    targets: list[Targets]

    @staticmethod
    def of(crops: Sequence[Crop]) -> "Batch":
        pictures = []
        for scene, view, seed in crops:
            fill = 0 if seed is None else _FILLS[seed % len(_FILLS)]
            pixels = view.render(scene.read, scene.width, scene.height, fill)
            pictures.append(pixels if seed is None else recolour(pixels, np.random.default_rng(seed)))
        targets = [view.targets(scene.targets, scene.round_classes) for scene, view, _ in crops]
        return Batch(torch.from_numpy(np.stack(pictures)), targets)
