"""ResNet and ResNeXt backbones, frozen as the papers freeze them."""

from typing import Self

from torch import Tensor, nn

from rsdet.models.ops.deform_conv import ModulatedDeformableConv

WIDTHS = (256, 512, 1024, 2048)
_SHAPES = {  # depths, groups, width of a group, timm's copy of the ImageNet weights that the papers start from
    "r50": ((3, 4, 6, 3), 1, 64, "resnet50.tv_in1k"),
    "r101": ((3, 4, 23, 3), 1, 64, "resnet101.tv_in1k"),
    "x101": ((3, 4, 23, 3), 32, 4, "resnext101_32x4d.gluon_in1k"),
}


class ResNet(nn.Module):
    """`r50`, `r101`, or `x101`, which is ResNeXt-101 with DCNv2 in its last three stages."""

    def __init__(self, variant: str) -> None:
        from torchvision.models import resnet  # slow to import, and only these backbones need it

        super().__init__()
        depths, groups, group_width, self.timm_name = _SHAPES[variant]
        net = resnet.ResNet(
            resnet.Bottleneck, list(depths), groups=groups, width_per_group=group_width, zero_init_residual=True
        )
        self.stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool).requires_grad_(False)
        self.stages = nn.ModuleList([net.layer1.requires_grad_(False), net.layer2, net.layer3, net.layer4])
        if variant == "x101":
            for block in (*net.layer2, *net.layer3, *net.layer4):
                block.conv2 = ModulatedDeformableConv(block.conv2.in_channels, block.stride, groups, offset_groups=4)

    def load_imagenet(self) -> None:
        """Downloads timm's weights, unless they are in its cache."""
        import timm

        source = timm.create_model(self.timm_name, pretrained=True)
        names = ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4")
        for ours, name in zip([self.stem[0], self.stem[1], *self.stages], names, strict=True):
            theirs = source.get_submodule(name).state_dict()
            # Only the deformable offsets are new.
            ours.load_state_dict(
                {
                    key: own if ".offsets." in key else theirs[key.replace(".taps", "")]
                    for key, own in ours.state_dict().items()
                }
            )

    def train(self, mode: bool = True) -> Self:
        """The norms always keep their stored statistics: detection batches are too small to give others."""
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
