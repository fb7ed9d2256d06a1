"""CVAT's own XML, for images and for video frames."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from rsdet.datasets.formats.reading import NOT_AREAS, LabelFormat, Reading, ReadScene, class_name, parsing, read_xml
from rsdet.datasets.formats.shapes import (
    Shape,
    box_corners,
    edge_corners,
    mask_corners,
    objects_of,
    outline_corners,
)
from rsdet.datasets.labelled import LabelledObject
from rsdet.support.text import is_yes

_AREAS = ("box", "polygon", "ellipse", "mask")


def recognise(content: bytes) -> str | None:
    return "cvat" if re.search(rb"(?i)<annotations[\s>]", content[:4096]) and b"<object" not in content else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    for path in paths:
        root = read_xml(path)
        for label in root.iterfind("meta//labels/label"):
            if (name := (label.findtext("name") or "").strip()) and label.findtext("type") not in ("tag", "points"):
                reading.classes.append(name)
        for number, image in enumerate([*root.iterfind("image"), *_frames(root, path)], 1):
            with parsing(f"{path} image {number}"):
                name, size = image.attrib["name"], (float(image.get("width", 0)), float(image.get("height", 0)))
            shapes = []
            for index, element in enumerate(image, 1):
                with parsing(place := f"{path} {name} shape {index}"):
                    if element.tag in _AREAS:
                        shapes.append(_shape(element, place))
                    elif element.tag != "tag":
                        reading.skipped.add(NOT_AREAS, place)
            subset = image.get("subset")
            yield reading.scene(path, objects_of(shapes), f"{subset}/{name}" if subset else name, size)


def _frames(root: Element, path: Path) -> list[Element]:
    """A video's tracks, sorted into images under the names that CVAT saves its frames by."""
    frames: dict[int, list[Element]] = defaultdict(list)
    for number, track in enumerate(root.iterfind("track"), 1):
        with parsing(f"{path} track {number}"):
            for shape in (shape for shape in track if not is_yes(shape.get("outside"))):
                shape.set("label", track.attrib["label"])
                frames[int(shape.attrib["frame"])].append(shape)
    images = [Element("image", name=f"frame_{frame:06d}") for frame in frames]
    for image, shapes in zip(images, frames.values(), strict=True):
        image.extend(shapes)
    return images


def _shape(element: Element, place: str) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [float(element.attrib[name].replace(",", ".")) for name in names]

    angle_rad, outline = math.radians(numbers("rotation")[0] if element.get("rotation") else 0), None
    if element.tag == "box":
        corners = edge_corners(*numbers("xtl", "ytl", "xbr", "ybr"), angle_rad)  # type: ignore[call-arg]
    elif element.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        corners = box_corners(x, y, 2 * radius_x, 2 * radius_y, angle_rad)
    elif element.tag == "polygon":
        corners = outline_corners(outline := list(map(float, re.split("[,;]", element.attrib["points"].strip("; ")))))
    else:
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        runs = list(map(int, element.attrib["rle"].split(",")))
        outline = corners = mask_corners(runs, width, height, left, top)
    difficult = any(is_yes(flag.text) for flag in element if flag.get("name", "").lower() == "difficult")
    labelled = LabelledObject(corners, class_name(element.attrib["label"]), difficult, place)
    return Shape(labelled, int(element.get("group_id") or 0) or None, outline)


FORMAT = LabelFormat("CVAT XML", ".xml", recognise, read, per_image=False)
