"""What a detector is taught: an image's objects, and which anchors or RoIs stand for them."""

from dataclasses import dataclass

import torch
from torch import Tensor

NEGATIVE = -1
IGNORED = -2
_UNSURE_IOU = 0.3

Size = tuple[int, int]  # height, width
SparseIou = tuple[Tensor, Tensor, Tensor]  # object index, candidate index, IoU


@dataclass(frozen=True)
class Targets:
    """One image's labels."""

    boxes: Tensor  # (N, 5)
    labels: Tensor  # (N,)
    labelled: Tensor  # (K,) true for the classes whose objects are all in `boxes`
    ignore_boxes: Tensor  # (M, 5), taught neither as objects nor as background

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device) for tensor in vars(self).values()))


@dataclass(frozen=True)
class Sampler:
    """Assigns candidates to objects by IoU, and draws those that enter the loss."""

    positive_iou: float
    negative_iou: float
    size: int
    positive_share: float
    rescue_iou: float | None = None  # an object's best candidates are positive from this IoU on
    favours_first: bool = False  # of negatives that come best first

    def assign(self, count: int, overlaps: SparseIou, ignored: SparseIou) -> Tensor:
        """For each of `count` candidates: the index of its object, `NEGATIVE` or `IGNORED`."""
        target, candidate, iou = overlaps
        best = iou.new_zeros(count).scatter_reduce_(0, candidate, iou, "amax")
        assigned = torch.where(
            best < self.negative_iou, NEGATIVE, IGNORED
        ).int()  # Apple's GPUs cannot reduce 64-bit integers
        assigned[ignored[1][ignored[2] >= _UNSURE_IOU]] = IGNORED
        wins = (iou == best[candidate]) & (iou >= self.positive_iou)
        assigned.scatter_reduce_(0, candidate[wins], target[wins].int(), "amin", include_self=False)
        if self.rescue_iou is not None and len(target):
            best_of_target = iou.new_zeros(int(target.max()) + 1).scatter_reduce_(0, target, iou, "amax")
            rescued = (iou == best_of_target[target]) & (iou >= self.rescue_iou)
            assigned.scatter_reduce_(0, candidate[rescued], target[rescued].int(), "amax", include_self=False)
        return assigned.long()

    def sample(self, assigned: Tensor) -> tuple[Tensor, Tensor]:
        """Indices of the positives and of the negatives to learn from."""
        positives = _at_most((assigned >= 0).nonzero()[:, 0], int(self.size * self.positive_share))
        negatives, wanted = (assigned == NEGATIVE).nonzero()[:, 0], self.size - len(positives)
        if not self.favours_first:
            return positives, _at_most(negatives, wanted)
        lateness = torch.rand(len(assigned), device=assigned.device) * (assigned == NEGATIVE).cumsum(0)
        return positives, negatives[lateness[negatives].topk(min(wanted, len(negatives)), largest=False).indices]


@dataclass(frozen=True)
class AssignerConfig:
    """How a two-stage detector picks its examples. The defaults are the Strip R-CNN paper's."""

    anchors: Sampler = Sampler(0.7, 0.3, size=256, positive_share=0.5, rescue_iou=0.3)
    rois: Sampler = Sampler(0.5, 0.5, size=512, positive_share=0.25)
    proposals: int = 2000
    anchors_inside_only: bool = True
    task_aligned: bool = False  # the rules of `task_aligned.py`, in place of those above
    # Turns O-AwareConv's taps by the object's true angle, as HA-RDet's paper does. That shows the
    # network a label which inference lacks, so it is off until training shows that it helps.
    rotate_taps: bool = False


def _at_most(indices: Tensor, count: int) -> Tensor:
    return indices[torch.randperm(len(indices), device=indices.device)[:count]]
