"""Plans small crops around objects, balanced over classes and datasets."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.models.assignment.targets import Targets
from rsdet.models.scale_ranges import REDUCTION, SHORTEST_REDUCED_SHARE
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.augment import View
from rsdet.training.data.batches import Crop, TrainingScene

_LARGE_CROP_EVERY, _LARGE_CROP_FACTOR = 4, 1.625
_SHORTEST_OBJECT_PX = 14
_LONGEST_OBJECT_SHARE = 0.95
_REDUCED_BACKGROUND_SHARE = 0.2
_LIFT, _CROWD_DISCOUNT = 0.25, 0.6
_THINNEST, _THIN_LIFT = 8, 0.8


class ObjectSampler:
    def __init__(self, scenes: Sequence[TrainingScene], settings: TrainingSettings) -> None:
        self.scenes, self.settings = scenes, settings
        self.reduces = needs_reduction(scenes, settings)
        self.epoch_steps = sum(scene.areas.sum() for scene in scenes) / (settings.batch * settings.crop**2)
        # A scene that labels more of the classes teaches more about the background.
        coverage = np.array([float(scene.targets.labelled.float().mean()) for scene in scenes])
        self.grounds = [(scene, box) for scene in scenes for box in scene.labelled_boxes]
        ground_odds = [scene.areas * (share**4 + 1e-6) for scene, share in zip(scenes, coverage, strict=True)]
        self.ground_odds = np.concatenate(ground_odds).cumsum()

        self.objects = [(scene, row) for scene in scenes for row in range(len(scene.targets.labels))]
        owners = np.repeat(np.arange(len(scenes)), [len(scene.targets.labels) for scene in scenes])
        variety = np.concatenate([_variety(scene.targets, settings.crop) for scene in scenes])
        sources = np.unique([scene.source for scene in scenes], return_inverse=True)[1]
        labels = torch.cat([scene.targets.labels for scene in scenes]).numpy()
        kinds = sources[owners] * len(scenes[0].targets.labelled) + labels
        # Rare classes and small datasets are lifted, but not so far that they take over.
        self.object_odds = (variety * np.bincount(kinds, variety)[kinds] ** -_LIFT * (2 + coverage[owners])).cumsum()

    def plan(self, step: int) -> list[Crop]:
        rng = np.random.default_rng([self.settings.seed, step])
        size, count = self.settings.crop, self.settings.batch
        if step % _LARGE_CROP_EVERY == _LARGE_CROP_EVERY - 1:
            # Fewer, larger crops show objects far from any edge, as a tile does, at the same cost.
            size, count = 32 * round(size * _LARGE_CROP_FACTOR / 32), math.ceil(count / _LARGE_CROP_FACTOR**2 - 0.25)
        return [self._choose(rng, size) for _ in range(count)]

    def _choose(self, rng: np.random.Generator, size: int) -> Crop:
        settings = self.settings
        zoom = math.exp(rng.uniform(math.log(settings.min_zoom), math.log(settings.max_zoom)))
        if rng.random() < settings.background_share:
            scene, box = self.grounds[_draw(self.ground_odds, rng)]
            centre = rng.uniform(box[:2], box[2:])
            zoom /= REDUCTION if self.reduces and rng.random() < _REDUCED_BACKGROUND_SHARE else 1
        else:
            scene, row = self.objects[_draw(self.object_odds, rng)]
            x, y, length = scene.targets.boxes[row, :3].tolist()
            zoom = self._zoom_for(length, zoom, size, rng)
            slack = max(abs(size - length * zoom), size / 4) * 0.4 / zoom
            centre = np.array([x, y]) + rng.uniform(-slack, slack, 2)
        # Keep the crop on the scene where it fits: padding teaches nothing.
        extent = np.array([scene.width, scene.height])
        margin = np.minimum(size / zoom * 0.4, extent / 2)
        centre = centre.clip(margin, extent - margin)
        turn = rng.uniform(-math.pi, math.pi) if rng.random() < settings.turn_share else rng.integers(4) * math.pi / 2
        view = View(centre, zoom, float(turn), bool(rng.integers(2)), size)
        return Crop(scene, view, int(rng.integers(1 << 62)) if settings.recolour else None)

    def _zoom_for(self, length_px: float, zoom: float, size: int, rng: np.random.Generator) -> float:
        """Shows an object as detection will see it: as it is or, if it is long, mostly reduced."""
        zoom = max(zoom, min(_SHORTEST_OBJECT_PX / length_px, 2))
        share = length_px * zoom / self.settings.crop
        if self.reduces and rng.random() < np.interp(share, (SHORTEST_REDUCED_SHARE * 0.8, 1), (0, 0.93)):
            return min(zoom / REDUCTION, size * _LONGEST_OBJECT_SHARE / length_px)
        return zoom


def needs_reduction(scenes: Sequence[TrainingScene], settings: TrainingSettings) -> bool:
    """Whether any object is too long for a crop to show it well."""
    too_long = any((scene.targets.boxes[:, 2] > 0.8 * settings.crop).any() for scene in scenes)
    return too_long and settings.reduce_long and settings.sampling == "objects"


def _draw(cumulative_odds: NDArray[np.float64], rng: np.random.Generator) -> int:
    return int(cumulative_odds.searchsorted(rng.random() * cumulative_odds[-1]))


def _variety(targets: Targets, crop_px: int) -> NDArray[np.float64]:
    """What each object adds: less in a crowd of its class, all of which one crop shows.

    A thin one adds more, as a small error of angle loses it.
    """
    cell_px = torch.where(targets.boxes[:, 2:3] > crop_px / 2, crop_px * REDUCTION, crop_px)
    cells = torch.column_stack([targets.boxes[:, :2] // cell_px, cell_px, targets.labels]).numpy()
    _, cell, crowd = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    aspect = (targets.boxes[:, 2] / targets.boxes[:, 3]).clamp(max=_THINNEST).numpy()
    return np.asarray(crowd[cell] ** -_CROWD_DISCOUNT * aspect**_THIN_LIFT)
