"""A 3x3 convolution in a fifth of the multiplications, for wide layers on a CPU.

Winograd's method evaluates blocks of the input and the kernel as polynomials at a few points,
multiplies there, and interpolates back. PyTorch's CPU kernels do not use it.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCKS_AT_ONCE = 256  # enough for fast matrix products, and few enough to stay in cache


class WinogradConv(nn.Module):
    """Stands in for a dense, padded 3x3 `conv`, computing `block` x `block` outputs at a time."""

    to_points: Tensor
    from_points: Tensor
    kernel: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d, block: int) -> None:
        super().__init__()
        self.block, self.dilation = block, conv.dilation[0]
        # Points spread evenly around the projective line keep the rounding error small.
        angles = torch.arange(block + 2, dtype=torch.float64)[:, None] * torch.pi / (block + 2)

        def evaluation(terms: int) -> Tensor:
            power = torch.arange(terms)
            return angles.sin() ** power * angles.cos() ** power.flip(0)

        both_axes = torch.kron(evaluation(3), evaluation(3))
        kernel = both_axes @ conv.weight.double().permute(2, 3, 1, 0).reshape(9, -1)
        self.register_buffer("to_points", evaluation(block + 2).inverse().T.float().contiguous())
        self.register_buffer("from_points", evaluation(block).T.float().contiguous())
        self.register_buffer("kernel", kernel.float().view(-1, conv.in_channels, conv.out_channels))
        self.register_buffer("bias", torch.zeros(conv.out_channels) if conv.bias is None else conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        out, step = x.new_empty(*x.shape[:3], len(self.bias)), self.dilation
        # A dilated kernel is a plain one on each of the lattices that it steps along.
        for row, column in itertools.product(range(min(step, x.shape[1])), range(min(step, x.shape[2]))):
            self._convolve(x[:, row::step, column::step], out[:, row::step, column::step])
        return out.permute(0, 3, 1, 2)

    def _convolve(self, x: Tensor, out: Tensor) -> None:
        batch, height, width, _ = x.shape
        columns = -(-width // self.block)
        band = self.block * max(_BLOCKS_AT_ONCE // columns, 1)
        images = max(band // (height + -height % self.block), 1)
        for first in range(0, batch, images):
            for top in range(0, height, band):
                part, rows = slice(first, first + images), min(band, height - top)
                source = x[part, max(top - 1, 0) : top + rows + 1]
                above = int(top == 0)
                below = rows + -rows % self.block + 2 - above - source.shape[1]
                padded = F.pad(source, (0, 0, 1, -width % self.block + 1, above, below))
                out[part, top : top + rows] = self._whole_blocks(padded)[:, :rows, :width]

    def _whole_blocks(self, padded: Tensor) -> Tensor:
        block, span = self.block, self.block + 2
        patches = padded.unfold(1, span, block).unfold(2, span, block).permute(4, 5, 0, 1, 2, 3)
        images, rows, columns, channels = patches.shape[2:]
        products = _transform(self.to_points, patches).view(span * span, -1, channels) @ self.kernel
        blocks = _transform(self.from_points, products).view(block, block, images, rows, columns, -1)
        out = blocks.new_empty(images, rows, block, columns, block, len(self.bias))
        torch.add(blocks.permute(2, 3, 0, 4, 1, 5), self.bias, out=out)
        return out.view(images, rows * block, columns * block, -1)


def _transform(matrix: Tensor, blocks: Tensor) -> Tensor:
    """Applies a matrix along both of the leading axes."""
    outputs, inputs = matrix.shape
    once = (matrix @ blocks.reshape(inputs, -1)).view(outputs, inputs, -1)
    return torch.bmm(matrix.expand(outputs, -1, -1), once)
