"""Finds the labelled object that each detection overlaps most, by exact polygon IoU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.classes import ROUND_CLASSES, ClassList
from rsdet.datasets.labelled import Dataset, LabelledScene, minimum_rectangles, outlines
from rsdet.datasets.layouts import Layout
from rsdet.evaluation.results import Results
from rsdet.support.threads import usable_cores

MIN_IOU = 0.5
_DETECTIONS_AT_ONCE = 1 << 14

Quads = NDArray[np.float64]


@dataclass(frozen=True)
class GroundTruth:
    """All scenes' objects, as a protocol counts them."""

    scene: NDArray[np.intp]
    label: NDArray[np.intp]
    quads: Quads
    ignored: NDArray[np.bool_]

    @classmethod
    def of(cls, scenes: Sequence[LabelledScene], classes: ClassList, layout: Layout) -> Self:
        """Objects of other classes get the label -1."""
        quads = np.concatenate([scene.quads for scene in scenes])
        ignored = np.concatenate([scene.difficult for scene in scenes]) != 0
        if not layout.devkit_rules:
            quads, ignored = minimum_rectangles(outlines(quads)), np.zeros_like(ignored)
        names = [name for scene in scenes for name in scene.classes]
        labels = {name: classes.find(name) for name in set(names)}
        scene_of = np.repeat(np.arange(len(scenes)), [len(scene.quads) for scene in scenes])
        return cls(scene_of, np.array([labels[name] for name in names], int), quads, ignored)


def without_angles(results: Results, truth: GroundTruth, source: Dataset) -> tuple[Results, GroundTruth]:
    """Takes out of the comparison the angles that the labels do not have.

    A round object's box is turned upright. That holds for a layer's labels too, but a benchmark's are scored as drawn.
    """
    if source.upright or source.layout == "layer":
        is_round = np.array([*(name in ClassList(ROUND_CLASSES) for name in results.classes), False])
        results = replace(results, quads=_turned_upright(results.quads, is_round[results.label]))
        truth = replace(truth, quads=_turned_upright(truth.quads, is_round[truth.label]))
    return (replace(results, quads=_enclosing_boxes(results, truth)) if source.upright else results), truth


def _turned_upright(quads: Quads, chosen: NDArray[np.bool_]) -> Quads:
    """With the box's own area, and its enclosing box's proportions, as pixels may not be square."""
    sizes = np.ptp(quads, axis=1)
    sizes *= np.sqrt(sides(quads).prod(1) / np.maximum(sizes.prod(1), 1e-300))[:, None]
    return np.where(chosen[:, None, None], _upright_quads(quads.mean(1), sizes), quads)


def _enclosing_boxes(results: Results, truth: GroundTruth) -> Quads:
    """An upright label is tight around the object, which need not reach its own box's corners, as a plane does not.

    So the object's enclosing box lies between that of its box and that of the ellipse in its box. Each detection gets
    the size in that range that is nearest to its label's.
    """
    centres, largest = results.quads.mean(1), np.ptp(results.quads, axis=1)
    smallest = np.minimum(np.hypot(*np.diff(results.quads[:, :3], axis=1).swapaxes(0, 1)), largest)
    middle = replace(results, quads=_upright_quads(centres, (smallest + largest) / 2))
    target, sizes = best_overlaps(middle, truth, min_iou=MIN_IOU / 2)[0], largest.copy()
    sizes[target >= 0] = np.ptp(truth.quads[target[target >= 0]], axis=1)
    return _upright_quads(centres, sizes.clip(smallest, largest))


def _upright_quads(centres: Quads, sizes: Quads) -> Quads:
    return np.asarray(centres[:, None] + sizes[:, None] * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2)


def best_overlaps(
    results: Results, truth: GroundTruth, *, same_class: bool = True, min_iou: float = MIN_IOU
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """For each detection, an object's index and their IoU; -1 and 0 where none reaches `min_iou`."""
    best, best_iou = np.full(len(results.score), -1), np.zeros(len(results.score))
    if not len(truth.quads) or not len(best):
        return best, best_iou
    shapes = outlines(truth.quads)
    # Setting scenes, and classes, far apart lets one tree serve them all.
    spacing = 2 * max(np.abs(results.quads).max(), np.abs(truth.quads).max()) + 1

    def envelopes(quads: Quads, scene: NDArray[np.intp], label: NDArray[np.intp]) -> NDArray[np.object_]:
        offset = np.column_stack([scene, label * same_class]) * spacing
        return np.asarray(shapely.linestrings(np.stack([quads.min(1) + offset, quads.max(1) + offset], 1)))

    tree = shapely.STRtree(envelopes(truth.quads, truth.scene, truth.label))
    truth_area = shapely.area(shapes)

    def match(start: int) -> None:
        block = slice(start, start + _DETECTIONS_AT_ONCE)
        detection, target = tree.query(envelopes(results.quads[block], results.scene[block], results.label[block]))
        detection += start
        possible = _shared_area_bound(results.quads[detection], truth.quads[target]) >= min_iou * truth_area[target] * (
            1 - 1e-9
        )
        detection, target = detection[possible], target[possible]
        detected = outlines(results.quads[detection])
        shared = shapely.area(shapely.intersection(detected, shapes[target]))
        iou = shared / np.maximum(shapely.area(detected) + truth_area[target] - shared, 1e-300)
        order = np.lexsort((-target, iou))  # the last write wins: highest IoU, then first object
        order = order[iou[order] >= min_iou]
        best[detection[order]], best_iou[detection[order]] = target[order], iou[order]

    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        list(pool.map(match, range(0, len(best), _DETECTIONS_AT_ONCE)))
    return best, best_iou


def sides(quads: Quads) -> Quads:
    """(N, 2): the mean lengths of the two pairs of opposite sides, the longer first."""
    edges = np.linalg.norm(np.roll(quads, -1, 1) - quads, axis=2)
    return -np.sort(-(edges[:, :2] + edges[:, 2:]) / 2, axis=1)


def _shared_area_bound(a: Quads, b: Quads) -> NDArray[np.float64]:
    """No less than the area that a[i] and b[i] share: the overlap of their extents along b's first side."""
    first, second = (np.ascontiguousarray(quads).view(complex)[..., 0].T for quads in (a, b))
    turn = np.exp(-1j * np.angle(second[1] - second[0]))
    first, second = np.ascontiguousarray(first * turn), np.ascontiguousarray(second * turn)
    spans = [
        np.minimum(p.max(0), q.max(0)) - np.maximum(p.min(0), q.min(0))
        for p, q in ((first.real, second.real), (first.imag, second.imag))
    ]
    return np.asarray(spans[0].clip(0) * spans[1].clip(0))
