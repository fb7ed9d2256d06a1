"""HA-RDet's second stage: one head turns upright proposals into rotated ones, and another refines them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsdet.geometry.boxes import hulls, upright
from rsdet.geometry.coders import RotatedCoder
from rsdet.geometry.detections import Detections
from rsdet.models.assignment.targets import Sampler, Targets
from rsdet.models.ops.roi_align import pool_pyramid
from rsdet.models.roi_head import TwoLayerHead

TURNING_CODER = RotatedCoder((0.1, 0.1, 0.2, 0.2, 2 * math.pi))
REFINING_CODER = RotatedCoder((0.05, 0.05, 0.1, 0.1, 0.5))


class UprightHead(TwoLayerHead):
    def pool(self, maps: Sequence[Tensor], rois: Tensor, image: Tensor) -> Tensor:
        return pool_pyramid(maps, rois, image, self.bins, adaptive=True)

    def as_rois(self, boxes: Tensor) -> Tensor:
        return upright(hulls(boxes))

    @torch.no_grad()
    def turn(self, rois: Tensor, hidden: Tensor) -> Tensor:
        return self.coder.decode(rois, self.deltas(hidden)[: rois.shape[0]].float())


class CascadeHead(nn.Module):
    def __init__(self, width: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.upright = UprightHead(width, hidden, classes, coder=TURNING_CODER)
        self.oriented = TwoLayerHead(width, hidden, classes, coder=REFINING_CODER, box_per_class=True)

    def detect(
        self,
        maps: Sequence[Tensor],
        rois: Tensor,
        image: Tensor,
        sizes: Tensor,
        min_score: float,
        objectness_prior: Tensor,
    ) -> Detections:
        rois = self.upright.as_rois(rois)
        _, logits, hidden = self.upright.look(maps, rois, image)
        return self.oriented.detect(
            maps, self.upright.turn(rois, hidden), image, sizes, min_score, objectness_prior, prior=logits
        )

    def losses(
        self, maps: Sequence[Tensor], proposals: Sequence[Tensor], targets: Sequence[Targets], sampler: Sampler
    ) -> dict[str, Tensor]:
        sampled = self.upright.sample([self.upright.as_rois(boxes) for boxes in proposals], targets, sampler)
        features = self.upright.pool(maps, sampled.rois, sampled.image)
        logits, hidden = self.upright.classify(features)
        first = self.upright.sampled_losses(sampled, features, logits, hidden)
        turned = self.upright.turn(sampled.rois, hidden)
        proposals = [turned[sampled.is_proposal & (sampled.image == image)] for image in range(len(targets))]
        second = self.oriented.losses(maps, proposals, targets, sampler)
        return {f"upright_{name}": loss for name, loss in first.items()} | second
