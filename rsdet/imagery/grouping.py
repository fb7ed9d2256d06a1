"""Which sheets are parts of one picture."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.imagery.sheets import Overlap, SceneOpener, Sheet, outline_in_degrees
from rsdet.imagery.view import MAX_ENLARGEMENT

_SHARED_PX = 2  # which rounding may give to both of two neighbours
# A sheet is tried against this many of those that it meets, so that a stack of dates costs no more than its height.
_MOST_NEIGHBOURS, _MOST_TWINS = 20, 2
_AS_FINE = 1.1  # times the finest pixel: reprojection alone changes its size by less
_TWIN_SHARE = 0.9  # of the smaller sheet, from which two sheets are copies or dates rather than neighbours


def name_different_years(first: str, second: str) -> bool:
    ours, theirs = (set(re.findall(r"(?<!\d)(?:19|20)\d\d(?!\d)", name)) for name in (first, second))
    return bool(ours - theirs and theirs - ours)


def group_sheets(sheets: Sequence[Sheet], frames: NDArray[np.int64], open_scene: SceneOpener) -> list[list[int]]:
    """Groups of indexes of sheets on one grid. A group is connected, has one date, and agrees with itself.

    `frames` has each sheet's left, top, right and bottom.
    """
    inner = shapely.box(*(frames + np.array([1, 1, -1, -1]) * (_SHARED_PX / 2 + 0.1)).T)
    areas = (frames[:, 2:] - frames[:, :2]).prod(1)

    def are_twins(index: int, others: int | NDArray[np.intp]) -> NDArray[np.bool_]:
        sides = np.minimum(frames[index, 2:], frames[others, 2:]) - np.maximum(frames[index, :2], frames[others, :2])
        return np.asarray(sides.clip(0).prod(-1) > _TWIN_SHARE * np.minimum(areas[index], areas[others]))

    def agree(first: int, second: int) -> bool:
        pair = sheets[first], sheets[second]
        if are_twins(first, second) and name_different_years(pair[0].name, pair[1].name):
            return False
        return _show_one_picture(*pair, open_scene)

    return _grow_groups(sheets, _links(sheets, frames, are_twins), inner, agree)


def group_across_grids(sheets: Sequence[Sheet], open_scene: SceneOpener) -> list[list[int]]:
    """`group_sheets` for sheets that differ in CRS or pixel size. Each group's finest and largest comes first."""
    outlines = np.array([outline_in_degrees(open_scene(sheet.source)) if sheet.grid else None for sheet in sheets])
    areas = np.nan_to_num(shapely.area(outlines))
    pixels = np.sqrt(areas / [np.prod(sheet.size) for sheet in sheets])

    def agree(first: int, second: int) -> bool:
        coarser, finer = sorted((first, second), key=lambda index: -pixels[index])
        return _show_one_picture(sheets[coarser], sheets[finer], open_scene)

    links = [
        (index, other)
        for index, other in shapely.STRtree(outlines).query(outlines, "dwithin", _SHARED_PX * pixels).T.tolist()
        if pixels[other] <= pixels[index] <= MAX_ENLARGEMENT * pixels[other]
        and sheets[index].meaning == sheets[other].meaning
        and not sheets[index].is_on_grid_of(sheets[other])
        and not name_different_years(sheets[index].name, sheets[other].name)
    ]
    groups = _grow_groups(sheets, links, outlines, agree)
    return [
        sorted(group, key=lambda index: (pixels[index] > _AS_FINE * pixels[group].min(), -areas[index]))
        for group in groups
    ]


def _show_one_picture(first: Sheet, second: Sheet, open_scene: SceneOpener) -> bool:
    """If they do, they also note the white collars that the comparison shows."""
    overlap = Overlap(open_scene(first.source), open_scene(second.source))
    if not overlap.is_same_picture():
        return False
    for sheet, is_white in zip((first, second), overlap.white_collars, strict=True):
        sheet.collar = 255 if is_white else sheet.collar
    return True


def _grow_groups(
    sheets: Sequence[Sheet],
    links: Iterable[tuple[int, int]],
    outlines: NDArray[np.object_],
    agree: Callable[[int, int], bool],
) -> list[list[int]]:
    """Follows each link in turn, unless that would join two dates, or two sheets that overlap and do not agree."""
    overlapping, agree = shapely.STRtree(outlines), functools.cache(agree)
    group_of = np.arange(len(sheets))
    members = {index: [index] for index in range(len(sheets))}
    dates = [sheet.date for sheet in sheets]
    refused: set[tuple[int, int]] = set()
    for link in links:
        small, large = sorted(group_of[list(link)].tolist(), key=lambda group: (len(members[group]), group))
        if small == large or (small, large) in refused or len({dates[small], dates[large]} - {None}) > 1:
            continue
        met = ((index, overlapping.query(outlines[index])) for index in members[small])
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
