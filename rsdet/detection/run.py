"""`rsdet.detect`: from rasters to a layer of objects."""

import logging
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from geopandas import GeoDataFrame
from tqdm import tqdm

from rsdet.classes import ClassList
from rsdet.datasets.layers import Area, missed_raster
from rsdet.detection.execution.prefetch import Scales, TileResult
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.pipeline import InferencePipeline
from rsdet.detection.settings import InferenceSettings
from rsdet.errors import RasterError, SettingsError
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.imagery.mosaic import Mosaic, join_sheets
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import find_rasters
from rsdet.outputs.features import combine, features
from rsdet.outputs.layers import check_layer_path, write_layer
from rsdet.outputs.preview import Preview, check_picture_path
from rsdet.support.files import PathLike, as_list, check_writable, file_name_part

log = logging.getLogger(__name__)

# Above this threshold the boxes are for counting, and an object gets only its likeliest class.
# Below it they are for scoring, where a model's second guesses earn their place.
_COUNTING_SCORE, _SAME_OBJECT_IOU = 0.25, 0.7


def detect(
    scenes: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    crs: str | None = None,
    aoi: PathLike | None = None,
    classes: Sequence[str] | None = None,
    min_score: float | None = None,
    preview: PathLike | None = None,
    progress: bool = False,
    **inference: Any,
) -> GeoDataFrame:
    """Finds objects in rasters, folders of rasters or URLs, and writes them to `out` if it is given.

    The result has one polygon for each object, in the first scene's CRS, with `class`, `score`,
    `length_m`, `width_m`, `azimuth` and `scene`. Sheets that adjoin are read as one raster.
    With `out`, an interrupted call resumes.
    `min_score` defaults to the model's own threshold, or else 0.3.
    """
    sources = find_rasters(as_list(scenes))
    if not sources:
        raise SettingsError("No scene was named; give at least one raster.")
    pipeline = InferencePipeline(InferenceSettings(min_score=min_score, **inference))
    wanted = _wanted_labels(classes, pipeline.classes.names)
    area = Area(aoi) if aoi else None

    def open_scenes() -> Generator[Scales]:
        for mosaic in mosaics:
            with mosaic.open(pipeline.bands, crs) as scene:
                scales = pipeline.tile(scene, area.on(scene) if area else None)
                log.info("%s", scales[0].view)
                yield scales

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mosaics, tiles = _plan(join_sheets(sources, pipeline.bands, crs, scratch), crs, pipeline, area)
        pictures = _picture_paths(preview, [mosaic.names[0] for mosaic in mosaics])
        if out is not None:
            check_layer_path(Path(out))
        for path in (*([] if out is None else [Path(out)]), *pictures.values()):
            check_writable(path, [*sources.values(), aoi])
        pipeline.announce()
        if min_score is None:
            log.info("Keeping scores from %g; --min-score changes that.", pipeline.min_score)

        cache = None if out is None else stack.enter_context(TileCache(Path(out), pipeline.fingerprint))
        bar = stack.enter_context(tqdm(total=tiles, unit="tile", disable=None if progress else True))
        opened = stack.enter_context(closing(open_scenes()))
        layers, picture, pictured = list[GeoDataFrame](), None, None
        for result in stack.enter_context(closing(pipeline.predict(opened, tiles, cache))):
            if isinstance(result, TileResult):
                bar.update()
                if pictures and picture is None:
                    picture, pictured = Preview(result.tiling.tiles), result.tiling
                if picture and result.tiling is pictured and result.pixels is not None:
                    picture.paste(result.tile, result.pixels)
                continue
            mosaic, view = mosaics[len(layers)], result.view
            objects, ground = _for_the_map(result.objects, wanted, pipeline.min_score), view.scene.ground
            quads, names = corners(objects.boxes).numpy(), np.array(pipeline.classes.names, object)
            fields = {"class": names[objects.labels.numpy()], "score": objects.scores.numpy().round(6)}
            in_raster = view.to_raster(quads)
            layers.append(features(ground.to_map(in_raster), fields, mosaic.sheet_at(in_raster.mean(1)), ground))
            if picture:
                picture.save(pictures[mosaic.names[0]], quads, objects.labels.numpy(), pipeline.classes.names)
                log.info("Drew %s.", pictures[mosaic.names[0]])
                picture = None
        if cache and cache.reused:
            log.info("Reused %s tiles from an interrupted run.", f"{cache.reused:,}")
        layer = combine(layers)
        if out is not None:
            write_layer(layer, Path(out))
    return layer


def _plan(
    mosaics: list[Mosaic], crs: str | None, pipeline: InferencePipeline, area: Area | None
) -> tuple[list[Mosaic], int]:
    """Those to read, and their number of tiles. Opening them all first finds a bad one before the work, not after."""
    wanted, outside, tiles, placed, unplaced = [], list[str](), 0, list[Scene](), list[Scene]()
    for mosaic in mosaics:
        with mosaic.open(pipeline.bands, crs) as scene:
            inside = area.on(scene) if area else None
            if inside is None or inside.area:
                wanted.append(mosaic)
                tiles += sum(len(tiling.tiles) for tiling in pipeline.tile(scene, inside))
                (placed if scene.ground.crs else unplaced).append(scene)
            else:
                outside += mosaic.names
    if area and not wanted:
        raise missed_raster(area.source, area.layer, scene)
    if placed and unplaced:
        raise RasterError(
            f"{placed[0].name} is on the map and {unplaced[0].name} is not, so they share no layer; run them apart."
        )
    if outside:
        log.info("Outside --aoi, and not read: %s.", ", ".join(outside))
    if any(scene.ground.method == "pixels" for scene in unplaced):
        log.warning("Without georeferencing, coordinates and sizes are pixels, with y negated as QGIS shows an image.")
    if any(scene.ground.method != "pixels" for scene in unplaced):
        log.warning("Without a CRS, coordinates are the raster's own and sizes are pixels; --crs states one.")
    return wanted, tiles


def _wanted_labels(classes: Sequence[str] | None, known: Sequence[str]) -> torch.Tensor:
    names = ClassList(known)
    classes = [classes] if isinstance(classes, str) else classes or known
    for name in classes:
        if name not in names:
            raise SettingsError(f"The model does not know {name!r}; its classes are {', '.join(known)}.")
    wanted = ClassList(classes)
    return torch.tensor([name in wanted for name in known])


def _for_the_map(objects: Detections, wanted: torch.Tensor, min_score: float) -> Detections:
    objects = objects[objects.scores >= min_score]
    if min_score >= _COUNTING_SCORE:
        objects = objects[rotated_nms(objects.boxes, objects.scores, _SAME_OBJECT_IOU)]
    return objects[wanted[objects.labels]]


def _picture_paths(preview: PathLike | None, names: list[str]) -> dict[str, Path]:
    if preview is None:
        return {}
    path = Path(preview)
    check_picture_path(path)
    return {name: path.with_stem(f"{path.stem}-{file_name_part(name)}") if len(names) > 1 else path for name in names}
