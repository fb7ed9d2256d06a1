"""A two-stage detector: backbone, pyramid, proposals, head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.fpn import STRIDES, FeaturePyramid
from rsdet.models.roi_align import pool_pyramid
from rsdet.models.rpn import OrientedRpn
from rsdet.models.rpn_loss import rpn_losses
from rsdet.models.strip_head import StripHead
from rsdet.models.targets import Targets, Teaching

_ROI_LEVELS = 4
_ROIS_AT_ONCE = 1024  # bounds memory on crowded tiles
_CONFIDENT = 0.5
_PROPOSALS_PER_OBJECT = 20  # before NMS, one object can take this much of the budget
_PROMISING_OBJECTNESS = 0.2


class Detector(nn.Module):
    """Takes normalised (B, 3, H, W) images, and the (height, width) of each before padding."""

    def __init__(self, *, backbone: nn.Module, neck: FeaturePyramid, rpn: OrientedRpn, head: StripHead) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.rpn = rpn
        self.head = head

    def features(self, images: Tensor) -> list[Tensor]:
        return self.neck(self.backbone(images))

    def pool(self, maps: Sequence[Tensor], rois: Tensor, image_index: Tensor) -> Tensor:
        return pool_pyramid(maps[:_ROI_LEVELS], STRIDES, rois, image_index)

    @torch.inference_mode()
    def predict(
        self,
        images: Tensor,
        sizes: Sequence[tuple[int, int]],
        *,
        min_score: float = 0.05,
        proposals: int = 2000,
        grow_when_crowded: bool = True,
    ) -> list[Detections]:
        """Where many confident objects fill the budget of `proposals`, it grows until all fit."""
        maps = self.features(images)
        levels = self.rpn(maps)
        results = []
        for image, size in enumerate(sizes):
            budget = proposals
            while True:
                proposed = self.rpn.propose(levels, image, budget, self.rpn.min_objectness)
                found = self._refine(maps, proposed.boxes, image, size, min(min_score, _CONFIDENT))
                crowded = int((found.scores > _CONFIDENT).sum()) * _PROPOSALS_PER_OBJECT > budget
                if not (grow_when_crowded and crowded and proposed.best_left_out > _PROMISING_OBJECTNESS):
                    break
                budget *= 4
            results.append(found[found.scores > min_score])
        return results

    def losses(
        self, images: Tensor, sizes: Sequence[tuple[int, int]], targets: Sequence[Targets], teaching: Teaching
    ) -> dict[str, Tensor]:
        maps = self.features(images)
        levels = self.rpn(maps)
        positives, negatives, matched = [], [], []
        for image, target in enumerate(targets):
            rois = torch.cat([target.boxes, self.rpn.propose(levels, image, teaching.proposals).boxes])
            assigned = teaching.rois.assign(len(rois), sparse_iou(target.boxes, rois), sparse_iou(target.unsure, rois))
            assigned[: len(target.boxes)] = torch.arange(len(target.boxes), device=rois.device)
            positive, negative = teaching.rois.draw(assigned)
            not_an_object = F.pad(~target.labelled, (0, 1), value=True)
            own_class = F.one_hot(target.labels[assigned[positive]], len(not_an_object)).bool()
            positives.append((rois[positive], torch.full_like(positive, image), own_class))
            negatives.append(
                (rois[negative], torch.full_like(negative, image), not_an_object.expand(len(negative), -1))
            )
            matched.append(target.boxes[assigned[positive]])
        rois, image_index, answers = (torch.cat(column) for column in zip(*positives, *negatives, strict=True))
        head_losses = self.head.losses(self.pool(maps, rois, image_index), rois, torch.cat(matched), answers)
        return rpn_losses(self.rpn, maps, levels, sizes, targets, teaching) | head_losses

    def _refine(
        self, maps: Sequence[Tensor], proposals: Tensor, image: int, size: tuple[int, int], min_score: float
    ) -> Detections:
        candidates = []
        for rois in proposals.split(_ROIS_AT_ONCE):
            features = self.pool(maps, rois, rois.new_full((len(rois),), image, dtype=torch.long))
            logits, hidden = self.head.classify(features)
            scores = logits.softmax(1)[:, :-1]
            # Localising costs more than classifying, and most RoIs are background.
            alive = (scores > min_score).any(1)
            boxes = self.head.coder.decode(rois[alive], self.head.localise(features[alive], hidden[alive]), size)
            roi, label = (scores[alive] > min_score).nonzero().T
            candidates.append(Detections(boxes[roi], scores[alive][roi, label], label))
        return Detections.join(candidates).suppress(NMS_IOU)
