"""The layouts with one XML file for each image: HRSC2016, FAIR1M, DIOR-R and roLabelImg."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from rsdet.datasets.formats.folders import files, images_by_name, read_pairs, split_name, subfolders
from rsdet.datasets.labelled import LabelledObject, LabelledScene, Skipped
from rsdet.errors import LabelError
from rsdet.support.text import read_bytes, read_names

# By the last two digits of Class_ID.
_HRSC_CLASSES = {
    1: "ship", 2: "aircraft carrier", 3: "warcraft", 4: "merchant ship", 5: "Nimitz", 6: "Enterprise",
    7: "Arleigh Burke", 8: "WhidbeyIsland", 9: "Perry", 10: "Sanantonio", 11: "Ticonderoga", 12: "Kitty Hawk",
    13: "Kuznetsov", 14: "Abukuma", 15: "Austen", 16: "Tarawa", 17: "Blue Ridge", 18: "Container", 19: "OXo|--)",
    20: "Car carrier([]==[])", 22: "Hovercraft", 24: "yacht", 25: "CntShip(_|.--.--|_]=", 26: "Cruise",
    27: "submarine", 28: "lute", 29: "Medical", 30: "Car carrier(======|", 31: "Ford-class", 32: "Midway-class",
    33: "Invincible-class",
}  # fmt: skip
_DIOR_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
_MARKS = {b"hrsc_image": "hrsc2016", b"possibleresult": "fair1m", b"x_left_top": "dior-r", b"<cx>": "rolabelimg"}


def label_files(folder: Path) -> list[Path]:
    """XML files in or near a folder, but not DIOR's upright boxes or GDAL's sidecars."""
    parents = [folder, *subfolders(folder, r"fulldataset|part\d+")]
    inner = [path for parent in parents for path in subfolders(parent, "annotations?|labelxml|labels|xmls?")]
    found = [path for parent in inner for path in files(parent, ".xml", deep=True)] or files(folder, ".xml")
    return [path for path in found if "horizontal" not in path.parent.name.lower() and not path.stem.endswith(".aux")]


def recognise(folder: Path) -> str | None:
    upright = False
    for path in label_files(folder):
        content = read_bytes(path).lower().replace(b"\0", b"")
        for mark, layout in _MARKS.items():
            if mark in content:
                return layout
        upright |= b"<annotation" in content
    return "rolabelimg" if upright else None


def splits(folder: Path) -> dict[str, Path]:
    """The lists in ImageSets."""
    lists = [path for sets in subfolders(folder, "imagesets") for path in files(sets, ".txt", deep=True)]
    return {split_name(path.stem): path for path in lists}


def read(folder: Path, layout: str, split: str | None, skipped: Skipped) -> tuple[list[LabelledScene], list[str]]:
    def read_scene(path: Path, image: Path | None) -> LabelledScene:
        root = _parse_file(path)
        objects = []
        for number, element in enumerate([*root.iter("object"), *root.iter("hrsc_object")], 1):
            place = f"{path} object {number}"
            try:
                objects.append(_parse_object(element, place, fine_ships=layout == "hrsc2016-fine"))
            except (ValueError, KeyError, OverflowError) as error:
                raise LabelError(f"{place} has a missing or wrong value ({error}); correct or delete it.") from error
        return LabelledScene.of((image or path).stem, image, objects)

    labels = label_files(folder)
    parents = [folder, *subfolders(folder, r"fulldataset|part\d+")]
    inner = [path for parent in parents for path in subfolders(parent, r"(all|jpeg)?images?(-.*)?|imgs?")]
    images = images_by_name(inner or [folder], deep=bool(inner))
    # One copy of FAIR1M calls the image of 7.xml t_7 or v_7.
    images = {re.sub("^[tv]_", "", key) if layout == "fair1m" else key: image for key, image in images.items()}
    if listing := splits(folder).get(split or ""):
        wanted = {name.casefold() for name in read_names(listing)}
        labels = [path for path in labels if path.stem.casefold() in wanted]
        images = {key: image for key, image in images.items() if key in wanted}
        absent = wanted - images.keys() - {path.stem.casefold() for path in labels}
        skipped.add(f"names in {listing} without files", *sorted(absent))
    return read_pairs(labels, images, read_scene, skipped), []


def box_corners(cx: float, cy: float, width: float, height: float, angle_rad: float) -> list[float]:
    """x1 y1 ... x4 y4 of a box whose angle is clockwise on screen."""
    turn = complex(math.cos(angle_rad), math.sin(angle_rad))
    points = [
        complex(cx, cy) + complex(x * width, y * height) / 2 * turn for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))
    ]
    return [value for point in points for value in (point.real, point.imag)]


def _parse_file(path: Path) -> Element:
    try:
        root = ElementTree.fromstring(read_bytes(path).strip(b" \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise LabelError(f"{path} is not well-formed XML ({error}); correct it, or save it as UTF-8.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _parse_object(element: Element, place: str, *, fine_ships: bool) -> LabelledObject:
    values = {inner.tag: text for inner in reversed(list(element.iter())) if (text := (inner.text or "").strip())}

    def numbers(*tags: str) -> list[float]:
        return [float(values[tag].replace(",", ".")) for tag in tags]

    if element.tag == "hrsc_object":
        name = _HRSC_CLASSES[int(values["class_id"]) % 100] if fine_ships else "ship"
        return LabelledObject(
            box_corners(*numbers("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")), name, 0, place
        )
    if "point" in values:
        corners = [float(value) for point in element.iter("point") for value in (point.text or "").split(",")]
        if len(corners) not in (8, 10):
            raise ValueError("four points of x,y are needed")
    elif "cx" in values:
        corners = box_corners(*numbers("cx", "cy", "w", "h", "angle"))
    elif "xmin" in values and "x_left_top" not in values:  # roLabelImg draws upright boxes too
        corners = numbers("xmin", "ymin", "xmax", "ymin", "xmax", "ymax", "xmin", "ymax")
    else:
        corners = numbers(*_DIOR_CORNERS)
    return LabelledObject(corners[:8], values["name"], int(values.get("difficult", "").lower() in ("1", "true")), place)
