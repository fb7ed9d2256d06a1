"""The JSON file that labelme and X-AnyLabeling save for each image."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from rsdet.datasets.formats.reading import NOT_AREAS, LabelFormat, Reading, ReadScene, class_name, parsing
from rsdet.datasets.formats.shapes import Shape, box_corners, edge_corners, mask_corners, objects_of, outline_corners
from rsdet.datasets.labelled import LabelledObject
from rsdet.support.text import is_yes, read_json

_BOXES = ("rectangle", "rotation", "oriented_rectangle", "quadrilateral")
_LINES_AND_POINTS = ("point", "points", "line", "linestrip", "cuboid")
_NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: Any = False
    flags: dict[str, Any] | None = None
    mask: bytes | None = None  # a PNG of the box that `points` spans


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def recognise(content: bytes) -> str | None:
    return "labelme" if b'"shapes"' in content and (b'"imagePath"' in content or b'"points"' in content) else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    for path in paths:
        content, shapes = read_json(path, _File, "labelme JSON"), []
        for number, shape in enumerate(content.shapes, 1):
            with parsing(place := f"{path} shape {number}"):
                if (kind := (shape.shape_type or "polygon").strip().lower()) in _LINES_AND_POINTS:
                    reading.skipped.add(NOT_AREAS, place)
                elif shape.label in _NOT_CLASSES:
                    reading.skipped.add(f"shapes labelled {shape.label}", place)
                else:
                    shapes.append(_parse(shape, kind, place))
        reference = reading.stated_image(path, content.image_path)
        yield reading.scene(path, objects_of(shapes), reference, (content.image_width or 0, content.image_height or 0))


def _parse(shape: _Shape, kind: str, place: str) -> Shape:
    points, outline = shape.points, None
    if kind == "circle":
        diameter = 2 * math.dist(points[0], points[1])
        corners = box_corners(*points[0], diameter, diameter)
    elif kind == "mask":
        mask = cv2.imdecode(np.frombuffer(shape.mask or b"\0", np.uint8), cv2.IMREAD_GRAYSCALE)
        if mask is None:
            raise ValueError("its mask is not a picture")
        changes = np.flatnonzero(np.diff(mask.ravel() > 0, prepend=False, append=False))
        runs = np.diff(changes, prepend=0, append=mask.size)
        outline = corners = mask_corners(runs, mask.shape[1], mask.shape[0], int(points[0][0]), int(points[0][1]))
    elif kind == "rectangle" and len(points) == 2:
        corners = edge_corners(*points[0], *points[1])
    elif kind in _BOXES and len(points) == 4:
        corners = [value for point in points for value in point]
    elif kind == "polygon":
        corners = outline_corners(outline := points)  # type: ignore[assignment]
    else:
        raise ValueError(f"there is no `shape_type` {kind!r} of {len(points)} points")
    difficult = is_yes(shape.difficult) or is_yes((shape.flags or {}).get("difficult"))
    return Shape(LabelledObject(corners, class_name(shape.label), difficult, place), shape.group_id, outline)


FORMAT = LabelFormat("labelme or X-AnyLabeling", ".json", recognise, read)
