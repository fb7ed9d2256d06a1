"""YOLO's text files: a class number, then an upright box, four corners or an outline, as shares of the image."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from rsdet.datasets.formats.folders import files
from rsdet.datasets.formats.listings import read_class_list
from rsdet.datasets.formats.reading import LabelFormat, Reading, ReadScene, Size, class_name, parsing
from rsdet.datasets.formats.shapes import box_corners, outline_corners
from rsdet.datasets.labelled import LabelledObject
from rsdet.errors import LabelError
from rsdet.support.text import first_record, is_number, read_json, read_text, records

log = logging.getLogger(__name__)

_LARGEST_SHARE = 3  # corners may hang over the image, but pixel coordinates are another format


class _Notes(msgspec.Struct):
    """Label Studio's notes.json."""

    class Category(msgspec.Struct):
        id: int
        name: str

    categories: list[Category] = []


def recognise(content: bytes) -> str | None:
    parts = first_record(content)
    if not parts or not all(map(is_number, parts[1:])):
        return None
    shares = all(abs(float(part.replace(",", "."))) < _LARGEST_SHARE for part in parts[1:])
    return "yolo" if shares or len(parts) <= 6 else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    names = _class_names(reading)
    if not names:
        log.warning("%s does not name its classes, so their numbers are used; add classes.txt.", reading.folder.root)
    reading.classes += names.values()
    has_keypoints = bool(reading.config and "kpt_shape" in reading.config.content)
    for path in paths:
        if not (image := reading.find_image(path)):
            reading.skipped.add("label files without an image", path)
            continue
        size, lines = reading.size_of(image), records(read_text(path), path, reading.skipped)
        objects = [_parse(parts[:5] if has_keypoints else parts, place, names, size) for place, parts in lines]
        yield reading.scene(path, objects)


def _class_names(reading: Reading) -> dict[int, str]:
    if reading.config and reading.config.names:
        return reading.config.names
    for path in files(reading.folder.root, ".json"):
        if path.name == "notes.json" and (categories := read_json(path, _Notes, "Label Studio JSON").categories):
            return {category.id: category.name for category in categories}
    # In other formats, a labels.txt may be anything.
    others = (read_class_list(path) for path in files(reading.folder.root, ".txt") if path.name == "labels.txt")
    return dict(enumerate(reading.listed_classes or next(others, [])))


def _parse(parts: list[str], place: str, names: dict[int, str], size: Size) -> LabelledObject:
    if len(parts) < 5 or len(parts) % 2 == 0:
        raise LabelError(
            f"{place} has {len(parts)} values, so one is missing, or the last is a score or an angle of unknown kind; "
            "write `class cx cy w h` or `class x1 y1 x2 y2 ...`."
        )
    with parsing(place):
        shares = list(map(float, parts[1:]))
        name = parts[0]
        if is_number(name):
            if not (number := float(name)).is_integer() or number < 0 or (names and number not in names):
                raise LabelError(
                    f"{place} has class {name}, which has no name; add it to the YAML file or classes.txt."
                )
            name = class_name(names[int(number)] if names else int(number))
    if not all(abs(share) < _LARGEST_SHARE for share in shares):
        raise LabelError(f"{place} has values that are not shares of the image, from 0 to 1; correct the line.")
    pixels = [share * side for share, side in zip(shares, size * (len(shares) // 2), strict=True)]
    corners = box_corners(*pixels) if len(pixels) == 4 else pixels if len(pixels) == 8 else outline_corners(pixels)
    return LabelledObject(corners, name, 0, place)


FORMAT = LabelFormat("YOLO", ".txt", recognise, read, unlabelled_is_empty=True)
