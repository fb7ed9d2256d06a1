"""From the shapes that labelling tools draw to four corners, as x1 y1 ... x4 y4."""

import cmath
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from rsdet.datasets.labelled import MAX_COORDINATE, LabelledObject, axis_aligned

MAX_MASK_PIXELS = 1 << 31


class Shape(NamedTuple):
    """An object, or one of several shapes that were grouped as one object."""

    labelled: LabelledObject
    group: Hashable = None
    outline: ArrayLike | None = None  # the points that its rectangle was fitted to


def box_corners(cx: float, cy: float, width: float, height: float, angle_rad: float = 0) -> list[float]:
    """The angle is clockwise on screen."""
    turn, centre = cmath.rect(0.5, angle_rad), complex(cx, cy)
    points = [centre + complex(x * width, y * height) * turn for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [value for point in points for value in (point.real, point.imag)]


def edge_corners(left: float, top: float, right: float, bottom: float, angle_rad: float = 0) -> list[float]:
    """A box by its edges, then turned about its centre."""
    return box_corners((left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle_rad)


def outline_corners(points: ArrayLike, margin_px: float = 0) -> list[float]:
    """The smallest rectangle round some points."""
    cloud = np.asarray(points, float).reshape(-1, 2)
    if not len(cloud) or not np.abs(cloud).max() < MAX_COORDINATE:
        raise ValueError("an outline is not in pixels")
    origin = cloud[0]  # OpenCV works in single precision
    (x, y), (width, height), degrees = cv2.minAreaRect((cloud - origin).astype(np.float32))
    x, y = x + float(origin[0]), y + float(origin[1])
    return box_corners(x, y, width + 2 * margin_px, height + 2 * margin_px, degrees * cmath.pi / 180)


def mask_corners(mask: NDArray[np.uint8], left: float = 0, top: float = 0) -> list[float]:
    """The smallest rectangle round a mask. An empty mask gives one without area."""
    if (pixels := cv2.findNonZero(np.ascontiguousarray(mask))) is None:
        return [left, top] * 4
    hull = cv2.convexHull(pixels)
    # Pixels' centres reach a slanting edge, but stop half a pixel short of an upright one. The area tells which.
    margin = np.clip((len(pixels) - cv2.contourArea(hull)) / max(cv2.arcLength(hull, closed=True), 1), 0, 0.5)
    return outline_corners(hull.reshape(-1, 2) + np.array([left, top]) + 0.5, float(margin))


def objects_of(shapes: Sequence[Shape]) -> list[LabelledObject]:
    """In a group, outlines are parts of one object, and a box round a better shape of the object is left out."""
    groups: dict[Hashable, list[Shape]] = defaultdict(list)
    for number, shape in enumerate(shapes):
        groups[number if shape.group is None else (shape.group, shape.labelled.name)].append(shape)
    return [labelled for group in groups.values() for labelled in _group_objects(group)]


def _group_objects(group: list[Shape]) -> list[LabelledObject]:
    if len(group) == 1:
        return [group[0].labelled]
    boxes = [shape.labelled for shape in group if shape.outline is None]
    if parts := [shape for shape in group if shape.outline is not None]:
        points = np.concatenate([np.reshape(part.outline, (-1, 2)) for part in parts])  # type: ignore[arg-type]
        better = [parts[0].labelled._replace(corners=outline_corners(points))]
    else:
        upright = axis_aligned(np.reshape([box.corners for box in boxes], (-1, 4, 2)))
        better = [box for box, is_upright in zip(boxes, upright, strict=True) if not is_upright]
        boxes = [box for box, is_upright in zip(boxes, upright, strict=True) if is_upright]
    centres = np.reshape([labelled.corners for labelled in better], (-1, 4, 2)).mean(1)

    def is_repeat(box: LabelledObject) -> bool:
        corners = np.reshape(box.corners, (4, 2))
        return bool((np.abs(centres - corners.mean(0)) < np.ptp(corners, axis=0) / 4).all(1).any())

    return better + [box for box in boxes if not is_repeat(box)]
