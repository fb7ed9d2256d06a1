"""A 3x3 convolution in a fifth of the multiplications, for wide layers on a CPU.

Winograd's method evaluates blocks of the input and the kernel as polynomials at a few points,
multiplies there, and interpolates back. PyTorch's CPU kernels do not use it.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.models.ops.roi_align import BINS

_NARROWEST = 64
_BLOCKS_AT_ONCE = 256  # enough for fast matrix products, and few enough to stay in cache
# Larger blocks are faster and round more, so deep stacks of layers keep to blocks of 4.
_BLOCK_SIDES = {"neck": 6, "rpn": 6, "head": BINS}
_FEWEST_TRAINING_CELLS = 2048  # on a smaller map, transforming the kernel costs more than is saved


class Blocks:
    """Convolves (B, H, W, C) maps, `side` x `side` outputs at a time."""

    def __init__(self, side: int, dilation: int) -> None:
        self.side, self.dilation = side, dilation
        # Points spread evenly around the projective line keep the rounding error small.
        angles = torch.arange(side + 2, dtype=torch.float64)[:, None] * torch.pi / (side + 2)

        def evaluation(terms: int) -> Tensor:
            power = torch.arange(terms)
            return angles.sin() ** power * angles.cos() ** power.flip(0)

        self.kernel_to_points = torch.kron(evaluation(3), evaluation(3)).float()
        self.to_points = evaluation(side + 2).inverse().T.float().contiguous()
        self.from_points = evaluation(side).T.float().contiguous()

    def kernel(self, weight: Tensor) -> Tensor:
        """A convolution's weight, as (points, inputs, outputs)."""
        taps = weight.permute(2, 3, 1, 0)
        return (self.kernel_to_points @ taps.reshape(9, -1)).view(-1, *taps.shape[2:])

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        side, out = self.side, x.new_empty(*x.shape[:3], kernel.shape[2])
        for points, (images, rows, columns), target in self._bands(x, out):
            blocks = _transform(self.from_points, points @ kernel).view(side, side, images, rows, columns, -1)
            band = blocks.new_empty(images, rows, side, columns, side, kernel.shape[2])
            torch.add(blocks.permute(2, 3, 0, 4, 1, 5), 0 if bias is None else bias, out=band)
            target.copy_(band.view(images, rows * side, columns * side, -1)[:, : target.shape[1], : target.shape[2]])
        return out

    def weight_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        side, channels = self.side, (x.shape[3], gradient.shape[3])
        total = x.new_zeros((side + 2) ** 2, *channels)
        for points, (images, rows, columns), band in self._bands(x, gradient):
            band = F.pad(band, (0, 0, 0, -band.shape[2] % side, 0, -band.shape[1] % side))
            blocks = band.view(images, rows, side, columns, side, -1).permute(2, 4, 0, 1, 3, 5)
            total.baddbmm_(points.mT, _transform(self.from_points.T, blocks).view(len(total), -1, channels[1]))
        return (self.kernel_to_points.T @ total.flatten(1)).view(3, 3, *channels).permute(3, 2, 0, 1)

    def _bands(self, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, tuple[int, ...], Tensor]]:
        """For each band of `out`: its input as (points, blocks, C), the blocks' arrangement, and the band."""
        side, span, step = self.side, self.side + 2, self.dilation
        # A dilated kernel is a plain one on each of the lattices that it steps along.
        for row, column in itertools.product(range(min(step, x.shape[1])), range(min(step, x.shape[2]))):
            lattice, lattice_out = x[:, row::step, column::step], out[:, row::step, column::step]
            batch, height, width, channels = lattice.shape
            band = side * max(_BLOCKS_AT_ONCE // -(-width // side), 1)
            images = max(band // (height + -height % side), 1)
            for first, top in itertools.product(range(0, batch, images), range(0, height, band)):
                part, rows = slice(first, first + images), min(band, height - top)
                source = lattice[part, max(top - 1, 0) : top + rows + 1]
                above = int(top == 0)
                below = rows + -rows % side + 2 - above - source.shape[1]
                padded = F.pad(source, (0, 0, 1, -width % side + 1, above, below))
                patches = padded.unfold(1, span, side).unfold(2, span, side).permute(4, 5, 0, 1, 2, 3)
                points = _transform(self.to_points, patches).view(span * span, -1, channels)
                yield points, patches.shape[2:5], lattice_out[part, top : top + rows]


class WinogradConv(nn.Module):
    """Stands in for a dense, padded 3x3 `conv` at inference."""

    kernel: Tensor

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__()
        self.blocks, self.bias = Blocks(side, conv.dilation[0]), conv.bias
        self.register_buffer("kernel", self.blocks.kernel(conv.weight.detach()))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks.convolve(x.permute(0, 2, 3, 1), self.kernel, self.bias).permute(0, 3, 1, 2)


class TrainableWinogradConv(nn.Module):
    """Stands in for it in training, with the same parameters."""

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__()
        self.blocks, self.weight, self.bias = Blocks(side, conv.dilation[0]), conv.weight, conv.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() < _FEWEST_TRAINING_CELLS * x.shape[1]:
            return F.conv2d(x, self.weight, self.bias, 1, self.blocks.dilation, self.blocks.dilation)
        return _Convolution.apply(x, self.weight, self.bias, self.blocks)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, blocks: Blocks) -> Tensor:
        context.save_for_backward(x, weight)
        context.blocks = blocks
        # Detached, or it would count as a view, which later layers may not change in place.
        return blocks.convolve(x.permute(0, 2, 3, 1), blocks.kernel(weight), bias).permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), blocks, wanted = context.saved_tensors, context.blocks, context.needs_input_grad
        gradient, turned = gradient.permute(0, 2, 3, 1), weight.flip(2, 3).transpose(0, 1)
        return (
            blocks.convolve(gradient, blocks.kernel(turned), None).permute(0, 3, 1, 2) if wanted[0] else None,
            blocks.weight_gradient(x.permute(0, 2, 3, 1), gradient) if wanted[1] else None,
            gradient.sum((0, 1, 2)) if wanted[2] else None,
            None,
        )


def use_winograd(detector: nn.Module, stand_in: Callable[[nn.Conv2d, int], nn.Module]) -> None:
    """For fp32 only: the rounding error needs all 32 bits."""
    for name, conv in list(detector.named_modules()):
        dense_3x3 = isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3) and conv.groups == 1
        if dense_3x3 and conv.stride == (1, 1) and conv.in_channels >= _NARROWEST:
            detector.set_submodule(name, stand_in(conv, _BLOCK_SIDES.get(name.partition(".")[0], 4)))


def _transform(matrix: Tensor, blocks: Tensor) -> Tensor:
    """Applies a matrix along both of the leading axes."""
    outputs, inputs = matrix.shape
    once = (matrix @ blocks.reshape(inputs, -1)).view(outputs, inputs, -1)
    return torch.bmm(matrix.expand(outputs, -1, -1), once)
