"""LSKNet, which is StripNet with another gate."""

import torch
from torch import Tensor, nn

from rsdet.models.ops.cpu_layers import DepthwiseConv


class SelectiveKernelGate(nn.Module):
    """Multiplies its input by a blend, chosen pixel by pixel, of a near and a far view around it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.near = DepthwiseConv(channels, 5, 5)
        self.far = nn.Conv2d(channels, channels, 7, padding=9, dilation=3, groups=channels)
        self.near_out = nn.Conv2d(channels, channels // 2, 1)
        self.far_out = nn.Conv2d(channels, channels // 2, 1)
        self.select = nn.Conv2d(2, 2, 7, padding=3)
        self.mix = nn.Conv2d(channels // 2, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x)
        near, far = self.near_out(near), self.far_out(self.far(near))
        both = torch.cat([near, far], 1)
        share = self.select(torch.stack([both.mean(1), both.amax(1)], 1)).sigmoid()
        return x * self.mix(near * share[:, :1] + far * share[:, 1:])
