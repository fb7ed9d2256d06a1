"""Divides scenes between training and validation, with no pixel on both sides."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
import shapely

from rsdet.datasets.labelled import LabelledScene, source_scene
from rsdet.errors import SettingsError
from rsdet.imagery.ground import Geodesy
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import Tile
from rsdet.support.components import connected_components

ENOUGH_SCENES = 5


def validation_scenes(scenes: Sequence[LabelledScene], share: float, seed: int) -> set[str] | None:
    """Names of whole scenes to hold out; None if there are too few, and each must be cut in two."""
    groups = ground_groups(scenes)
    if len(groups) == len(scenes) < ENOUGH_SCENES:
        return None
    if len(groups) == 1:
        raise SettingsError(
            f"{scenes[0].name} and the other scenes all overlap, so --val would put ground on both sides; "
            "join them into one mosaic with gdalbuildvrt, and split that."
        )
    return whole_groups(scenes, groups, share, seed)


def whole_groups(scenes: Sequence[LabelledScene], groups: list[set[str]], share: float, seed: int) -> set[str]:
    """Groups at random, but none without objects first, and none that would take most of a class."""
    random.Random(seed).shuffle(groups)
    counts = {scene.name: Counter(scene.classes) for scene in scenes}
    totals = Counter(name for scene in scenes for name in scene.classes)
    held_out: set[str] = set()
    taken: Counter[str] = Counter()
    for group in groups[:-1]:
        own = sum((counts[name] for name in group), Counter[str]())
        greedy = any(taken[name] + count > max(0.5, (1 + share) / 2) * totals[name] for name, count in own.items())
        fits = len(held_out) + len(group) / 2 <= share * len(scenes) if held_out else bool(own) or not totals
        if fits and not greedy:
            held_out |= group
            taken += own
    # If every group would, the smallest loss.
    return held_out or min(groups, key=lambda group: sum(counts[name].total() for name in group) or math.inf)


def cut_in_two(scene: LabelledScene, width: int, height: int, share: float) -> dict[str, Tile]:
    """Cuts across the direction in which the objects spread most, leaving `share` of them beyond."""
    centres = scene.quads.mean(1) if len(scene.quads) > 1 else np.array([[0, 0], [width, height]])
    axis = int(np.ptp(centres, axis=0).argmax())
    cut = int(np.clip(np.quantile(centres[:, axis], 1 - share), 1, (width, height)[axis] - 1))
    if axis == 0:
        return {"train": Tile(0, 0, cut, height), "val": Tile(cut, 0, width - cut, height)}
    return {"train": Tile(0, 0, width, cut), "val": Tile(0, cut, width, height - cut)}


def ground_groups(scenes: Sequence[LabelledScene]) -> list[set[str]]:
    """Scenes that must stay together: tiles of one scene, and rasters that share ground."""
    footprints = np.array([_footprint(scene) for scene in scenes])
    ties = shapely.STRtree(footprints).query(footprints, "intersects").T.tolist()
    first_tile: dict[str, int] = {}
    ties += [(first_tile.setdefault(source_scene(scene.name), index), index) for index, scene in enumerate(scenes)]
    return [{scenes[index].name for index in group} for group in connected_components(len(scenes), ties)]


def _footprint(labelled: LabelledScene) -> shapely.Geometry | None:
    """In degrees, and a little inside the raster, so that neighbours which only meet do not count."""
    with Scene(str(labelled.image)) as scene:
        if scene.ground.crs is None:
            return None
        return shapely.MultiPoint(Geodesy(scene.ground.crs).degrees(scene.ground.outline(inset_px=0.5))).convex_hull
