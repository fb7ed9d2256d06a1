"""The feature pyramid of `strip-rcnn-n`, which does its work on the coarse maps and little on the finest."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.models.backbones.mobilenet import conv_unit
from rsdet.models.stripnet import StripBlock, StripGate

# Longer strips would mostly see a training crop's padding, and then meet ground in a tile.
_STRIP_TAPS_AT_16, _STRIP_TAPS_AT_32 = 11, 7


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = conv_unit(width, width, 3), conv_unit(width, width, 3, relu=False)
        nn.init.constant_(self.second.get_parameter("bn.weight"), 0.2)  # it starts near the identity

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x)) + x


class ContextPyramid(nn.Module):
    """Four backbone maps to five maps of one width, at strides 4 to 64.

    Each level is refined before it is passed down, so that a small object is judged with its surroundings.
    """

    def __init__(self, in_widths: Sequence[int], width: int) -> None:
        super().__init__()
        at_4, at_8, at_16, at_32 = in_widths
        self.refine = nn.ModuleList(
            [
                nn.Identity(),
                nn.Sequential(ResidualBlock(at_8), ResidualBlock(at_8)),
                nn.Sequential(ResidualBlock(at_16), _strip_block(at_16, _STRIP_TAPS_AT_16)),
                nn.Sequential(ResidualBlock(at_32), _strip_block(at_32, _STRIP_TAPS_AT_32)),
            ]
        )
        self.top_down = nn.ModuleList(
            [
                # The finest map is narrow, so each of its cells takes its own part of the cell above.
                nn.Sequential(conv_unit(at_8, 4 * at_4, 1, relu=False), nn.PixelShuffle(2)),
                nn.Sequential(conv_unit(at_16, at_8, 1, relu=False), nn.Upsample(scale_factor=2)),
                nn.Sequential(conv_unit(at_32, at_16, 1, relu=False), nn.Upsample(scale_factor=2)),
            ]
        )
        kernels = (3, 1, 1, 1)
        self.output = nn.ModuleList(conv_unit(inputs, width, k) for inputs, k in zip(in_widths, kernels, strict=True))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [self.refine[-1](maps[-1])]
        for level in reversed(range(len(maps) - 1)):
            merged.insert(0, self.refine[level](self.top_down[level](merged[0]) + maps[level]))
        levels = [output(x) for output, x in zip(self.output, merged, strict=True)]
        return [*levels, F.max_pool2d(levels[-1], 2, ceil_mode=True)]


def _strip_block(width: int, taps: int) -> StripBlock:
    block = StripBlock(width, StripGate(width, taps), mlp_ratio=2, dropout=0)
    for scale in (block.attention_scale, block.mlp_scale):
        nn.init.constant_(scale, 0.2)  # StripNet's own start suits a far longer schedule
    return block
