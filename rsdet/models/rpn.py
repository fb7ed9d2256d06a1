"""The oriented region proposal network."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.boxes import hulls
from rsdet.geometry.coders import MidpointCoder
from rsdet.geometry.nms import hull_nms
from rsdet.models.fpn import STRIDES
from rsdet.models.roi_align import as_rows

_ASPECTS = (0.5, 1.0, 2.0)
_DELTAS = 6
_NMS_IOU = 0.8


class LevelOutput(NamedTuple):
    """One pyramid level's A anchors, ordered by row, column and aspect."""

    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 6)


class Proposals(NamedTuple):
    boxes: Tensor
    scores: Tensor
    best_left_out: float  # the highest score for which the budget had no room


@functools.lru_cache(maxsize=32)
def grid_anchors(height: int, width: int, stride: int, scale: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # the cache also serves training
        root = torch.tensor(_ASPECTS, device=device).sqrt()
        half = torch.stack([stride * scale / root, stride * scale * root], 1) / 2
        y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
        return (torch.stack([x, y, x, y], -1).view(-1, 1, 4) * stride + torch.cat([-half, half], 1)).view(-1, 4)


class OrientedRpn(nn.Module):
    """Proposals under `min_objectness` are never worth a RoI; the paper's models keep them all."""

    def __init__(self, width: int, *, anchor_scale: float = 8, min_objectness: float = 0) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.objectness = nn.Linear(width, len(_ASPECTS))
        self.deltas = nn.Linear(width, len(_ASPECTS) * _DELTAS)
        self.anchor_scale = anchor_scale
        self.min_objectness = min_objectness
        self.coder = MidpointCoder()
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)
        if min_objectness:  # such a network is to rate most anchors near 0, and starts that way
            nn.init.constant_(self.objectness.bias, -4)

    @torch.no_grad()
    def forward(self, maps: Sequence[Tensor]) -> list[LevelOutput]:
        """Every anchor's outputs, without gradient: the loss recomputes the few that it reads."""
        levels = []
        for feature_map, stride in zip(maps, STRIDES, strict=True):
            batch, _, height, width = feature_map.shape
            hidden = as_rows(self.conv(feature_map).relu_())
            anchors = grid_anchors(height, width, stride, self.anchor_scale, feature_map.device)
            logits, deltas = self.objectness(hidden).view(batch, -1), self.deltas(hidden).view(batch, -1, _DELTAS)
            levels.append(LevelOutput(anchors, logits.float(), deltas))
        return levels

    def propose(self, levels: Sequence[LevelOutput], image: int, budget: int, min_objectness: float = 0) -> Proposals:
        """The best `budget` boxes of one image of the batch, best first."""
        floor = math.log(min_objectness / (1 - min_objectness)) if min_objectness else -math.inf
        candidates, left_out = [], []
        for anchors, logits, deltas in levels:
            above = (logits[image] > floor).nonzero()[:, 0]
            top, order = logits[image, above].topk(min(budget + 1, len(above)))
            chosen = above[order[:budget]]
            candidates.append((anchors[chosen], deltas[image, chosen], top[:budget]))
            left_out.append(top[budget:])
        counts = [len(level[0]) for level in candidates]
        anchors, deltas, logits = (torch.cat(column) for column in zip(*candidates, strict=True))
        boxes = self.coder.decode(anchors, deltas.float())
        level = torch.repeat_interleave(torch.tensor(counts, device=boxes.device))
        kept = hull_nms(hulls(boxes), logits, _NMS_IOU, level)
        missed = torch.cat([*left_out, logits[kept[budget:]], logits.new_tensor([-math.inf])]).max().sigmoid()
        return Proposals(boxes[kept[:budget]], logits[kept[:budget]].sigmoid(), float(missed))

    def outputs_at(self, maps: Sequence[Tensor], image: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and deltas of single anchors, from the 3x3 patches under them.

        The loss reads few of the anchors, so this spares a dense backward pass.
        """
        cell, aspect = anchor // len(_ASPECTS), anchor % len(_ASPECTS)
        taps = torch.arange(-1, 2, device=anchor.device)
        patches = maps[0].new_zeros(len(anchor), 3, 3, maps[0].shape[1])
        for feature_map in maps:
            _, channels, height, width = feature_map.shape
            here = ((cell >= 0) & (cell < height * width)).nonzero()[:, 0]
            row = (cell[here] // width)[:, None, None] + taps[:, None]
            column = (cell[here] % width)[:, None, None] + taps
            on_map = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = ((image[here, None, None] * height + row) * width + column) * on_map
            values = as_rows(feature_map).index_select(0, index.flatten()).view(-1, 3, 3, channels)
            patches = patches.index_copy(0, here, values * on_map[..., None])
            cell = cell - height * width
        hidden = F.linear(patches.flatten(1), self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu()
        each = torch.arange(len(anchor), device=anchor.device)
        deltas = self.deltas(hidden).view(-1, len(_ASPECTS), _DELTAS)
        return self.objectness(hidden)[each, aspect].float(), deltas[each, aspect].float()
