"""Greedy non-maximum suppression."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_exporting

from rsdet.geometry.boxes import hulls
from rsdet.geometry.overlap import paired_hull_iou, paired_iou, touching_pairs

_GROUP_SPACING_PX = 8192
_EXPORTED_ROUNDS = 16  # settles any chain of this many boxes, each of which overlaps the next


def highest(values: Tensor, count: int) -> Tensor:
    """Indices of at most `count` values, highest first."""
    return values.argsort(descending=True)[:count] if is_exporting() else values.topk(min(count, len(values))).indices


def among_highest(values: Tensor, count: int, groups: Tensor, group_count: int) -> Tensor:
    """Whether each value is one of the `count` highest of its group."""
    if len(values) <= count:
        return torch.ones_like(groups, dtype=torch.bool)
    place = (groups * len(values) + _best_first(values).argsort()).argsort().argsort()
    members = groups.new_zeros(group_count).scatter_add(0, groups, torch.ones_like(groups))
    return place - (members.cumsum(0) - members)[groups] < count


def rotated_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, groups: Tensor | None = None) -> Tensor:
    """Indices of the boxes kept, best first. Only boxes of one group suppress each other."""
    first, second = _rivals(hulls(boxes), groups)
    return suppress(scores, first, second, lambda a, b: paired_iou(boxes[a], boxes[b]) > iou_threshold)


def hull_nms(outlines: Tensor, scores: Tensor, iou_threshold: float, groups: Tensor | None = None) -> Tensor:
    """`rotated_nms` for upright boxes. Unlike torchvision's, its time does not grow with all pairs."""
    if is_exporting():  # ONNX has this operator
        from torchvision.ops import nms

        apart = 0 if groups is None else groups[:, None] * _GROUP_SPACING_PX
        return nms(outlines + apart, scores, iou_threshold)
    # Boxes that overlap this much have centres so close that these small cores touch too.
    centre, size = (outlines[:, :2] + outlines[:, 2:]) / 2, outlines[:, 2:] - outlines[:, :2]
    core = size / 2 * (1.001 - iou_threshold) / (1 + iou_threshold)
    first, second = _rivals(torch.cat([centre - core, centre + core], 1), groups)
    clash = where(paired_hull_iou(outlines[first], outlines[second]) > iou_threshold)
    return suppress(scores, first[clash], second[clash])


def suppress(
    scores: Tensor, first: Tensor, second: Tensor, clash: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Tensor:
    """Greedy suppression over pairs of rivals, listed both ways round or with the better one first.

    It gives the indices kept, best first. Each round settles the items that have no better, unsettled rival,
    and asks `clash` about their pairs alone. A cluster of n near-copies thus costs n clippings, not n squared.
    """
    order = _best_first(scores)
    rank = order.argsort()
    ordered = where(rank[first] < rank[second])
    better, worse = first[ordered], second[ordered]
    dropped = torch.zeros_like(order, dtype=torch.bool)
    if is_exporting():  # a graph has no loop; each round drops what the last round's survivors clash with
        votes = clash(better, worse).float() if clash else torch.ones_like(better).float()
        for _ in range(_EXPORTED_ROUNDS):
            dropped = torch.zeros_like(scores).scatter_add(0, worse, votes * ~dropped[better]) > 0
        return order[~dropped[order]]
    while len(better):
        waiting = torch.zeros_like(dropped).index_fill_(0, worse, True)
        settled = ~waiting[better]
        due = where(settled)
        rival = worse[due]
        dropped.index_fill_(0, rival[clash(better[due], rival)] if clash else rival, True)
        still_open = where(~(settled | dropped[better] | dropped[worse]))
        better, worse = better[still_open], worse[still_open]
    return order[~dropped[order]]


def where(mask: Tensor) -> Tensor:
    """A mask as indices. A GPU waits for the host each time that a mask selects, and here only once."""
    return mask.nonzero()[:, 0]


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(descending=True) if is_exporting() else scores.argsort(descending=True, stable=True)


def _rivals(outlines: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    if groups is not None and not is_exporting():  # side by side, groups make few pairs that are only to be dropped
        outlines = outlines.clone()
        outlines[:, ::2] += groups[:, None] * _GROUP_SPACING_PX
    first, second = touching_pairs(outlines, outlines)
    rivals = where(first != second if groups is None else (first != second) & (groups[first] == groups[second]))
    return first[rivals], second[rivals]
