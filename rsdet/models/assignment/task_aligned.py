"""Gives each object the anchors that already fit it best.

By the IoU of hulls, which is the papers' rule, a long thin object gets one anchor or none, and
ships moored side by side at an angle compete for the same ones.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rsdet.geometry.boxes import hulls
from rsdet.geometry.overlap import paired_iou, sparse_hull_iou
from rsdet.models.assignment.targets import IGNORED, NEGATIVE, Targets

_ANCHORS_PER_OBJECT = 7
_CANDIDATE_IOU, _UNSURE_IOU = 0.08, 0.3
_SPARE_FIT = 0.6  # an anchor that fits this well, and is not needed, is no example of background
_FIT_POWER, _SCORE_POWER = 4, 0.3


def assign_by_fit(
    anchors: Tensor, logits: Tensor, deltas: Tensor, decode: Callable[[Tensor, Tensor], Tensor], targets: Targets
) -> tuple[Tensor, Tensor]:
    """Each anchor's object, `NEGATIVE` or `IGNORED`, and the indices of the anchors on any object."""
    assigned = torch.full_like(logits, NEGATIVE, dtype=torch.long)
    _, near_unsure, iou = sparse_hull_iou(hulls(targets.unsure), anchors)
    assigned[near_unsure[iou >= _UNSURE_IOU]] = IGNORED
    target, anchor, hull_iou = sparse_hull_iou(hulls(targets.boxes), anchors)
    near = (hull_iou > _CANDIDATE_IOU).nonzero()[:, 0]
    target, anchor, hull_iou = target[near], anchor[near], hull_iou[near]
    boxes = targets.boxes[target]
    offset = _offset(boxes, anchors[anchor])
    on_it = (offset < 1).nonzero()[:, 0]
    fit = paired_iou(decode(anchors[anchor[on_it]], deltas[anchor[on_it]].float()), boxes[on_it])
    # The second term decides until the network has learnt to fit anything.
    merit = (fit + 0.15 * hull_iou[on_it] * (1 - offset[on_it])) ** _FIT_POWER
    merit = merit * logits[anchor[on_it]].sigmoid() ** _SCORE_POWER
    assigned[anchor[on_it][fit > _SPARE_FIT]] = IGNORED

    owner, cell = target[on_it], anchor[on_it]
    wins = merit == torch.zeros_like(logits).scatter_reduce_(0, cell, merit, "amax")[cell]
    order = merit[wins].argsort(descending=True)
    owner, by_owner = owner[wins][order].sort(stable=True)
    cell = cell[wins][order][by_owner]
    chosen = torch.arange(len(owner), device=owner.device) - torch.searchsorted(owner, owner) < _ANCHORS_PER_OBJECT
    assigned.scatter_reduce_(0, cell[chosen], owner[chosen], "amin", include_self=False)
    return assigned, anchor[(offset < 1) | (hull_iou > 0.3)]


def _offset(boxes: Tensor, anchors: Tensor) -> Tensor:
    """How far an anchor's centre is from its box's: 1 at the box's edge, or a little past a thin one's."""
    dx, dy = ((anchors[:, :2] + anchors[:, 2:]) / 2 - boxes[:, :2]).unbind(1)
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    least_reach = (anchors[:, 2:] - anchors[:, :2]).prod(1, keepdim=True).sqrt() * 0.18  # of a cell's diagonal, half
    reach = torch.maximum(boxes[:, 2:4] / 2, least_reach)
    return (torch.stack([dx * cos + dy * sin, dy * cos - dx * sin], 1).abs() / reach).amax(1)
