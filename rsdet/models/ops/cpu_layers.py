"""Two layers whose stock CPU kernels would take up to half of a training step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

_FAST_KERNEL_COLUMNS = 3  # oneDNN has a fast depthwise weight gradient up to this width


class DepthwiseConv(nn.Conv2d):
    def __init__(self, channels: int, height: int, width: int, *, stride: int = 1, bias: bool = True) -> None:
        padding = (height // 2, width // 2)
        super().__init__(channels, channels, (height, width), stride, padding, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        is_slow = self.kernel_size[1] > _FAST_KERNEL_COLUMNS or self.stride[0] > 1
        if not (is_slow and x.requires_grad and x.is_cpu):
            return super().forward(x)
        x = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return _Depthwise.apply(x, self.weight.to(x.dtype), bias, self.stride[0])


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride, context.padding = stride, (weight.shape[2] // 2, weight.shape[3] // 2)
        return F.conv2d(x, weight, bias, stride, context.padding, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (x, weight), stride = context.saved_tensors, context.stride
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        if stride == 1:
            of_input = F.conv2d(gradient, weight.flip(2, 3), padding=context.padding, groups=len(weight))
        else:  # with a stride, only fp32 has a fast kernel
            layout = (stride, context.padding, 1, len(weight))
            wide = weight.float().to(memory_format=torch.channels_last)
            of_input = conv2d_input(x.shape, wide, gradient.float(), *layout).to(x.dtype)
        if weight.shape[2] == 1:  # on its side, a strip is one column wide
            of_weight = _weight_gradient(x.mT, gradient.mT, weight.shape[3], 1, stride).mT
        else:
            of_weight = _weight_gradient(x, gradient, weight.shape[2], weight.shape[3], stride)
        return of_input, of_weight, gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None, None


def _weight_gradient(x: Tensor, gradient: Tensor, height: int, width: int, stride: int) -> Tensor:
    """A few of the kernel's columns at a time."""
    channels, parts = x.shape[1], []
    x = F.pad(x, (width // 2, width // 2, height // 2, height // 2))
    gradient = gradient.contiguous(memory_format=torch.channels_last)
    rows, columns = ((side - 1) * stride for side in gradient.shape[2:])
    for first in range(0, width, _FAST_KERNEL_COLUMNS):
        shape = (channels, 1, height, min(_FAST_KERNEL_COLUMNS, width - first))
        seen = x[..., : rows + height, first : first + columns + shape[3]].contiguous(memory_format=torch.channels_last)
        parts.append(conv2d_weight(seen, shape, gradient, stride, groups=channels))
    return torch.cat(parts, 3)


class Dropout(nn.Dropout):
    """Takes eight choices from each random number, so its rate is the nearest 256th. For channels-last maps."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or x.numel() % 8:
            return super().forward(x)
        dropped = round(self.p * 256)
        noise = torch.empty(x.numel() // 8, dtype=torch.long).random_(-(1 << 63), None).view(torch.uint8)
        kept = noise.sub_(noise.clamp(max=dropped - 1)).clamp_(max=1)  # several times faster than a comparison
        return _Masking.apply(x, kept.view(x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2), 256 / (256 - dropped))


class _Masking(torch.autograd.Function):
    """Keeps a byte for each value until the backward pass, and not a float."""

    @staticmethod
    def forward(context: Any, x: Tensor, kept: Tensor, gain: float) -> Tensor:
        context.kept, context.gain = kept, gain
        return _masked(x, kept, gain)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _masked(gradient, context.kept, context.gain), None, None


def _masked(x: Tensor, kept: Tensor, gain: float) -> Tensor:
    out = kept.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), out, x, value=gain, out=out)
