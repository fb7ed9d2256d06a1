"""Two layers whose stock CPU kernels would take a quarter of a StripNet's training step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

_FAST_KERNEL_COLUMNS = 3  # oneDNN has a fast depthwise weight gradient up to this width


class DepthwiseConv(nn.Conv2d):
    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__(channels, channels, (height, width), padding=(height // 2, width // 2), groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        learning = x.requires_grad and x.is_cpu and not torch.is_autocast_enabled("cpu")
        if learning and self.kernel_size[1] > _FAST_KERNEL_COLUMNS:
            return _WideDepthwise.apply(x, self.weight, self.bias)
        return super().forward(x)


class _WideDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, padding="same", groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensors
        of_input = F.conv2d(gradient, weight.flip(2, 3), padding="same", groups=len(weight))
        if weight.shape[2] == 1:  # on its side, a strip is one column wide
            of_weight = _weight_gradient(x.mT, gradient.mT, weight.shape[3], 1).mT
        else:
            of_weight = _weight_gradient(x, gradient, *weight.shape[2:])
        return of_input, of_weight, gradient.sum((0, 2, 3))


def _weight_gradient(x: Tensor, gradient: Tensor, height: int, width: int) -> Tensor:
    """A few of the kernel's columns at a time."""
    channels, columns, parts = x.shape[1], x.shape[3], []
    x, gradient = F.pad(x, (width // 2,) * 2), gradient.contiguous(memory_format=torch.channels_last)
    for first in range(0, width, _FAST_KERNEL_COLUMNS):
        shape = (channels, 1, height, min(_FAST_KERNEL_COLUMNS, width - first))
        seen = x[..., first : first + columns + shape[3] - 1].contiguous(memory_format=torch.channels_last)
        parts.append(conv2d_weight(seen, shape, gradient, padding=(height // 2, 0), groups=channels))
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
