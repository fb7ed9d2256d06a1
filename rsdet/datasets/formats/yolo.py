"""Ultralytics' oriented layout: class numbers and corners as shares of the image, named by a YAML file."""

from pathlib import Path

import yaml

from rsdet.datasets.formats.folders import files, images_by_name, split_name, subfolders
from rsdet.datasets.labelled import LabelledObject, LabelledScene, Skipped
from rsdet.errors import LabelError
from rsdet.imagery.sources import open_raster
from rsdet.support.text import is_number, read_text, records

_LARGEST_SHARE = 3  # corners may hang over the image, but pixel coordinates are another format


def class_names(folder: Path) -> dict[int, str] | None:
    """From the YAML file in a dataset's root, which may be up to two folders above."""
    for path in (path for parent in (folder, *folder.resolve().parents[:2]) for path in files(parent, ".yaml", ".yml")):
        try:
            content = yaml.load(read_text(path), yaml.BaseLoader)  # every value stays text, such as `no` or `1.10`
        except (yaml.YAMLError, RecursionError) as error:
            raise LabelError(f"{path} is not valid YAML ({' '.join(str(error).split())}); correct it.") from error
        names = content.get("names") if isinstance(content, dict) else None
        if isinstance(names, list):
            return dict(enumerate(map(str, names)))
        if isinstance(names, dict) and all(key.isdecimal() for key in names):
            return {int(key): str(name) for key, name in names.items()}
    return None


def splits(folder: Path) -> dict[str, Path]:
    """Each split's image folder, where the layout is images/SPLIT."""
    if not subfolders(folder, "labels"):
        return {}
    return {split_name(inner.name): inner for images in subfolders(folder, "images") for inner in subfolders(images)}


def label_folder(folder: Path) -> Path | None:
    """For SPLIT/{images,labels}, or for images/SPLIT beside labels/SPLIT."""
    folder = folder.resolve() if folder.name in ("", "..") else folder
    if folder.parent.name.lower() == "images":
        return next((labels / folder.name for labels in subfolders(folder.parent.parent, "labels")), None)
    return next(iter(subfolders(folder, "labels")), None)


def recognise(folder: Path) -> str | None:
    is_yolo = label_folder(folder) and not subfolders(folder, "labeltxt.*|annfiles") and class_names(folder)
    return "yolo" if is_yolo else None


def read(folder: Path, layout: str, split: str | None, skipped: Skipped) -> tuple[list[LabelledScene], list[str]]:
    names, labels = class_names(folder), label_folder(folder)
    if names is None or labels is None or not labels.is_dir():
        raise LabelError(f"{folder} lacks a labels folder or a YAML file with `names`; add it, or change --dataset.")
    label_files = {path.stem.casefold(): path for path in files(labels, ".txt", deep=True) if path.stem != "classes"}
    scenes = []
    for key, image in images_by_name(subfolders(folder, "images") or [folder]).items():
        objects = []
        # In this layout, an image without a label file has no objects.
        if path := label_files.pop(key, None):
            with open_raster(str(image)) as raster:
                size = (raster.width, raster.height) * 4
            objects = [_parse(parts, place, names, size) for place, parts in records(read_text(path), path, skipped)]
        scenes.append(LabelledScene.of(image.stem, image, objects))
    skipped.add("label files without an image", *label_files.values())
    return scenes, list(names.values())


def _parse(parts: list[str], place: str, names: dict[int, str], size: tuple[int, ...]) -> LabelledObject:
    values = [float(part) for part in parts if is_number(part) and "," not in part]
    if len(parts) == len(values) == 5:
        label, x, y, width, height = values
        left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        values = [label, left, top, right, top, right, bottom, left, bottom]
    if len(parts) not in (5, 9) or len(values) != 9 or not all(abs(value) < _LARGEST_SHARE for value in values[1:]):
        raise LabelError(f"{place} is not `class x1 y1 x2 y2 x3 y3 x4 y4` with corners from 0 to 1; correct the line.")
    if values[0] not in names:
        raise LabelError(f"{place} has class {parts[0]}, which the YAML file does not name; add it to `names`.")
    return LabelledObject(
        [share * side for share, side in zip(values[1:], size, strict=True)], names[int(values[0])], 0, place
    )
