"""Puts saved results into the pixels of the labelled scenes that they belong to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.datasets.labelled import LabelledScene, TilePlace, tile_place
from rsdet.errors import LabelError
from rsdet.evaluation.results import Results, SavedResults
from rsdet.imagery.ground import PIXELS_AS_MAP
from rsdet.imagery.mosaic_vrt import is_resampled
from rsdet.imagery.sources import scene_stem
from rsdet.support.redaction import display_name
from rsdet.support.skipped import Skipped


class _Part(NamedTuple):
    """What a result may name: a scene, or one sheet of a mosaic."""

    number: int
    scene: LabelledScene  # under the sheet's name
    origin: tuple[float, float] | None  # in the scene, or None if it is the scene


def _with_sheets(scenes: Sequence[LabelledScene]) -> list[_Part]:
    parts = []
    for number, scene in enumerate(scenes):
        sheets = {scene_stem(name): outline.bounds[:2] for name, outline in scene.sheets.items()}
        parts += [_Part(number, replace(scene, name=name), at) for name, at in ({scene.name: (0, 0)} | sheets).items()]
    return parts


def align_results(saved: SavedResults, scenes: Sequence[LabelledScene], skipped: Skipped) -> Results:
    """Results on the tiles of a scene are moved into it and merged."""
    source, names, results = saved.source, saved.names, saved.found
    if "" in names:  # as for a box that was drawn by hand
        if len(scenes) > 1:
            raise LabelError(f"{source} does not say which scene every feature is in; fill in a `scene` field.")
        names = [name or scenes[0].name for name in names]
    parts = _with_sheets(scenes)
    part_of, tiles = _match_names(names, [part.scene for part in parts], source)
    index = np.array([*(part.number for part in parts), -1])[part_of]
    if names and (index < 0).all():
        raise LabelError(
            f"{source} names scenes such as {names[0]}, and the labels such as {scenes[0].name}, with none in "
            "common; check the paths, --split, and a layer's `scene` field."
        )
    counts = np.bincount(results.scene, minlength=len(names))
    skipped.add(
        "scenes with detections and no labels", *(f"{names[i]} ({counts[i]:,})" for i in np.flatnonzero(index < 0))
    )
    # A mosaic bears its first sheet's name, which means that sheet alone only where another is named too.
    named = [parts[part] for part in part_of if part >= 0]
    by_sheet = {part.number for part in named if part.scene.name != scenes[part.number].name}
    parts = [part if part.number in by_sheet else part._replace(origin=None) for part in parts]
    for part, tile, chosen in zip(part_of, tiles, results.by_scene(len(names)), strict=True):
        if part >= 0:
            results.quads[chosen] = _to_pixels(results.quads[chosen], saved, parts[part], tile)
    view = results.scene[index[results.scene] >= 0]
    results = replace(results, scene=index[results.scene]).keep(index[results.scene] >= 0)
    return results.keep(_merge(results, view)) if any(tiles) else results


def whole_scenes(results: Results, scenes: Sequence[LabelledScene]) -> tuple[Results, Sequence[LabelledScene]]:
    """Results on tiles, moved into the scenes that those were cut from, and merged."""
    tiles = [tile_place(scene.name) for scene in scenes]
    if not any(tiles):
        return results, scenes
    places = [tile or TilePlace(scene.name, 1, (0, 0)) for tile, scene in zip(tiles, scenes, strict=True)]
    names, scales, origins = map(np.array, zip(*places, strict=True))
    names, index = np.unique(names, return_inverse=True)
    quads = (results.quads + origins[results.scene, None]) / scales[results.scene, None, None]
    moved = replace(results, scene=index[results.scene], quads=quads)
    return moved.keep(_merge(moved, results.scene)), [LabelledScene.of(name, None, []) for name in names.tolist()]


def _match_names(
    names: Sequence[str], scenes: Sequence[LabelledScene], source: str
) -> tuple[NDArray[np.intp], list[TilePlace | None]]:
    """Each name's scene or -1, and its place in that scene if it names a tile."""
    known = {unquote(scene.name).casefold(): index for index, scene in enumerate(scenes)}
    known |= {scene.name.casefold(): index for index, scene in enumerate(scenes)}

    def find(stem: str) -> int:
        return known.get(stem.casefold(), known.get(stem.rpartition("/")[2].casefold(), -1))

    def stem_of(name: str) -> str:
        """A name may hold a % of its own, or be percent-encoded."""
        plain = name.rpartition(".")[0] if scene_stem(name) != unquote(name) else name
        return next((stem for stem in (name, plain) if stem.casefold() in known), scene_stem(name))

    stems = list(map(stem_of, names))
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
            path = Path(display_name(image)).absolute().with_suffix("").as_posix().casefold() if image else ""
            if not (right := [stem for stem in rivals if path.endswith(f"/{stem}")]):
                raise LabelError(
                    f"{source} has {' and '.join(sorted(rivals))}, which could each be {scenes[scene].name}; keep one."
                )
            index[(index == scene) & (np.char.lower(stems) != max(right, key=len))] = -1
    return index, tiles


def _to_pixels(
    on_map: NDArray[np.float64], saved: SavedResults, part: _Part, tile: TilePlace | None
) -> NDArray[np.float64]:
    scene = part.scene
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
    if part.origin is not None and is_resampled(str(scene.image)):
        raise LabelError(
            f"{saved.source} is in the pixels of sheets that lie on different grids; give results that are on the map."
        )
    pixels = on_map * PIXELS_AS_MAP
    return np.asarray(((pixels + tile.origin) / tile.scale if tile else pixels) + (part.origin or 0))


def _merge(results: Results, view: NDArray[np.intp]) -> NDArray[np.intp]:
    if not len(view):
        return view
    import torch  # slow to import, and needed only here

    from rsdet.detection.quads import boxes_around
    from rsdet.detection.seams import drop_repeats
    from rsdet.geometry.detections import Detections

    everything = Detections(
        boxes_around(results.quads), torch.from_numpy(results.score), torch.from_numpy(results.label)
    )
    by_scene = map(torch.from_numpy, results.by_scene(int(results.scene.max()) + 1))
    return torch.cat(
        [chosen[drop_repeats(everything[chosen], torch.from_numpy(view)[chosen])] for chosen in by_scene]
    ).numpy()
