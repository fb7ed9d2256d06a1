"""`rsdet.detect`: from rasters to a layer of objects."""

import functools
import logging
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from tqdm import tqdm

from rsdet.classes import ClassList
from rsdet.datasets.layers import Area, missed_raster
from rsdet.detection.execution.prefetch import Job
from rsdet.detection.execution.tile_cache import Journal
from rsdet.detection.options import InferenceOptions
from rsdet.detection.pipeline import Engine
from rsdet.detection.tiling import Sweep
from rsdet.errors import RasterError, SettingsError
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.imagery.mosaic import Mosaic, join_sheets
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import find_rasters
from rsdet.imagery.tiles import Tile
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
    **inference: Unpack[InferenceOptions],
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
    engine = Engine(min_score, **inference)
    engine.listen_below_min_score()
    wanted = _wanted_labels(classes, engine.classes.names)
    area = Area(aoi) if aoi else None

    def open_scenes(bar: tqdm) -> Generator[Job[tuple[Mosaic, Preview | None]], None, None]:
        for mosaic in mosaics:
            with mosaic.open(engine.bands, crs) as scene:
                sweeps = engine.sweeps(scene, area.on(scene) if area else None)
                picture = Preview(sweeps[0].tiles) if pictures else None
                log.info("%s", sweeps[0].view)
                yield Job((mosaic, picture), sweeps, functools.partial(_on_tile, bar, sweeps[0], picture))

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mosaics, tiles = _plan(join_sheets(sources, engine.bands, crs, scratch), crs, engine, area)
        pictures = _picture_paths(preview, [mosaic.names[0] for mosaic in mosaics])
        if out is not None:
            check_layer_path(Path(out))
        for path in (*([] if out is None else [Path(out)]), *pictures.values()):
            check_writable(path, [*sources.values(), aoi])
        engine.announce()
        if min_score is None:
            log.info("Keeping scores from %g; --min-score changes that.", engine.min_score)

        journal = None if out is None else stack.enter_context(Journal(Path(out), engine.fingerprint))
        bar = stack.enter_context(tqdm(total=tiles, unit="tile", disable=None if progress else True))
        jobs = stack.enter_context(closing(open_scenes(bar)))
        layers = []
        for job, found in stack.enter_context(closing(engine.find(jobs, tiles, journal))):
            (mosaic, picture), view = job.tag, job.sweeps[0].view
            found, ground = _for_the_map(found, wanted, engine.min_score), view.scene.ground
            quads, names = corners(found.boxes).numpy(), np.array(engine.classes.names, object)
            fields = {"class": names[found.labels.numpy()], "score": found.scores.numpy().round(6)}
            in_raster = view.to_raster(quads)
            layers.append(features(ground.to_map(in_raster), fields, mosaic.sheet_at(in_raster.mean(1)), ground))
            if picture:
                picture.save(pictures[mosaic.names[0]], quads, found.labels.numpy(), engine.classes.names)
                log.info("Drew %s.", pictures[mosaic.names[0]])
        if journal and journal.reused:
            log.info("Reused %s tiles from an interrupted run.", f"{journal.reused:,}")
        layer = combine(layers)
        if out is not None:
            write_layer(layer, Path(out))
    return layer


def _on_tile(
    bar: tqdm, shown: Sweep, picture: Preview | None, sweep: Sweep, tile: Tile, pixels: NDArray[np.uint8] | None
) -> None:
    bar.update()
    if picture and sweep is shown and pixels is not None:
        picture.paste(tile, pixels)


def _plan(mosaics: list[Mosaic], crs: str | None, engine: Engine, area: Area | None) -> tuple[list[Mosaic], int]:
    """Those to read, and their number of tiles. Opening them all first finds a bad one before the work, not after."""
    wanted, outside, tiles, placed, unplaced = [], list[str](), 0, list[Scene](), list[Scene]()
    for mosaic in mosaics:
        with mosaic.open(engine.bands, crs) as scene:
            inside = area.on(scene) if area else None
            if inside is None or inside.area:
                wanted.append(mosaic)
                tiles += sum(len(sweep.tiles) for sweep in engine.sweeps(scene, inside))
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


def _for_the_map(found: Detections, wanted: torch.Tensor, min_score: float) -> Detections:
    found = found[found.scores >= min_score]
    if min_score >= _COUNTING_SCORE:
        found = found[rotated_nms(found.boxes, found.scores, _SAME_OBJECT_IOU)]
    return found[wanted[found.labels]]


def _picture_paths(preview: PathLike | None, names: list[str]) -> dict[str, Path]:
    if preview is None:
        return {}
    path = Path(preview)
    check_picture_path(path)
    return {name: path.with_stem(f"{path.stem}-{file_name_part(name)}") if len(names) > 1 else path for name in names}
