"""The small backbone of `strip-rcnn-n`: MobileNetV4-Conv-S, less the wide layers before its classifier.

It is declared here, under timm's tensor names, because importing timm takes longer than detecting
a small scene does, and because stored models must not depend on timm's version.
"""

from collections import OrderedDict
from typing import Self

from torch import Tensor, nn

from rsdet.models.ops.cpu_layers import DepthwiseConv

WIDTHS = (32, 64, 96, 128)
TIMM_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"
# Each block of the last two stages: first depthwise kernel, hidden width, second depthwise kernel.
_BOTTLENECKS = (
    ((5, 192, 5), (0, 192, 3), (0, 192, 3), (0, 192, 3), (0, 192, 3), (3, 384, 0)),
    ((3, 576, 3), (5, 512, 5), (0, 512, 5), (0, 384, 5), (0, 512, 3), (0, 512, 3)),
)


def conv_unit(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    *,
    depthwise: bool = False,
    relu: bool = True,
    norm: str = "bn",
) -> nn.Sequential:
    """Convolution, BatchNorm and ReLU."""
    conv = (
        DepthwiseConv(inputs, kernel, kernel, stride=stride, bias=False)
        if depthwise
        else nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    )
    activation = nn.ReLU(inplace=True) if relu else nn.Identity()
    return nn.Sequential(OrderedDict([("conv", conv), (norm, nn.BatchNorm2d(outputs)), ("act", activation)]))


class InvertedBottleneck(nn.Module):
    """Halves the map where it changes the width; a kernel of 0 leaves that convolution out."""

    def __init__(self, inputs: int, outputs: int, start_kernel: int, hidden: int, mid_kernel: int) -> None:
        super().__init__()
        self.residual = inputs == outputs
        stride = 1 if self.residual else 2
        self.dw_start = (
            conv_unit(inputs, inputs, start_kernel, depthwise=True, relu=False) if start_kernel else nn.Identity()
        )
        self.pw_exp = conv_unit(inputs, hidden, 1)
        self.dw_mid = conv_unit(hidden, hidden, mid_kernel, stride, depthwise=True) if mid_kernel else nn.Identity()
        self.pw_proj = conv_unit(hidden, outputs, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pw_proj(self.dw_mid(self.pw_exp(self.dw_start(x))))
        return y + x if self.residual else y


class MobileNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Edge filters need no retraining, and their maps are the largest, so they stay as they start.
        self.stem = nn.Sequential(*conv_unit(3, 32, 3, 2)).requires_grad_(False)
        self.stages = nn.ModuleList(
            nn.Sequential(conv_unit(32, hidden, 3, 2, norm="bn1"), conv_unit(hidden, width, 1, norm="bn1"))
            for hidden, width in zip((32, 96), WIDTHS, strict=False)
        )
        for inputs, width, (first, *rest) in zip(WIDTHS[1:], WIDTHS[2:], _BOTTLENECKS, strict=False):
            blocks = [InvertedBottleneck(width, width, *shape) for shape in rest]
            self.stages.append(nn.Sequential(InvertedBottleneck(inputs, width, *first), *blocks))

    def load_imagenet(self) -> None:
        """Downloads timm's weights, unless they are in its cache."""
        import timm

        source = timm.create_model(TIMM_NAME, pretrained=True)
        names = ["conv_stem", "bn1", *(f"blocks.{index}" for index in range(len(WIDTHS)))]
        for ours, name in zip([self.stem[0], self.stem[1], *self.stages], names, strict=True):
            ours.load_state_dict(source.get_submodule(name).state_dict())

    def train(self, mode: bool = True) -> Self:
        """A frozen stem keeps its norm's statistics too."""
        super().train(mode)
        self.stem.train(mode and next(self.stem.parameters()).requires_grad)
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
