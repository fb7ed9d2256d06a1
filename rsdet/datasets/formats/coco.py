"""COCO's JSON: polygons, run-length masks, upright boxes, and the turned boxes of CVAT, Detectron2 and others."""

import logging
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rsdet.datasets.formats.reading import LabelFormat, Reading, ReadScene, class_name, parsing
from rsdet.datasets.formats.shapes import MAX_MASK_PIXELS, box_corners, edge_corners, mask_corners, outline_corners
from rsdet.datasets.labelled import LabelledObject
from rsdet.errors import LabelError
from rsdet.support.text import is_yes, read_json

log = logging.getLogger(__name__)

_OTHER_TASKS = re.compile(r"(person_keypoints|captions|stuff|panoptic|image_info|labels)_")
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")  # Detectron2's, by number

type _Id = int | float | str


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: _Id


class _Mask(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: list[float] | None = None
    bbox_mode: int | str | None = None
    segmentation: list[list[Any] | float] | _Mask | None = None
    iscrowd: Any = 0
    attributes: Any = None  # CVAT's
    rotation: float | None = None
    angle: float | None = None
    theta: float | None = None

    @property
    def polygon(self) -> list[Any]:
        if not isinstance(rings := self.segmentation, list) or not rings:
            return []
        rings = rings if isinstance(rings[0], list) else [rings]
        return [value for ring in rings if np.size(ring) >= 6 for value in ring]  # type: ignore[union-attr]

    @property
    def open_angle(self) -> float | None:
        """An angle whose convention the file does not state."""
        if self.bbox_mode is not None or isinstance(self.segmentation, _Mask):
            return None
        angle = self.bbox[4] if self.bbox and len(self.bbox) == 5 else self.angle or self.theta or None
        return None if angle is None or self.polygon else angle


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def recognise(content: bytes) -> str | None:
    return "coco" if b'"images"' in content and (b'"categories"' in content or b'"category_id"' in content) else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    for path in [path for path in paths if not _OTHER_TASKS.match(path.name)] or paths:
        content = read_json(path, _Coco, "COCO")
        with parsing(path):
            names = {_key(category.id): class_name(category.name) for category in content.categories}
        images = {_key(image.id): image for image in content.images}
        if len(images) < len(content.images):
            raise LabelError(f"{path} has two images that share an id; correct it, or export it again.")
        reading.classes += names.values()
        turn = _convention(path, content.annotations, images, reading)
        # CVAT calls every mask a crowd, and so do tools whose objects are all masks.
        no_crowds = path.stem == "instances_default" or all(
            isinstance(annotation.segmentation, _Mask) for annotation in content.annotations
        )
        objects: dict[str, list[LabelledObject]] = {key: [] for key in images}
        for number, annotation in enumerate(content.annotations, 1):
            with parsing(place := f"{path} annotation {number}"):
                attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
                is_brush = isinstance(annotation.segmentation, _Mask) and (no_crowds or "occluded" in attributes)
                difficult = is_yes(attributes.get("difficult")) or (is_yes(annotation.iscrowd) and not is_brush)
                corners = _corners(annotation, attributes, images[key := _key(annotation.image_id)], *turn)
                objects[key].append(LabelledObject(corners, names[_key(annotation.category_id)], difficult, place))
        for key, image in images.items():
            yield reading.scene(path, objects.pop(key), image.file_name, (image.width or 0, image.height or 0))


def _key(value: _Id) -> str:
    return str(value).strip().removesuffix(".0")


def _convention(
    path: Path, annotations: list[_Annotation], images: dict[str, _Image], reading: Reading
) -> tuple[float, bool]:
    """For boxes of five numbers: clockwise radians to a unit of angle, and whether they start from a corner."""
    turned = [(annotation, angle) for annotation in annotations if (angle := annotation.open_angle) is not None]
    unit = "degrees" if any(abs(angle) > 2 * math.pi for _, angle in turned) else "radians"
    to_radians = reading.clockwise_radians(unit)
    if turned and not reading.conventions & {"centre", "corner"}:
        # Degrees go with centres. Radians are as often ODTK's, from a corner, so the image's edges must rule that out.
        from_centre, from_corner = (_overhang(turned, images, to_radians, shift) for shift in (0, 0.5))
        five = all(len(annotation.bbox or ()) == 5 for annotation, _ in turned)
        if not five or (from_centre > from_corner if unit == "degrees" else from_centre >= from_corner / 2):
            doubt = "has boxes with an angle, whose x and y could be the centre or the top left corner"
            raise reading.doubt(path, doubt, "centre", "corner")
    if turned and not reading.conventions & {"clockwise", "anticlockwise"}:
        log.warning(
            "%s does not state its angles, which are read as clockwise %s. If `rsdet split --preview` shows the boxes "
            "mirrored, add anticlockwise to --dataset, as in coco,anticlockwise.",
            path,
            "radians" if to_radians == 1 else "degrees",
        )
    return to_radians, "corner" in reading.conventions


def _overhang(turned: list[tuple[_Annotation, float]], images: dict[str, _Image], unit: float, shift: float) -> float:
    """How far the boxes stick out of their images, if each centre is `shift` of its size from x and y."""
    total = 0.0
    for annotation, angle in turned:
        if (image := images.get(_key(annotation.image_id))) and len(box := annotation.bbox or []) >= 4:
            x, y, width, height = box[:4]
            cos, sin = abs(math.cos(angle * unit)), abs(math.sin(angle * unit))
            for centre, reach, side in (
                (x + shift * width, (width * cos + height * sin) / 2, image.width),
                (y + shift * height, (width * sin + height * cos) / 2, image.height),
            ):
                total += max(reach - centre, centre + reach - side, 0) if side else 0
    return total


def _corners(
    annotation: _Annotation, attributes: dict[str, Any], image: _Image, to_radians: float, from_corner: bool
) -> list[float]:
    if isinstance(annotation.segmentation, _Mask):
        return _mask_corners(annotation.segmentation, image)
    box, mode = annotation.bbox or [], str(annotation.bbox_mode).rpartition(".")[2].upper()
    mode = _BOX_MODES[int(mode)] if mode.isdecimal() else mode
    rotation = math.radians(float(attributes.get("rotation") or annotation.rotation or 0))
    # Some converters add the box as a polygon, without its rotation.
    if (polygon := annotation.polygon) and not (rotation and len(set(np.ravel(polygon))) <= 4):
        return outline_corners(polygon)
    if len(box) == 8:
        return box
    if len(box) not in (4, 5) or (mode != "NONE" and (mode not in _BOX_MODES or len(box) != 4 + (mode == "XYWHA_ABS"))):
        raise ValueError("its `bbox` is not four or five numbers of a known `bbox_mode`")
    x, y, width, height = box[:4]
    if mode == "XYWHA_ABS":
        return box_corners(x, y, width, height, -math.radians(box[4]))
    if (angle := annotation.open_angle) is not None:
        return box_corners(x + from_corner * width / 2, y + from_corner * height / 2, width, height, angle * to_radians)
    edges = box if mode.startswith("XYXY") else [x, y, x + width, y + height]
    if mode.endswith("REL"):
        edges = [edge * side for edge, side in zip(edges, [image.width, image.height] * 2, strict=True)]  # type: ignore[operator]
    return edge_corners(edges[0], edges[1], edges[2], edges[3], rotation)


def _mask_corners(mask: _Mask, image: _Image) -> list[float]:
    from pycocotools import mask as rle  # most files have no masks

    height, width = mask.size
    if min(mask.size) < 1 or height * width > MAX_MASK_PIXELS:
        raise ValueError(f"a mask cannot be {width} x {height} pixels")
    if image.width and image.height and (width, height) != (image.width, image.height):
        raise ValueError(f"its mask is {width} x {height} pixels, and its image {image.width:g} x {image.height:g}")
    encoded = {"size": [height, width], "counts": mask.counts}
    if isinstance(mask.counts, list):
        if min(mask.counts) < 0 or sum(mask.counts) > height * width:
            raise ValueError("a mask's runs do not add up to its size")
        encoded = rle.frPyObjects(encoded, height, width)
    left, top, box_width, box_height = map(int, rle.toBbox(encoded))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of NumPy, within pycocotools
        pixels = rle.decode(encoded)
    return mask_corners(pixels[top : top + box_height + 1, left : left + box_width + 1], left, top)


FORMAT = LabelFormat("COCO", ".json", recognise, read, per_image=False)
