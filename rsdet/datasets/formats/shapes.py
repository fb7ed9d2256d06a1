"""From the shapes that labelling tools draw to four corners, as x1 y1 ... x4 y4."""

import cmath
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from rsdet.datasets.labelled import MAX_COORDINATE, LabelledObject, axis_aligned

_MAX_MASK_PIXELS = 1 << 40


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


def mask_corners(
    runs: Sequence[int] | np.ndarray,
    width: int,
    height: int,
    left: float = 0,
    top: float = 0,
    *,
    by_column: bool = False,
) -> list[float]:
    """The smallest rectangle round a mask, whose runs are background and object in turn. An empty one has no area."""
    edges, line = np.cumsum(runs), height if by_column else width
    if np.min(runs) < 0 or edges[-1] > width * height or width * height > _MAX_MASK_PIXELS:
        raise ValueError("a mask's runs do not add up to its size")
    spans = edges[: len(edges) // 2 * 2].reshape(-1, 2) - (0, 1)  # each run's first and last pixel
    if not len(spans := spans[spans[:, 0] <= spans[:, 1]]):
        return [left, top] * 4
    ends, wraps = spans.ravel(), spans // line + (1, 0)
    if (wraps[:, 0] <= wraps[:, 1]).any():  # a run that goes on in the next line also reaches both borders
        ends = np.append(ends, np.clip(np.hstack([wraps * line - 1, wraps * line]), spans[:, :1], spans[:, 1:]))
    hull = cv2.convexHull(np.column_stack(np.divmod(ends, line)[:: 1 if by_column else -1]).astype(np.int32))
    # Pixels' centres reach a slanting edge, but stop half a pixel short of an upright one. The area tells which.
    spare = np.diff(spans).sum() + len(spans) - cv2.contourArea(hull)
    margin = min(max(float(spare) / max(cv2.arcLength(hull, closed=True), 1), 0), 0.5)
    return outline_corners(hull.reshape(-1, 2) + np.array([left, top]) + 0.5, margin)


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
