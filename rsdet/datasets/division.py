"""Divides scenes between training and validation, with no pixel on both sides."""

import random
from collections.abc import Sequence

import numpy as np

from rsdet.datasets.labelled import LabelledScene, source_scene
from rsdet.imagery.tiles import Tile

_ENOUGH_SCENES = 5


def validation_scenes(scenes: Sequence[LabelledScene], share: float, seed: int) -> set[str] | None:
    """Names of whole scenes to hold out; None if there are too few, and each must be cut in two."""
    groups = _groups(scenes)
    if len(groups) == len(scenes) < _ENOUGH_SCENES or len(groups) == 1:
        return None
    random.Random(seed).shuffle(groups)
    held_out: set[str] = set()
    for group in groups[:-1]:
        if not held_out or len(held_out) + len(group) / 2 <= share * len(scenes):
            held_out |= group
    return held_out


def cut_in_two(scene: LabelledScene, width: int, height: int, share: float) -> dict[str, Tile]:
    """Cuts across the direction in which the objects spread most, leaving `share` of them beyond."""
    centres = scene.quads.mean(1) if len(scene.quads) > 1 else np.array([[0, 0], [width, height]])
    axis = int(np.ptp(centres, axis=0).argmax())
    cut = int(np.clip(np.quantile(centres[:, axis], 1 - share), 1, (width, height)[axis] - 1))
    if axis == 0:
        return {"train": Tile(0, 0, cut, height), "val": Tile(cut, 0, width - cut, height)}
    return {"train": Tile(0, 0, width, cut), "val": Tile(0, cut, width, height - cut)}


def _groups(scenes: Sequence[LabelledScene]) -> list[set[str]]:
    """Scenes that must stay together: tiles of one scene, and rasters under one feature of a layer."""
    group_of: dict[str, set[str]] = {}
    first_with: dict[str, str] = {}
    for scene in scenes:
        group_of[scene.name] = {scene.name}
        for other in {first_with.setdefault(tie, scene.name) for tie in (source_scene(scene.name), *scene.places)}:
            if group_of[other] is not group_of[scene.name]:
                joining = group_of[scene.name]
                group_of[other] |= joining
                group_of |= dict.fromkeys(joining, group_of[other])
    return sorted({id(group): group for group in group_of.values()}.values(), key=min)
