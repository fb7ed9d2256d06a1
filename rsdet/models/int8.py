"""Wide layers in 8-bit integers, on x86 CPUs.

Each layer's range is measured on the very tile that it is given. A range fixed beforehand would
clip imagery unlike its samples, and make a tile's boxes depend on which tiles came first.
"""

import torch
from torch import Tensor, nn

from rsdet.models.deformable import DeformableConv

_STEPS = 252  # of 255, which leaves room for bf16's rounding
_FEWEST_INPUTS = 64
# Products for each input value, below which converting it costs more than is saved.
_FEWEST_PRODUCTS = {torch.float32: 192, torch.bfloat16: 1024}


def has_vnni() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class Int8Conv(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, conv: nn.Conv2d | None = None) -> None:
        """`conv` gives the stride, padding and dilation, if the kernel is not 1x1."""
        super().__init__()
        self.layout = [*map(list, (conv.stride, conv.padding, conv.dilation) if conv else ((1, 1), (0, 0), (1, 1))), 1]
        self.out_channels = len(weight)
        # Plain attributes, which `Module.to` leaves in fp32. Without VNNI, pairs of 8-bit products overflow.
        self.scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / (127 if has_vnni() else 63)
        self.zeros, self.offsets = (
            torch.zeros(len(weight), dtype=torch.long),
            None if bias is None else bias.detach().clone(),
        )
        levels = (weight / self.scales[:, None, None, None]).round().to(torch.int8).contiguous()
        self.packed = torch.ops.onednn.qconv_prepack(levels, self.scales, 1.0, 0, *self.layout, None)

    def forward(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_zeros(0, self.out_channels, *x.shape[2:])
        low, high = map(float, x.permute(0, 2, 3, 1).aminmax())
        low, high = min(low, 0), max(high, 1e-12)
        gain = float(x.new_tensor(_STEPS / (high - low)))
        zero = round(-low * gain) + (low < 0)
        levels = torch.add(x.new_tensor(zero), x, alpha=gain).round_().to(torch.uint8)
        weights = (self.packed, self.scales, self.zeros, self.offsets)
        return torch.ops.onednn.qconv_pointwise(
            levels, 1 / gain, zero, *weights, *self.layout, 1.0, 0, x.dtype, "none", [], ""
        )


class Int8Linear(Int8Conv):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight[..., None, None], bias)

    def forward(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_zeros(0, self.out_channels)
        return super().forward(x[None, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[0, 0]


def use_int8(detector: nn.Module, dtype: torch.dtype) -> None:
    """The layers that give scores and boxes are narrow, and so stay as they are."""
    for name, layer in list(detector.named_modules()):
        if isinstance(layer, DeformableConv) and layer.groups == 1:
            layer.product = Int8Linear(layer.kernel(), None)
        elif isinstance(layer, nn.Linear) and layer.out_features >= _FEWEST_PRODUCTS[dtype]:
            detector.set_submodule(name, Int8Linear(layer.weight, layer.bias))
        elif isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.weight[0].numel() >= _FEWEST_INPUTS:
            products = layer.weight[:, 0].numel() / (layer.stride[0] * layer.stride[1])
            if products >= _FEWEST_PRODUCTS[dtype] and not name.endswith("offsets"):
                detector.set_submodule(name, Int8Conv(layer.weight, layer.bias, layer))
