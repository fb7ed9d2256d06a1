"""The small backbone of `strip-rcnn-n`."""

import timm
from torch import Tensor, nn

WIDTHS = (32, 64, 96, 128)
_TIMM_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"


class MobileNet(nn.Module):
    """MobileNetV4-Conv-S without the wide layers that serve its classifier."""

    def __init__(self, *, imagenet: bool = False) -> None:
        super().__init__()
        source = timm.create_model(_TIMM_NAME, pretrained=imagenet)
        self.stem = nn.Sequential(source.get_submodule("conv_stem"), source.get_submodule("bn1"))
        # Edge filters need no retraining, and their maps are the largest: this saves a tenth of a step.
        self.stem.requires_grad_(False)
        self.stages = nn.ModuleList(source.get_submodule(f"blocks.{index}") for index in range(len(WIDTHS)))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
