"""A detector rewritten for inference: the same function, in fewer and cheaper steps."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from rsdet.models.architectures import Network
from rsdet.models.backbones.resnet import ResNet
from rsdet.models.optimize.int8 import has_vnni, use_int8
from rsdet.models.optimize.onednn import has_onednn, use_onednn
from rsdet.models.optimize.winograd import WinogradConv, use_winograd
from rsdet.models.stripnet import StripBlock

_BAND_VALUES = 1 << 21  # of an MLP's hidden map, which then stays in a CPU's cache


@torch.no_grad()
def optimize_for_inference(detector: Network, device: torch.device, dtype: torch.dtype, int8: bool = False) -> Network:
    """A copy with norms and layer scales folded away, channels-last, in `dtype`."""
    tuned = copy.deepcopy(detector).eval().requires_grad_(False)
    _fold(tuned)
    # Without VNNI, integers are only twice as fast as floats, and Winograd's method gains more.
    onednn = device.type == "cpu" and has_onednn(dtype)
    if onednn and dtype == torch.float32 and not (int8 and has_vnni()):
        # With AVX-512, products are so cheap that a narrow layer's transforms cost more than they save.
        use_winograd(tuned, WinogradConv, narrowest=128 if torch.cpu.get_capabilities().get("avx512_f") else 64)
    if int8:
        use_int8(tuned, dtype)
    tuned.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if onednn:
        use_onednn(tuned)
    return tuned


class FoldedStripBlock(nn.Module):
    def __init__(self, block: StripBlock) -> None:
        super().__init__()
        gain, shift = _as_affine(block.attention_norm)
        self.attention_in = _after_affine(block.attention_in, gain, shift)
        self.attention_activation = _InPlaceGelu()
        self.gate = block.gate
        # The block adds its normalised input too, inside the layer scale.
        self.skip_gain = nn.Parameter((1 + block.attention_scale * gain)[:, None, None], requires_grad=False)
        self.attention_out = _before_affine(block.attention_out, block.attention_scale, block.attention_scale * shift)
        self.mlp_in = _after_affine(block.mlp_in, *_as_affine(block.mlp_norm))
        self.mlp_spatial = block.mlp_spatial
        self.mlp_activation = _InPlaceGelu()
        self.mlp_out = _before_affine(block.mlp_out, block.mlp_scale, 0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.attention_out(self.gate(self.attention_activation(self.attention_in(x)))).addcmul_(x, self.skip_gain)
        batch, _, height, width = x.shape
        hidden_row = batch * width * self.mlp_in.out_channels
        banded = x.is_cpu and height * hidden_row > 4 * _BAND_VALUES
        rows = max(_BAND_VALUES // hidden_row, 16) if banded else height
        out = torch.empty_like(x)
        for top in range(0, height, rows):
            # One more row on each side feeds the 3x3 kernel.
            start, band = max(top - 1, 0), slice(top, top + rows)
            hidden = self.mlp_spatial(self.mlp_in(x[:, :, start : top + rows + 1]))
            change = self.mlp_out(self.mlp_activation(hidden[:, :, top - start : top - start + rows]))
            torch.add(x[:, :, band], change, out=out[:, :, band])
        return out


class _InPlaceGelu(nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(x)


class FoldedBottleneck(nn.Module):
    """torchvision's block with its norms folded, and with a ReLU for each place where it uses its one."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        _fold(block)
        steps = (block.conv1, nn.ReLU(inplace=True), block.conv2, block.bn2, nn.ReLU(inplace=True), block.conv3)
        self.branch, self.shortcut = nn.Sequential(*steps), block.downsample or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def _fold(module: nn.Module) -> None:
    if isinstance(module, ResNet):
        module.stages = nn.ModuleList(
            nn.Sequential(*map(FoldedBottleneck, stage.children())) for stage in module.stages
        )
    for name, child in module.named_children():
        if isinstance(child, StripBlock):
            setattr(module, name, FoldedStripBlock(child))
        else:
            _fold(child)
    # Outside StripNet's blocks, a norm that is declared after a convolution is applied right after it.
    for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(module.named_children())):
        if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:  # a subclass may also activate
            setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, nn.Identity())


def _as_affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    gain = norm.weight * (norm.get_buffer("running_var") + norm.eps).rsqrt()
    return gain, norm.bias - gain * norm.get_buffer("running_mean")


def _after_affine(pointwise: nn.Conv2d, gain: Tensor, shift: Tensor) -> nn.Conv2d:
    pointwise.get_parameter("bias").add_(pointwise.weight.flatten(1) @ shift)
    pointwise.weight.mul_(gain[:, None, None])
    return pointwise


def _before_affine(conv: nn.Conv2d, gain: Tensor, shift: Tensor | float) -> nn.Conv2d:
    conv.weight.mul_(gain[:, None, None, None])
    conv.get_parameter("bias").mul_(gain).add_(shift)
    return conv
