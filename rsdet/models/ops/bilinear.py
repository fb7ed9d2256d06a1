"""Bilinear sampling as a weighted sum of rows of a channels-last map.

This one op serves RoIAlign, O-AwareConv and DCNv2, on any device and with gradients.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting


def as_rows(feature_map: Tensor) -> Tensor:
    """(B, C, H, W) as (B*H*W, C), which for a channels-last map is not a copy."""
    return feature_map.permute(0, 2, 3, 1).reshape(-1, feature_map.shape[1])


def sample_sums(
    feature_map: Tensor, image: Tensor, x: Tensor, y: Tensor, weight: Tensor | float, *, zero_padded: bool
) -> Tensor:
    """For (N, P, G, S) positions in cells, (N, P, C): each of P outputs sums S weighted samples.

    The channels form G equal groups, each read at its own positions, and `image` (N,) picks from
    the batch. Off the map, values fade to 0 if `zero_padded`; otherwise the edge extends one cell
    and then drops to 0, as in RoIAlign.
    """
    _, channels, height, width = feature_map.shape
    count, outputs, groups, samples = x.shape
    left, right, left_share, right_share = _neighbours(x, width, zero_padded)
    top, bottom, top_share, bottom_share = _neighbours(y, height, zero_padded)
    first_row = image.int().view(-1, 1, 1, 1) * height
    top, bottom = (top + first_row) * width, (bottom + first_row) * width
    top_share, bottom_share = top_share * weight, bottom_share * weight
    cells = torch.cat([top + left, top + right, bottom + left, bottom + right], -1)
    if groups > 1:
        cells = cells * groups + torch.arange(groups, dtype=cells.dtype, device=cells.device).view(-1, 1)
    shares = [top_share * left_share, top_share * right_share, bottom_share * left_share, bottom_share * right_share]
    weights = torch.cat(shares, -1).reshape(-1, 4 * samples).to(feature_map.dtype)
    rows = as_rows(feature_map).reshape(-1, channels // groups)
    cells = cells.reshape(-1, 4 * samples)
    if is_exporting():  # it would become a loop over the outputs
        parts = zip(cells.chunk(4, 1), weights[:, None].chunk(4, 2), strict=True)  # in quarters, to bound memory
        sums = functools.reduce(torch.add, (shares @ F.embedding(taps, rows) for taps, shares in parts))
    elif weights.requires_grad and weights.is_cuda:  # before PyTorch 2.13, CUDA has their gradient in fp32 only
        sums = F.embedding_bag(cells, rows.float(), mode="sum", per_sample_weights=weights.float()).to(rows.dtype)
    else:
        sums = F.embedding_bag(cells, rows, mode="sum", per_sample_weights=weights)
    return sums.view(count, outputs, channels)


def _neighbours(position: Tensor, size: int, zero_padded: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The two cells around each position, and their shares."""
    position = position.nan_to_num().clamp(-2, size + 1)
    low = position.detach().floor()
    high_share = position - low
    if zero_padded:
        low_on, high_on = (low >= 0) & (low < size), (low >= -1) & (low < size - 1)
    else:
        low_on = high_on = (position >= -1) & (position <= size)
    low = low.int()
    return low.clamp(0, size - 1), (low + 1).clamp(0, size - 1), (1 - high_share) * low_on, high_share * high_on
