"""One XML file for each image: Pascal VOC, and its oriented dialects, such as roLabelImg, HRSC2016 and FAIR1M.

Each dialect has tags of its own. They are told by their form: two tags that differ only in x and y are a point.
"""

import functools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from rsdet.datasets.formats.reading import LabelFormat, Reading, ReadScene, class_name, parsing, read_xml
from rsdet.datasets.formats.shapes import box_corners, edge_corners, outline_corners
from rsdet.datasets.labelled import LabelledObject
from rsdet.errors import LabelError
from rsdet.support.text import is_yes

log = logging.getLogger(__name__)

# By the last two digits of Class_ID.
_HRSC_CLASSES = {
    1: "ship", 2: "aircraft carrier", 3: "warcraft", 4: "merchant ship", 5: "Nimitz", 6: "Enterprise",
    7: "Arleigh Burke", 8: "WhidbeyIsland", 9: "Perry", 10: "Sanantonio", 11: "Ticonderoga", 12: "Kitty Hawk",
    13: "Kuznetsov", 14: "Abukuma", 15: "Austen", 16: "Tarawa", 17: "Blue Ridge", 18: "Container", 19: "OXo|--)",
    20: "Car carrier([]==[])", 22: "Hovercraft", 24: "yacht", 25: "CntShip(_|.--.--|_]=", 26: "Cruise",
    27: "submarine", 28: "lute", 29: "Medical", 30: "Car carrier(======|", 31: "Ford-class", 32: "Midway-class",
    33: "Invincible-class",
}  # fmt: skip
_MARKS = {
    b"hrsc_image": "hrsc2016", b"possibleresult": "fair1m", b"x_left_top": "dior-r", b"<robndbox": "rolabelimg",
    b"<annotation": "voc",
}  # fmt: skip
_MEANINGS = {
    "min": r"(.*_)?(x_?min|min_?x)",
    "max": r"(.*_)?(x_?max|max_?x)",
    "centre": r"(.*_|r)?(x_?(c|ctr|cent(er|re)|mid)|(c|ctr|cent(er|re)|mid)_?x)",
    "head": r".*head.*",
    "width": r"(.*_|r)?w|.*width",
    "height": r"(.*_|r)?h|.*height",
    "length": r"(.*_)?(l|len)|.*length",
    "angle": r"((.*_)?(a|r|ang|rot|rotate|rotation|orientation|theta|degrees?|radians?)|.*angle)(_?deg.*|_?rad.*)?",
    "points": r"(p|pts?|points?|corners?|vertex)[-_]?\d*|vertices|poly(gon)?|segm(entation)?|quad|obb|.*box"
    r"|(_?(top|bottom|upper|lower|left|right)){2}|[tb][lr]|[lr][tb]",
}
_NUMBER = re.compile(r"-?\d*\.?\d+(?:e[-+]?\d+)?")
_IN_RADIANS = ("robndbox/angle", "hrsc_object/mbox_ang", "rotated_box/rot")
_FULL_TURN = 2 * math.pi + 0.01


class _Turned(NamedTuple):
    """A box whose angle's unit may depend on the other boxes."""

    box: tuple[float, float, float, float]  # x, y, width and height
    angle: float
    tag: str  # with its parent's
    is_centred: bool  # as far as its tags say


class _Object(NamedTuple):
    shape: list[float] | _Turned
    name: str
    difficult: int
    place: str


def recognise(content: bytes) -> str | None:
    content = content.lower()
    return next((layout for mark, layout in _MARKS.items() if mark in content), None)


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    oriented = [path for path in paths if "horizontal" not in path.parent.name.lower()]  # DIOR has both
    parsed = [(path, *_parse_file(path, reading)) for path in oriented or paths]
    turned = [item for _, objects, _, _ in parsed for item in objects if isinstance(item.shape, _Turned)]
    units = {tag: _unit(tag, turned, reading) for tag in {item.shape.tag for item in turned}}  # type: ignore[union-attr]

    def corners(shape: list[float] | _Turned) -> list[float]:
        if not isinstance(shape, _Turned):
            return shape
        x, y, width, height = shape.box
        shift = 0.5 if "corner" in reading.conventions and not shape.is_centred else 0
        return box_corners(x + shift * width, y + shift * height, width, height, shape.angle * units[shape.tag])

    for path, objects, reference, size in parsed:
        labelled = [LabelledObject(corners(item.shape), item.name, item.difficult, item.place) for item in objects]
        yield reading.scene(path, labelled, reference, size)


def _parse_file(path: Path, reading: Reading) -> tuple[list[_Object], str | None, tuple[float, float] | None]:
    root, objects = read_xml(path), []
    elements = [*root.iter("object"), *root.iter("hrsc_object")]
    if not elements and root.tag not in ("annotation", "hrsc_image"):
        raise LabelError(f"{path} holds <{root.tag}>, not a VOC <annotation>; correct it, or move it away.")
    for number, element in enumerate(elements, 1):
        with parsing(place := f"{path} object {number}"):
            if not is_yes(element.findtext("deleted")):
                objects.append(_parse_object(element, place, reading))
    if reading.layout not in ("voc", "rolabelimg"):  # the benchmarks' own sizes and file names are often wrong
        return objects, None, None
    with parsing(f"{path} size"):
        width, height = (_number((root.findtext(f"size/{side}") or "").strip() or "0") for side in ("width", "height"))
    return objects, reading.stated_image(path, root.findtext("filename")), (width, height)


def _parse_object(element: Element, place: str, reading: Reading) -> _Object:
    attributes: dict[str, str | None] = {}
    for inner in [inner for inner in element if inner.tag in ("attributes", "part", "parts")]:
        element.remove(inner)  # these have names and boxes of their own
        attributes |= {(item.findtext("name") or "").lower(): item.findtext("value") for item in inner}
        attributes |= dict(re.findall(r"(\w+)=([^,\s]+)", inner.text or ""))  # in CVAT's LabelMe XML
    if element.tag == "hrsc_object":
        fine = reading.layout == "hrsc2016-fine"
        name, difficult = _HRSC_CLASSES[int(element.findtext("class_id", "")) % 100] if fine else "ship", False
    else:
        name = class_name(element.findtext("name") or element.findtext(".//name"))
        difficult = is_yes(element.findtext("difficult")) or is_yes(attributes.get("difficult"))
    rotation_rad = math.radians(_number(attributes.get("rotation") or "0"))  # CVAT's
    return _Object(_shape(element, rotation_rad), name, difficult, place)


def _shape(element: Element, rotation_rad: float) -> list[float] | _Turned:
    """The best that an object has: an outline, else a turned box, else an upright box."""
    points: dict[str, list[list[float]]] = {}  # by meaning, or for corners by the tag that holds them
    values: dict[str, float] = {}
    angle_tag = ""
    for parent in element.iter():
        leaves = [(leaf.tag, text) for leaf in parent if not len(leaf) and (text := (leaf.text or "").strip())]
        leaves += [(name.lower(), text) for name, text in parent.attrib.items()]
        ys = {tag: iter([text for other, text in leaves if other == tag]) for tag, _ in leaves if "y" in tag}
        holder = parent.tag
        if {tag for tag, _ in leaves} == {"x", "y"}:  # the parent is one point, and its tag says which
            holder = _meaning(f"{parent.tag}_x") or "point"
        for tag, text in leaves:
            meaning = _meaning(tag)
            if y_tag := next((y_tag for y_tag in _y_tags(tag) if y_tag in ys), None):
                point = [_number(text), _number(next(ys[y_tag], ""))]
                points.setdefault(meaning or holder, []).append(point)
            elif meaning == "points" and len(numbers := list(map(float, _NUMBER.findall(text)))) > 1:
                if len(numbers) % 2 or (len(numbers) == 4 and "box" in tag):
                    raise ValueError(f"nothing says what the {len(numbers)} numbers in <{tag}> are")
                points.setdefault("point", []).extend(map(list, batched(numbers, 2, strict=True)))
            elif meaning in ("width", "height", "length", "angle") and _NUMBER.search(text):
                values[meaning] = _number(text)
                angle_tag = f"{parent.tag}/{tag}" if meaning == "angle" else angle_tag
    if "length" in values and "height" not in values and "width" in values:  # the angle is the length's
        values["width"], values["height"] = values["length"], values["width"]
    low, high, centre, _ = (points.pop(key, [None])[0] for key in ("min", "max", "centre", "head"))
    corners = max(points.values(), key=len, default=[])
    corners = corners[:-1] if len(corners) > 4 and corners[0] == corners[-1] else corners
    if len(corners) > 2:
        flat = [value for corner in corners for value in corner]
        if len(corners) == 3 and (
            centre or any(re.search("[xy].*(4|left|right)", leaf.tag) for leaf in element.iter())
        ):
            raise ValueError("one of its four corners is missing")
        if rotation_rad and len(corners) == 4 and len(set(flat)) <= 4:
            return edge_corners(min(flat[::2]), min(flat[1::2]), max(flat[::2]), max(flat[1::2]), rotation_rad)
        return flat if len(corners) == 4 else outline_corners(flat)
    if (start := centre or (corners[0] if len(corners) == 1 else None)) and {"width", "height"} <= values.keys():
        box = (start[0], start[1], values["width"], values["height"])
        return _Turned(box, values["angle"], angle_tag, centre is not None)
    edges = [*low, *high] if low and high else [value for corner in corners for value in corner]
    if len(edges) != 4 or centre or (low and corners):
        raise ValueError("it has no whole box or outline")
    left, top, right, bottom = edges
    if values.get("angle"):
        box = ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
        return _Turned(box, values["angle"], angle_tag, is_centred=True)
    return edge_corners(left, top, right, bottom, rotation_rad)


def _unit(tag: str, turned: list[_Object], reading: Reading) -> float:
    """Clockwise radians to one unit of the angles under a tag."""
    boxes = [(item.shape, item.place) for item in turned if isinstance(item.shape, _Turned) and item.shape.tag == tag]
    largest, place = max(boxes, key=lambda pair: abs(pair[0].angle))
    if not math.isfinite(largest.angle):
        raise LabelError(f"{place} has an angle that is not a number; correct or delete it.")
    if not largest.is_centred and not reading.conventions & {"centre", "corner"}:
        raise reading.doubt(place, "has an x and a y that could be its centre or its corner", "centre", "corner")
    if reading.conventions & {"degrees", "radians"} or not largest.angle:
        return reading.clockwise_radians("radians")
    past_a_turn = abs(largest.angle) > _FULL_TURN
    unit = "degrees" if past_a_turn or "deg" in tag else "radians"
    whole = all(box.angle.is_integer() for box, _ in boxes) and not re.search("deg|rad", tag)
    if past_a_turn if tag in _IN_RADIANS else whole and not past_a_turn:
        raise reading.doubt(
            place, f"has the angle {largest.angle:g}, which could be in either unit", "degrees", "radians"
        )
    if tag not in _IN_RADIANS and not reading.conventions & {"clockwise", "anticlockwise"}:
        log.warning(
            "The angles in <%s> of %s are read as clockwise %s. If `rsdet split --preview` shows the boxes mirrored, "
            "give --dataset voc,anticlockwise.",
            tag.rpartition("/")[2],
            reading.folder.root,
            unit,
        )
    return reading.clockwise_radians(unit)


@functools.lru_cache(1024)
def _meaning(tag: str) -> str | None:
    return next((meaning for meaning, pattern in _MEANINGS.items() if re.fullmatch(pattern, tag)), None)


@functools.lru_cache(1024)
def _y_tags(tag: str) -> list[str]:
    return [f"{tag[:at]}y{tag[at + 1 :]}" for at, letter in enumerate(tag) if letter == "x"]


def _number(text: str) -> float:
    return float(text.replace(",", "."))


FORMAT = LabelFormat("VOC XML", ".xml", recognise, read)
