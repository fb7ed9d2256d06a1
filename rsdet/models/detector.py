"""A two-stage detector: backbone, pyramid, proposals, head."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.overlap import in_blocks
from rsdet.models.assignment.quality_losses import task_aligned_losses
from rsdet.models.assignment.targets import AssignerConfig, Size, Targets
from rsdet.models.cascade_head import CascadeHead
from rsdet.models.proposals import LevelOutput, ProposalNetwork, objectness_prior
from rsdet.models.roi_head import RoiHead
from rsdet.models.rpn import OrientedRpn

CONFIDENT = 0.5
_CANDIDATES_PER_OBJECT = 10  # before NMS, one object can take this much of the budget
_PROMISING_SCORE = 0.25
_ROIS_AT_ONCE = 1024  # bounds memory on crowded tiles


def scaled_budget(budget: int, images: Tensor) -> int:
    """The papers' limit on proposals is for a tile of 1024 pixels, and a larger one gets more."""
    return max(budget, budget * images.shape[2] * images.shape[3] // 1024**2)


def grow_until_uncrowded(
    attempt: Callable[[int], tuple[Detections, Tensor]], budget: int, min_score: float
) -> Detections:
    """Raises the budget of candidates while many confident objects fill it, so that no crowd is capped.

    `attempt` gives the objects for a budget, and the best score of the candidates that it left out.
    """
    while True:
        found, best_left_out = attempt(budget)
        crowded = not is_exporting() and (found.scores > CONFIDENT).sum() * _CANDIDATES_PER_OBJECT > budget
        if not crowded or best_left_out <= _PROMISING_SCORE:
            return found[found.scores > min_score]
        budget *= 4


class Detector(nn.Module):
    """Takes normalised (B, 3, H, W) images, and the (height, width) of each before padding."""

    def __init__(
        self, *, backbone: nn.Module, neck: nn.Module, rpn: ProposalNetwork, head: RoiHead | CascadeHead
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.rpn = rpn
        self.head = head

    def features(self, images: Tensor) -> list[Tensor]:
        return self.neck(self.backbone(images))

    @torch.no_grad()
    def predict(
        self, images: Tensor, sizes: Sequence[Size], *, min_score: float = 0.05, budget: int = 2000
    ) -> list[Detections]:
        budget = scaled_budget(budget, images)
        if self.rpn.min_objectness:  # which already keeps the proposals few, so a second attempt is spared
            budget *= 8
        maps = self.features(images)
        attempt = functools.partial(self._attempt, maps, self.rpn(maps, sizes), min(min_score, CONFIDENT))
        return [grow_until_uncrowded(functools.partial(attempt, *pair), budget, min_score) for pair in enumerate(sizes)]

    def losses(
        self, images: Tensor, sizes: Sequence[Size], targets: Sequence[Targets], assigner: AssignerConfig
    ) -> dict[str, Tensor]:
        maps = self.features(images)
        levels = self.rpn(maps, sizes)
        if assigner.task_aligned:
            assert isinstance(self.rpn, OrientedRpn) and isinstance(self.head, RoiHead)
            return task_aligned_losses(self.rpn, self.head, maps, levels, targets)
        proposals = [
            self.rpn.propose(levels, image, size, assigner.proposals).boxes for image, size in enumerate(sizes)
        ]
        return self.rpn.losses(levels, sizes, targets, assigner) | self.head.losses(
            maps, proposals, targets, assigner.rois
        )

    def _attempt(
        self,
        maps: Sequence[Tensor],
        levels: Sequence[LevelOutput],
        min_score: float,
        image: int,
        size: Size,
        budget: int,
    ) -> tuple[Detections, Tensor]:
        proposed = self.rpn.propose(levels, image, size, budget, self.rpn.min_objectness)
        images = torch.full_like(proposed.scores, image).long()
        priors = objectness_prior(proposed.scores) if self.rpn.rates_fit else torch.zeros_like(proposed.scores)
        blocks = zip(*(in_blocks(column, _ROIS_AT_ONCE) for column in (proposed.boxes, images, priors)), strict=True)
        candidates = [self.head.detect(maps, rois, images, size, min_score, prior) for rois, images, prior in blocks]
        return Detections.join(candidates).suppress(NMS_IOU), proposed.best_left_out
