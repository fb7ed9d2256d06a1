"""Plans crops as the papers do: the tiles that `rsdet split` would write, each once an epoch."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.datasets.split.windows import Windowing
from rsdet.imagery.tiles import Tile
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.augment import CropTransform
from rsdet.training.data.batches import Crop
from rsdet.training.data.scene import TrainingScene


class _Window(NamedTuple):
    scene: TrainingScene
    centre: NDArray[np.float64]
    zoom: float
    labels: torch.Tensor  # of the objects centred in it


class TileSampler:
    def __init__(self, scenes: Sequence[TrainingScene], settings: TrainingSettings) -> None:
        self.settings = settings
        windows = [window for scene in scenes for window in self._windows(scene)]
        self.filled = [window for window in windows if len(window.labels)]
        self.empty = [window for window in windows if not len(window.labels)]
        share = settings.background_share if self.empty else 0
        self.epoch_tiles = round(len(self.filled) / (1 - share))
        self.epoch_steps = self.epoch_tiles / settings.batch
        self._order = functools.lru_cache(2)(self._shuffled)

    def plan(self, step: int) -> list[Crop]:
        settings, crops = self.settings, []
        rng = np.random.default_rng([settings.seed, step])
        for drawn in range(step * settings.batch, (step + 1) * settings.batch):
            index = self._order(drawn // self.epoch_tiles)[drawn % self.epoch_tiles]
            scene, centre, zoom, labels = (
                self.filled[index] if index < len(self.filled) else self.empty[rng.integers(len(self.empty))]
            )
            turn = rng.integers(2) * math.pi  # with the mirror, the papers' four flips
            if rng.random() < settings.turn_share:
                has_round = scene.round_classes[labels].any()
                turn += rng.integers(1, 4) * math.pi / 2 if has_round else rng.uniform(-math.pi, math.pi)
            transform = CropTransform(centre, zoom, float(turn), bool(rng.integers(2)), settings.crop)
            crops.append(Crop(scene, transform, int(rng.integers(1 << 62)) if settings.recolour else None))
        return crops

    def _shuffled(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([self.settings.seed, epoch, 1]).permutation(self.epoch_tiles)

    def _windows(self, scene: TrainingScene) -> Iterator[_Window]:
        settings = self.settings
        zoom = settings.crop / max(scene.width, scene.height) if settings.fit or scene.is_tile else 1
        scales = (1,) if scene.is_tile else settings.scales
        region = Tile(0, 0, round(scene.width * zoom), round(scene.height * zoom))
        # Windows that are mostly padding give way to those of other scales, which a fitted picture's all would.
        sets = [(scale,) for scale in scales] if settings.fit else [scales]
        windows = [
            window for own in sets for window in Windowing(settings.crop, settings.overlap, own).windows(region)[0]
        ]
        centres = scene.targets.boxes[:, :2].numpy()
        for size, part in windows:
            low, high = np.reshape(part.bounds, (2, 2)) / zoom
            if ((scene.labelled_boxes[:, :2] < high) & (scene.labelled_boxes[:, 2:] > low)).all(1).any():
                inside = torch.from_numpy(((centres >= low) & (centres <= high)).all(1))
                yield _Window(scene, (low + high) / 2, zoom * settings.crop / size, scene.targets.labels[inside])
