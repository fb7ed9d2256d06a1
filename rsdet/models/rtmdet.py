"""Rotated RTMDet, a one-stage detector, for inference."""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.boxes import wrap_angle
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import highest
from rsdet.models.assignment.targets import Size
from rsdet.models.detector import CONFIDENT, grow_until_uncrowded, scaled_budget

_STRIDES = (8, 16, 32)


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=nn.SiLU(inplace=True)))


class CspLayer(nn.Module):
    """Half of the channels go through the blocks, and half go round them."""

    def __init__(
        self, inputs: int, outputs: int, depth: int, *, residual: bool = False, attention: bool = False
    ) -> None:
        super().__init__()
        half = outputs // 2
        self.main, self.short, self.final = unit(inputs, half, 1), unit(inputs, half, 1), unit(outputs, outputs, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 5, groups=half), unit(half, half, 1))
            for _ in range(depth)
        )
        self.attention = nn.Conv2d(outputs, outputs, 1) if attention else None
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        main = self.main(x)
        for block in self.blocks:
            main = block(main) + main if self.residual else block(main)
        x = torch.cat([main, self.short(x)], 1)
        return self.final(
            x if self.attention is None else x * F.hardsigmoid(self.attention(x.mean((2, 3), keepdim=True)))
        )


class PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.widen = unit(width, width // 2, 1), unit(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.narrow(x)]
        for _ in range(3):  # pooling by 5 again and again pools by 5, 9 and 13
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return self.widen(torch.cat(pooled, 1))


class CspNext(nn.Module):
    def __init__(self, width: int, depths: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            unit(3, width // 2, 3, 2), unit(width // 2, width // 2, 3), unit(width // 2, width, 3)
        )
        self.stages = nn.ModuleList()
        for index, depth in enumerate(depths):
            last, width = index == len(depths) - 1, 2 * width
            layer = CspLayer(width, width, depth, residual=not last, attention=True)
            self.stages.append(
                nn.Sequential(unit(width // 2, width, 3, 2), *([PyramidPooling(width)] if last else []), layer)
            )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-len(_STRIDES) :]


class PathAggregation(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.reduce = nn.ModuleList(unit(2 * size, size, 1) for size in (2 * width, width))
        self.top_down = nn.ModuleList(CspLayer(2 * size, size, depth) for size in (2 * width, width))
        self.halve = nn.ModuleList(unit(size, size, 3, 2) for size in (width, 2 * width))
        self.bottom_up = nn.ModuleList(CspLayer(size, size, depth) for size in (2 * width, 4 * width))
        self.output = nn.ModuleList(unit(size, width, 3) for size in (width, 2 * width, 4 * width))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        x, reduced = maps[-1], []
        for reduce, layer, finer in zip(self.reduce, self.top_down, maps[-2::-1], strict=True):
            reduced.append(reduce(x))
            x = layer(torch.cat([F.interpolate(reduced[-1], scale_factor=2), finer], 1))
        merged = [x]
        for halve, layer in zip(self.halve, self.bottom_up, strict=True):
            merged.append(layer(torch.cat([halve(merged[-1]), reduced.pop()], 1)))
        return [output(x) for output, x in zip(self.output, merged, strict=True)]


class DenseOutput(NamedTuple):
    logits: Tensor  # (B, K, H, W)
    distances: Tensor  # (B, 4, H, W): left, top, right and bottom, in pixels
    angles: Tensor  # (B, 1, H, W)


class LevelHead(nn.Module):
    def __init__(self, width: int, classes: int, stride: int, exponential: bool) -> None:
        super().__init__()
        self.class_tower, self.box_tower = (
            nn.Sequential(unit(width, width, 3), unit(width, width, 3)) for _ in range(2)
        )
        self.logits, self.distances, self.angle = (nn.Conv2d(width, outputs, 1) for outputs in (classes, 4, 1))
        self.stride, self.exponential = stride, exponential

    def forward(self, x: Tensor) -> DenseOutput:
        hidden = self.box_tower(x)
        distances = self.distances(hidden).float()
        distances = (distances.exp() if self.exponential else distances) * self.stride
        return DenseOutput(self.logits(self.class_tower(x)).float(), distances, self.angle(hidden).float())


class Rtmdet(nn.Module):
    """Takes normalised BGR images. `exponential` says how distances are coded, which the weights do not show."""

    def __init__(self, stem_width: int, depths: Sequence[int], classes: int, *, exponential: bool) -> None:
        super().__init__()
        self.backbone = CspNext(stem_width, depths)
        self.neck = PathAggregation(4 * stem_width, depths[0])
        self.levels = nn.ModuleList(LevelHead(4 * stem_width, classes, stride, exponential) for stride in _STRIDES)

    def features(self, images: Tensor) -> list[Tensor]:
        return self.neck(self.backbone(images))

    def forward(self, images: Tensor) -> list[DenseOutput]:
        return [head(x) for head, x in zip(self.levels, self.features(images), strict=True)]

    @torch.no_grad()
    def predict(
        self, images: Tensor, sizes: Sequence[Size], *, min_score: float = 0.05, budget: int = 2000
    ) -> list[Detections]:
        budget = scaled_budget(budget, images)
        attempt = functools.partial(_attempt, self(images), min(min_score, CONFIDENT))
        return grow_until_uncrowded(attempt, range(len(sizes)), budget, min_score)


def _attempt(outputs: Sequence[DenseOutput], min_score: float, images: slice, budget: int) -> tuple[Detections, Tensor]:
    numbers = range(len(outputs[0].logits))[images]
    found, left_out = zip(*(_candidates(outputs, min_score, image, budget) for image in numbers), strict=True)
    return Detections.of_batch(found).suppress(NMS_IOU), torch.stack(left_out)


def _candidates(outputs: Sequence[DenseOutput], min_score: float, image: int, budget: int) -> tuple[Detections, Tensor]:
    parts, left_out = [], [outputs[0].logits.new_zeros(1)]
    for (logits, distances, angles), stride in zip(outputs, _STRIDES, strict=True):
        scores = logits[image].sigmoid()
        places = (scores > min_score).nonzero()
        best = places[highest(logits[image][*places.T], budget + 1)]  # scores near 1 tie
        top = scores[*best.T]
        left_out.append(top[budget:])
        label, row, column = best[:budget].T
        (left, above, right, below), angle = distances[image, :, row, column], angles[image, 0, row, column]
        dx, dy, cos, sin = (right - left) / 2, (below - above) / 2, angle.cos(), angle.sin()
        centre = (column * stride + dx * cos - dy * sin, row * stride + dx * sin + dy * cos)
        parts.append(
            Detections(torch.stack([*centre, left + right, above + below, wrap_angle(angle)], 1), top[:budget], label)
        )
    found = Detections.join(parts)
    return found[(found.boxes[:, 2:4] > 0).all(1)], torch.cat(left_out).max()
