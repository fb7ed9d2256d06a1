"""Exact overlap of rotated boxes, in the precision of its arguments."""

import math

import torch
from torch import Tensor
from torch.compiler import is_exporting

from rsdet.geometry.boxes import corners, hulls

# A CPU's blocks stay in its cache, and a GPU pays for each launch.
_BLOCK_ROWS, _GPU_BLOCK_ROWS = 256, 4096
_BLOCK_PAIRS, _GPU_BLOCK_PAIRS = 1 << 15, 1 << 20


def in_blocks(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    """Bounds memory. An exported graph cannot loop over a number of rows that it does not know."""
    return (rows,) if is_exporting() else rows.split(size)


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """Area shared by a[i] and b[i].

    In a's own axes, a is an upright rectangle. Clamping b's outline into that rectangle gives a
    closed path whose area is the intersection, and Green's theorem sums that area edge by edge.
    Nothing decides whether two edges cross, so coinciding edges are no special case.
    """
    cos, sin = a[:, 4].cos(), a[:, 4].sin()
    dx, dy = (b[:, :2] - a[:, :2]).unbind(-1)
    seen_from_a = torch.stack([dx * cos + dy * sin, dy * cos - dx * sin, b[:, 2], b[:, 3], b[:, 4] - a[:, 4]], -1)
    x0, y0 = corners(seen_from_a).permute(2, 1, 0).contiguous()
    x1, y1 = torch.cat([x0[1:], x0[:1]]), torch.cat([y0[1:], y0[:1]])
    half_w, half_h = a[:, 2] / 2, a[:, 3] / 2

    # The part of each edge that lies between a's left and right sides.
    start_x, end_x = x0.clamp(-half_w, half_w), x1.clamp(-half_w, half_w)
    run = torch.where(x1 == x0, 1, x1 - x0)
    start_y = torch.lerp(y0, y1, ((start_x - x0) / run).clamp(0, 1))
    end_y = torch.lerp(y0, y1, ((end_x - x0) / run).clamp(0, 1))

    # The mean of the clamped y along that part, from its rise before, inside and after the rectangle.
    low, high = torch.minimum(start_y, end_y), torch.maximum(start_y, end_y)
    low_in, high_in = low.clamp(-half_h, half_h), high.clamp(-half_h, half_h)
    before = (torch.minimum(high, -half_h) - low).clamp(min=0)
    inside = high_in - low_in
    after = (high - torch.maximum(low, half_h)).clamp(min=0)
    rise = before + inside + after
    weighted = inside * (low_in + high_in) / 2 + (after - before) * half_h
    mean_y = torch.where(rise > 0, weighted / torch.where(rise > 0, rise, 1), low_in)

    area = ((start_x - end_x) * mean_y).sum(0)
    return torch.minimum(area.clamp(min=0), torch.minimum(_area(a), _area(b)))


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU of a[i] with b[i]; 0 where either has no area."""
    size = _BLOCK_PAIRS if a.is_cpu else _GPU_BLOCK_PAIRS
    blocks = zip(in_blocks(a, size), in_blocks(b, size), strict=True)
    shared = torch.cat([intersection_area(*block) for block in blocks])
    return shared / (_area(a) + _area(b) - shared).clamp(min=torch.finfo(a.dtype).tiny)


def touching_pairs(hulls_a: Tensor, hulls_b: Tensor) -> tuple[Tensor, Tensor]:
    """Indices of the pairs of hulls that meet, found without an all-pairs matrix."""
    block_rows, sides_b = _BLOCK_ROWS if hulls_a.is_cpu else _GPU_BLOCK_ROWS, hulls_b.T.contiguous()
    if is_exporting() or len(hulls_a) * len(hulls_b) <= 4 * block_rows**2:
        return _meeting(hulls_a, sides_b)
    # Strips from left to right are cut into blocks from top to bottom. A block meets only the hulls that reach it.
    firsts, seconds = [], []
    for strip in hulls_a[:, 0].argsort().split(block_rows * math.isqrt(len(hulls_a) // block_rows + 1)):
        in_strip = _reaching(hulls_a[strip, ::2], sides_b[::2])
        strip_sides = sides_b.index_select(1, in_strip)
        for rows in strip[hulls_a[strip, 1].argsort()].split(block_rows):
            near = _reaching((block := hulls_a[rows])[:, 1::2], strip_sides[1::2])
            row, column = _meeting(block, strip_sides.index_select(1, near))
            firsts.append(rows[row])
            seconds.append(in_strip[near[column]])
    return torch.cat(firsts), torch.cat(seconds)


def _reaching(spans: Tensor, other_ends: Tensor) -> Tensor:
    """Along one axis: which of the (2, M) others reach the range that the (N, 2) spans cover."""
    return ((other_ends[1] >= spans[:, 0].min()) & (other_ends[0] <= spans[:, 1].max())).nonzero()[:, 0]


def _meeting(outlines: Tensor, other_sides: Tensor) -> tuple[Tensor, Tensor]:
    left, top, right, bottom = outlines.T.contiguous()[..., None]
    meet = (other_sides[2] >= left) & (other_sides[0] <= right) & (other_sides[3] >= top) & (other_sides[1] <= bottom)
    row, column = meet.nonzero().T
    return row, column


def sparse_iou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Indices into a and b, and IoU, of every pair of boxes that may overlap."""
    first, second = touching_pairs(hulls(a), hulls(b))
    return first, second, paired_iou(a[first], b[second])


def sparse_hull_iou(hulls_a: Tensor, hulls_b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`sparse_iou` for upright boxes."""
    first, second = touching_pairs(hulls_a, hulls_b)
    return first, second, paired_hull_iou(hulls_a[first], hulls_b[second])


def paired_hull_iou(hulls_a: Tensor, hulls_b: Tensor) -> Tensor:
    a, b = hulls_a.T.contiguous(), hulls_b.T.contiguous()
    sides = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0)
    shared = sides[0] * sides[1]
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return shared / union.clamp(min=1e-6)


def _area(boxes: Tensor) -> Tensor:
    return boxes[:, 2] * boxes[:, 3]
