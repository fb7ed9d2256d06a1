"""Recognises a dataset's layout and splits, and reads one split."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rsdet.classes import Aliases, ClassAliases, ClassList
from rsdet.datasets.formats import coco, dota, voc, yolo
from rsdet.datasets.formats.folders import SPLITS, files, split_name, subfolders
from rsdet.datasets.labelled import Dataset, LabelledScene, Skipped, axis_aligned
from rsdet.datasets.layouts import LAYOUTS, layout_named
from rsdet.errors import LabelError, SettingsError
from rsdet.imagery.sources import RASTER_ENDINGS, find_rasters
from rsdet.support.files import PathLike
from rsdet.support.text import read_names

LABELLED_THROUGHOUT = "Without --aoi, a raster is taken to be labelled throughout: an unlabelled object is background."
_READERS = {"coco": coco, "yolo": yolo, "dota": dota}
_PARTS = re.compile(r"images|labeltxt.*|annfiles|labels|labelxml|annotations", re.IGNORECASE)


@dataclass(frozen=True)
class LabelSource:
    """How to read DATA: as folders in a layout, or as rasters under a layer of labels."""

    dataset: str | None = None
    labels: PathLike | None = None
    class_field: str | None = None
    aoi: PathLike | None = None
    aliases: Aliases = None

    def __post_init__(self) -> None:
        if not self.labels and (self.aoi or self.class_field):
            raise SettingsError("--aoi and --class-field describe a layer of labels; give it with --labels.")

    def load(self, data: Sequence[PathLike], splits: Sequence[str], *, exact: bool = False) -> list[Dataset]:
        """From each dataset, the first of `splits` that it has. `exact` refuses a folder without splits."""
        if self.labels:
            return [self._load_layer(data)]
        return [self._load_folder(Path(path), splits, exact) for path in data]

    def _load_layer(self, rasters: Sequence[PathLike]) -> Dataset:
        from rsdet.datasets.formats import layer  # GeoPandas is slow to import, and most datasets do without

        assert self.labels
        skipped = Skipped()
        scenes = layer.read(find_rasters(rasters), self.labels, self.class_field, self.aoi, skipped)
        return _dataset(Path(self.labels), "layer", None, scenes, skipped, ClassAliases(self.aliases))

    def _load_folder(self, root: Path, wanted: Sequence[str], exact: bool) -> Dataset:
        if not root.exists():
            raise LabelError(f"{root} does not exist; check the path.")
        root = root.resolve() if root.name in ("", "..") else root
        if root.is_file() and root.suffix.lower() in RASTER_ENDINGS:
            raise LabelError(f"{root} is a raster; give its labels with --labels, or name a dataset's folder.")
        if root.is_file() and root.suffix.lower() != ".json":
            root = root.parent  # a YAML file stands for its folder
        if _PARTS.fullmatch(root.name) and not splits_of(root):
            root = root.parent
        root = unwrapped(root)
        available = splits_of(root)
        if available and voc.splits(root):  # HRSC2016 and DIOR-R train on trainval and score on test
            wanted = sorted(wanted, key=lambda name: name not in ("trainval", "test"))
        own_name = split_name(root.resolve().name)
        split = next((name for name in map(split_name, wanted) if name in available), None)
        if split is None and (available or (exact and own_name != split_name(wanted[0]))):
            has = f"its splits are {', '.join(available)}" if available else "it has no splits"
            raise LabelError(f"{root} has no {wanted[0]} split ({has}); name one split's folder, or another --split.")
        folder = available[split] if split and available[split].is_dir() else root
        split = split or (own_name if own_name in SPLITS else None)
        layout = layout_named(self.dataset).name if self.dataset else _recognise(folder)
        skipped = Skipped()
        scenes, declared = _READERS.get(layout[:4], voc).read(folder, layout, split, skipped)
        if not scenes and folder.is_dir() and (images := dota.find_images(folder)):
            scenes = [LabelledScene.of(image.stem, image, []) for image in images.values()]
            return Dataset(folder, layout, split, scenes, [], has_labels=False)
        if not scenes:
            raise LabelError(f"{folder} holds no labels or images in a known layout; see docs/datasets.md.")
        parents = [folder, folder.resolve().parent] if split and folder.is_dir() else [folder] * folder.is_dir()
        lists = [path for parent in parents for path in files(parent, ".txt") if path.stem.lower() == "classes"]
        if lists and not (declared := read_names(lists[0])):
            raise LabelError(f"{lists[0]} is empty; list the classes that the folder labels, or delete it.")
        return _dataset(folder, layout, split, scenes, skipped, ClassAliases(self.aliases), declared)


def unwrapped(root: Path) -> Path:
    """Steps into the one folder that unpacking an archive leaves."""
    inner = [path for path in root.iterdir() if not path.name.startswith((".", "__MACOSX"))] if root.is_dir() else []
    if len(inner) == 1 and inner[0].is_dir() and not splits_of(root) and not _PARTS.fullmatch(inner[0].name):
        return unwrapped(inner[0])
    return root


def splits_of(root: Path) -> dict[str, Path]:
    """Each split's folder, or the file that lists it."""
    if not root.is_dir():
        return {}
    folders = {split_name(path.name): path for path in subfolders(root)}
    known = {name: path for name, path in folders.items() if name.startswith(SPLITS)}
    return voc.splits(root) or yolo.splits(root) or coco.splits(root) or known


def default_location(dataset: str | None) -> Path:
    if dataset is None:
        raise SettingsError("No data was named; give a dataset's folder, or --dataset with its name.")
    for parent in filter(None, (os.environ.get("RSDET_DATA"), "data")):
        if Path(parent, dataset).is_dir():
            return Path(parent, dataset)
    raise LabelError(f"{dataset} was not found; put it in data/{dataset} or $RSDET_DATA/{dataset}, or name its folder.")


def _recognise(folder: Path) -> str:
    return coco.recognise(folder) or yolo.recognise(folder) or voc.recognise(folder) or "dota"


def _dataset(
    path: Path,
    layout: str,
    split: str | None,
    scenes: list[LabelledScene],
    skipped: Skipped,
    rename: ClassAliases,
    declared: list[str] | None = None,
) -> Dataset:
    """Gives each class its commonest spelling. Without a declared list, the classes are those that occur."""
    if rename.renames:
        scenes = [replace(scene, classes=np.array(list(map(rename, scene.classes)), object)) for scene in scenes]
        declared = list(map(rename, declared or ()))
    quads = np.concatenate([scene.quads for scene in scenes])
    upright = bool(len(quads) and axis_aligned(quads).all())
    benchmark = ClassList(LAYOUTS[layout].classes)
    spellings = ClassList(declared or ())
    for name, _ in Counter(name for scene in scenes for name in scene.classes).most_common():
        spellings.add(benchmark.names[benchmark.find(name)] if name in benchmark else name)
    names = np.array(spellings.names, object)
    scenes = [replace(scene, classes=names[[spellings.add(name) for name in scene.classes]]) for scene in scenes]
    order = sorted(
        spellings.names, key=lambda name: (benchmark.find(name) % (len(benchmark.names) + 1), name.casefold())
    )
    return Dataset(path, layout, split, scenes, ClassList(declared or order).names, skipped=skipped, upright=upright)
