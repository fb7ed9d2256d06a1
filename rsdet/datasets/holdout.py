"""Sets part of a dataset aside for validation: whole scenes if there are enough, or else a strip of each."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.datasets.division import ENOUGH_SCENES, ground_groups, whole_groups
from rsdet.datasets.labelled import UNREVIEWED, Dataset, LabelledScene, outlines, tile_place
from rsdet.imagery.scene import Scene

log = logging.getLogger(__name__)

_FEWEST_OBJECTS = 10
_MOST_SCENES = 200  # more would only make validation slow
_NEAR_PX, _GAP_FACTOR = 64, 3
_INNER_STRIP_PENALTY = 0.1  # a strip at the side has half the border with the training area

_Parts = tuple[LabelledScene | None, LabelledScene | None]  # to train on, and to validate on


def near_its_labels(scene: LabelledScene) -> LabelledScene:
    """People label part of a raster. Objects elsewhere in it must not be taught as background."""
    shapes = outlines(np.concatenate([scene.quads[scene.difficult != UNREVIEWED], scene.negatives]))
    reach = max(_NEAR_PX, float(np.median(shapely.length(shapes))) / 4)
    # Whoever labelled on both sides of a short gap has looked at the gap too.
    around = shapely.buffer(shapely.envelope(shapes), _GAP_FACTOR * reach, join_style="mitre")
    closed = shapely.union_all(around).buffer((1 - _GAP_FACTOR) * reach, join_style="mitre")
    with Scene(str(scene.image)) as raster:
        return replace(scene, area=closed & shapely.box(0, 0, raster.width, raster.height))


def hold_out(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """What to train on, and what to validate on. They share no ground."""
    scenes = dataset.with_images()
    if not share:
        return replace(dataset, scenes=scenes), None
    if sum(len(scene.quads) for scene in scenes) < _FEWEST_OBJECTS:
        log.warning("%s has under %d objects, too few to hold any out.", dataset.path, _FEWEST_OBJECTS)
        return replace(dataset, scenes=scenes), None
    groups = ground_groups(scenes)
    pairs: Sequence[_Parts]
    with_objects = {scene.name for scene in scenes if (scene.difficult == 0).any()}
    useful = sum(bool(group & with_objects) for group in groups)
    if useful >= ENOUGH_SCENES or (useful > 1 and any(tile_place(scene.name) for scene in scenes)):
        names = whole_groups(scenes, groups, min(share, _MOST_SCENES / len(scenes)), seed)
        pairs = [(None, scene) if scene.name in names else (scene, None) for scene in scenes]
    else:
        pairs = [pair for group in groups for pair in _cut([s for s in scenes if s.name in group], share)]
    training, validation = ([scene for scene in side if scene] for side in zip(*pairs, strict=True))
    if not any((scene.difficult == 0).any() for scene in validation):
        log.warning(
            "No separate part of %s has objects, so none is held out; label more ground, or use `split --val`.",
            dataset.path,
        )
        return replace(dataset, scenes=scenes), None
    return replace(dataset, scenes=training), replace(dataset, scenes=validation)


def _cut(group: Sequence[LabelledScene], share: float) -> list[_Parts]:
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
    if counted.sum() * share < 1:
        return [(scene, None) for scene in group]
    extent = shapely.total_bounds([shapely.transform(*pair) for pair in zip(frames, moves, strict=True)])
    classes = np.concatenate([scene.classes for scene in group])
    strip = _best_strip(centres[counted], classes[counted], extent + np.array([-8, -8, 8, 8]), share)
    pairs = []
    for scene, frame in zip(group, frames, strict=True):
        own = shapely.transform(strip, functools.partial(_between, group[0], scene))
        # An object across the line goes whole to the side of its centre.
        shapes, beyond = outlines(scene.quads), shapely.intersects_xy(own, *scene.quads.mean(1).T)
        crossing = shapely.intersects(own.boundary, shapes)
        own = (own | shapely.union_all(shapes[crossing & beyond])) - shapely.union_all(shapes[crossing & ~beyond])
        labelled = frame if scene.area is None else scene.area
        training, validation = labelled - own, labelled & own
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
