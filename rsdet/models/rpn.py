"""The oriented region proposal network."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.coders import MidpointCoder
from rsdet.geometry.overlap import paired_iou
from rsdet.models.assignment.targets import AssignerConfig, Size, Targets
from rsdet.models.fpn import STRIDES
from rsdet.models.ops.bilinear import as_rows
from rsdet.models.proposals import LevelOutput, ProposalNetwork, draw_anchors, grid_anchors

ASPECTS = (0.5, 1.0, 2.0)
_DELTAS = 6
_LOWEST_QUALITY = 0.25  # a poorly fitted box is still worth a RoI
_FOCAL_CLASS_WEIGHT, _OFFSET_WEIGHT, _FIT_WEIGHT = 1.5, 0.12, 1.2


class OrientedRpn(ProposalNetwork):
    nms_iou = 0.8

    def __init__(self, width: int, *, anchor_scale: float = 8, min_objectness: float = 0) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.objectness = nn.Linear(width, len(ASPECTS))
        self.deltas = nn.Linear(width, len(ASPECTS) * _DELTAS)
        self.anchor_scale, self.min_objectness = anchor_scale, min_objectness
        self.coder = MidpointCoder()
        self.initialise()
        if min_objectness:  # such a network is to rate most anchors near 0, and starts that way
            nn.init.constant_(self.objectness.bias, -4)

    @torch.no_grad()
    def forward(self, maps: Sequence[Tensor], sizes: Sequence[Size]) -> list[LevelOutput]:
        levels = []
        for feature_map, stride in zip(maps, STRIDES, strict=True):
            batch, _, height, width = feature_map.shape
            hidden = as_rows(self.conv(feature_map).relu_())
            anchors = grid_anchors(height, width, stride, self.anchor_scale, ASPECTS, feature_map.device)
            logits, deltas = self.objectness(hidden).view(batch, -1), self.deltas(hidden).view(batch, -1, _DELTAS)
            levels.append(LevelOutput(anchors.expand(batch, -1, -1), logits.float(), deltas, feature_map))
        return levels

    def decode(self, anchors: Tensor, deltas: Tensor, size: Size) -> Tensor:
        return self.coder.decode(anchors, deltas)

    def losses(
        self, levels: Sequence[LevelOutput], sizes: Sequence[Size], targets: Sequence[Targets], assigner: AssignerConfig
    ) -> dict[str, Tensor]:
        images, index, positive, anchors, boxes, divisor = draw_anchors(self, levels, sizes, targets, assigner)
        logits, deltas = self._outputs_at([level.source for level in levels], images, index)
        box_loss = F.smooth_l1_loss(
            deltas[positive], self.coder.encode(anchors, boxes), beta=1 / 9, reduction="none"
        ).sum(1)
        if not assigner.by_fit:
            class_loss = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="sum")
            return {"rpn_class": class_loss / divisor, "rpn_box": box_loss.sum() / divisor}

        fit = paired_iou(self.coder.decode(anchors, deltas[positive]), boxes)
        # Midpoint offsets jump as a box passes upright, and their mean is a diamond. IoU has no such jump.
        box_loss = _OFFSET_WEIGHT * box_loss + _FIT_WEIGHT * (1 - fit)
        rating = _LOWEST_QUALITY + (1 - _LOWEST_QUALITY) * fit.detach()
        quality = torch.zeros_like(logits).masked_scatter_(positive, rating)
        class_loss = (
            F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality) ** 2
        )
        # One marina would otherwise outweigh the rest of its batch.
        weight = (images[positive].bincount(minlength=len(targets)) + 16).rsqrt()[images]
        weight = weight / weight[positive].sum().clamp(min=2)
        return {
            "rpn_class": _FOCAL_CLASS_WEIGHT * (class_loss * weight).sum(),
            "rpn_box": (box_loss * weight[positive]).sum(),
        }

    def _outputs_at(self, maps: Sequence[Tensor], image: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and deltas of single anchors, from the 3x3 patches under them."""
        cell, aspect = anchor // len(ASPECTS), anchor % len(ASPECTS)
        taps = torch.arange(-1, 2, device=anchor.device)
        patches, order = [], []
        for feature_map in maps:
            _, channels, height, width = feature_map.shape
            here = ((cell >= 0) & (cell < height * width)).nonzero()[:, 0]
            row = (cell[here] // width)[:, None, None] + taps[:, None]
            column = (cell[here] % width)[:, None, None] + taps
            on_map = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = ((image[here, None, None] * height + row) * width + column) * on_map
            values = as_rows(feature_map).index_select(0, index.flatten()).view(-1, 3, 3, channels)
            patches.append(values * on_map[..., None])
            order.append(here)
            cell = cell - height * width
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(torch.cat(patches).flatten(1), kernel, self.conv.bias).relu()[torch.cat(order).argsort()]
        each = torch.arange(len(anchor), device=anchor.device)
        deltas = self.deltas(hidden).view(-1, len(ASPECTS), _DELTAS)
        return self.objectness(hidden)[each, aspect].float(), deltas[each, aspect].float()
