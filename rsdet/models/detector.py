"""A two-stage detector: backbone, pyramid, proposals, head."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import where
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
# The boxes of planes parked wing to wing overlap by more than the papers allow. Peaks give few repeats to remove.
_PEAKS_NMS_IOU = 0.3
_CPU_ROIS_AT_ONCE, _GPU_ROIS_AT_ONCE = 512, 16384  # these bound memory on crowded tiles


def scaled_budget(budget: int, images: Tensor) -> int:
    """The papers' limit on proposals is for a tile of 1024 pixels, and a larger one gets more."""
    return max(budget, budget * images.shape[2] * images.shape[3] // 1024**2)


def grow_until_uncrowded(
    attempt: Callable[[slice, int], tuple[Detections, Tensor]], images: range, budget: int, min_score: float
) -> list[Detections]:
    """Raises an image's budget of candidates while many confident objects fill it, so that no crowd is capped.

    For some of a batch's images and a budget, `attempt` gives their objects as `Detections.of_batch` does,
    and for each image the best score of the candidates that it left out.
    """
    found, best_left_out = attempt(slice(images.start, images.stop), budget)
    results = found[found.scores > min_score].by_image(len(images))
    if is_exporting():
        return results
    confident = torch.zeros_like(best_left_out).index_add_(
        0, found.labels % len(images), (found.scores > CONFIDENT).float()
    )
    crowded = (confident * _CANDIDATES_PER_OBJECT > budget) & (best_left_out > _PROMISING_SCORE)
    for index in where(crowded).tolist():
        (results[index],) = grow_until_uncrowded(attempt, images[index : index + 1], budget * 4, min_score)
    return results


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
        self, images: Tensor, sizes: Sequence[Size], *, min_score: float = 0.05, budget: int = 2000, shortest: float = 0
    ) -> list[Detections]:
        """Proposals under `shortest` pixels long get no further."""
        budget = scaled_budget(budget, images)
        if self.rpn.min_objectness:  # which already keeps the proposals few, so a second attempt is spared
            budget *= 8
        maps = self.features(images)
        levels, limits = self.rpn(maps, sizes), torch.tensor(sizes, device=images.device)
        attempt = functools.partial(self._attempt, maps, levels, limits, min(min_score, CONFIDENT), shortest)
        return grow_until_uncrowded(attempt, range(len(sizes)), budget, min_score)

    def losses(
        self, images: Tensor, sizes: Sequence[Size], targets: Sequence[Targets], assigner: AssignerConfig
    ) -> dict[str, Tensor]:
        maps = self.features(images)
        levels = self.rpn(maps, sizes)
        if assigner.task_aligned:
            assert isinstance(self.rpn, OrientedRpn) and isinstance(self.head, RoiHead)
            return task_aligned_losses(self.rpn, self.head, maps, levels, targets)
        proposed = self.rpn.propose(levels, torch.tensor(sizes, device=images.device), assigner.proposals)
        proposals = [proposed.boxes[proposed.image == image] for image in range(len(sizes))]
        return self.rpn.losses(levels, sizes, targets, assigner) | self.head.losses(
            maps, proposals, targets, assigner.rois
        )

    def _attempt(
        self,
        maps: Sequence[Tensor],
        levels: Sequence[LevelOutput],
        sizes: Tensor,
        min_score: float,
        shortest: float,
        images: slice,
        budget: int,
    ) -> tuple[Detections, Tensor]:
        maps, sizes = [level[images] for level in maps], sizes[images]
        levels = [LevelOutput(*(field[images] for field in level)) for level in levels]
        proposed = self.rpn.propose(levels, sizes, budget, self.rpn.min_objectness, shortest)
        if not is_exporting() and not len(proposed.boxes):  # as on most empty ground
            return Detections(proposed.boxes, proposed.scores, proposed.image), proposed.best_left_out
        priors = objectness_prior(proposed.scores) if self.rpn.rates_fit else torch.zeros_like(proposed.scores)
        at_once = _CPU_ROIS_AT_ONCE if sizes.is_cpu else _GPU_ROIS_AT_ONCE
        blocks = zip(*(in_blocks(column, at_once) for column in (proposed.boxes, proposed.image, priors)), strict=True)
        candidates = [self.head.detect(maps, rois, image, sizes, min_score, prior) for rois, image, prior in blocks]
        nms_iou = _PEAKS_NMS_IOU if self.rpn.peaks_only else NMS_IOU
        return Detections.join(candidates).suppress(nms_iou), proposed.best_left_out
