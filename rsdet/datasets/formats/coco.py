"""COCO's JSON: polygons, run-length masks, upright boxes, and the turned boxes of CVAT, Detectron2 and others."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from rsdet.datasets.formats.reading import LabelFormat, Reading, ReadScene, class_name, parsing
from rsdet.datasets.formats.shapes import box_corners, edge_corners, mask_corners, outline_corners
from rsdet.datasets.labelled import LabelledObject
from rsdet.errors import LabelError
from rsdet.support.text import is_yes, read_json

log = logging.getLogger(__name__)

_OTHER_TASKS = re.compile(r"(person_keypoints|captions|stuff|panoptic|image_info|labels)_")
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")  # Detectron2's, by number

type _Id = int | float | str
type _Numbers = list[list[Any] | float] | None


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: _Id
    supercategory: Any = None


class _Mask(msgspec.Struct):
    size: tuple[int, int] = (0, 0)
    counts: list[int] | str = ""


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: list[float] | None = None
    bbox_mode: int | str | None = None
    segmentation: list[list[Any] | float] | _Mask | Literal[""] | None = None
    iscrowd: Any = 0
    ignore: Any = 0
    difficult: Any = 0
    attributes: Any = None  # CVAT's
    rotation: float | None = None
    angle: float | None = None
    theta: float | None = None
    # Converters' names for a turned box of five numbers, or for corners, beside an upright `bbox`.
    rbox: _Numbers = None
    rbbox: _Numbers = None
    rotated_bbox: _Numbers = None
    obb: _Numbers = None
    poly: _Numbers = None
    polygon: _Numbers = None

    def __post_init__(self) -> None:
        if isinstance(self.attributes, dict):
            self.rotation = float(self.attributes.get("rotation") or self.rotation or 0)
            self.angle = self.angle or float(self.attributes.get("angle") or 0)
            self.difficult = self.difficult or self.attributes.get("difficult")
        if better := self.rbox or self.rbbox or self.rotated_bbox or self.obb or self.poly or self.polygon:
            if np.size(better) == 5:
                self.bbox, self.bbox_mode = np.ravel(better).astype(float).tolist(), None
            else:
                self.segmentation = better

    @property
    def mask(self) -> _Mask | None:
        return self.segmentation if isinstance(self.segmentation, _Mask) and self.segmentation.counts else None

    @property
    def outline(self) -> list[Any]:
        """Some converters add the box as a polygon, without its angle. That is no outline."""
        if not isinstance(rings := self.segmentation, list) or not rings:
            return []
        rings = rings if isinstance(rings[0], list) and np.shape(rings[0]) != (2,) else [rings]
        points = [value for ring in rings if np.size(ring) >= 6 for value in ring]  # type: ignore[union-attr]
        return [] if (self.rotation or self.stated_angle) and len(set(np.ravel(points))) <= 4 else points

    @property
    def stated_angle(self) -> float | None:
        return self.bbox[4] if self.bbox and len(self.bbox) == 5 else self.angle or self.theta or None

    @property
    def open_angle(self) -> float | None:
        """An angle that is needed, and whose convention the file does not state."""
        is_settled = self.stated_angle is None or self.bbox_mode is not None or self.mask or self.outline
        return None if is_settled else self.stated_angle


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def recognise(content: bytes) -> str | None:
    marked = b'"images"' in content and (b'"categories"' in content or b'"category_id"' in content)
    return "coco" if marked and not content[:100].lstrip().startswith(b"[") else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    for path in [path for path in paths if not _OTHER_TASKS.match(path.name)] or paths:
        content = read_json(path, _Coco, "COCO")
        with parsing(path):
            names = {_key(category.id): class_name(category.name) for category in content.categories}
        images = {_key(image.id): image for image in content.images}
        if len(images) < len(content.images):
            raise LabelError(f"{path} has two images that share an id; correct it, or export it again.")
        # Roboflow lists the project itself, as the parent of its classes.
        parents = {
            str(category.supercategory) for category in content.categories if category.supercategory != category.name
        }
        used = {_key(category) for category in {annotation.category_id for annotation in content.annotations}}
        reading.classes += [name for key, name in names.items() if key in used or name not in parents]
        turn = _convention(path, content.annotations, images, reading)
        # CVAT calls every mask a crowd, and so do tools whose objects are all masks.
        no_crowds = path.stem == "instances_default" or all(annotation.mask for annotation in content.annotations)
        objects: dict[str, list[LabelledObject]] = {key: [] for key in images}
        for number, annotation in enumerate(content.annotations, 1):
            with parsing(place := f"{path} annotation {number}"):
                is_brush = annotation.mask and (no_crowds or "occluded" in (annotation.attributes or ()))
                difficult = any(
                    map(is_yes, (annotation.difficult, annotation.ignore, not is_brush and annotation.iscrowd))
                )
                corners = _corners(annotation, images[key := _key(annotation.image_id)], *turn)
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


def _corners(annotation: _Annotation, image: _Image, to_radians: float, from_corner: bool) -> list[float]:
    if annotation.mask:
        return _mask_corners(annotation.mask, image)
    if outline := annotation.outline:
        return outline_corners(outline)
    box, mode = annotation.bbox or [], str(annotation.bbox_mode).rpartition(".")[2].upper()
    mode = _BOX_MODES[int(mode)] if mode.isdecimal() else mode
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
    return edge_corners(edges[0], edges[1], edges[2], edges[3], math.radians(annotation.rotation or 0))


def _mask_corners(mask: _Mask, image: _Image) -> list[float]:
    height, width = mask.size
    if image.width and image.height and (width, height) != (image.width, image.height):
        raise ValueError(f"its mask is {width} x {height} pixels, and its image {image.width:g} x {image.height:g}")
    runs = np.array(mask.counts, np.int64) if isinstance(mask.counts, list) else _runs(mask.counts)
    return mask_corners(runs, width, height, by_column=True)


def _runs(text: str) -> np.ndarray:
    """Each number is in groups of five bits, and from the fourth on is added to the last but one.

    pycocotools gives only the whole image's pixels, which in a large scene takes 100 times as long.
    """
    groups = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    if groups.min() < 0 or groups.max() > 63 or groups[-1] > 31:
        raise ValueError("a mask's `counts` are not run lengths")
    is_last = groups < 32
    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    shifts = 5 * (np.arange(len(groups)) - starts[is_last.cumsum() - is_last])
    runs = np.add.reduceat((groups % 32 - 32 * (is_last & (groups > 15))) << shifts, starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


FORMAT = LabelFormat("COCO", ".json", recognise, read, per_image=False)
