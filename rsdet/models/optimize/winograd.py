"""A 3x3 convolution in a fifth of the multiplications, for wide layers on a CPU.

Winograd's method evaluates blocks of the input and the kernel as polynomials at a few points,
multiplies there, and interpolates back. PyTorch's CPU kernels do not use it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCKS_AT_ONCE = 256  # enough for fast matrix products, and few enough to stay in cache
# Larger blocks are faster and round more, so deep stacks of layers keep to blocks of 4.
_BLOCK_SIDES = {"neck": 6, "rpn": 6}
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
        for points, (images, rows, columns), target in self._points(x, out):
            blocks = _transform(self.from_points, points @ kernel).view(side, side, images, rows, columns, -1)
            band = blocks.new_empty(images, rows, side, columns, side, kernel.shape[2])
            torch.add(blocks.permute(2, 3, 0, 4, 1, 5), 0 if bias is None else bias, out=band)
            target.copy_(band.view(images, rows * side, columns * side, -1)[:, : target.shape[1], : target.shape[2]])
        return out

    def weight_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        side, channels = self.side, (x.shape[3], gradient.shape[3])
        total = x.new_zeros((side + 2) ** 2, *channels)
        for points, (images, rows, columns), band in self._points(x, gradient):
            band = F.pad(band, (0, 0, 0, -band.shape[2] % side, 0, -band.shape[1] % side))
            blocks = band.view(images, rows, side, columns, side, -1).permute(2, 4, 0, 1, 3, 5)
            total.baddbmm_(points.mT, _transform(self.from_points.T, blocks).view(len(total), -1, channels[1]))
        return (self.kernel_to_points.T @ total.flatten(1)).view(3, 3, *channels).permute(3, 2, 0, 1)

    def _points(self, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, tuple[int, ...], Tensor]]:
        """For each band of `out`: its input as (points, blocks, C), the blocks' arrangement, and the band."""
        side, span = self.side, self.side + 2
        for source, above, band in self.bands(x, out):
            padded = F.pad(source, (0, 0, *self._padding(source.shape[1], above, *band.shape[1:3])))
            patches = padded.unfold(1, span, side).unfold(2, span, side).permute(4, 5, 0, 1, 2, 3)
            yield _transform(self.to_points, patches).view(span * span, -1, x.shape[3]), patches.shape[2:5], band

    def bands(self, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, int, Tensor]]:
        """For each band of `out`: the rows that it reads, how many it lacks above them, and the band."""
        side, step = self.side, self.dilation
        # A dilated kernel is a plain one on each of the lattices that it steps along.
        for row, column in itertools.product(range(min(step, x.shape[1])), range(min(step, x.shape[2]))):
            lattice, lattice_out = x[:, row::step, column::step], out[:, row::step, column::step]
            batch, height, width, _ = lattice.shape
            band = side * max(_BLOCKS_AT_ONCE // -(-width // side), 1)
            images = max(band // (height + -height % side), 1)
            for first, top in itertools.product(range(0, batch, images), range(0, height, band)):
                part = slice(first, first + images)
                yield (
                    lattice[part, max(top - 1, 0) : top + band + 1],
                    int(top == 0),
                    lattice_out[part, top : top + band],
                )

    def _padding(self, rows_read: int, above: int, rows: int, width: int) -> tuple[int, int, int, int]:
        """Left, right, above and below, to whole blocks with a rim."""
        return 1, -width % self.side + 1, above, rows + -rows % self.side + 2 - above - rows_read

    def mixtures(self, images: int, rows_read: int, above: int, rows: int, width: int) -> list[tuple[Tensor, Tensor]]:
        """A band's transforms as weighted sums of cells: down and across to the points, then across and down back."""
        side, span, padding = self.side, self.side + 2, self._padding(rows_read, above, rows, width)

        def numbered(shape: Sequence[int]) -> Tensor:
            return torch.arange(math.prod(shape), dtype=torch.int).view(*shape)

        def mix(cells: Tensor, matrix: Tensor) -> list[Tensor]:
            """The matrix applied along the last axis of the cells' numbers, where -1 is padding."""
            return torch.broadcast_tensors(cells.clamp(min=0)[..., None, :], matrix * (cells >= 0)[..., None, :])

        cells = F.pad(numbered((images, rows_read, width)), (0, 0, *padding[2:]), value=-1)
        down = mix(cells.unfold(1, span, side), self.to_points)
        cells = F.pad(numbered(down[0].shape[:-1]), (0, 0, *padding[:2]), value=-1)
        across = mix(cells.unfold(2, span, side), self.to_points)
        across_back = mix(numbered(across[0].shape[:-1]), self.from_points)
        down_back = mix(numbered(across_back[0].shape[:-1]).mT, self.from_points)
        in_place = [part.movedim(4, 2).flatten(3, 4).flatten(1, 2)[:, :rows, :width] for part in down_back]
        steps = (down, across, across_back, in_place)
        return [(cells.reshape(-1, span), weights.reshape(-1, span)) for cells, weights in steps]


@functools.lru_cache(maxsize=128)
def _mixtures(side: int, *band: int) -> list[tuple[Tensor, Tensor]]:
    return Blocks(side, 1).mixtures(*band)


class WinogradConv(nn.Module):
    """Stands in for a dense, padded 3x3 `conv` at inference.

    Weighted sums of rows make the transforms without a copy, and one grouped convolution makes the products.
    """

    def __init__(self, conv: nn.Conv2d, side: int) -> None:
        super().__init__()
        self.blocks, self.out_channels, points = Blocks(side, conv.dilation[0]), conv.out_channels, (side + 2) ** 2
        self.products = nn.Conv2d(points, points, 1, groups=points, bias=False)  # its real size would be slow to fill
        kernel = self.blocks.kernel(conv.weight.detach()).mT.reshape(-1, conv.in_channels, 1, 1)
        self.products.weight = nn.Parameter(kernel, requires_grad=False)
        if conv.bias is not None:
            constant = self.blocks.from_points.pinverse().sum(1)  # the values at the points that give 1 everywhere
            self.products.bias = nn.Parameter(constant.kron(constant).kron(conv.bias), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        out, points = x.new_empty(*x.shape[:3], self.out_channels), (self.blocks.side + 2) ** 2
        for source, above, band in self.blocks.bands(x, out):
            steps = _mixtures(self.blocks.side, *source.shape[:2], above, *band.shape[1:3])
            values = _mixed(source.reshape(-1, x.shape[3]), steps[:2]).view(1, -1, 1, points * x.shape[3])
            products = self.products(values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            band.copy_(_mixed(products.reshape(-1, self.out_channels), steps[2:]).view(band.shape))
        return out.permute(0, 3, 1, 2)


def _mixed(rows: Tensor, steps: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    for cells, weights in steps:
        rows = F.embedding_bag(cells, rows, mode="sum", per_sample_weights=weights)
    return rows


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


def use_winograd(detector: nn.Module, stand_in: Callable[[nn.Conv2d, int], nn.Module], narrowest: int = 64) -> None:
    """For fp32 only: the rounding error needs all 32 bits."""
    for name, conv in list(detector.named_modules()):
        dense_3x3 = isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3) and conv.groups == 1
        if dense_3x3 and conv.stride == (1, 1) and conv.in_channels >= narrowest:
            part = name.partition(".")[0]
            side = getattr(detector.get_submodule(part), "bins", _BLOCK_SIDES.get(part, 4))  # a RoI is one block
            detector.set_submodule(name, stand_in(conv, side))


def _transform(matrix: Tensor, blocks: Tensor) -> Tensor:
    """Applies a matrix along both of the leading axes."""
    outputs, inputs = matrix.shape
    once = (matrix @ blocks.reshape(inputs, -1)).view(outputs, inputs, -1)
    return torch.bmm(matrix.expand(outputs, -1, -1), once)
