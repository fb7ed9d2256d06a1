"""The oriented region proposal network."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.coders import MidpointCoder
from rsdet.models.assignment.targets import AssignerConfig, Size, Targets
from rsdet.models.fpn import STRIDES
from rsdet.models.ops.bilinear import as_rows
from rsdet.models.proposals import LevelOutput, ProposalNetwork, grid_anchors, sample_anchors

ASPECTS = (0.5, 1.0, 2.0)
_DELTAS = 6
_THINNEST = 12  # length over width


class OrientedRpn(ProposalNetwork):
    nms_iou = 0.8

    def __init__(self, width: int, *, kernel: int = 3, anchor_scale: float = 8, min_objectness: float = 0) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, kernel, padding=kernel // 2)
        self.activation = nn.ReLU(inplace=True)
        self.objectness = nn.Linear(width, len(ASPECTS))
        self.deltas = nn.Linear(width, len(ASPECTS) * _DELTAS)
        self.anchor_scale, self.min_objectness = anchor_scale, min_objectness
        self.coder = MidpointCoder()
        self.initialise()
        if min_objectness:  # such a network is to rate most anchors near 0, and starts that way
            nn.init.constant_(self.objectness.bias, -4)
            nn.init.kaiming_normal_(self.conv.weight)

    @torch.no_grad()
    def forward(self, maps: Sequence[Tensor], sizes: Sequence[Size]) -> list[LevelOutput]:
        levels = []
        for feature_map, stride in zip(maps, STRIDES, strict=True):
            batch, _, height, width = feature_map.shape
            hidden = as_rows(self.activation(self.conv(feature_map)))
            anchors = grid_anchors(height, width, stride, self.anchor_scale, ASPECTS, feature_map.device)
            logits, deltas = self.objectness(hidden).view(batch, -1), self.deltas(hidden).view(batch, -1, _DELTAS)
            levels.append(LevelOutput(anchors.expand(batch, -1, -1), logits.float(), deltas, feature_map))
        return levels

    def decode(self, anchors: Tensor, deltas: Tensor, sizes: Tensor) -> Tensor:
        boxes = self.coder.decode(anchors, deltas)
        if self.rates_fit:  # offsets that overshoot flatten a slanted box, and the head cannot widen a line
            boxes = torch.column_stack([boxes[:, :3], boxes[:, 3].maximum(boxes[:, 2] / _THINNEST), boxes[:, 4]])
        return boxes

    def losses(
        self, levels: Sequence[LevelOutput], sizes: Sequence[Size], targets: Sequence[Targets], assigner: AssignerConfig
    ) -> dict[str, Tensor]:
        images, index, positive, anchors, boxes, divisor = sample_anchors(levels, sizes, targets, assigner)
        logits, deltas = self.outputs_at([level.source for level in levels], images, index)
        box_loss = F.smooth_l1_loss(deltas[positive], self.coder.encode(anchors, boxes), beta=1 / 9, reduction="sum")
        class_loss = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="sum")
        return {"rpn_class": class_loss / divisor, "rpn_box": box_loss / divisor}

    def outputs_at(self, maps: Sequence[Tensor], image: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and deltas of single anchors, from the patches under them."""
        cell, aspect, side = anchor // len(ASPECTS), anchor % len(ASPECTS), self.conv.weight.shape[2]
        taps = torch.arange(side, device=anchor.device) - side // 2
        patches, order = [], []
        for feature_map in maps:
            _, channels, height, width = feature_map.shape
            here = ((cell >= 0) & (cell < height * width)).nonzero()[:, 0]
            row = (cell[here] // width)[:, None, None] + taps[:, None]
            column = (cell[here] % width)[:, None, None] + taps
            on_map = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = ((image[here, None, None] * height + row) * width + column) * on_map
            values = as_rows(feature_map).index_select(0, index.flatten()).view(-1, side, side, channels)
            patches.append(values * on_map[..., None])
            order.append(here)
            cell = cell - height * width
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(torch.cat(patches).flatten(1), kernel, self.conv.bias).relu()[torch.cat(order).argsort()]
        rows = torch.arange(len(anchor), device=anchor.device)
        deltas = self.deltas(hidden).view(-1, len(ASPECTS), _DELTAS)
        return self.objectness(hidden)[rows, aspect].float(), deltas[rows, aspect].float()
