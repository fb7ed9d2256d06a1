"""A small network that says, for each axis of a chip, how likely it is, and the object's sides if it is right."""

import math

import torch
from torch import Tensor, nn

from rsdet.support.hardware import has_bf16
from rsdet.training.orientation.chips import AXES, DIRECTIONS, STEP_RAD, sample_rings

_RINGS, _SPOKES, _RADIUS = 24, 96, 0.53
_COLUMNS = _SPOKES // 4  # after the strides
_AXES_PER_COLUMN = DIRECTIONS // _COLUMNS
_USUAL_LOG_SIDE = -0.5


class RingConv(nn.Module):
    """A convolution over (rings, spokes), in which the last spoke adjoins the first."""

    def __init__(
        self, inputs: int, outputs: int, kernel: tuple[int, int], stride: int = 1, *, dilation: int = 1
    ) -> None:
        super().__init__()
        self.wrap = kernel[1] // 2 * dilation
        ring_padding = kernel[0] // 2 if kernel[1] > 1 else 0
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (ring_padding, 0), (1, dilation), bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.wrap:
            x = torch.cat([x[..., -self.wrap :], x, x[..., : self.wrap]], 3)
        return torch.relu(self.norm(self.conv(x)))


class AxisNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            RingConv(3, 32, (5, 5), 2),
            RingConv(32, 48, (3, 3), 2),
            RingConv(48, 48, (3, 3)),
            RingConv(48, 96, (_RINGS // 4, 1)),  # joins the rings
            RingConv(96, 96, (1, 5), dilation=3),
            RingConv(96, 96, (1, 3)),
        )
        self.head = nn.Conv2d(96, 2 * _AXES_PER_COLUMN, 1, bias=False)
        nn.init.normal_(self.head.weight, std=0.005)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, chips: Tensor, turns: Tensor, senses: Tensor, reaches: Tensor, centres: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Log probabilities (N, AXES), and log sides (N, AXES, 2) in diagonals of the label, along the axis first.

        The network sees each chip turned by `turns` steps, mirrored where `senses` is -1, out to `reaches` times the
        usual radius, and around `centres`. Its answers are taken back to the chip's own axes and scale.
        """
        radii = (torch.arange(_RINGS) + 0.5) * (_RADIUS / _RINGS) * reaches[:, None]
        angles_rad = turns[:, None] * STEP_RAD + senses[:, None] * torch.arange(_SPOKES) * (math.tau / _SPOKES)
        rings = sample_rings(chips.float() / 255, centres, radii, angles_rad)
        rings = rings - rings.mean((2, 3), keepdim=True)
        rings = rings / (rings.square().mean((1, 2, 3), keepdim=True).sqrt() + 0.02)
        with torch.autocast("cpu", torch.bfloat16, has_bf16(rings.device)):
            features = self.trunk(rings.contiguous(memory_format=torch.channels_last))
        # Each column answers for the directions on both sides of it, and opposite directions are one.
        answers = self.head(features.float()).reshape(-1, 2, _AXES_PER_COLUMN, 2, _COLUMNS // 2).mean(3).mT.flatten(2)
        seen_at = ((torch.arange(2 * AXES) - turns[:, None]) * senses[:, None] + _AXES_PER_COLUMN // 2) % (2 * AXES)
        logits, log_sides = answers.take_along_dim(seen_at[:, None], 2).unflatten(2, (2, AXES)).unbind(1)
        return logits.sum(1).log_softmax(1), log_sides.mT + reaches.log()[:, None, None] + _USUAL_LOG_SIDE
