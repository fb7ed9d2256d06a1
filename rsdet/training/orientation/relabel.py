"""Replaces scenes' upright labels by oriented boxes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rsdet.geometry.boxes import canonical
from rsdet.training.data.scene import TrainingScene
from rsdet.training.orientation.chips import circularity, cut_chip
from rsdet.training.orientation.learner import AxisLearner
from rsdet.training.orientation.shapes import fit_to_labels

log = logging.getLogger(__name__)

_MOST_EXAMPLES, _BLOCK = 6000, 64
_FEWEST_STEPS, _STEPS_FOR_FEW_OBJECTS, _MOST_STEPS = 20, 250, 1000
_STEPS_PER_SECOND = 20  # nominal: reading the clock would make a run unrepeatable
_SQUARE_LOG_ASPECT, _CIRCLE_SAMPLE = 0.12, 200
_CIRCULAR_SHARE = 0.35  # tanks have over 0.5, and planes, ships and vehicles under 0.2


class _Labels:
    """The upright scenes' labels in one table. A *kind* is one class of one dataset, so its labels are drawn alike."""

    def __init__(self, scenes: Sequence[TrainingScene]) -> None:
        self.scenes, self.counts = scenes, [len(scene.targets.labels) for scene in scenes]
        self.boxes = torch.cat([scene.targets.boxes for scene in scenes])
        self.boxes[:, 2:4].clamp_(min=1)
        self.diagonals = self.boxes[:, 2:4].norm(dim=1, keepdim=True)
        self.log_sizes = (self.boxes[:, 2:4] / self.diagonals).log()
        sources, self.class_count = list(dict.fromkeys(scene.source for scene in scenes)), len(scenes[0].round_classes)
        self.first_kinds = [sources.index(scene.source) * self.class_count for scene in scenes]
        self.kind_count = len(sources) * self.class_count
        self.kinds = torch.cat(
            [scene.targets.labels + first for scene, first in zip(scenes, self.first_kinds, strict=True)]
        )
        self._scene_numbers = torch.repeat_interleave(torch.tensor(self.counts)).tolist()
        self._held: dict[int, Tensor] = {}

    def hold_sample(self, rows: Tensor) -> Tensor:
        """Some of the rows, whose chips are kept, as decoding the scenes again would take longer than the learning."""
        if len(rows) > _MOST_EXAMPLES:  # rare kinds are the last to be left out
            kinds = self.kinds[rows]
            rows = rows[(1 / kinds.bincount()[kinds]).multinomial(_MOST_EXAMPLES).sort().values]
        self._held = {row: self._chip(row) for row in rows.tolist()}
        return rows

    def chips(self, rows: Tensor) -> Tensor:
        """Rows in rising order read each scene once."""
        return torch.stack([self._chip(row) for row in rows.tolist()])

    def _chip(self, row: int) -> Tensor:
        return (
            self._held[row] if row in self._held else cut_chip(self.scenes[self._scene_numbers[row]], self.boxes[row])
        )

    def examples(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.chips(rows), self.log_sizes[rows], self.kinds[rows]


def orient_labels(scenes: Sequence[TrainingScene], seed: int = 0, seconds: float | None = None) -> list[TrainingScene]:
    """The same scenes, in which those marked `upright` have oriented boxes and are no longer so marked.

    Round classes keep their boxes, and a class that looks round becomes one. `seconds` shortens the learning to about
    that long on one core. The result depends on the arguments alone.
    """
    upright_scenes = [scene for scene in scenes if scene.upright]
    if not upright_scenes:
        return list(scenes)
    labels = _Labels(upright_scenes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        is_round = upright_scenes[0].round_classes.repeat(labels.kind_count // labels.class_count)
        sample = labels.hold_sample((~is_round[labels.kinds]).nonzero()[:, 0])
        for kind in labels.kinds[sample].unique():
            is_round[kind] = _looks_round(labels, sample[labels.kinds[sample] == kind])
        rows = (~is_round[labels.kinds]).nonzero()[:, 0]
        boxes = torch.cat([scene.targets.boxes for scene in upright_scenes])
        if len(rows):
            log.info("Learning the angles of %s objects that have upright labels.", f"{len(rows):,}")
            boxes[rows] = _oriented_boxes(labels, rows, sample[~is_round[labels.kinds[sample]]], seconds)
    oriented = (
        replace(
            scene,
            targets=replace(scene.targets, boxes=scene_boxes),
            round_classes=is_round[first : first + labels.class_count],
            upright=False,
        )
        for scene, scene_boxes, first in zip(
            upright_scenes, boxes.split(labels.counts), labels.first_kinds, strict=True
        )
    )
    return [next(oriented) if scene.upright else scene for scene in scenes]


def _looks_round(labels: _Labels, rows: Tensor) -> bool:
    """Whether the labels are squares around circles, as those of silos are."""
    if labels.log_sizes[rows].diff().abs().median() >= _SQUARE_LOG_ASPECT:
        return False
    return bool(circularity(labels.chips(rows[:: len(rows) // _CIRCLE_SAMPLE + 1])).median() > _CIRCULAR_SHARE)


def _oriented_boxes(labels: _Labels, rows: Tensor, sample: Tensor, seconds: float | None) -> Tensor:
    steps = min(_STEPS_FOR_FEW_OBJECTS + len(rows) // 5, _MOST_STEPS)
    if seconds is not None:
        steps = min(steps, max(int(seconds * _STEPS_PER_SECOND), _FEWEST_STEPS))
    learner = AxisLearner(labels.kind_count)
    learner.fit(*labels.examples(sample), steps)
    guesses = torch.cat([learner.predict(*labels.examples(block)) for block in rows.split(_BLOCK)])
    shapes = fit_to_labels(guesses, learner.roundness.detach()[labels.kinds[rows]], labels.log_sizes[rows])
    sides, angles_rad = shapes[:, :2].exp() * labels.diagonals[rows], shapes[:, 2:] + labels.boxes[rows, 4:]
    return canonical(torch.cat([labels.boxes[rows, :2], sides, angles_rad], 1))
