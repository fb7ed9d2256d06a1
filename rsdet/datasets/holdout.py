"""Sets part of a dataset aside for validation: whole scenes if there are enough, or else a strip of each."""

import functools
import logging
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.datasets.labelled import UNREVIEWED, Dataset, LabelledScene, outlines, source_scene, tile_place
from rsdet.datasets.leakage import sharing_ground
from rsdet.imagery.ground import Geodesy
from rsdet.imagery.scene import Scene
from rsdet.support.components import connected_components

log = logging.getLogger(__name__)

_FEWEST_OBJECTS, _ENOUGH_SCENES = 10, 5
_MOST_SCENES = 200  # more would only make validation slow
_NEAR_PX, _GAP_FACTOR = 64, 3
_INNER_STRIP_PENALTY = 0.1  # a strip at the side has half the border with the training area

type Scenes = list[LabelledScene]
type _Parts = tuple[LabelledScene | None, LabelledScene | None]  # to train on, and to validate on


def near_its_labels(scene: LabelledScene, margin_px: float = _NEAR_PX) -> LabelledScene:
    """People label part of a raster. Objects elsewhere in it must not be taught as background."""
    shapes = outlines(np.concatenate([scene.quads[scene.difficult != UNREVIEWED], scene.negatives]))
    if not len(shapes):
        return scene
    reach = max(margin_px, float(np.median(shapely.length(shapes))) / 4)
    # Whoever labelled on both sides of a short gap has looked at the gap too.
    around = shapely.buffer(shapely.envelope(shapes), _GAP_FACTOR * reach, join_style="mitre")
    closed = shapely.union_all(around).buffer((1 - _GAP_FACTOR) * reach, join_style="mitre")
    with Scene(str(scene.image)) as raster:
        frame = shapely.box(0, 0, raster.width, raster.height)
    return replace(scene, area=closed & (frame if scene.area is None else scene.area))


def hold_out(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """What to train on, and what to validate on, if there are enough objects to tell anything."""
    scenes = dataset.with_images()
    if share and sum((scene.difficult != UNREVIEWED).sum() for scene in scenes) < _FEWEST_OBJECTS:
        log.warning("%s has under %d objects, too few to hold any out.", dataset.path, _FEWEST_OBJECTS)
    elif share:
        training, validation = divide(scenes, share, seed, _MOST_SCENES)
        if any(map(_has_objects, validation)):
            return replace(dataset, scenes=training), replace(dataset, scenes=validation)
        log.warning("No separate part of %s has objects, so none is held out; label more ground.", dataset.path)
    return replace(dataset, scenes=scenes), None


def divide(scenes: Scenes, share: float, seed: int, most_scenes: float = math.inf) -> tuple[Scenes, Scenes]:
    """The training and validation parts, which share no ground."""
    groups = _ground_groups(scenes)
    labelled = sum(any(map(_has_objects, group)) for group in groups)
    useful = labelled or len(groups)
    if useful < _ENOUGH_SCENES and not (useful > 1 and any(tile_place(scene.name) for scene in scenes)):
        pairs = [pair for group in groups for pair in _cut(group, share, by_objects=bool(labelled))]
        training, validation = ([scene for scene in side if scene] for side in zip(*pairs, strict=True))
        if validation or useful == 1:
            return training, validation
    if len(apart := _without_shared_pictures(groups)) > 1:
        groups = apart
    held_out = set(map(id, _whole_groups(groups, min(share, most_scenes / len(scenes)), seed)))
    return [s for s in scenes if id(s) not in held_out], [s for s in scenes if id(s) in held_out]


def _has_objects(scene: LabelledScene) -> bool:
    return bool((scene.difficult == 0).any())


def _ground_groups(scenes: Scenes) -> list[Scenes]:
    """Scenes that must stay together: tiles of one scene, and rasters that share ground."""
    footprints = np.array([_footprint(scene) for scene in scenes])
    ties = shapely.STRtree(footprints).query(footprints, "intersects").T.tolist()
    first_tile: dict[str, int] = {}
    ties += [(first_tile.setdefault(source_scene(scene.name), index), index) for index, scene in enumerate(scenes)]
    return [[scenes[index] for index in group] for group in connected_components(len(scenes), ties)]


def _without_shared_pictures(groups: list[Scenes]) -> list[Scenes]:
    """Merges the groups of plain pictures that overlap, which only their pixels can show."""
    plain = [
        (number, group[0])
        for number, group in enumerate(groups)
        if len(group) == 1 and not tile_place(group[0].name) and _footprint(group[0]) is None
    ]
    pairs = sharing_ground([scene for _, scene in plain]) if plain else []
    merged = connected_components(len(groups), [(plain[first][0], plain[second][0]) for first, second in pairs])
    return [[scene for number in numbers for scene in groups[number]] for numbers in merged]


def _footprint(labelled: LabelledScene) -> shapely.Geometry | None:
    """In degrees, and a little inside the raster, so that neighbours which only meet do not count."""
    with Scene(str(labelled.image)) as scene:
        if scene.ground.crs is None:
            return None
        return shapely.MultiPoint(Geodesy(scene.ground.crs).degrees(scene.ground.outline(inset_px=0.5))).convex_hull


def _whole_groups(groups: list[Scenes], share: float, seed: int) -> Scenes:
    """Groups at random, but none without objects first, and none that would take most of a class."""
    random.Random(seed).shuffle(groups)
    counts = [Counter(name for scene in group for name in scene.classes) for group in groups]
    totals, wanted = sum(counts, Counter[str]()), share * sum(map(len, groups))
    held_out: Scenes = []
    taken: Counter[str] = Counter()
    for group, objects in zip(groups[:-1], counts, strict=False):
        greedy = any(taken[name] + count > (1 + share) / 2 * totals[name] for name, count in objects.items())
        fits = len(held_out) + len(group) / 2 <= wanted if held_out else bool(objects) or not totals
        if fits and not greedy:
            held_out += group
            taken += objects
    # If every group would, the smallest loss.
    return held_out or groups[int(np.argmin([objects.total() or math.inf for objects in counts]))]


def _cut(group: Scenes, share: float, *, by_objects: bool) -> list[_Parts]:
    """Scenes that overlap, such as two dates of one place, lose the same strip of ground."""
    if any(tile_place(scene.name) for scene in group):  # a model knows a tile only by its scene
        return [(scene, None) for scene in group]
    moves = [functools.partial(_between, scene, group[0]) for scene in group]
    frames = []
    for scene in group:
        with Scene(str(scene.image)) as raster:
            frames.append(shapely.box(0, 0, raster.width, raster.height))
    centres = np.concatenate([move(scene.quads.mean(1)) for move, scene in zip(moves, group, strict=True)])
    counted = np.concatenate([scene.difficult for scene in group]) == 0
    if by_objects and counted.sum() * share < 1:
        return [(scene, None) for scene in group]
    extent = shapely.total_bounds([shapely.transform(*pair) for pair in zip(frames, moves, strict=True)])
    classes = np.concatenate([scene.classes for scene in group])
    centres, classes = centres[counted], classes[counted]
    if not by_objects:
        centres, classes = np.linspace(extent[:2], extent[2:], 101), np.zeros(101, object)
    strip = _best_strip(centres, classes, extent + np.array([-8, -8, 8, 8]), share)
    pairs = []
    for scene, frame in zip(group, frames, strict=True):
        held_out = shapely.transform(strip, functools.partial(_between, group[0], scene))
        # An object across the line goes whole to the side of its centre.
        shapes, beyond = outlines(scene.quads), shapely.intersects_xy(held_out, *scene.quads.mean(1).T)
        crossing = shapely.intersects(held_out.boundary, shapes)
        held_out = (held_out | shapely.union_all(shapes[crossing & beyond])) - shapely.union_all(
            shapes[crossing & ~beyond]
        )
        labelled = frame if scene.area is None else scene.area
        training, validation = labelled - held_out, labelled & held_out
        pairs.append(
            (
                replace(scene, area=training) if training.area else None,
                scene.within(validation) if validation.area else None,
            )
        )
    return pairs


def _best_strip(
    centres: NDArray[np.float64], classes: NDArray[np.object_], extent: NDArray[np.float64], share: float
) -> shapely.Geometry:
    """Of the strips that hold `share` of the objects, the one nearest to that share of every class."""
    totals, strips = Counter(classes), []
    for axis in np.argsort(-np.ptp(centres, axis=0)):
        for start in np.linspace(1 - share, 0, 9):
            bounds = extent.copy()
            low, high = np.quantile(centres[:, axis], (start, min(start + share, 1)), method="midpoint")
            bounds[axis] = low if start > 0 else extent[axis]
            bounds[axis + 2] = high if start < 1 - share else extent[axis + 2]
            strip = shapely.box(*bounds)
            inside = Counter(classes[shapely.intersects_xy(strip, *centres.T)])
            miss = max(abs(inside[name] / total - share) for name, total in totals.items())
            strips.append((round(miss + _INNER_STRIP_PENALTY * (0 < start < 1 - share), 1), strip))
    return min(strips, key=lambda pair: pair[0])[1]


def _between(source: LabelledScene, target: LabelledScene, points: NDArray[np.float64]) -> NDArray[np.float64]:
    """From one raster's pixels to another's."""
    if source is target:
        return points
    from rsdet.datasets.layers import to_raster_pixels  # GeoPandas is slow to import

    with Scene(str(source.image)) as first, Scene(str(target.image)) as second:
        on_map = shapely.points(first.ground.to_map(points))
        return shapely.get_coordinates(to_raster_pixels(on_map, first.ground.crs, second.ground))
