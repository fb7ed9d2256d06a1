"""`rsdet.change`: from two dates of imagery to a layer of objects that arrived, left or stayed."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import shapely
import torch
from geopandas import GeoDataFrame
from numpy.typing import NDArray

from rsdet.analysis.change.compare import Observation, compare
from rsdet.analysis.change.dates import Date
from rsdet.analysis.change.grid import Grid
from rsdet.analysis.change.registration import Registration, register
from rsdet.detection.batch import SceneBatch
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.pipeline import InferencePipeline
from rsdet.detection.run import wanted_labels
from rsdet.detection.settings import InferenceSettings
from rsdet.detection.thresholds import MinScore
from rsdet.errors import RasterError
from rsdet.geometry.boxes import corners
from rsdet.imagery.sources import limit_block_cache
from rsdet.outputs.colours import CHANGE_COLOURS
from rsdet.outputs.features import combine
from rsdet.outputs.layers import check_layer_path, write_layer
from rsdet.outputs.preview import Canvas, check_picture_path, save_preview
from rsdet.outputs.provenance import Provenance
from rsdet.support.files import PathLike, check_outputs, sole_writer

log = logging.getLogger(__name__)

_WEAKEST_SCORE = 0.05
_REACH_M = 15  # the largest misregistration that is looked for
_REACH_PX = 12, 48, 128  # the least, the one where the pixel size is unknown, and the most
_BLOCK_CACHE_BYTES = 256 << 20
_PREVIEW_PIECE_PX = 512


def change(
    before: PathLike | Sequence[PathLike],
    after: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    crs: str | None = None,
    aoi: PathLike | None = None,
    classes: Sequence[str] | None = None,
    min_score: MinScore = None,
    preview: PathLike | None = None,
    progress: bool = False,
    **inference: Any,
) -> GeoDataFrame:
    """Finds the objects that arrived, left or stayed between two dates, and writes them to `out` if it is given.

    Each date is anything that `detect` takes, and the keywords are `detect`'s. The result has `detect`'s fields and
    `change`: `arrived`, `left`, `stayed`, or `unseen` where the other date has no valid pixels. An object that stayed
    has one row. Each box lies where it was found, on the image that its `scene` names, in the earlier date's CRS.
    """
    pipeline = InferencePipeline(InferenceSettings(min_score=min_score, score_floor=_WEAKEST_SCORE, **inference))
    wanted = wanted_labels(classes, pipeline)
    earlier, later = dates = (
        Date("before", SceneBatch(pipeline, before, crs, aoi)),
        Date("after", SceneBatch(pipeline, after, crs, aoi)),
    )
    grid = Grid.around(earlier.grounds[0].outline()[0], earlier.crs)
    _check_comparable(earlier, later, grid)
    if preview is not None:
        check_picture_path(Path(preview))
    if out is None:
        check_outputs([preview], [*earlier.batch.files, *later.batch.files])
    else:
        check_layer_path(Path(out), [*earlier.batch.files, *later.batch.files], [preview])
    pipeline.announce()

    with ExitStack() as stack:
        cache = None
        if out is not None:
            stack.enter_context(sole_writer(Path(out)))
            cache = stack.enter_context(TileCache(Path(out), pipeline.fingerprint))
        same_names = not earlier.batch.sources.keys().isdisjoint(later.batch.sources)
        for date in dates:
            date.detect(pipeline, wanted, cache, f"{date.role}/" if same_names else "", progress)
        _warn_if_reversed(earlier, later)

        grid = replace(grid, pixel_size=max(date.pixel_size(grid) for date in dates))
        metres_per_unit = 1 if grid.crs else earlier.grounds[0].metres_per_unit
        pixel_size_m = metres_per_unit and metres_per_unit * grid.pixel_size
        stack.enter_context(limit_block_cache(_BLOCK_CACHE_BYTES))
        first, second = stack.enter_context(earlier.on(grid)), stack.enter_context(later.on(grid))
        registration, shift = _register(first, second, pixel_size_m)
        verdicts = compare(first, second, registration)

        provenance = earlier.batch.provenance("change", list(itertools.compress(pipeline.classes.names, wanted)))
        provenance = msgspec.structs.replace(
            provenance, settings={**provenance.settings, "shift": shift}, scenes=earlier.scenes + later.scenes
        )
        layer = combine(earlier.layers + later.layers)
        changes = np.concatenate([verdicts[0][first.reported], verdicts[1][second.reported]])
        layer.insert(layer.shape[1] - 1, "change", pd.Series(changes, dtype=str))
        layer = provenance.attach(layer[changes != ""].reset_index(drop=True))
        if out is not None:
            write_layer(layer, Path(out))
        if preview is not None:
            titles = [", ".join(filter(None, [f"{date.role}: {date}", date.scenes[0].date])) for date in dates]
            _draw(Path(preview), titles, (first, second), verdicts, registration, pixel_size_m, provenance)
    return layer


def _check_comparable(earlier: Date, later: Date, grid: Grid) -> None:
    if (earlier.crs is None) != (later.crs is None):
        raise RasterError(f"Only one of {earlier} and {later} has a CRS; georeference the other, or give --crs.")
    if not shapely.STRtree(earlier.extents(grid)).query(later.extents(grid), "intersects").size:
        raise RasterError(f"{earlier} and {later} show no common ground; check that they belong together, and the CRS.")


def _warn_if_reversed(earlier: Date, later: Date) -> None:
    first, second = ([scene.date for scene in date.scenes if scene.date] for date in (earlier, later))
    if first and second and min(first) > max(second):
        log.warning(
            "%s is from %s, later than %s from %s; name the earlier first.", earlier, min(first), later, max(second)
        )


def _register(
    first: Observation, second: Observation, pixel_size_m: float | None
) -> tuple[Registration, dict[str, Any] | None]:
    """The shifts, and their median for the record."""
    least, usual, most = _REACH_PX
    reach_px = int(np.clip(_REACH_M / pixel_size_m, least, most)) if pixel_size_m else usual
    objects = np.concatenate([date.boxes[date.reported, :2] for date in (first, second)])
    registration = register(first.reader, second.reader, objects, reach_px)
    size, unit = (pixel_size_m, "m") if pixel_size_m else (1, "px")
    if not len(registration.shifts):
        if len(objects):
            log.warning(
                "The imagery of the two dates could not be matched within %.0f %s, so no shift was corrected.",
                reach_px * size,
                unit,
            )
        return registration, None
    east, north = (np.median(registration.shifts, 0) * (size, -size)).round(2).tolist()
    log.info(
        "The later date lies %+.1f %s east and %+.1f %s north of the earlier; this is corrected.",
        east,
        unit,
        north,
        unit,
    )
    return registration, {"east": east, "north": north, "unit": unit}


def _draw(
    path: Path,
    titles: Sequence[str],
    dates: Sequence[Observation],
    verdicts: Sequence[NDArray[np.object_]],
    registration: Registration,
    pixel_size_m: float | None,
    provenance: Provenance,
) -> None:
    """Both dates side by side. Each shows every box, so that the place of a change can be seen on both."""
    seen = shapely.union(dates[0].seen, dates[1].seen)
    canvases = [Canvas((0, 0, 1, 1) if seen.is_empty else seen.bounds, title) for title in titles]
    for side, (canvas, date) in enumerate(zip(canvases, dates, strict=True)):
        height, width, _ = canvas.pixels.shape
        for top, left in itertools.product(range(0, height, _PREVIEW_PIECE_PX), range(0, width, _PREVIEW_PIECE_PX)):
            piece = canvas.pixels[top : top + _PREVIEW_PIECE_PX, left : left + _PREVIEW_PIECE_PX]
            rows, columns, _ = piece.shape
            centre = canvas.origin + np.array([left + columns / 2, top + rows / 2]) / canvas.zoom
            piece[:] = date.reader.read(centre, columns, rows, 1 / canvas.zoom)[0]
        for name, source in itertools.product(reversed(CHANGE_COLOURS), range(2)):  # the changes go on top
            boxes = dates[source].boxes[verdicts[source] == name]
            shifts = (side - source) * registration.shift_at(boxes[:, :2])
            quads = corners(torch.from_numpy(boxes)).numpy() + shifts[:, None]
            canvas.draw(quads, CHANGE_COLOURS[name], 2 if name in ("arrived", "left") else 1)
    legend = [
        (f"{name}: {(np.concatenate(verdicts) == name).sum():,}", colour) for name, colour in CHANGE_COLOURS.items()
    ]
    save_preview(path, canvases, legend, pixel_size_m, provenance)
    log.info("Drew %s.", path)
