"""StripNet: a backbone whose attention is a pair of long, thin depthwise convolutions."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.models.ops.cpu_layers import DepthwiseConv, Dropout

STRIP_TAPS = 19
_MLP_RATIOS = (8, 8, 4, 4)


class StripGate(nn.Module):
    """Multiplies its input by what a square, a horizontal and a vertical kernel see around it."""

    def __init__(self, channels: int, taps: int = STRIP_TAPS) -> None:
        super().__init__()
        self.square = DepthwiseConv(channels, 5, 5)
        self.horizontal = DepthwiseConv(channels, 1, taps)
        self.vertical = DepthwiseConv(channels, taps, 1)
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mix(self.vertical(self.horizontal(self.square(x))))


class StripBlock(nn.Module):
    def __init__(self, channels: int, gate: nn.Module, *, mlp_ratio: int, dropout: float) -> None:
        super().__init__()
        hidden = channels * mlp_ratio
        self.attention_norm = nn.BatchNorm2d(channels)
        self.attention_in = nn.Conv2d(channels, channels, 1)
        self.gate = gate
        self.attention_out = nn.Conv2d(channels, channels, 1)
        self.attention_scale = nn.Parameter(torch.full((channels,), 0.01))
        self.mlp_norm = nn.BatchNorm2d(channels)
        self.mlp_in = nn.Conv2d(channels, hidden, 1)
        self.mlp_spatial = DepthwiseConv(hidden, 3, 3)
        self.mlp_out = nn.Conv2d(hidden, channels, 1)
        self.mlp_scale = nn.Parameter(torch.full((channels,), 0.01))
        self.dropout = Dropout(dropout)
        self.drop_path = 0.0

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        attended = normed + self.attention_out(self.gate(F.gelu(self.attention_in(normed))))
        x = x + self._branch(attended, self.attention_scale)
        hidden = self.dropout(F.gelu(self.mlp_spatial(self.mlp_in(self.mlp_norm(x)))))
        return x + self._branch(self.dropout(self.mlp_out(hidden)), self.mlp_scale)

    def _branch(self, x: Tensor, scale: Tensor) -> Tensor:
        """Scales a branch, and in training drops it for some of the images."""
        return x * (scale[:, None, None] * F.dropout(x.new_ones(len(x), 1, 1, 1), self.drop_path, self.training))


class StripStage(nn.Module):
    def __init__(self, embed: nn.Conv2d, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.embed = embed
        self.embed_norm = nn.BatchNorm2d(embed.out_channels)
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(embed.out_channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.embed_norm(self.embed(x)))
        return self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class StripNet(nn.Module):
    """Returns maps at strides 4, 8, 16 and 32."""

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        *,
        gate: Callable[[int], nn.Module] = StripGate,
        dropout: float = 0.1,
        drop_path: float = 0.15,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for index, (width, depth, ratio) in enumerate(zip(widths, depths, _MLP_RATIOS, strict=True)):
            embed = nn.Conv2d(widths[index - 1], width, 3, 2, 1) if index else nn.Conv2d(3, width, 7, 4, 3)
            blocks = [StripBlock(width, gate(width), mlp_ratio=ratio, dropout=dropout) for _ in range(depth)]
            self.stages.append(StripStage(embed, blocks))
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                fan_out = math.prod(conv.kernel_size) * conv.out_channels / conv.groups
                nn.init.normal_(conv.weight, std=math.sqrt(2 / fan_out))
                nn.init.zeros_(conv.bias)
        self.set_drop_path(drop_path)

    def set_drop_path(self, last_rate: float) -> None:
        """The chance that training skips a branch rises from none in the first block to this in the last."""
        blocks = [block for block in self.modules() if isinstance(block, StripBlock)]
        for index, block in enumerate(blocks):
            block.drop_path = last_rate * index / (len(blocks) - 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
