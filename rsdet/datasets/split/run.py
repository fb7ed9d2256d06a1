"""`rsdet.split`: cuts scenes and their labels into tiles, laid out as mmrotate expects."""

import logging
import os
import re
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from tqdm import tqdm

from rsdet.classes import Aliases
from rsdet.datasets.formats import dota
from rsdet.datasets.holdout import divide
from rsdet.datasets.labelled import Dataset, LabelledScene, LayerLike, objects_on_image
from rsdet.datasets.loading import LABELLED_THROUGHOUT, LabelSource
from rsdet.datasets.preview import check_preview_path, write_label_preview
from rsdet.datasets.rasters import raster_files_of, unlabelled_scenes
from rsdet.datasets.split.windows import ObjectIndex, SplitWindow, Windowing
from rsdet.datasets.split.writer import Cutter, fits_png, is_plain_picture, write_png
from rsdet.errors import LabelError, OutputError, SettingsError
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.folders import is_zarr
from rsdet.imagery.ground import Georeference
from rsdet.imagery.memory import source_name
from rsdet.imagery.sources import limit_block_cache, open_raster
from rsdet.imagery.tiles import Tile
from rsdet.support.files import (
    SCRATCH_PREFIX,
    PathLike,
    check_outputs,
    file_name_part,
    sole_writer,
    staged_folder,
    writing,
)
from rsdet.support.redaction import display_name, is_remote
from rsdet.support.text import read_bytes
from rsdet.support.threads import usable_cores

log = logging.getLogger(__name__)

PRESETS = {"single": Windowing(1024, 200), "multi": Windowing(1024, 500, (0.5, 1, 1.5))}
COUNTS = (
    "scenes", "tiles", "tiles_with_objects", "empty_tiles", "windows_skipped",
    "objects", "objects_in_tiles", "objects_in_no_tile", "objects_skipped",
)  # fmt: skip
_FORMATS = ("auto", "png", "tif")
_CACHE_BYTES_PER_WORKER = 256 << 20
_WRITES_IN_FLIGHT = 8


def split(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    dataset: str | None = None,
    labels: LayerLike | None = None,
    class_field: str | None = None,
    aoi: LayerLike | None = None,
    aliases: Aliases = None,
    preset: str = "single",
    tile: int | None = None,
    overlap: int | None = None,
    scales: Sequence[float] | None = None,
    val: float | None = None,
    format: str = "auto",
    preview: PathLike | None = None,
    seed: int = 0,
    workers: int | None = None,
    progress: bool = False,
) -> dict[str, int]:
    """Writes the tiles of every split of a dataset under the new folder `out`.

    Returns the counts that the command prints, such as `tiles`, `objects` and `objects_in_no_tile`. `preview` names a
    picture of some of the labels on their images.
    """
    if preset not in PRESETS or format not in _FORMATS:
        raise SettingsError(f"--preset is one of {', '.join(PRESETS)}, and --format one of {', '.join(_FORMATS)}.")
    if (val is not None and not 0 < val < 1) or (workers is not None and workers < 1):
        raise SettingsError("--val is a share between 0 and 1, such as 0.2, and --workers is at least 1.")
    base = PRESETS[preset]
    if overlap is None:
        overlap = base.overlap if tile is None else tile * base.overlap // base.tile
    windowing = Windowing(base.tile if tile is None else tile, overlap, scales or base.scales)
    if is_remote(out):
        raise OutputError(f"{display_name(out)} is an address; name a folder on this machine as the output.")
    if preview:
        check_preview_path(Path(preview))
    folder = Path(out)
    with sole_writer(folder, is_folder=True):
        with writing(folder):
            if any(not path.name.startswith(SCRATCH_PREFIX) for path in folder.iterdir()):
                raise OutputError(
                    f"{out} is not empty, and old tiles would mix with new; choose another folder, or empty it."
                )
        datasets = _load(data, LabelSource(dataset, labels, class_field, aoi, aliases))
        check_outputs([preview], [file for source in datasets for file in source.files])
        if labels is not None and aoi is None:
            log.info(LABELLED_THROUGHOUT)
        if val and len(datasets) > 1:
            raise SettingsError(
                f"{datasets[0].path} is divided already; name its training folder alone, or leave --val out."
            )
        if preview and not any(source.has_labels for source in datasets):
            raise SettingsError(f"{datasets[0].path} has no labels to show; leave --preview out.")
        counts = _write_tiles(
            datasets, folder, windowing, format, val, seed, workers or min(usable_cores(), 16), progress
        )
    if preview:
        write_label_preview(datasets, Path(preview))
    return counts


def _write_tiles(
    datasets: list[Dataset],
    folder: Path,
    windowing: Windowing,
    format: str,
    val: float | None,
    seed: int,
    workers: int,
    progress: bool,
) -> dict[str, int]:
    totals: Counter[str] = Counter()
    with (
        staged_folder(folder) as draft,
        limit_block_cache(workers * _CACHE_BYTES_PER_WORKER),
        ThreadPoolExecutor(workers) as writers,
        ThreadPoolExecutor(workers) as readers,
    ):
        try:
            for source in datasets:
                scenes = source.with_images()
                for name, count in Counter(scene.name.casefold() for scene in scenes).most_common(1):
                    if count > 1:
                        raise LabelError(f"{count} scenes are named {name}, and so would their tiles be; rename them.")
                totals.update(scenes=len(scenes), objects=sum(len(scene.quads) for scene in scenes))
                for name, part in (_sides(scenes, val, seed) if val else {source.split or "": scenes}).items():
                    job = _Job(source, draft / name, windowing, format, bool(val), writers)
                    done = readers.map(job.split_scene, part)
                    for counts in tqdm(done, name, len(part), unit="scene", disable=None if progress else True):
                        totals.update(counts)
                source.skipped.report()
        finally:
            readers.shutdown(cancel_futures=True)
        if not totals["tiles"]:
            raise LabelError(
                f"{datasets[0].path} gives no tiles, as every window is blank or outside --aoi; check the images."
            )
        classes = dict.fromkeys(name for source in datasets for name in source.classes)
        if classes:
            (draft / "classes.txt").write_text("".join(f"{dota.one_word(name)}\n" for name in classes), "utf-8")
        if skipped := "".join(source.skipped.as_text() for source in datasets):
            (draft / "skipped.txt").write_text(skipped, "utf-8")
    totals["objects_skipped"] = totals["objects"] - totals["objects_in_tiles"] - totals["objects_in_no_tile"]
    return {name: totals[name] for name in COUNTS}


def _sides(scenes: list[LabelledScene], share: float, seed: int) -> dict[str, list[LabelledScene]]:
    training, validation = divide(scenes, share, seed)
    if not validation:
        raise SettingsError(f"{scenes[0].name} has no part that can be held out; add scenes, or leave --val out.")
    # The held-out part of a scene has a name of its own, or `eval` would take it for training data.
    cut = {scene.name for scene in training}
    return {"train": training, "val": [replace(s, name=f"{s.name}-val") if s.name in cut else s for s in validation]}


def _load(data: PathLike | Sequence[PathLike], source: LabelSource) -> list[Dataset]:
    paths: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if source.is_layer:
        return source.load(paths, ())
    if len(paths) == 1 and _may_be_dataset(paths[0]):
        datasets = source.load_every_split(paths[0])
        if datasets[0].has_labels or datasets[0].split or len(datasets) > 1:
            return datasets
    elif any(_may_be_dataset(path) and source.load_every_split(path)[0].has_labels for path in paths):
        raise SettingsError("Several datasets cannot share one output; split one at a time.")
    rasters = find_rasters(paths)
    log.info("No labels were found, so only the images are cut.")
    scenes = unlabelled_scenes(rasters)
    return [Dataset(Path(next(iter(rasters))), "dota", None, scenes, [], False, files=raster_files_of(rasters))]


def _may_be_dataset(source: object) -> bool:
    if not isinstance(source, str | os.PathLike) or is_remote(source):
        return False
    path = Path(source)
    if os.path.isdir(path):
        return not is_zarr(path)
    if path.suffix.lower() in (".json", ".xml"):  # which may also describe imagery
        return not re.search(rb'"stac_version"|<GDAL_WMS|<Dimap_Document', read_bytes(path))
    return path.suffix.lower() in (".yaml", ".yml", ".txt", ".zip")


@dataclass(frozen=True)
class _Job:
    source: Dataset
    out: Path
    windowing: Windowing
    format: str
    divided: bool
    writers: ThreadPoolExecutor

    def split_scene(self, labelled: LabelledScene) -> Counter[str]:
        counts = Counter[str]()
        with open_raster(str(labelled.image)) as raster:
            scene = objects_on_image(labelled, raster.width, raster.height, self.source.skipped)
            if scene.area is not None:  # the tiles show nothing outside it
                scene = scene.keep(shapely.intersects_xy(scene.area, *scene.quads.mean(1).T))
            cutter, index = Cutter(raster, str(scene.image), scene.area), ObjectIndex(scene.quads)
            as_png = self.format != "tif" and is_plain_picture(raster)
            if self.format == "png" and not fits_png(raster):
                raise SettingsError(
                    f"{source_name(str(scene.image))} is not 8-bit grey or RGB, so PNG would lose values; leave "
                    "--format out."
                )
            gsd_m = scene.gsd_m
            if self.format == "png" and (axes := Georeference(raster).pixel_axes_m) is not None:
                gsd_m = abs(np.linalg.det(axes)) ** 0.5  # which a PNG would not keep
            placed = np.zeros(len(scene.quads), bool)
            writes: deque[Future[None]] = deque()
            for size, part in self._windows(scene, raster.width, raster.height, counts):
                # An object may hang over the scene's edge, but not over the cut between train and val.
                right = part.x + (size if part.bounds[2] == raster.width else part.width)
                bottom = part.y + (size if part.bounds[3] == raster.height else part.height)
                objects, truncated = index.within((part.x, part.y, right, bottom))
                wanted = scene.area is None or scene.area.intersects(shapely.box(*part.bounds))
                cut = cutter.read(part) if wanted else None
                if cut is None or (not len(objects) and cutter.is_blank(cut)):
                    counts["windows_skipped"] += 1
                    continue
                name = f"{file_name_part(scene.name)}__{size}__{part.x}___{part.y}"
                if as_png or self.format == "png":
                    write = self.writers.submit(
                        write_png, cut.values.transpose(1, 2, 0), size, self.out / "images" / f"{name}.png"
                    )
                else:
                    write = self.writers.submit(cutter.write_geotiff, cut, size, self.out / "images" / f"{name}.tif")
                writes.append(write)
                if self.source.has_labels:
                    quads = scene.quads[objects] - (part.x, part.y)
                    text = dota.format_lines(
                        quads, scene.classes[objects], np.maximum(2 * truncated, scene.difficult[objects])
                    )
                    (self.out / "annfiles" / f"{name}.txt").write_text(text, "utf-8")
                if gsd_m:  # a scale changes the window, and not the size of a pixel
                    (self.out / dota.METADATA_FOLDER).mkdir(exist_ok=True)
                    (self.out / dota.METADATA_FOLDER / f"{name}.txt").write_text(f"gsd:{gsd_m:.6g}\n", "utf-8")
                placed[objects] = True
                counts.update(["tiles", "tiles_with_objects" if len(objects) else "empty_tiles"])
                if len(writes) > _WRITES_IN_FLIGHT:
                    writes.popleft().result()
            for write in writes:
                write.result()
        self.source.skipped.add("objects that fit no tile", *scene.places[~placed])
        counts.update(objects_in_tiles=int(placed.sum()), objects_in_no_tile=int((~placed).sum()))
        return counts

    def _windows(self, scene: LabelledScene, width: int, height: int, counts: Counter[str]) -> list[SplitWindow]:
        """From the top down, which is how files are laid out."""
        for inner in ("images", "annfiles")[: 1 + self.source.has_labels]:
            (self.out / inner).mkdir(parents=True, exist_ok=True)
        bounds = scene.area.bounds if self.divided and scene.area is not None else (0, 0, width, height)
        left, top, right, bottom = map(round, bounds)
        windows, mostly_padding = self.windowing.windows(Tile(left, top, max(right - left, 1), max(bottom - top, 1)))
        counts["windows_skipped"] += mostly_padding
        return sorted(windows, key=lambda window: (window.part.bounds[3], window.part.x))
