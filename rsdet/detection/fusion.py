"""Several opinions of one scene as one: a model's scales and flips, or an ensemble's members."""

import logging
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.model_file import read_calibration
from rsdet.classes import ClassList
from rsdet.errors import SettingsError
from rsdet.geometry.coders import RotatedCoder
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.geometry.overlap import sparse_iou
from rsdet.support.files import PathLike

log = logging.getLogger(__name__)

UNCALIBRATED_WARNING = "Pooling WITHOUT calibration: an overconfident member will outrank a better one."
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
    own, other, _ = _same_class_pairs(pool, pool, _AGREEING_IOU)
    by_view = pool.scores.new_zeros(len(pool) * len(views))
    by_view.scatter_reduce_(0, own * len(views) + view_of[other], pool.scores[other], "amax")
    agreed = (pool.scores + by_view.view(-1, len(views)).mean(1)) / 2
    kept = Detections(pool.boxes, agreed, pool.labels).suppress(NMS_IOU)
    own, other, _ = _same_class_pairs(kept, pool, _AGREEING_IOU)
    return Detections(_mean_boxes(kept.boxes, own, pool.boxes[other], pool.scores[other]), kept.scores, kept.labels)


def fuse_members(pool: Detections, *, vote: bool) -> tuple[Tensor, Tensor]:
    """MoCaE over calibrated, pooled boxes: the indices that NMS keeps, and their boxes."""
    kept = rotated_nms(pool.boxes, pool.scores, ENSEMBLE_IOU, pool.labels)
    if not vote:
        return kept, pool.boxes[kept]
    own, other, iou = _same_class_pairs(pool[kept], pool, 0.01)
    weight = pool.scores[other] * torch.exp(-((1 - iou) ** 2) / _VOTE_SPREAD)
    return kept, _mean_boxes(pool.boxes[kept], own, pool.boxes[other], weight)


def member_calibrations(
    names: Sequence[str], files: Sequence[PathLike], own: Sequence[Calibration | None], uncalibrated: bool
) -> list[Calibration | None]:
    """Each member's calibration: from `files`, else its own. A raw pool must be asked for."""
    if files and (uncalibrated or len(files) != len(names)):
        raise SettingsError(
            f"Give one --calibration for each of the {len(names)} members, in their order, and no --uncalibrated."
        )
    calibrations: list[Calibration | None] = [*_matched(names, list(map(read_calibration, files)))] or list(own)
    lacking = [name for name, calibration in zip(names, calibrations, strict=True) if calibration is None]
    if len(names) > 1 and lacking and not uncalibrated:
        raise SettingsError(
            f"{lacking[0]} has no calibration, and raw scores pooled can do worse than either member; run "
            "`rsdet calibrate` for each member and give each result as --calibration, or add --uncalibrated."
        )
    # A model alone reports its raw scores, so that its saved results can be calibrated later.
    return [None] * len(names) if uncalibrated or (len(names) == 1 and not files) else calibrations


def as_member(
    found: Detections, names: Sequence[str], classes: ClassList, calibration: Calibration | None
) -> Detections:
    """With calibrated scores, and labels that count through the ensemble's `classes`."""
    scores = torch.from_numpy(calibration(found.scores.numpy())) if calibration else found.scores
    return Detections(
        found.boxes, scores, torch.tensor([classes.find(name) for name in names], dtype=torch.long)[found.labels]
    )


def _matched(names: Sequence[str], given: list[Calibration]) -> list[Calibration]:
    """In the members' order, if each calibration names a member of its own; otherwise as given."""
    made_for = [re.split(r" in (?:auto|fp32|bf16|fp16|int8); ", each.detector)[0] for each in given]
    if len(set(made_for)) == len(given) and set(made_for) == set(names):
        return [given[made_for.index(name)] for name in names]
    for name, other in zip(names, made_for, strict=False):
        if name != other:
            log.warning("%s takes a calibration that was made for %s; they must be one detector.", name, other)
    return given


def _same_class_pairs(a: Detections, b: Detections, least_iou: float) -> tuple[Tensor, Tensor, Tensor]:
    first, second, iou = sparse_iou(a.boxes, b.boxes)
    chosen = (a.labels[first] == b.labels[second]) & (iou > least_iou)
    return first[chosen], second[chosen], iou[chosen]


def _mean_boxes(boxes: Tensor, own: Tensor, voters: Tensor, weight: Tensor) -> Tensor:
    """Averages each voter's difference from its box, which is right across the angle's wrap and swapped sides."""
    coder = RotatedCoder()
    total = weight.new_zeros(len(boxes)).index_add_(0, own, weight).clamp(min=1e-300)
    deltas = torch.zeros_like(boxes).index_add_(0, own, coder.encode(boxes[own], voters) * weight[:, None])
    return coder.decode(boxes, deltas / total[:, None])
