"""Wide layers in 8-bit integers, on x86 CPUs.

Each layer's range is measured on the very tile that it is given. A range fixed beforehand would
clip imagery unlike its samples, and make a tile's boxes depend on which tiles came first.
"""

import torch
from torch import Tensor, nn

from rsdet.models.ops.deform_conv import DeformableConv

_STEPS = 252  # of 255, which leaves room for bf16's rounding
_FEWEST_INPUTS = 64
# Products for each input value, below which converting it costs more than is saved.
_FEWEST_PRODUCTS = {torch.float32: 192, torch.bfloat16: 1024}


def has_vnni() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class _Int8Layer(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_channels = len(weight)
        # Plain attributes, which `Module.to` leaves in fp32. Without VNNI, pairs of 8-bit products overflow.
        self.scales = weight.abs().flatten(1).amax(1).clamp(min=1e-12) / (127 if has_vnni() else 63)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.offsets = None if bias is None else bias.detach().clone()
        self.packed: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x) if len(x) else x.new_zeros(0, self.out_channels, *x.shape[2:])

    def _multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _levels(self, weight: Tensor) -> Tensor:
        return (weight.movedim(0, -1) / self.scales).movedim(-1, 0).round().to(torch.int8).contiguous()

    def _operands(self, x: Tensor) -> tuple[Tensor | float | None, ...]:
        """The input in 8 bits with its scale and zero, and the weights with theirs, as oneDNN takes them."""
        low, high = map(float, x.movedim(1, -1).aminmax())
        low, high = min(low, 0), max(high, 1e-12)
        gain = float(x.new_tensor(_STEPS / (high - low)))
        zero = round(-low * gain) + (low < 0)
        # By way of 16 bits, both conversions are vectorised.
        levels = torch.add(x.new_tensor(zero), x, alpha=gain).round_().to(torch.int16).to(torch.uint8)
        return levels, 1 / gain, zero, self.packed, self.scales, self.zeros, self.offsets


class Int8Conv(_Int8Layer):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.weight, conv.bias)
        self.layout = [*map(list, (conv.stride, conv.padding, conv.dilation)), 1]
        self.packed = torch.ops.onednn.qconv_prepack(self._levels(conv.weight), self.scales, 1.0, 0, *self.layout, None)

    def _multiply(self, x: Tensor) -> Tensor:
        return torch.ops.onednn.qconv_pointwise(*self._operands(x), *self.layout, 1.0, 0, x.dtype, "none", [], "")


class Int8Linear(_Int8Layer):
    """Also a 1x1 convolution, whose weights oneDNN's convolution would lay out anew on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.packed = torch.ops.onednn.qlinear_prepack(self._levels(weight.flatten(1)), None)

    def _multiply(self, x: Tensor) -> Tensor:
        cells = x.movedim(1, -1)
        rows = torch.ops.onednn.qlinear_pointwise(
            *self._operands(cells.flatten(0, -2)), 1.0, 0, x.dtype, "none", [], ""
        )
        return rows.view(*cells.shape[:-1], -1).movedim(-1, 1)


def use_int8(detector: nn.Module, dtype: torch.dtype) -> None:
    """The layers that give scores and boxes are narrow, and so stay as they are."""
    for name, layer in list(detector.named_modules()):
        if isinstance(layer, DeformableConv) and layer.groups == 1:
            layer.product = Int8Linear(layer.kernel(), None)
        elif isinstance(layer, nn.Linear) and layer.out_features >= _FEWEST_PRODUCTS[dtype]:
            detector.set_submodule(name, Int8Linear(layer.weight, layer.bias))
        elif isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.weight[0].numel() >= _FEWEST_INPUTS:
            products = layer.weight[:, 0].numel() / (layer.stride[0] * layer.stride[1])
            if products < _FEWEST_PRODUCTS[dtype] or name.endswith("offsets"):
                continue
            if layer.kernel_size != (1, 1):
                detector.set_submodule(name, Int8Conv(layer))
            elif layer.stride == (1, 1):
                detector.set_submodule(name, Int8Linear(layer.weight, layer.bias))
