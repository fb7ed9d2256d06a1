"""Plans small crops around objects, balanced over classes and datasets."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.models.assignment.targets import Targets
from rsdet.models.scale_ranges import REDUCTION, SHORTEST_REDUCED_SHARE
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.augment import CropTransform
from rsdet.training.data.batches import Crop
from rsdet.training.data.scene import TrainingScene

_LARGE_CROP_EVERY, _LARGE_CROP_FACTOR = 4, 1.625
_SHORTEST_OBJECT_PX = 14
_LONGEST_OBJECT_SHARE = 0.95
_REDUCED_BACKGROUND_SHARE = 0.2
_CLASS_LIFT, _SOURCE_LIFT, _CROWD_DISCOUNT = 0.55, 0.4, 0.6
_NEGATIVE_SHARE, _SHARE_OF_ONE_NEGATIVE = 0.15, 0.02
_THINNEST, _THIN_LIFT = 6, 0.5
_TRIES_FOR_GROUND = 8
_TRUE_SIZE_SHARE, _MOST_ENLARGEMENT = 0.4, 3


class ObjectSampler:
    def __init__(self, scenes: Sequence[TrainingScene], settings: TrainingSettings) -> None:
        self.scenes, self.settings = scenes, settings
        self.reduces = needs_reduction(scenes, settings)
        self.epoch_steps = sum(scene.areas.sum() for scene in scenes) / (settings.batch * settings.crop**2)
        sources = np.unique([scene.source for scene in scenes], return_inverse=True)[1]
        # A scene that labels more of the classes teaches more about the background.
        coverage = np.array([float(scene.targets.labelled.float().mean()) for scene in scenes])
        self.grounds = [(number, box) for number, scene in enumerate(scenes) for box in scene.labelled_boxes]
        owners = np.array([number for number, _ in self.grounds])
        areas = np.concatenate([scene.areas for scene in scenes]) * (coverage[owners] + 1e-6)
        self.ground_odds = _lifted(areas, sources[owners], _SOURCE_LIFT).cumsum()

        owners = np.repeat(np.arange(len(scenes)), [len(scene.targets.labels) for scene in scenes])
        self.objects = np.column_stack([owners, torch.cat([scene.targets.boxes[:, :3] for scene in scenes])])
        variety = np.concatenate([_variety(scene.targets, settings.crop) for scene in scenes])
        labels = torch.cat([scene.targets.labels for scene in scenes]).numpy()
        # Small datasets, long objects and rare classes are lifted, but not so far that they take over.
        is_long = self.objects[:, 3] > SHORTEST_REDUCED_SHARE * settings.crop
        kinds = (sources[owners] * len(scenes[0].targets.labelled) + labels) * 2 + is_long
        odds = _lifted(variety, kinds, _SOURCE_LIFT)
        self.object_odds = _lifted(odds * (1 + coverage[owners]), labels, _CLASS_LIFT).cumsum()

        self.enlargements = _to_true_size(scenes, owners, labels, self.objects[:, 3])

        rejected = [np.insert(scene.negatives, 0, number, axis=1) for number, scene in enumerate(scenes)]
        self.rejected, self.mined = np.concatenate(rejected), np.zeros((0, 4))  # scene, x, y and length

    def plan(self, step: int) -> list[Crop]:
        rng = np.random.default_rng([self.settings.seed, step])
        size, count = self.settings.crop, self.settings.batch
        if step % _LARGE_CROP_EVERY == _LARGE_CROP_EVERY - 1:
            # Fewer, larger crops show objects far from any edge, as a tile does, at the same cost.
            size, count = 32 * round(size * _LARGE_CROP_FACTOR / 32), math.ceil(count / _LARGE_CROP_FACTOR**2 - 0.25)
        return [self._choose(rng, size) for _ in range(count)]

    def anywhere(self, rng: np.random.Generator) -> tuple[int, NDArray[np.float64], float]:
        """A scene's number, a random point of its labelled part, and a scale at which detection looks."""
        for _ in range(_TRIES_FOR_GROUND):
            number, box = self.grounds[_draw(self.ground_odds, rng)]
            if self.scenes[number].has_pixels_at(point := rng.uniform(box[:2], box[2:])):
                break
        is_reduced = self.reduces and rng.random() < _REDUCED_BACKGROUND_SHARE
        return number, point, 1 / REDUCTION if is_reduced else 1

    def _choose(self, rng: np.random.Generator, size: int) -> Crop:
        settings = self.settings
        zoom = math.exp(rng.uniform(math.log(settings.min_zoom), math.log(settings.max_zoom)))
        # Boxes that a user rejected keep their own share, however many more are mined.
        shares = [min(_NEGATIVE_SHARE, _SHARE_OF_ONE_NEGATIVE * len(places)) for places in (self.rejected, self.mined)]
        if rng.random() < settings.background_share:
            number, centre, scale = self.anywhere(rng)
            zoom *= scale
        else:
            places = (self.rejected, self.mined, self.objects)[
                np.searchsorted(np.cumsum(shares), rng.random(), "right")
            ]
            row = _draw(self.object_odds, rng) if places is self.objects else rng.integers(len(places))
            number, x, y, length = places[row].tolist()
            if places is self.objects and rng.random() < _TRUE_SIZE_SHARE:
                zoom *= self.enlargements[int(number)]
            zoom = self._zoom_for(length, zoom, size, rng)
            slack = max(abs(size - length * zoom), size / 4) * 0.4 / zoom
            centre = np.array([x, y]) + rng.uniform(-slack, slack, 2)
        scene = self.scenes[int(number)]
        # Keep the crop on the scene where it fits: padding teaches nothing.
        extent = np.array([scene.width, scene.height])
        margin = np.minimum(size / zoom * 0.4, extent / 2)
        centre = centre.clip(margin, extent - margin)
        turn = rng.uniform(-math.pi, math.pi) if rng.random() < settings.turn_share else rng.integers(4) * math.pi / 2
        transform = CropTransform(centre, zoom, float(turn), bool(rng.integers(2)), size)
        return Crop(scene, transform, int(rng.integers(1 << 62)) if settings.recolour else None)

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


def _to_true_size(
    scenes: Sequence[TrainingScene], owners: NDArray[np.intp], labels: NDArray[np.intp], lengths: NDArray[np.float64]
) -> NDArray[np.float64]:
    """For each scene of unknown pixel size, the zoom that makes its objects as long as their like in the others.

    Detection enlarges coarse imagery to the model's resolution, so such objects must be learnt enlarged too.
    """
    known, shortfalls = np.array([bool(scene.gsd_m) for scene in scenes])[owners], np.zeros(len(labels))
    for label in np.unique(labels[known]):
        guessed = ~known & (labels == label)
        shortfalls[guessed] = np.log(np.median(lengths[known & (labels == label)]) / lengths[guessed])
    totals, counts = (np.bincount(owners, weights, len(scenes)) for weights in (shortfalls, None))
    return np.asarray(np.exp(totals / counts.clip(1)).clip(1, _MOST_ENLARGEMENT))


def _lifted(odds: NDArray[np.float64], groups: NDArray[np.intp], power: float) -> NDArray[np.float64]:
    """A power of 0 changes nothing, and 1 gives every group the same total."""
    return np.asarray(odds * np.bincount(groups, odds)[groups] ** -power)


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
