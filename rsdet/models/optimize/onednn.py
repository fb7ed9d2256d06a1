"""Layers that call oneDNN directly, on x86 CPUs.

PyTorch's own layers lay their weights out anew on every call, and apply an activation in a second pass over the map.
Its fp32 linear layers go to MKL, which runs at under half of oneDNN's speed on AMD's CPUs.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from rsdet.models.ops.deform_conv import DeformableConv

# oneDNN's ReLU turns NaN into 0, which would hide an overflow. With a slope too small to matter, it passes NaN on.
_ACTIVATIONS: dict[type, tuple[str, list[float], str]] = {
    nn.ReLU: ("leaky_relu", [1e-20], ""),
    nn.SiLU: ("swish", [], ""),
    nn.GELU: ("gelu", [], "none"),
}
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")
_SHAPES_KEPT, _LARGE_SIDE = 8, 32


def has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PackedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, activation: tuple[Any, ...] = _NO_ACTIVATION) -> None:
        super().__init__()
        self.bias, self.activation, self.out_channels = conv.bias, activation, conv.out_channels
        self.layout = (conv.padding, conv.stride, conv.dilation, conv.groups)
        # The best arrangement of the weights depends on the input's shape, and is the same for all large maps.
        pack = functools.partial(torch.ops.mkldnn._reorder_convolution_weight, conv.weight, *self.layout)
        self.packed_for = functools.lru_cache(_SHAPES_KEPT)(pack)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        packed = self.packed_for((*x.shape[:2], *(min(side, _LARGE_SIDE) for side in x.shape[2:])))
        return torch.ops.mkldnn._convolution_pointwise(x, packed, self.bias, *self.layout, *self.activation)


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: tuple[Any, ...] = _NO_ACTIVATION) -> None:
        super().__init__()
        self.bias, self.activation = bias, activation
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)  # for about that many rows

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, *self.activation)


def use_onednn(module: nn.Module) -> None:
    """An activation that is declared right after a layer is applied right after it, and becomes part of it."""
    children = [(name, child) for name, child in module.named_children() if not isinstance(child, nn.Identity)]
    for (name, layer), (next_name, following) in zip(children, [*children[1:], ("", None)], strict=False):
        if isinstance(layer, DeformableConv) and layer.groups == 1 and layer.product is None:
            layer.product = PackedLinear(layer.kernel(), None)
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            use_onednn(layer)
            continue
        activation = next((how for kind, how in _ACTIVATIONS.items() if isinstance(following, kind)), _NO_ACTIVATION)
        if activation is not _NO_ACTIVATION:
            setattr(module, next_name, nn.Identity())
        if isinstance(layer, nn.Conv2d):
            setattr(module, name, PackedConv(layer, activation))
        else:
            setattr(module, name, PackedLinear(layer.weight, layer.bias, activation))
