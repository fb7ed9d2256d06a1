"""What proposal networks share: anchors, choosing the best boxes, and choosing what to learn from."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_exporting

from rsdet.geometry.boxes import hulls
from rsdet.geometry.nms import among_highest, hull_nms, where
from rsdet.geometry.overlap import sparse_hull_iou
from rsdet.models.assignment.targets import IGNORED, NEGATIVE, AssignerConfig, Size, Targets

# Where only some classes are labelled, an anchor this promising may be an unlabelled object, and
# is not taught as background. The quantile leaves an untrained network some negatives.
MAYBE_OBJECT_LOGIT = -1.9
_MAYBE_OBJECT_QUANTILE = 0.8
_NEAR_OBJECT_IOU = 0.15
# Promising proposals are mostly near-copies, on any level, and thinning them halves a marina's time.
_THINNING_IOU = 0.7
_LOWEST_PEAK = 0.2
# Its share on each level. Long objects fit their anchors loosely and rate lower, while weak fine peaks are clutter.
_PEAK_SHARES = (1.1, 0.9, 0.6, 0.6, 0.6)
# How far a RoI's log odds of being an object move for each e-fold of objectness away from the usual.
_PRIOR_WEIGHT, _USUAL_OBJECTNESS = 3, 0.35


class LevelOutput(NamedTuple):
    """One pyramid level's A anchors, ordered by row, column and aspect.

    Logits and deltas carry no gradient: a loss recomputes the few that it reads from `source`,
    which spares a dense backward pass.
    """

    anchors: Tensor  # (B, A, 4) hulls
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, D)
    source: Tensor  # (B, C, H, W)


class Proposals(NamedTuple):
    boxes: Tensor
    scores: Tensor
    image: Tensor
    best_left_out: Tensor  # for each image, the highest score for which the budget had no room


class SampledAnchors(NamedTuple):
    image: Tensor
    anchor: Tensor  # its index, through all levels
    positive: Tensor
    anchors: Tensor  # of the positives
    boxes: Tensor  # the positives' objects
    divisor: int


@functools.lru_cache(maxsize=32)
def grid_anchors(
    height: int, width: int, stride: int, scale: float, aspects: tuple[float, ...], device: torch.device
) -> Tensor:
    with torch.inference_mode(False):  # the cache also serves training
        root = torch.tensor(aspects, device=device).sqrt()
        half = torch.stack([stride * scale / root, stride * scale * root], 1) / 2
        y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
        return (torch.stack([x, y, x, y], -1).view(-1, 1, 4) * stride + torch.cat([-half, half], 1)).view(-1, 4)


class ProposalNetwork(nn.Module):
    """`forward(maps, sizes)` gives a `LevelOutput` for each level of the pyramid."""

    nms_iou: float
    keeps_flat_boxes = True
    min_objectness: float = 0  # a proposal under this is never worth a RoI; the papers' models keep all
    peaks_only = False
    rates_fit = False  # objectness was trained to say how well a box fits; under the papers' loss it saturates

    def decode(self, anchors: Tensor, deltas: Tensor, sizes: Tensor) -> Tensor:
        """`sizes` has the height and width of each anchor's image."""
        raise NotImplementedError

    def losses(
        self, levels: Sequence[LevelOutput], sizes: Sequence[Size], targets: Sequence[Targets], assigner: AssignerConfig
    ) -> dict[str, Tensor]:
        raise NotImplementedError

    def keep_to_peaks(self) -> None:
        """After task-aligned training, only the best anchor on an object is worth a RoI."""
        self.peaks_only, self.min_objectness = True, _LOWEST_PEAK
        self.rates_fit = True

    def initialise(self) -> None:
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)

    def propose(
        self, levels: Sequence[LevelOutput], sizes: Tensor, budget: int, min_objectness: float = 0, shortest: float = 0
    ) -> Proposals:
        """The best `budget` boxes of each image of the batch, best first. `sizes` is (B, 2)."""
        candidates, groups = [], len(sizes) * len(levels)
        for number, (anchors, logits, deltas, source) in enumerate(levels):
            lowest = min_objectness * _PEAK_SHARES[number] if self.peaks_only else min_objectness
            image, anchor = self._promising(logits, source, budget, lowest)
            group = image * len(levels) + number
            candidates.append((anchors[image, anchor], deltas[image, anchor], logits[image, anchor], image, group))
        anchors, deltas, logits, image, group = (torch.cat(column) for column in zip(*candidates, strict=True))
        boxes = self.decode(anchors, deltas.float(), sizes[image])
        fits = torch.ones_like(image).bool() if is_exporting() else among_highest(logits, budget, group, groups)
        usable = fits & ((boxes[:, 2:4] > 0).all(1) | self.keeps_flat_boxes)
        kept = where(usable & (boxes[:, 2:4].amax(1) >= shortest) if shortest else usable)
        rule = (_THINNING_IOU, image[kept]) if min_objectness else (self.nms_iou, group[kept])
        kept = kept[hull_nms(hulls(boxes[kept]), logits[kept], *rule)]
        scores, missed = logits.sigmoid(), logits.new_zeros(len(sizes))
        if is_exporting():  # a graph has one image, and makes no second attempt
            return Proposals(boxes[kept[:budget]], scores[kept[:budget]], image[kept[:budget]], missed)
        still_fits = among_highest(logits[kept], budget, image[kept], len(sizes))
        missed.scatter_reduce_(0, image, scores.masked_fill(fits.scatter(0, kept, still_fits), 0), "amax")
        kept = kept[still_fits]
        return Proposals(boxes[kept], scores[kept], image[kept], missed)

    def _promising(self, logits: Tensor, source: Tensor, budget: int, min_objectness: float) -> tuple[Tensor, Tensor]:
        """The images and indices of one level's anchors that are worth decoding."""
        if not min_objectness:  # one more than the budget, to know what it leaves out
            anchor = logits.topk(min(budget + (not is_exporting()), logits.shape[1])).indices
            return torch.arange(len(anchor), device=anchor.device)[:, None].expand_as(
                anchor
            ).flatten(), anchor.flatten()
        promising = logits > math.log(min_objectness / (1 - min_objectness))
        image, anchor = (promising & is_peak(logits, source) if self.peaks_only else promising).nonzero().T
        return image, anchor


def objectness_prior(scores: Tensor) -> Tensor:
    """What a proposal's objectness adds to the head's log odds that it is an object."""
    return _PRIOR_WEIGHT * (scores / _USUAL_OBJECTNESS).log()


def is_peak(logits: Tensor, feature_map: Tensor) -> Tensor:
    """For one level's (..., A) logits: no anchor in the same or a neighbouring cell is better."""
    grid = logits.unflatten(-1, (*feature_map.shape[2:], -1))
    best = F.pad(functools.reduce(torch.maximum, grid.unbind(-1)), (1, 1, 1, 1), value=-math.inf)
    best = best[..., :-2, :].maximum(best[..., 1:-1, :]).maximum(best[..., 2:, :])
    return (grid >= best[..., :-2].maximum(best[..., 1:-1]).maximum(best[..., 2:])[..., None]).flatten(-3)


def assign_anchors(anchors: Tensor, size: Size, targets: Targets, assigner: AssignerConfig) -> tuple[Tensor, Tensor]:
    """Each anchor's object, as `Sampler.assign` gives it, and the indices of the anchors near any object."""
    usable = torch.arange(len(anchors), device=anchors.device)
    assigned = torch.full_like(usable, IGNORED)
    if assigner.anchors_inside_only:
        usable = usable[(anchors[:, :2] >= 0).all(1) & (anchors[:, 2] < size[1]) & (anchors[:, 3] < size[0])]
        anchors = anchors[usable]
    overlaps, ignored = (sparse_hull_iou(hulls(boxes), anchors) for boxes in (targets.boxes, targets.ignore_boxes))
    assigned[usable] = assigner.anchors.assign(len(anchors), overlaps, ignored)
    return assigned, usable[overlaps[1][overlaps[2] > _NEAR_OBJECT_IOU]]


def sample_anchors(
    levels: Sequence[LevelOutput],
    sizes: Sequence[Size],
    targets: Sequence[Targets],
    assigner: AssignerConfig,
) -> SampledAnchors:
    parts, divisor = [], 0
    for image, (target, size) in enumerate(zip(targets, sizes, strict=True)):
        anchors, logits = (torch.cat([level[field][image] for level in levels]) for field in range(2))
        assigned, near = assign_anchors(anchors, size, target, assigner)
        if not target.labelled.all():
            promising = logits > logits.quantile(_MAYBE_OBJECT_QUANTILE).clamp(min=MAYBE_OBJECT_LOGIT)
            assigned[(assigned == NEGATIVE) & promising.index_fill_(0, near, False)] = IGNORED
        positives, negatives = assigner.anchors.sample(assigned)
        sampled = torch.cat([positives, negatives])
        objects = target.boxes[assigned[positives]]
        parts.append((torch.full_like(sampled, image), sampled, assigned[sampled] >= 0, anchors[positives], objects))
        divisor += max(len(positives), 1) + max(len(negatives), 1)
    images, index, positive, anchors, boxes = (torch.cat(column) for column in zip(*parts, strict=True))
    return SampledAnchors(images, index, positive, anchors, boxes, divisor)
