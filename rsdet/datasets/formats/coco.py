"""COCO's JSON, with polygons or with rotated boxes."""

import math
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
import shapely

from rsdet.datasets.formats.folders import SPLITS, files, split_name, subfolders
from rsdet.datasets.formats.voc import box_corners
from rsdet.datasets.labelled import MAX_COORDINATE, LabelledObject, LabelledScene, Skipped, minimum_rectangles
from rsdet.errors import LabelError
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.support.text import read_bytes, read_text


def annotation_files(folder: Path) -> list[Path]:
    candidates = [path for parent in (folder, *subfolders(folder, "annotations?")) for path in files(parent, ".json")]
    return [path for path in candidates if b'"categories"' in read_bytes(path).replace(b"\0", b"")]


def splits(folder: Path) -> dict[str, Path]:
    """By the words in the files' names, as in instances_val2017.json."""
    words = {path: "".join(c if c.isalpha() else " " for c in path.stem).split() for path in annotation_files(folder)}
    return {split_name(word): path for path in words for word in words[path] if split_name(word) in SPLITS}


def recognise(folder: Path) -> str | None:
    return "coco" if folder.is_file() or annotation_files(folder) else None


def read(source: Path, layout: str, split: str | None, skipped: Skipped) -> tuple[list[LabelledScene], list[str]]:
    """Scenes and category names, from a JSON file or the folder that holds it."""
    path, folder = source, source
    if source.is_file():
        folder = source.parent.parent if source.parent.name.lower().startswith("annotation") else source.parent
    else:
        candidates = [splits(source)[split]] if split in splits(source) else annotation_files(source)
        if len(candidates) != 1:
            raise LabelError(
                f"{source} holds {len(candidates)} COCO files; name the one to use in place of the folder."
            )
        path = candidates[0]
    images = defaultdict(list)
    for image in files(folder, *RASTER_ENDINGS, deep=True):
        images[image.name.casefold()].append(image)

    place = str(path)
    try:
        content = msgspec.json.decode(read_text(path))
        names = {str(category["id"]): category["name"] for category in content["categories"]}
        if any(name is None or not str(name).strip() for name in names.values()):
            raise ValueError("a category has no name")
        names = {key: str(name).strip() for key, name in names.items()}
        objects: dict[str, list[LabelledObject]] = {str(image["id"]): [] for image in content["images"]}
        if len(objects) != len(content["images"]):
            raise ValueError("two images share an id")
        annotations = content.get("annotations", [])
        clockwise_rad = _angle_unit(annotations)
        for number, annotation in enumerate(annotations, 1):
            place = f"{path} annotation {number}"
            name, crowd = names[str(annotation["category_id"])], int(bool(annotation.get("iscrowd")))
            corners = _corners(annotation, clockwise_rad)
            objects[str(annotation["image_id"])].append(LabelledObject(corners, name, crowd, place))
        place = str(path)
        scenes = []
        for entry in content["images"]:
            stated = PureWindowsPath(entry["file_name"])  # which takes either kind of slash
            image_path = _closest(images[stated.name.casefold()], stated, split)
            scenes.append(LabelledScene.of(stated.stem, image_path, objects[str(entry["id"])]))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise LabelError(f"{place} is not valid COCO ({type(error).__name__}: {error}); correct it.") from error
    return scenes, list(names.values())


def _closest(candidates: list[Path], stated: PureWindowsPath, split: str | None) -> Path | None:
    if len(candidates) > 1:
        candidates = [path for path in candidates if path.parts[-len(stated.parts) :] == stated.parts]
    if len(candidates) > 1:
        candidates = [path for path in candidates if split and split in path.parent.name.lower()] or candidates
    if len(candidates) > 1:
        raise LabelError(f"{candidates[0]} and {candidates[1]} could both be the image {stated}; rename or move one.")
    return candidates[0] if candidates else None


def _angle_unit(annotations: list[Any]) -> float:
    """Radians to one unit of a file's angles, which are degrees unless none passes a full turn."""
    angles = [abs(float(box[4])) for annotation in annotations if len(box := annotation.get("bbox") or []) == 5]
    return 1 if max(angles, default=0) <= 2 * math.pi else math.pi / 180


def _corners(annotation: dict[str, Any], clockwise_rad: float) -> list[float]:
    rings = annotation.get("segmentation")
    points = [value for ring in rings if len(ring) >= 6 for value in ring] if isinstance(rings, list) else []
    if points:
        cloud = np.array(points, float).reshape(-1, 2)
        if not (np.abs(cloud) < MAX_COORDINATE).all():
            raise ValueError("a polygon is not in pixels")
        return list(minimum_rectangles(np.array([shapely.multipoints(cloud)])).ravel())
    box = [float(value) for value in annotation["bbox"]]
    if len(box) == 5:
        return box_corners(box[0], box[1], box[2], box[3], box[4] * clockwise_rad)
    x, y, width, height = box
    return box_corners(x + width / 2, y + height / 2, width, height, 0)
