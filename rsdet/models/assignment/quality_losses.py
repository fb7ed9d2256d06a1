"""The losses that go with the task-aligned assigner. Both stages learn to score a box by how well it fits.

The head learns from the proposals that detection would give it: each object's best, and confident
peaks of objectness that fit no object.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rsdet.geometry.overlap import paired_iou
from rsdet.models.assignment.targets import IGNORED, Targets
from rsdet.models.assignment.task_aligned import BatchTargets, Positives, assign
from rsdet.models.proposals import MAYBE_OBJECT_LOGIT, LevelOutput, is_peak, objectness_prior
from rsdet.models.roi_head import RoiHead, padded
from rsdet.models.rpn import OrientedRpn

# For each crop of 256 x 256 pixels.
_NEGATIVE_ANCHORS, _PEAKS, _NEGATIVE_ROIS, _OBJECT_ROIS, _CELLS_PER_CROP = 280, 200, 16, 16, 64 * 64
_NEGLIGIBLE_LOGIT = -3.2  # a negative's focal loss is then under 1e-4
_SPARE_IOU = 0.6  # an anchor that fits this well, and is not needed, is no example of background
_NEAR_IOU = 0.1
_LOWEST_OBJECTNESS = 0.25  # of a positive: a poorly fitted box is still worth a RoI
_OBJECT_ROI_IOU = 0.3
_WRONG_IOU, _RIGHT_IOU = 0.3, 0.75  # between these, a refined box's wanted score rises from 0 to 1
_JITTERED_SHARE, _JITTER = 0.25, (1.0, 1.0, 0.7, 0.7, 0.7)  # in the head's deltas
_UNLABELLED_OBJECT_SCORE, _WEAK_CLAIM_WEIGHT = 0.5, 0.3
_CROWD = 16  # more objects than this in a crop share their weight


class _Negatives(NamedTuple):
    """Each image's R most confident anchors that are no positives."""

    anchor: Tensor  # (B, R)
    logits: Tensor  # -inf where the box may be a labelled object's
    usable: Tensor  # as examples of background


def task_aligned_losses(
    rpn: OrientedRpn, head: RoiHead, maps: Sequence[Tensor], levels: Sequence[LevelOutput], labels: Sequence[Targets]
) -> dict[str, Tensor]:
    targets, crops = BatchTargets.of(labels), maps[0][0, 0].numel() / _CELLS_PER_CROP
    with torch.no_grad(), torch.autocast(maps[0].device.type, enabled=False):
        anchors, logits, deltas = (torch.cat([level[field] for level in levels], 1) for field in range(3))
        dense = LevelOutput(anchors, logits, deltas, maps[0])
        positives = assign(rpn, levels, dense, targets)
        spare_logits = logits.index_put(
            (targets.image[positives.target], positives.anchor), logits.new_tensor(-math.inf)
        )
        negatives = _hardest(rpn, dense, spare_logits, targets, math.ceil(_NEGATIVE_ANCHORS * crops))
        # In a crowd the most confident anchors are all on objects. Unless many more peaks are looked through, nothing
        # there is taught as background, and the network learns to find a car in every empty bay.
        peak_logits = spare_logits.where(torch.cat([is_peak(one.logits, one.source) for one in levels], 1), -math.inf)
        peaks = _hardest(rpn, dense, peak_logits, targets, math.ceil(_PEAKS * max(crops, 0.5)))
        # With some chance in the choice, unlabelled objects cannot take every turn either.
        false = (peaks.logits + torch.rand_like(peaks.logits)).topk(math.ceil(_NEGATIVE_ROIS * max(crops, 0.5))).indices
        object_rois, object_logits = _object_rois(
            rpn, head, dense, positives, targets, math.ceil(_OBJECT_ROIS * max(crops, 0.5))
        )
        rois = torch.cat([object_rois, _decode(rpn, dense, peaks.anchor.gather(1, false))], 1)
        roi_logits = torch.cat([object_logits, peaks.logits.gather(1, false)], 1)
    head_losses, dismissed = _head_losses(head, maps, rois, roi_logits, targets)
    # Spared as possible objects, the false peaks of partly labelled crops would grow without bound.
    dismissed = torch.zeros_like(peaks.usable).scatter_(1, false, dismissed[:, object_rois.shape[1] :])
    peaks = peaks._replace(usable=peaks.usable | dismissed)
    negatives = _Negatives(*(torch.cat(pair, 1) for pair in zip(negatives, peaks, strict=True)))
    return _rpn_losses(rpn, maps, dense, positives, negatives, targets) | head_losses


def _decode(rpn: OrientedRpn, dense: LevelOutput, anchor: Tensor) -> Tensor:
    """The boxes of (B, R) anchors."""
    deltas = dense.deltas.take_along_dim(anchor[..., None], 1).float()
    return rpn.coder.decode(dense.anchors[0, anchor.flatten()], deltas.flatten(0, 1)).unflatten(0, anchor.shape)


def _hardest(
    rpn: OrientedRpn, dense: LevelOutput, spare_logits: Tensor, targets: BatchTargets, count: int
) -> _Negatives:
    logits, anchor = spare_logits.topk(min(count, spare_logits.shape[1]), 1)
    iou, match = targets.best_match(_decode(rpn, dense, anchor))
    fits = iou > torch.where(targets.padded_labels.gather(1, match) == IGNORED, _NEAR_IOU, _SPARE_IOU)
    logits = logits.masked_fill(fits, -math.inf)
    # Where only some classes are labelled, a promising anchor may be an object of another.
    doubtful = ~targets.labelled.all(1, keepdim=True) & (logits > MAYBE_OBJECT_LOGIT) & (iou < _NEAR_IOU)
    return _Negatives(anchor, logits, ~doubtful & (logits > _NEGLIGIBLE_LOGIT))


def _rpn_losses(
    rpn: OrientedRpn,
    maps: Sequence[Tensor],
    dense: LevelOutput,
    positives: Positives,
    negatives: _Negatives,
    targets: BatchTargets,
) -> dict[str, Tensor]:
    count, image, objects = len(positives.anchor), targets.image[positives.target], targets.boxes[positives.target]
    negative_image, slot = negatives.usable.nonzero().T
    chosen = torch.cat([positives.anchor, negatives.anchor[negative_image, slot]])
    logits, deltas = rpn.outputs_at(maps, torch.cat([image, negative_image]), chosen)
    anchors = dense.anchors[0, positives.anchor]
    iou = paired_iou(rpn.coder.decode(anchors, deltas[:count]), objects)
    # Midpoint offsets jump as a box passes upright, and their mean is a diamond. IoU has no such jump.
    offsets = F.smooth_l1_loss(deltas[:count], rpn.coder.encode(anchors, objects), beta=1 / 9, reduction="none").sum(1)
    quality = F.pad(_LOWEST_OBJECTNESS + (1 - _LOWEST_OBJECTNESS) * iou.detach(), (0, len(slot)))
    focal = F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality) ** 2

    # One marina would otherwise outweigh the rest of its batch, and its boats the harbour that they lie in.
    kind = (image, targets.labels[positives.target])
    crowds = torch.zeros_like(targets.labelled, dtype=torch.float32).index_put_(kind, torch.ones_like(iou), True)
    weight = (torch.cat([crowds[kind], crowds.amax(1)[negative_image]]) + _CROWD).rsqrt()
    weight = weight / weight[:count].sum().clamp(min=2)
    return {
        "rpn_class": 1.5 * (focal * weight).sum(),
        "rpn_box": ((0.12 * offsets + 1.2 * (1 - iou)) * weight[:count]).sum(),
    }


def _object_rois(
    rpn: OrientedRpn, head: RoiHead, dense: LevelOutput, positives: Positives, targets: BatchTargets, count: int
) -> tuple[Tensor, Tensor]:
    """(B, count) RoIs on objects, and their objectness logits, which are -inf in the unused places."""
    batch = len(targets.labelled)
    rois, logits = dense.logits.new_ones(batch, count, 5), dense.logits.new_full((batch, count), -math.inf)
    image, kind = targets.image[positives.target], targets.labels[positives.target]
    anchor_logits = dense.logits[image, positives.anchor]
    best = anchor_logits.new_zeros(len(targets.boxes)).scatter_reduce_(
        0, positives.target, anchor_logits, "amax", include_self=False
    )
    crowds = logits.new_zeros(targets.labelled.shape).index_put_((image, kind), torch.ones_like(anchor_logits), True)
    # Each object's most confident anchor goes first, those of the crop's rare classes before its crowds.
    turn = torch.rand_like(anchor_logits) * crowds[image, kind]
    order = (turn + 1e5 * (anchor_logits < best[positives.target])).argsort()
    image, by_image = image[order].sort(stable=True)
    slot = torch.arange(len(image), device=image.device) - torch.searchsorted(image, image)
    kept = (slot < count).nonzero()[:, 0]
    image, slot, chosen = image[kept], slot[kept], order[by_image[kept]]
    anchor, objects = positives.anchor[chosen], targets.boxes[positives.target[chosen]]
    proposed = rpn.coder.decode(dense.anchors[0, anchor], dense.deltas[image, anchor].float())
    # Labelled boxes, moved a little, let the head learn a class before its proposals are any good.
    jittered = head.coder.decode(objects, torch.randn_like(objects) * objects.new_tensor(_JITTER))
    rois[image, slot] = torch.where(torch.rand_like(objects[:, :1]) < _JITTERED_SHARE, jittered, proposed)
    logits[image, slot] = anchor_logits[chosen].clamp(min=_NEGLIGIBLE_LOGIT / 2)
    return rois, logits


def _head_losses(
    head: RoiHead, maps: Sequence[Tensor], rois: Tensor, objectness: Tensor, targets: BatchTargets
) -> tuple[dict[str, Tensor], Tensor]:
    """Also gives (B, R): the RoIs of partly labelled crops that are on no label, and look like no unlabelled class."""
    iou, match = targets.best_match(rois)
    labels = targets.padded_labels.gather(1, match)
    usable = (objectness > _NEGLIGIBLE_LOGIT) & ~((labels == IGNORED) & (iou > _NEAR_IOU))
    image, slot = usable.nonzero().T
    rois, iou, match, labels, objectness = (values[image, slot] for values in (rois, iou, match, labels, objectness))
    features, logits, hidden = head.look(maps, rois, image)

    on_object = (iou > _OBJECT_ROI_IOU).nonzero()[:, 0]
    objects, labels = targets.padded_boxes[image[on_object], match[on_object]], labels[on_object]
    deltas = head.localise(features, hidden, padded(on_object))[: len(on_object), 0]
    refined_iou = paired_iou(head.coder.decode(rois[on_object], deltas), objects)
    offsets = F.smooth_l1_loss(deltas, head.coder.encode(rois[on_object], objects), reduction="none").sum(1)

    prior = F.pad(objectness_prior(objectness.sigmoid())[:, None], (logits.shape[1] - 1, 0))
    unlabelled = F.pad(~targets.labelled[image], (0, 1))
    # Those classes' logits are detached below. Uncentred, the others would sink until bf16 could not tell them apart.
    logits = logits - (logits * ~unlabelled).sum(1, keepdim=True) / (~unlabelled).sum(1, keepdim=True) - prior
    log_odds = logits.log_softmax(1)
    # A class that the crop does not label is as good an answer as the background. It gets no reward, though,
    # or the head would learn to find that class all over such imagery. A weak claim to it is mostly wrong.
    neutral = torch.where(unlabelled, logits.detach(), logits).log_softmax(1)
    no_labelled_class = neutral.masked_fill(F.pad(targets.labelled[image], (0, 1)), -math.inf).logsumexp(1)
    is_weak = (log_odds.detach().exp() * unlabelled).sum(1) < _UNLABELLED_OBJECT_SCORE
    background = torch.lerp(no_labelled_class, log_odds[:, -1], _WEAK_CLAIM_WEIGHT * is_weak)
    quality = ((refined_iou.detach() - _WRONG_IOU) / (_RIGHT_IOU - _WRONG_IOU)).clamp(0, 1)
    background_share = torch.ones_like(iou).index_put_((on_object,), 1 - quality)
    likelihood = (background_share * background).sum() + (quality * log_odds[on_object, labels]).sum()
    losses = {
        "roi_class": -1.5 * likelihood / max(len(rois), _CROWD),
        "roi_box": (0.1 * offsets + 1.0 * (1 - refined_iou)).sum() / max(len(on_object), _CROWD),
    }
    return losses, torch.zeros_like(usable).index_put_((image, slot), is_weak & unlabelled.any(1) & (iou < _NEAR_IOU))
