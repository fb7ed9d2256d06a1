"""Which sheets of one grid are parts of one picture."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.imagery.sheets import Overlap, SceneOpener, Sheet

_SHARED_PX = 2  # which rounding may give to both of two neighbours
# A sheet is tried against this many of those that it meets, so that a stack of dates costs no more than its height.
_MOST_NEIGHBOURS, _MOST_TWINS = 20, 2
_TWIN_SHARE = 0.9  # of the smaller sheet, from which two sheets are copies or dates rather than neighbours


def name_different_years(first: str, second: str) -> bool:
    ours, theirs = (set(re.findall(r"(?<!\d)(?:19|20)\d\d(?!\d)", name)) for name in (first, second))
    return bool(ours - theirs and theirs - ours)


def group_sheets(sheets: Sequence[Sheet], frames: NDArray[np.int64], open_scene: SceneOpener) -> list[list[int]]:
    """Groups of indexes. A group is connected, has one date, and shows the same picture wherever it overlaps itself.

    `frames` has each sheet's left, top, right and bottom.
    """
    inner = shapely.box(*(frames + np.array([1, 1, -1, -1]) * (_SHARED_PX / 2 + 0.1)).T)
    overlapping = shapely.STRtree(inner)
    areas = (frames[:, 2:] - frames[:, :2]).prod(1)

    def are_twins(index: int, others: int | NDArray[np.intp]) -> NDArray[np.bool_]:
        sides = np.minimum(frames[index, 2:], frames[others, 2:]) - np.maximum(frames[index, :2], frames[others, :2])
        return np.asarray(sides.clip(0).prod(-1) > _TWIN_SHARE * np.minimum(areas[index], areas[others]))

    @functools.cache
    def agree(first: int, second: int) -> bool:
        pair = sheets[first], sheets[second]
        if are_twins(first, second) and name_different_years(pair[0].name, pair[1].name):
            return False
        overlap = Overlap(open_scene(pair[0].source), open_scene(pair[1].source))
        if not overlap.is_same_picture():
            return False
        for sheet, is_white in zip(pair, overlap.white_collars, strict=True):
            sheet.collar = 255 if is_white else sheet.collar
        return True

    group_of = np.arange(len(sheets))
    members = {index: [index] for index in range(len(sheets))}
    dates = [sheet.date for sheet in sheets]
    refused: set[tuple[int, int]] = set()
    for link in _links(sheets, frames, are_twins):
        small, large = sorted(group_of[list(link)].tolist(), key=lambda group: (len(members[group]), group))
        if small == large or (small, large) in refused or len({dates[small], dates[large]} - {None}) > 1:
            continue
        met = ((index, overlapping.query(inner[index])) for index in members[small])
        if all(agree(*sorted((index, other))) for index, near in met for other in near[group_of[near] == large]):
            group_of[members[small]] = large
            members[large] += members.pop(small)
            dates[large] = dates[large] or dates[small]
        else:
            refused.add((small, large))
    return sorted(sorted(group) for group in members.values())


def _links(
    sheets: Sequence[Sheet], frames: NDArray[np.int64], are_twins: Callable[[int, NDArray[np.intp]], NDArray[np.bool_]]
) -> list[tuple[int, int]]:
    """Pairs that meet, likeliest first: people keep dates apart by folder or name, and pixels that only abut cannot."""
    outlines = shapely.box(*frames.T)
    tree = shapely.STRtree(outlines)
    folders = np.unique([os.path.dirname(sheet.name) for sheet in sheets], return_inverse=True)[1]
    days = np.array([sheet.date.toordinal() if sheet.date else 0 for sheet in sheets])
    ranks: dict[tuple[int, int], tuple[bool, bool, float]] = {}
    for index, outline in enumerate(outlines):
        near = tree.query(outline)
        near = near[(near != index) & ((days[near] == days[index]) | (days[near] * days[index] == 0))]
        near = near[np.lexsort([np.abs(near - index), folders[near] != folders[index]])]
        twins = are_twins(index, near)
        for is_twin, others in ((False, near[~twins][:_MOST_NEIGHBOURS]), (True, near[twins][:_MOST_TWINS])):
            for other in others.tolist():
                if (pair := (min(index, other), max(index, other))) not in ranks:
                    likeness = SequenceMatcher(None, sheets[index].name, sheets[other].name).ratio()
                    ranks[pair] = is_twin, bool(folders[index] != folders[other]), -likeness
    return sorted(ranks, key=lambda pair: (ranks[pair], pair))
