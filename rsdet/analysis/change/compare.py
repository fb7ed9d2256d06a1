"""Decides for each box whether its object stayed.

A model's score for one object varies from date to date, so a box without a partner is no proof of change. The other
date is first searched for a weak box in its place, and for the same pixels.
"""

from dataclasses import dataclass

import numpy as np
import shapely
import torch
from numpy.typing import NDArray

from rsdet.analysis.change.grid import GridReader
from rsdet.analysis.change.likeness import likeness
from rsdet.analysis.change.registration import Registration
from rsdet.geometry.boxes import corners
from rsdet.geometry.overlap import sparse_iou

_SAME_PLACE_IOU = 0.3
_SEEN_SHARE = 0.7  # of a box, that the other date must show for a verdict
# The likeness that shows an object to have stayed, where the other date has no box. A weak box there lowers it,
# to nothing as its strength nears 1.
_LIKENESS_ALONE = 0.65
_STRENGTHS, _LIKENESSES = (0, 0.5, 1), (0.5, 0.3, -1)


@dataclass(frozen=True)
class Observation:
    """One date, on the grid."""

    boxes: NDArray[np.float64]  # (N, 5), the weak ones too
    strength: NDArray[np.float64]  # each score as a share of its class's threshold
    reported: NDArray[np.bool_]  # the boxes that need a verdict
    seen: shapely.Geometry
    reader: GridReader


def compare(
    before: Observation, after: Observation, registration: Registration
) -> tuple[NDArray[np.object_], NDArray[np.object_]]:
    """The verdict on each date's boxes. It is empty for a weak box, and for the earlier one of a pair."""
    shifts = registration.shift_at(before.boxes[:, :2]), -registration.shift_at(after.boxes[:, :2])
    moved = before.boxes + np.pad(shifts[0], ((0, 0), (0, 3)))
    earlier, later, iou = (values.numpy() for values in sparse_iou(torch.tensor(moved), torch.tensor(after.boxes)))
    order = np.argsort(-iou, stable=True)[: (iou >= _SAME_PLACE_IOU).sum()]
    earlier, later = earlier[order], later[order]

    paired = np.zeros(len(before.boxes), bool), np.zeros(len(after.boxes), bool)
    for first, second in zip(earlier, later, strict=True):
        if before.reported[first] and after.reported[second] and not paired[0][first] and not paired[1][second]:
            paired[0][first] = paired[1][second] = True
    left = _verdicts(before, after, ~paired[0], shifts[0], (earlier, later), "left")
    arrived = _verdicts(after, before, ~paired[1], shifts[1], (later, earlier), "arrived")
    arrived[paired[1]] = "stayed"
    return left, arrived


def _verdicts(
    here: Observation,
    there: Observation,
    unpaired: NDArray[np.bool_],
    shifts: NDArray[np.float64],
    overlaps: tuple[NDArray[np.int64], NDArray[np.int64]],
    changed: str,
) -> NDArray[np.object_]:
    evidence = np.zeros(len(here.boxes))
    np.maximum.at(evidence, overlaps[0], there.strength[overlaps[1]])
    verdicts = np.full(len(here.boxes), "", object)
    doubtful = np.flatnonzero(here.reported & unpaired)
    doubtful = doubtful[np.argsort(here.boxes[doubtful, 1])]  # from the top down, as rasters are stored
    in_view = _share_in_view(here, there, doubtful, shifts[doubtful]) >= _SEEN_SHARE
    verdicts[doubtful] = np.where(evidence[doubtful] > 0, "stayed", "unseen")
    for index in doubtful[in_view & (evidence[doubtful] < 1)]:
        needed = np.interp(evidence[index], _STRENGTHS, _LIKENESSES) if evidence[index] else _LIKENESS_ALONE
        alike = likeness(here.reader, there.reader, here.boxes[index], shifts[index]) >= needed
        verdicts[index] = "stayed" if alike else changed
    return verdicts


def _share_in_view(
    here: Observation, there: Observation, chosen: NDArray[np.int64], shifts: NDArray[np.float64]
) -> NDArray[np.float64]:
    """How much of each box the other date saw, compared with its own date."""
    quads = corners(torch.tensor(here.boxes[chosen])).numpy()
    areas = []
    for seen, shapes in ((here.seen, shapely.polygons(quads)), (there.seen, shapely.polygons(quads + shifts[:, None]))):
        shapely.prepare(seen)
        cut = ~shapely.contains(seen, shapes)
        shapes[cut] = shapely.intersection(shapes[cut], seen)
        areas.append(shapely.area(shapes))
    return np.asarray(areas[1] / np.maximum(areas[0], 1e-9))
