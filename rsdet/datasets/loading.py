"""From DATA to datasets: reads folders or a layer, settles the classes, and says what it found."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rsdet.classes import Aliases, ClassAliases, ClassList
from rsdet.datasets.formats import FORMATS
from rsdet.datasets.label_folder import LabelFolder
from rsdet.datasets.labelled import UNREVIEWED, Dataset, LayerLike, axis_aligned
from rsdet.datasets.layouts import LAYOUTS, parse_dataset
from rsdet.errors import LabelError, SettingsError
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.support.files import PathLike, exists
from rsdet.support.redaction import display_name, is_remote
from rsdet.support.wording import counted

log = logging.getLogger(__name__)

LABELLED_THROUGHOUT = "Without --aoi, a raster is taken to be labelled throughout: an unlabelled object is background."
_LAYER_ENDINGS = (".geojson", ".gpkg", ".shp", ".fgb", ".kml", ".kmz", ".parquet")
_CLASSES_SHOWN = 40


@dataclass(frozen=True)
class LabelSource:
    """How to read DATA: as folders in a layout, or as rasters under a layer of labels."""

    dataset: str | None = None
    labels: LayerLike | None = None
    class_field: str | None = None
    aoi: LayerLike | None = None
    aliases: Aliases = None

    def __post_init__(self) -> None:
        if not self.is_layer and (self.aoi is not None or self.class_field):
            raise SettingsError("--aoi and --class-field describe a layer of labels; give it with --labels.")

    @property
    def is_layer(self) -> bool:
        return self.labels is not None

    def load(self, data: Sequence[PathLike], splits: Sequence[str], *, exact: bool = False) -> list[Dataset]:
        """From each dataset, the first of `splits` that it has. `exact` refuses a folder without that split."""
        if self.labels is not None:
            from rsdet.datasets.formats import layer  # GeoPandas is slow to import, and most datasets do without

            return self._settled([layer.read(find_rasters(data), self.labels, self.class_field, self.aoi)])
        folders = [self._open(path) for path in data]
        return self._settled([folder.read(folder.choose(splits, exact=exact)) for folder in folders])

    def load_every_split(self, path: PathLike) -> list[Dataset]:
        folder = self._open(path)
        repeated = {"trainval"} if {"train", "val"} <= set(folder.splits) else set()
        return self._settled(
            [folder.read(split) for split in folder.splits if split not in repeated] or [folder.read(None)]
        )

    def splits(self, path: PathLike) -> list[str]:
        return [] if self.is_layer else self._open(path).splits

    def _open(self, source: PathLike) -> LabelFolder:
        if not isinstance(source, str | os.PathLike):
            raise LabelError(f"A {type(source).__name__} holds no labels; give them with `labels`.")
        name, path = display_name(source), Path(source)
        if is_remote(source):
            raise LabelError(
                f"{name} is an address; download a dataset first, or give a raster's labels with --labels."
            )
        if not exists(path, LabelError):
            raise LabelError(f"{name} does not exist; check the path.")
        if not path.is_dir():
            if (ending := path.suffix.lower()) in RASTER_ENDINGS:
                raise LabelError(f"{name} is a raster; give its labels with --labels, or name a dataset's folder.")
            if ending in _LAYER_ENDINGS:
                raise LabelError(f"{name} is a map layer; give it with --labels, and name the rasters under it.")
            if ending in (".zip", ".tar", ".gz", ".7z", ".rar"):
                raise LabelError(f"{name} is an archive; unpack it, and name the folder.")
        return LabelFolder(path, self.dataset)

    def _settled(self, datasets: list[Dataset]) -> list[Dataset]:
        """One dataset of several may be background alone."""
        labelled = [dataset for dataset in datasets if dataset.has_labels]
        if labelled and not any(len(scene.quads) for dataset in labelled for scene in dataset.scenes):
            labelled[0].skipped.report()
            raise LabelError(
                f"{_title(labelled[0])} has {_format(labelled[0])} label files, but they give no box or outline; check "
                "the export, or name the format with --dataset."
            )
        datasets = [_with_classes(dataset, ClassAliases(self.aliases)) for dataset in datasets]
        return [_summarised(dataset) if dataset.has_labels else dataset for dataset in datasets]


def default_location(dataset: str | None) -> Path:
    if dataset is None or not parse_dataset(dataset)[0]:
        raise SettingsError("No data was named; give a dataset's folder, or --dataset with its name.")
    name = dataset.partition(",")[0]
    for parent in filter(None, (os.environ.get("RSDET_DATA"), "data")):
        if exists(Path(parent, name), LabelError):
            return Path(parent, name)
    raise LabelError(f"{name} was not found; put it in data/{name} or $RSDET_DATA/{name}, or name its folder.")


def _with_classes(dataset: Dataset, rename: ClassAliases) -> Dataset:
    """Gives each class its commonest spelling. Without a declared list, the classes are those that occur."""
    benchmark, declared = ClassList(LAYOUTS[dataset.layout].classes), ClassList(map(rename, dataset.classes))
    spellings, settled = ClassList(declared.names), {}
    for name, _ in Counter(name for scene in dataset.scenes for name in scene.classes).most_common():
        new = rename(name)
        settled[name] = spellings.names[
            spellings.add(benchmark.names[benchmark.find(new)] if new in benchmark else new)
        ]
    scenes = [
        replace(scene, classes=np.array([settled[name] for name in scene.classes], object)) for scene in dataset.scenes
    ]
    order = sorted(
        spellings.names, key=lambda name: (benchmark.find(name) % (len(benchmark.names) + 1), name.casefold())
    )
    return replace(dataset, scenes=scenes, classes=declared.names or order)


def _summarised(dataset: Dataset) -> Dataset:
    """Says what was read, and notes whether its boxes are upright."""
    quads, classes, difficult = (
        np.concatenate([getattr(scene, name) for scene in dataset.scenes]) for name in ("quads", "classes", "difficult")
    )
    if len(quads) and np.abs(quads).max() < 2:
        raise LabelError(f"{_title(dataset)} has only boxes of about a pixel; write their coordinates in pixels.")
    counts, aligned = Counter(classes[difficult != UNREVIEWED]), axis_aligned(quads)
    upright = dataset.upright or bool(len(quads) and aligned.all())
    parts = [f"{name} {count:,}" for name, count in counts.most_common(_CLASSES_SHOWN)]
    if len(counts) > _CLASSES_SHOWN:
        parts.append(f"and {len(counts) - _CLASSES_SHOWN:,} more classes")
    notes = ""
    if upright or aligned.sum() > len(quads) / 2:
        notes += " The boxes are upright." if upright else f" {aligned.sum():,} are upright, and count as drawn so."
    if hard := ((difficult > 0) & (difficult != UNREVIEWED)).sum():
        notes += f" {hard:,} are difficult{' or outside --aoi' if dataset.layout == 'layer' else ''}."
    log.info(
        "%s: %s labels, with %s in %s: %s.%s",
        _title(dataset),
        _format(dataset),
        counted(counts.total(), "object"),
        counted(len(dataset.scenes), "image"),
        ", ".join(parts) or "none",
        notes,
    )
    return replace(dataset, upright=upright)


def _title(dataset: Dataset) -> str:
    return f"{dataset.path} ({dataset.split})" if dataset.split else str(dataset.path)


def _format(dataset: Dataset) -> str:
    name = LAYOUTS[dataset.layout].format
    title = FORMATS[name].title if name in FORMATS else "map layer"
    return title if name == dataset.layout else f"{title} ({dataset.layout})"
