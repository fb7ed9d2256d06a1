"""The task-aligned assigner: each object takes the anchors whose boxes already fit it best.

The papers assign by the IoU of upright boxes. A long, thin object then gets one anchor or none, and
ships moored side by side at an angle compete for the same ones. This assigner works on a whole batch
at once, so that a GPU's waits for the host do not grow with the batch.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rsdet.geometry.boxes import hulls
from rsdet.geometry.overlap import paired_iou
from rsdet.models.assignment.targets import IGNORED, Targets
from rsdet.models.fpn import STRIDES
from rsdet.models.proposals import LevelOutput
from rsdet.models.rpn import ASPECTS, OrientedRpn

_ANCHORS_PER_OBJECT = 6
_IOU_POWER, _SCORE_POWER = 4, 0.3
_MATCH_CANDIDATES = 3
_PADDING = (-1e4, -1e4, 1.0, 1.0, 0.0)  # a box that meets nothing


class BatchTargets(NamedTuple):
    """The objects of all images in one list, and the same padded to N for each image."""

    boxes: Tensor  # (T, 5)
    labels: Tensor
    image: Tensor
    labelled: Tensor  # (B, K)
    padded_boxes: Tensor  # (B, N, 5), with the ignored boxes
    padded_labels: Tensor  # (B, N), `IGNORED` for those and for the padding

    @classmethod
    def of(cls, targets: Sequence[Targets]) -> Self:
        boxes, labels = torch.cat([one.boxes for one in targets]), torch.cat([one.labels for one in targets])
        counts, ignored = torch.tensor([(len(one.labels), len(one.ignore_boxes)) for one in targets]).T
        slots = torch.arange(max(int((counts + ignored).max()), _MATCH_CANDIDATES))
        is_object = (slots < counts[:, None]).to(boxes.device)
        is_ignored = (slots < (counts + ignored)[:, None]).to(boxes.device) & ~is_object
        rows = boxes.new_tensor(_PADDING).repeat(*is_object.shape, 1).masked_scatter_(is_object[..., None], boxes)
        rows.masked_scatter_(is_ignored[..., None], torch.cat([one.ignore_boxes for one in targets]))
        padded_labels = labels.new_full(is_object.shape, IGNORED).masked_scatter_(is_object, labels)
        labelled = torch.stack([one.labelled for one in targets])
        return cls(boxes, labels, torch.repeat_interleave(counts).to(boxes.device), labelled, rows, padded_labels)

    def best_match(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """For (B, R, 5) boxes: the highest IoU with a padded box of the same image, and that box's index."""
        ours, theirs = hulls(boxes).movedim(2, 0)[..., None], hulls(self.padded_boxes).movedim(2, 0)[:, :, None]
        shared = (ours[2:].minimum(theirs[2:]) - ours[:2].maximum(theirs[:2])).clamp_(min=0).prod(0)
        areas = (ours[2:] - ours[:2]).prod(0) + (theirs[2:] - theirs[:2]).prod(0)
        near = (shared / areas.clamp_(min=1e-6)).topk(_MATCH_CANDIDATES, 2).indices
        candidates = self.padded_boxes[torch.arange(len(boxes), device=boxes.device)[:, None, None], near]
        pairs = (side.reshape(-1, 5) for side in (boxes[:, :, None].expand_as(candidates), candidates))
        iou, best = paired_iou(*pairs).view_as(near).max(2)
        return iou, near.gather(2, best[..., None])[..., 0]


class Positives(NamedTuple):
    anchor: Tensor  # its index, through all levels
    target: Tensor  # its object's index in `BatchTargets.boxes`


def assign(rpn: OrientedRpn, levels: Sequence[LevelOutput], dense: LevelOutput, targets: BatchTargets) -> Positives:
    """`dense` is `levels` joined."""
    candidates, nearness = _candidates(levels, targets.boxes, rpn.anchor_scale)
    target, slot = (nearness > 0).nonzero().T
    image, anchor = targets.image[target], candidates[target, slot]
    boxes = rpn.coder.decode(dense.anchors[0, anchor], dense.deltas[image, anchor].float())
    # Nearness decides until the network has learnt to fit anything.
    merit = (paired_iou(boxes, targets.boxes[target]) + 0.1 * nearness[target, slot]) ** _IOU_POWER
    merit = (merit * dense.logits[image, anchor].sigmoid() ** _SCORE_POWER).nan_to_num()
    place = image * dense.logits.shape[1] + anchor
    wins = merit == merit.new_zeros(dense.logits.numel()).scatter_reduce_(0, place, merit, "amax")[place]
    best, slots = torch.zeros_like(nearness).index_put_((target, slot), merit * wins).topk(_ANCHORS_PER_OBJECT, 1)
    target, rank = (best > 0).nonzero().T
    return Positives(candidates[target, slots[target, rank]], target)


def _candidates(levels: Sequence[LevelOutput], boxes: Tensor, anchor_scale: float) -> tuple[Tensor, Tensor]:
    """The anchors of the 3x3 cells at each box's centre, on the two levels nearest its size: (T, 54) indices.

    Their nearness is 1 at the centre, and 0 or less off the box or off the map.
    """
    firsts = itertools.accumulate((level.logits.shape[1] for level in levels), initial=0)
    layout = [
        (stride, first, *level.source.shape[2:]) for stride, first, level in zip(STRIDES, firsts, levels, strict=False)
    ]
    size = boxes[:, 2] ** (2 / 3) * boxes[:, 3] ** (1 / 3)
    finer = torch.log2(size / (anchor_scale * STRIDES[0])).floor().clamp(0, len(levels) - 2).long()
    steps = torch.arange(3, device=boxes.device)
    # From here on, the axes are box, level, row and column.
    stride, first, height, width = finer.new_tensor(layout)[finer[:, None] + steps[:2]].movedim(2, 0)[..., None, None]
    cx, cy, w, h, angle = boxes.T[..., None, None, None]
    column, row = (cx / stride).round().long() + steps - 1, (cy / stride).round().long() + steps[:, None] - 1
    dx, dy, least_reach = column * stride - cx, row * stride - cy, 0.72 * stride  # half a cell's diagonal
    along = (dx * angle.cos() + dy * angle.sin()).abs() / (w / 2).maximum(least_reach)
    across = (dy * angle.cos() - dx * angle.sin()).abs() / (h / 2).maximum(least_reach)
    on_map = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    nearness = (1 - along.maximum(across)) * on_map
    anchors = (first + (row * width + column) * len(ASPECTS))[..., None] + steps
    return anchors.flatten(1), nearness[..., None].expand_as(anchors).flatten(1)
