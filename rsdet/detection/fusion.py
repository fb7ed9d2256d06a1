"""Several opinions of one scene as one: a model's scales and flips, or an ensemble's members."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rsdet.checkpoints.calibration import Calibration
from rsdet.classes import ClassList
from rsdet.detection.seams import drop_repeats
from rsdet.geometry.coders import RotatedCoder
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.geometry.overlap import sparse_iou

ENSEMBLE_IOU = 0.35  # MoCaE's
_VOTE_SPREAD = 0.04  # MoCaE's: a box's weight falls with exp(-(1 - IoU)^2 / this)
_AGREEING_IOU = 0.4


def fuse_views(views: Sequence[Detections], *, vote: bool) -> Detections:
    """One model at several scales or flips. Without `vote`, they are pooled under NMS as in the papers.

    Pooling keeps every view's false alarms at full score. With `vote`, an object's score is instead
    halfway between its best view's and the mean of all views', and its box is their weighted mean.
    """
    pool = Detections.join(views)
    if len(views) == 1 or not vote:
        return pool if len(views) == 1 else pool.suppress(NMS_IOU)
    view_of = torch.repeat_interleave(torch.tensor([len(view) for view in views]))
    voted_on, voter, _ = _same_class_pairs(pool, pool, _AGREEING_IOU)
    by_view = pool.scores.new_zeros(len(pool) * len(views))
    by_view.scatter_reduce_(0, voted_on * len(views) + view_of[voter], pool.scores[voter], "amax")
    agreed = (pool.scores + by_view.view(-1, len(views)).mean(1)) / 2
    rescored = replace(pool, scores=agreed)
    kept = rescored[drop_repeats(rescored, view_of)]
    voted_on, voter, _ = _same_class_pairs(kept, pool, _AGREEING_IOU)
    return Detections(
        _mean_boxes(kept.boxes, voted_on, pool.boxes[voter], pool.scores[voter]), kept.scores, kept.labels
    )


def fuse_members(pool: Detections, *, vote: bool) -> tuple[Tensor, Tensor]:
    """MoCaE over calibrated, pooled boxes: the indices that NMS keeps, and their boxes."""
    kept = rotated_nms(pool.boxes, pool.scores, ENSEMBLE_IOU, pool.labels)
    if not vote:
        return kept, pool.boxes[kept]
    voted_on, voter, iou = _same_class_pairs(pool[kept], pool, 0.01)
    weight = pool.scores[voter] * torch.exp(-((1 - iou) ** 2) / _VOTE_SPREAD)
    return kept, _mean_boxes(pool.boxes[kept], voted_on, pool.boxes[voter], weight)


def as_member(
    detections: Detections, names: Sequence[str], classes: ClassList, calibration: Calibration | None
) -> Detections:
    """With calibrated scores, and labels that count through the ensemble's `classes`."""
    scores = torch.from_numpy(calibration(detections.scores.numpy())) if calibration else detections.scores
    return Detections(
        detections.boxes,
        scores,
        torch.tensor([classes.find(name) for name in names], dtype=torch.long)[detections.labels],
    )


def _same_class_pairs(a: Detections, b: Detections, least_iou: float) -> tuple[Tensor, Tensor, Tensor]:
    first, second, iou = sparse_iou(a.boxes, b.boxes)
    chosen = (a.labels[first] == b.labels[second]) & (iou > least_iou)
    return first[chosen], second[chosen], iou[chosen]


def _mean_boxes(boxes: Tensor, voted_on: Tensor, voters: Tensor, weight: Tensor) -> Tensor:
    """Averages each voter's difference from its box, which is right across the angle's wrap and swapped sides."""
    coder = RotatedCoder()
    total = weight.new_zeros(len(boxes)).index_add_(0, voted_on, weight).clamp(min=1e-300)
    deltas = torch.zeros_like(boxes).index_add_(0, voted_on, coder.encode(boxes[voted_on], voters) * weight[:, None])
    return coder.decode(boxes, deltas / total[:, None])
