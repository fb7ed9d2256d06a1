"""Puts saved results into the pixels of the labelled scenes that they belong to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.datasets.labelled import LabelledScene, Skipped, TilePlace, tile_place
from rsdet.errors import LabelError
from rsdet.evaluation.results import Results, SavedResults, read_saved
from rsdet.imagery.ground import PIXELS_AS_MAP
from rsdet.imagery.sources import scene_stem
from rsdet.support.files import PathLike


def read_results(source: PathLike, scenes: Sequence[LabelledScene], skipped: Skipped) -> Results:
    """Results on the tiles of a scene are moved into it and merged."""
    saved = read_saved(source, skipped)
    names, found = saved.names, saved.found
    if names == [""]:
        if len(scenes) > 1:
            raise LabelError(f"{source} does not say which scene each feature is in; add a `scene` field.")
        names = [scenes[0].name]
    index, tiles = _match_names(names, scenes, source)
    if names and (index < 0).all():
        raise LabelError(
            f"{source} names scenes such as {names[0]}, and the labels such as {scenes[0].name}, with none in "
            "common; check the paths, --split, and a layer's `scene` field."
        )
    counts = np.bincount(found.scene, minlength=len(names))
    skipped.add(
        "scenes with detections and no labels", *(f"{names[i]} ({counts[i]:,})" for i in np.flatnonzero(index < 0))
    )
    members = np.split(np.argsort(found.scene, kind="stable"), counts.cumsum())
    for scene, tile, own in zip(index, tiles, members, strict=False):
        if scene >= 0:
            found.quads[own] = _to_pixels(found.quads[own], saved, scenes[scene], tile)
    view = found.scene[index[found.scene] >= 0]
    found = replace(found, scene=index[found.scene]).keep(index[found.scene] >= 0)
    return found.keep(_merge(found, view)) if any(tiles) else found


def whole_scenes(found: Results, scenes: Sequence[LabelledScene]) -> tuple[Results, Sequence[LabelledScene]]:
    """Results on tiles, moved into the scenes that those were cut from, and merged."""
    tiles = [tile_place(scene.name) for scene in scenes]
    if not any(tiles):
        return found, scenes
    places = [tile or TilePlace(scene.name, 1, (0, 0)) for tile, scene in zip(tiles, scenes, strict=True)]
    names, scales, origins = map(np.array, zip(*places, strict=True))
    names, index = np.unique(names, return_inverse=True)
    quads = (found.quads + origins[found.scene, None]) / scales[found.scene, None, None]
    moved = replace(found, scene=index[found.scene], quads=quads)
    return moved.keep(_merge(moved, found.scene)), [LabelledScene.of(name, None, []) for name in names.tolist()]


def _match_names(
    names: Sequence[str], scenes: Sequence[LabelledScene], source: PathLike
) -> tuple[NDArray[np.intp], list[TilePlace | None]]:
    """Each name's scene or -1, and its place in that scene if it names a tile."""
    known = {unquote(scene.name).casefold(): index for index, scene in enumerate(scenes)}

    def find(stem: str) -> int:
        return known.get(stem.casefold(), known.get(stem.rpartition("/")[2].casefold(), -1))

    stems = [name if name.casefold() in known else scene_stem(name) for name in names]
    tiles = [None if find(stem) >= 0 else tile_place(stem) for stem in stems]
    stems = [tile.scene if tile else stem for stem, tile in zip(stems, tiles, strict=True)]
    index = np.array([find(stem) for stem in stems], int)

    # 2023/port and 2024/port cannot both be the labelled `port`; its image's path decides.
    claims = defaultdict(set)
    for scene, stem in zip(index[index >= 0], np.array(stems, object)[index >= 0], strict=True):
        claims[scene].add(stem.casefold())
    for scene, rivals in claims.items():
        if len(rivals) > 1:
            image = scenes[scene].image
            path = image.absolute().with_suffix("").as_posix().casefold() if image else ""
            if not (right := [stem for stem in rivals if path.endswith(f"/{stem}")]):
                raise LabelError(
                    f"{source} has {' and '.join(sorted(rivals))}, which could each be {scenes[scene].name}; keep one."
                )
            index[(index == scene) & (np.char.lower(stems) != max(right, key=len))] = -1
    return index, tiles


def _to_pixels(
    on_map: NDArray[np.float64], saved: SavedResults, scene: LabelledScene, tile: TilePlace | None
) -> NDArray[np.float64]:
    if saved.is_layer and scene.image and (saved.crs or not tile):
        from rsdet.datasets.layers import to_raster_pixels  # GeoPandas is slow to import
        from rsdet.imagery.scene import Scene

        with Scene(str(scene.image)) as raster:
            corners = to_raster_pixels(shapely.multipoints(on_map), saved.crs, raster.ground)
        return np.asarray(shapely.get_coordinates(corners).reshape(-1, 4, 2))
    if saved.crs:
        raise LabelError(
            f"{saved.source} is on the map and the labels are in pixels; put the image of {scene.name} with them."
        )
    return (on_map * PIXELS_AS_MAP + tile.origin) / tile.scale if tile else on_map * PIXELS_AS_MAP


def _merge(found: Results, view: NDArray[np.intp]) -> NDArray[np.intp]:
    if not len(view):
        return view
    import torch  # slow to import, and needed only here

    from rsdet.detection.quads import boxes_around
    from rsdet.detection.seams import drop_repeats
    from rsdet.geometry.detections import Detections

    everything = Detections(boxes_around(found.quads), torch.from_numpy(found.score), torch.from_numpy(found.label))
    by_scene = torch.from_numpy(found.scene).argsort(stable=True).split(np.bincount(found.scene).tolist())
    return torch.cat([own[drop_repeats(everything[own], torch.from_numpy(view)[own])] for own in by_scene]).numpy()
