"""Draws training crops from whole scenes, balanced over classes and datasets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsdet.models.targets import Targets
from rsdet.training.augment import ReadWindow, View, recolour
from rsdet.training.settings import TrainingSettings

_FILLS = ((0, 0, 0), (124, 116, 104))  # nodata, and a batch's padding
_LARGE_CROP_EVERY = 4
_LARGE_CROP_FACTOR = 1.625
_SHORTEST_OBJECT_PX = 14
_LONGEST_OBJECT_SHARE = 0.95


@dataclass(frozen=True)
class TrainingScene:
    name: str
    source: str  # the dataset that it comes from
    width: int
    height: int
    read: ReadWindow
    targets: Targets
    bounds: tuple[float, float, float, float]  # of the labelled part

    @property
    def area(self) -> float:
        return (self.bounds[2] - self.bounds[0]) * (self.bounds[3] - self.bounds[1])


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # (B, H, W, 3), 8-bit RGB
    targets: list[Targets]
    names: list[str]


class CropSampler:
    """`batch(step)` depends on the seed and the step alone, so a resumed run sees the same crops."""

    def __init__(self, scenes: Sequence[TrainingScene], round_classes: Tensor, settings: TrainingSettings) -> None:
        self.scenes = scenes
        self.round_classes = round_classes
        self.settings = settings
        # A scene that labels more of the classes teaches more about the background.
        coverage = np.array([float(scene.targets.labelled.float().mean()) for scene in scenes])
        background = np.array([scene.area for scene in scenes]) * (coverage**4 + 1e-6)
        self.background_odds = background / background.sum()

        groups: dict[tuple[str, int], list[tuple[int, NDArray[np.intp]]]] = defaultdict(list)
        for index, scene in enumerate(scenes):
            labels = scene.targets.labels.numpy()
            for label in np.unique(labels):
                groups[scene.source, label].append((index, np.flatnonzero(labels == label)))
        self.objects: list[tuple[int, NDArray[np.intp]]] = []
        odds = []
        # Square roots lift rare classes and sparse scenes without letting them take over.
        for members in groups.values():
            counts = np.array([len(objects) for _, objects in members])
            shares = np.sqrt(counts) / np.sqrt(counts).sum()
            odds.append(shares * np.sqrt(counts.sum()) * (0.6 + coverage[[index for index, _ in members]]))
            self.objects += members
        self.object_odds = np.concatenate(odds) / np.concatenate(odds).sum()

    def batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self.settings.seed, step])
        size, count = self.settings.crop, self.settings.batch
        if step % _LARGE_CROP_EVERY == _LARGE_CROP_EVERY - 1:
            # Fewer, larger crops show long objects whole, at the same cost.
            size, count = 32 * round(size * _LARGE_CROP_FACTOR / 32), math.ceil(count / _LARGE_CROP_FACTOR**2 - 0.25)
        pixels, targets, names = [], [], []
        for _ in range(count):
            scene, view = self._choose(rng, size)
            fill = _FILLS[rng.integers(len(_FILLS))]
            pixels.append(recolour(view.render(scene.read, scene.width, scene.height, fill), rng))
            targets.append(view.targets(scene.targets, self.round_classes))
            names.append(scene.name)
        return Batch(torch.from_numpy(np.stack(pixels)), targets, names)

    def _choose(self, rng: np.random.Generator, size: int) -> tuple[TrainingScene, View]:
        zoom = math.exp(rng.uniform(math.log(self.settings.min_zoom), math.log(self.settings.max_zoom)))
        if rng.random() < self.settings.background_share:
            scene = self.scenes[rng.choice(len(self.scenes), p=self.background_odds)]
            centre = rng.uniform(scene.bounds[:2], scene.bounds[2:])
        else:
            index, objects = self.objects[rng.choice(len(self.objects), p=self.object_odds)]
            scene = self.scenes[index]
            x, y, length = scene.targets.boxes[rng.choice(objects), :3].tolist()
            zoom = max(zoom, min(_SHORTEST_OBJECT_PX / length, 2))
            if length * zoom > size * _LONGEST_OBJECT_SHARE:
                zoom = size * _LONGEST_OBJECT_SHARE * rng.uniform(0.7, 1.1) / length
            slack = max(size - length * zoom, size / 4) * 0.4 / zoom
            centre = np.array([x, y]) + rng.uniform(-slack, slack, 2)
        # Keep the crop on the scene where it fits: padding teaches nothing.
        extent = np.array([scene.width, scene.height])
        margin = np.minimum(size / zoom * 0.4, extent / 2)
        centre = centre.clip(margin, extent - margin)
        turn = rng.uniform(-math.pi, math.pi) if rng.random() < 0.6 else rng.integers(4) * math.pi / 2
        return scene, View(centre, zoom, float(turn), bool(rng.integers(2)), size)
