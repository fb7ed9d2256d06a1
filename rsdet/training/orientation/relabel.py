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
        self._scene_numbers = torch.repeat_interleave(torch.tensor(self.counts))

    def chips(self, rows: Tensor) -> Tensor:
        """Rows in rising order read each scene once."""
        numbers = self._scene_numbers[rows].tolist()
        return torch.stack([cut_chip(self.scenes[n], box) for n, box in zip(numbers, self.boxes[rows], strict=True)])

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
        is_round = _round_kinds(labels)
        rows = (~is_round[labels.kinds]).nonzero()[:, 0]
        boxes = torch.cat([scene.targets.boxes for scene in upright_scenes])
        if len(rows):
            log.info("Learning the angles of %s objects that have upright labels.", f"{len(rows):,}")
            boxes[rows] = _oriented_boxes(labels, rows, seconds)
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


def _round_kinds(labels: _Labels) -> Tensor:
    """Those that are named as round, and those whose labels are squares around circles, such as `silo`."""
    is_round = labels.scenes[0].round_classes.repeat(labels.kind_count // labels.class_count)
    for kind in labels.kinds[~is_round[labels.kinds]].unique():
        rows = (labels.kinds == kind).nonzero()[:, 0]
        if labels.log_sizes[rows].diff().abs().median() < _SQUARE_LOG_ASPECT:
            chips = labels.chips(rows[:: len(rows) // _CIRCLE_SAMPLE + 1])
            is_round[kind] = circularity(chips).median() > _CIRCULAR_SHARE
    return is_round


def _oriented_boxes(labels: _Labels, rows: Tensor, seconds: float | None) -> Tensor:
    steps = min(_STEPS_FOR_FEW_OBJECTS + len(rows) // 5, _MOST_STEPS)
    if seconds is not None:
        steps = min(steps, max(int(seconds * _STEPS_PER_SECOND), _FEWEST_STEPS))
    # Where there are too many objects to hold, rare kinds are the last to be left out.
    kinds = labels.kinds[rows]
    drawn = (1 / kinds.bincount()[kinds]).multinomial(min(len(rows), _MOST_EXAMPLES))
    learner = AxisLearner(labels.kind_count)
    learner.fit(*labels.examples(rows[drawn.sort().values]), steps)
    guesses = torch.cat([learner.predict(*labels.examples(block)) for block in rows.split(_BLOCK)])
    shapes = fit_to_labels(guesses, learner.roundness.detach()[kinds], labels.log_sizes[rows])
    sides, angles_rad = shapes[:, :2].exp() * labels.diagonals[rows], shapes[:, 2:] + labels.boxes[rows, 4:]
    return canonical(torch.cat([labels.boxes[rows, :2], sides, angles_rad], 1))
