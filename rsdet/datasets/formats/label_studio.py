"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in per cent of the image."""

import cmath
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from rsdet.datasets.formats.reading import NOT_AREAS, LabelFormat, Reading, ReadScene, Size, class_name, parsing
from rsdet.datasets.formats.shapes import box_corners, outline_corners
from rsdet.datasets.labelled import LabelledObject
from rsdet.errors import LabelError
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.support.text import read_json

type _Json = dict[str, Any]  # the keys are the names in each project's own template

_CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices")


def recognise(content: bytes) -> str | None:
    marked = b'"original_width"' in content or (b'"data"' in content and b'"annotations"' in content)
    return "label-studio" if marked or re.search(rb'"(rectangle|polygon)labels"', content) else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    for path in paths:
        content: Any = read_json(path, list[_Json] | _Json, "Label Studio JSON")  # type: ignore[arg-type]
        by_image: dict[str, list[_Json]] = defaultdict(list)
        for number, task in enumerate(content if isinstance(content, list) else [content], 1):
            with parsing(f"{path} task {number}"):
                # In JSON-MIN and in a storage's files, each row is one annotation, which holds its task's data.
                annotations = task.get("annotations", task.get("completions", [])) if "data" in task else [task]
                data = task["task"] if isinstance(task.get("task"), dict) else task
                done = by_image[_image_reference(data.get("data", data), annotations)]
                done += [annotation for annotation in annotations if _is_done(annotation)]
        for reference, annotations in by_image.items():
            place = f"{path} {os.path.basename(reference)}"
            if not annotations:
                reading.skipped.add("tasks that nobody has labelled", place)
                continue
            if len(annotations) > 1:
                reading.skipped.add("images' other annotations (the ground truth or else the latest is used)", place)
            with parsing(place):
                regions = _regions(max(reversed(annotations), key=_priority))
            yield _scene(path, reference, regions, place, reading)


def _image_reference(data: _Json, annotations: list[_Json]) -> str:
    """The path in the address of a task's image, without the signature that it may carry."""
    paths = {}
    for key, value in data.items():
        address = urlsplit(value if isinstance(value, str) else "", allow_fragments=False)
        path = parse_qs(address.query).get("d", [unquote(address.path)])[0]  # d is the path in a local storage
        if os.path.splitext(path)[1].lower() in RASTER_ENDINGS:
            paths[key] = path
    if len(set(map(os.path.basename, paths.values()))) > 1:
        drawn_on = {region.get("to_name", "image") for annotation in annotations for region in _regions(annotation)}
        paths = {key: path for key, path in paths.items() if drawn_on <= {key}}
    if not paths:
        raise ValueError("its data does not name the one image that was labelled")
    return next(iter(paths.values()))


def _is_done(annotation: _Json) -> bool:
    is_bare_row = "result" not in annotation and not annotation.get("annotation_id") and not _regions(annotation)
    return not annotation.get("was_cancelled") and not is_bare_row


def _priority(annotation: _Json) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or "")


def _regions(annotation: _Json) -> list[_Json]:
    """Each region's values. A shape and its label may be two results with one id."""
    if "result" not in annotation:
        rows = (row for value in annotation.values() if isinstance(value, list) for row in value)
        return [row for row in rows if isinstance(row, dict) and "original_width" in row]
    regions: dict[object, _Json] = defaultdict(dict)
    for number, result in enumerate(annotation["result"]):
        regions[result.get("id", number)] |= result | (result.get("value") or {})
    return [region for region in regions.values() if region.keys() & {"x", "points", "rle", "vertices"}]


def _scene(path: Path, reference: str, regions: list[_Json], place: str, reading: Reading) -> ReadScene:
    image, objects = reading.find_image(path, reference), []
    shown = reading.size_of(image) if image and regions else None
    size = None
    for number, region in enumerate(regions, 1):
        with parsing(where := f"{place} region {number}"):
            size = (float(region.get("original_width") or 0), float(region.get("original_height") or 0))
            # Per cent hold for a copy of any size, but not for one of another shape.
            if shown and (min(size) <= 1 or math.isclose(size[0] / size[1], shown[0] / shown[1], rel_tol=0.02)):
                size = shown
            names = [name for key in _CLASS_KEYS for name in region.get(key) or ()]
            if (corners := _corners(region, size, where)) and names:
                objects.append(LabelledObject(corners, class_name(names[0]), 0, where))
            else:
                reading.skipped.add("regions without a class" if corners else NOT_AREAS, where)
    return reading.scene(path, objects, reference, size)


def _corners(region: _Json, size: Size, place: str) -> list[float] | None:
    def pixels(x: Any, y: Any) -> tuple[float, float]:
        return float(x) * size[0] / 100, float(y) * size[1] / 100

    if min(size) <= 0:
        raise KeyError("original_width")
    if "rle" in region:
        raise LabelError(f"{place} is a brush mask, which is not read from this format; export the project as COCO.")
    angle_rad = math.radians(float(region.get("rotation") or 0))
    if "points" in region:
        return outline_corners([pixels(*point) for point in region["points"]])
    if "radiusX" in region:
        radius_x, radius_y = pixels(region["radiusX"], region["radiusY"])
        return box_corners(*pixels(region["x"], region["y"]), 2 * radius_x, 2 * radius_y, angle_rad)
    if "height" not in region and (
        "keypoint" in str(region.get("type")) or region.keys() & {"keypointlabels", "vertices"}
    ):
        return None
    # A rectangle turns about its first corner.
    width, height = pixels(region["width"], region["height"])
    centre = complex(*pixels(region["x"], region["y"])) + complex(width, height) * cmath.rect(0.5, angle_rad)
    return box_corners(centre.real, centre.imag, width, height, angle_rad)


FORMAT = LabelFormat("Label Studio JSON", ".json", recognise, read, per_image=False)
