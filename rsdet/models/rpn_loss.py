"""What the proposal network is taught."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rsdet.geometry.boxes import hulls
from rsdet.geometry.overlap import paired_iou, sparse_hull_iou
from rsdet.models.rpn import LevelOutput, OrientedRpn
from rsdet.models.targets import IGNORED, NEGATIVE, Targets, Teaching

# Where only some classes are labelled, an anchor this promising may be an unlabelled object, and
# is not taught as background. The quantile leaves an untrained network some negatives.
_MAYBE_OBJECT_LOGIT = -1.9
_MAYBE_OBJECT_QUANTILE = 0.8
_NEAR_OBJECT_IOU = 0.15
_LOWEST_QUALITY = 0.4  # a poorly fitted box is still worth a RoI
_FOCAL_CLASS_WEIGHT, _FOCAL_BOX_WEIGHT = 1.5, 0.4


def assign_anchors(
    anchors: Tensor, size: tuple[int, int], targets: Targets, teaching: Teaching
) -> tuple[Tensor, Tensor]:
    """Each anchor's object, as `Sampler.assign` gives it, and the indices of the anchors near any object."""
    usable = torch.arange(len(anchors), device=anchors.device)
    assigned = torch.full_like(usable, IGNORED)
    if teaching.anchors_inside_only:
        usable = usable[(anchors[:, :2] >= 0).all(1) & (anchors[:, 2] < size[1]) & (anchors[:, 3] < size[0])]
        anchors = anchors[usable]
    overlaps, unsure = (sparse_hull_iou(hulls(boxes), anchors) for boxes in (targets.boxes, targets.unsure))
    assigned[usable] = teaching.anchors.assign(len(anchors), overlaps, unsure)
    return assigned, usable[overlaps[1][overlaps[2] > _NEAR_OBJECT_IOU]]


def rpn_losses(
    rpn: OrientedRpn,
    maps: Sequence[Tensor],
    levels: Sequence[LevelOutput],
    sizes: Sequence[tuple[int, int]],
    targets: Sequence[Targets],
    teaching: Teaching,
) -> dict[str, Tensor]:
    anchors = torch.cat([level.anchors for level in levels])
    samples, matched, divisor = [], [], 0
    for image, scores in enumerate(torch.cat([level.logits for level in levels], 1)):
        assigned, near = assign_anchors(anchors, sizes[image], targets[image], teaching)
        if not targets[image].labelled.all():
            promising = scores > scores.quantile(_MAYBE_OBJECT_QUANTILE).clamp(min=_MAYBE_OBJECT_LOGIT)
            assigned[(assigned == NEGATIVE) & promising.index_fill_(0, near, False)] = IGNORED
        positives, negatives = teaching.anchors.draw(assigned, scores if teaching.quality_focal else None)
        drawn = torch.cat([positives, negatives])
        samples.append(torch.stack([torch.full_like(drawn, image), drawn, assigned[drawn]]))
        matched.append(targets[image].boxes[assigned[positives]])
        divisor += max(len(positives), 1) + max(len(negatives), 1)
    images, drawn, assigned = torch.cat(samples, 1)
    logits, deltas = rpn.outputs_at(maps, images, drawn)
    positive, boxes = assigned >= 0, torch.cat(matched)
    anchors, deltas = anchors[drawn[positive]], deltas[positive]
    box_loss = F.smooth_l1_loss(deltas, rpn.coder.encode(anchors, boxes), beta=1 / 9, reduction="none").sum(1)
    if not teaching.quality_focal:
        class_loss = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="sum")
        return {"rpn_class": class_loss / divisor, "rpn_box": box_loss.sum() / divisor}

    fit = paired_iou(rpn.coder.decode(anchors, deltas.detach()), boxes)
    quality = torch.zeros_like(logits).masked_scatter_(positive, _LOWEST_QUALITY + (1 - _LOWEST_QUALITY) * fit)
    class_loss = (
        F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality) ** 2
    )
    # One marina would otherwise outweigh the rest of its batch.
    weight = (images[positive].bincount(minlength=len(targets)) + 16).rsqrt()[images]
    weight = weight / weight[positive].sum().clamp(min=2)
    return {
        "rpn_class": _FOCAL_CLASS_WEIGHT * (class_loss * weight).sum(),
        "rpn_box": _FOCAL_BOX_WEIGHT * (box_loss * weight[positive]).sum(),
    }
