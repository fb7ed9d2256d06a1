"""The box convention, and conversions from it.

A *box* is (cx, cy, w, h, angle): pixels and radians, with y pointing down and (0, 0) at the outer
corner of the first pixel. The w side points along (cos angle, sin angle), so a positive angle looks
clockwise on screen. A *canonical* box has w >= h and an angle in [-pi/2, pi/2).

A *hull* is an upright box (x1, y1, x2, y2).
"""

import math

import torch
from torch import Tensor


def wrap_angle(angle_rad: Tensor) -> Tensor:
    """The same axis, in [-pi/2, pi/2)."""
    return (angle_rad + math.pi / 2) % math.pi - math.pi / 2


def canonical(boxes: Tensor) -> Tensor:
    cx, cy, w, h, angle = boxes.unbind(-1)
    angle = wrap_angle(torch.where(w > h, angle, angle + math.pi / 2))
    return torch.stack([cx, cy, torch.maximum(w, h), torch.minimum(w, h), angle], -1)


def corners(boxes: Tensor) -> Tensor:
    """(..., 5) boxes to (..., 4, 2) corners, clockwise on screen; the first edge is a w side."""
    cx, cy, w, h, angle = boxes[..., None].unbind(-2)
    along = w * boxes.new_tensor([-0.5, 0.5, 0.5, -0.5])
    across = h * boxes.new_tensor([-0.5, -0.5, 0.5, 0.5])
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cx + along * cos - across * sin, cy + along * sin + across * cos], -1)


def from_corners(rectangles: Tensor) -> Tensor:
    """(..., 4, 2) corners of rectangles, in either direction, to canonical boxes."""
    first, second = rectangles.diff(dim=-2)[..., :2, :].unbind(-2)
    shape = torch.stack([first.norm(dim=-1), second.norm(dim=-1), torch.atan2(first[..., 1], first[..., 0])], -1)
    return canonical(torch.cat([rectangles.mean(-2), shape], -1))


def hull_sizes(boxes: Tensor) -> Tensor:
    """Width and height of each box's hull."""
    w, h, angle = boxes[..., 2:].unbind(-1)
    cos, sin = angle.cos().abs(), angle.sin().abs()
    return torch.stack([w * cos + h * sin, w * sin + h * cos], -1)


def hulls(boxes: Tensor) -> Tensor:
    half = hull_sizes(boxes) / 2
    return torch.cat([boxes[..., :2] - half, boxes[..., :2] + half], -1)


def upright(outlines: Tensor) -> Tensor:
    """Hulls as boxes at angle 0."""
    low, high = outlines[..., :2], outlines[..., 2:]
    return torch.cat([(low + high) / 2, high - low, torch.zeros_like(low[..., :1])], -1)


def enclose_along(points: Tensor, angle_rad: Tensor) -> Tensor:
    """The smallest box at a given angle around (..., P, 2) points."""
    cos, sin = angle_rad.cos(), angle_rad.sin()
    axes = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    low, high = (points @ axes).aminmax(dim=-2)
    centre = (axes @ ((low + high) / 2)[..., None])[..., 0]
    return torch.cat([centre, high - low, angle_rad[..., None]], -1)
