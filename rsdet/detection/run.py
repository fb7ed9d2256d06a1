"""`rsdet.detect`: from rasters to a layer of objects."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from geopandas import GeoDataFrame
from rasterio import Affine

from rsdet.classes import ClassList
from rsdet.datasets.labelled import LayerLike
from rsdet.detection.batch import SceneBatch
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.pipeline import InferencePipeline
from rsdet.detection.settings import InferenceSettings
from rsdet.detection.thresholds import MinScore, find_class
from rsdet.errors import RasterError, SettingsError
from rsdet.geometry.boxes import corners
from rsdet.imagery.arrays import ArrayRaster
from rsdet.imagery.discovery import Scenes
from rsdet.outputs.features import as_layer
from rsdet.outputs.layers import check_layer_path, write_layer
from rsdet.outputs.preview import check_picture_path
from rsdet.support.files import PathLike, check_outputs, sole_writer

log = logging.getLogger(__name__)


def detect(
    scenes: Scenes,
    out: PathLike | None = None,
    *,
    crs: str | None = None,
    transform: Affine | None = None,
    aoi: LayerLike | None = None,
    classes: Sequence[str] | None = None,
    min_score: MinScore = None,
    preview: PathLike | None = None,
    keep_going: bool = False,
    progress: bool = False,
    **inference: Any,
) -> GeoDataFrame:
    """Finds objects in imagery, and writes them to `out` if it is given.

    A scene is a raster, a folder, a URL, a STAC item, an open rasterio dataset, an xarray DataArray, or an array
    that `transform` and `crs` place on the map. `aoi` is a layer, a GeoDataFrame or a Shapely geometry.

    The result has one polygon for each object, in the first scene's CRS, with `class`, `score`, `length_m`,
    `width_m`, `azimuth`, `scene` and `at_edge`. Sheets that adjoin are read as one raster.
    With `out`, an interrupted call resumes.

    `min_score` is one threshold, or a mapping from class to threshold; the model's own are the default.
    With `keep_going`, broken scenes are left out, and the result's `attrs["failures"]` says what is wrong with each.

    The further keywords are `model`, `aliases`, `calibration`, `uncalibrated`, `scales`, `flip`, `merge`, `gsd`,
    `pixel_size`, `bands`, `tile`, `overlap`, `device`, `precision` and `scheduler`. Each does what its flag does.

        boats = rsdet.detect("scene.tif", classes=["ship"], scales=(1, 1.5))
    """
    pipeline = InferencePipeline(InferenceSettings(min_score=min_score, **inference))
    names, wanted = np.array(pipeline.classes.names, object), wanted_labels(classes, pipeline)
    if transform is not None:
        if not isinstance(scenes, np.ndarray):
            raise SettingsError("transform places an array on the map; give one array, or leave transform out.")
        scenes = ArrayRaster(scenes, transform, crs)
    batch = SceneBatch(pipeline, scenes, crs, aoi, keep_going)
    # A mosaic that loses a broken sheet may fall into parts, each named for its first sheet.
    pictures = _picture_paths(preview, list(batch.sources) if keep_going else [at.names[0] for at in batch.mosaics])
    check_outputs(pictures.values(), [*batch.files, *batch.folders])
    if out is not None:
        check_layer_path(Path(out), batch.files, pictures.values())
    pipeline.announce()
    if pipeline.settings.min_score is None:
        log.info("Keeping scores from %s; --min-score changes that.", pipeline.describe_thresholds(names[wanted]))
    provenance = batch.provenance("detect", names[wanted].tolist())

    with ExitStack() as stack:
        cache, parts, entries = None, [], []
        if out is not None:
            stack.enter_context(sole_writer(Path(out)))
            cache = stack.enter_context(TileCache(Path(out), pipeline.fingerprint))
        for mosaic, output, result in stack.enter_context(closing(batch.run(cache, bool(pictures), progress))):
            objects = result.objects[torch.from_numpy(result.reported & wanted[result.objects.labels.numpy()])]
            labels = objects.labels.numpy()
            parts.append(output.features(corners(objects.boxes).numpy(), names[labels], objects.scores.numpy()))
            entries += output.scene_entries()
            if pictures:
                output.save_preview(pictures[mosaic.names[0]], provenance)
                log.info("Drew %s.", pictures[mosaic.names[0]])
        if not parts:
            raise RasterError(f"No scene could be read: {next(iter(batch.failures.values()))}")
        if cache and cache.reused:
            log.info("Reused %s tiles from an interrupted run.", f"{cache.reused:,}")
        layer = provenance.with_scenes(entries).attach(as_layer(parts))
        if out is not None:
            write_layer(layer, Path(out))
    if keep_going:
        layer.attrs["failures"] = batch.failures
    return layer


def wanted_labels(classes: Sequence[str] | None, pipeline: InferencePipeline) -> np.ndarray:
    """For each of the pipeline's classes, whether it was asked for."""
    _check_aliases(pipeline)
    classes = [classes] if isinstance(classes, str) else classes or pipeline.classes.names
    labels = [find_class(name, pipeline.classes, pipeline.aliases) for name in classes]
    return np.isin(np.arange(len(pipeline.classes.names)), labels)


def _check_aliases(pipeline: InferencePipeline) -> None:
    known = ClassList(name for member in pipeline.members for name in member.classes)
    for old, new in pipeline.aliases.renames.items():
        if old not in known and new not in known:
            raise SettingsError(
                f"The model knows neither {old!r} nor {new!r}; its classes are {', '.join(known.names)}."
            )
        if old not in known:
            log.info(
                "The model calls %s %s, and so does the result; --alias %s=%s would rename it.", old, new, new, old
            )


def _picture_paths(preview: PathLike | None, names: list[str]) -> dict[str, Path]:
    if preview is None:
        return {}
    check_picture_path(path := Path(preview))
    if len(names) == 1:
        return {names[0]: path}
    parts = [re.sub(r'[\x00-\x1f<>:"/\\|?*]', "-", name) for name in names]
    if len({part.casefold() for part in parts}) < len(parts):
        parts = [f"{part}-{number}" for number, part in enumerate(parts, 1)]
    return {name: path.with_stem(f"{path.stem}-{part}") for name, part in zip(names, parts, strict=True)}
