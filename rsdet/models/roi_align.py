"""Rotated RoIAlign, as a weighted sum of rows of a channels-last map."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BINS = 7
_SAMPLES = 2  # along each side of a bin
_FINEST_LEVEL_SIZE = 56


def as_rows(feature_map: Tensor) -> Tensor:
    """(B, C, H, W) as (B*H*W, C), which for a channels-last map is not a copy."""
    return feature_map.permute(0, 2, 3, 1).reshape(-1, feature_map.shape[1])


def roi_align_rotated(feature_map: Tensor, rois: Tensor, image_index: Tensor, stride: int) -> Tensor:
    """(R, 7, 7, C) features, with columns along each RoI's w side."""
    _, channels, height, width = feature_map.shape
    steps = ((torch.arange(BINS * _SAMPLES, device=rois.device) + 0.5) / (BINS * _SAMPLES) - 0.5).view(BINS, _SAMPLES)
    # Ordered bin row, bin column, sample row, sample column, so that a bin's samples are adjacent.
    across, along = (grid.flatten() for grid in torch.broadcast_tensors(steps[:, None, :, None], steps[None, :, None]))
    cx, cy, w, h = (rois[:, :4, None] / stride).unbind(1)
    cos, sin = rois[:, 4:].cos(), rois[:, 4:].sin()
    left, right, left_share, right_share = _neighbours(cx - 0.5 + along * (w * cos) - across * (h * sin), width)
    top, bottom, top_share, bottom_share = _neighbours(cy - 0.5 + along * (w * sin) + across * (h * cos), height)

    first_row = image_index.int()[:, None] * height
    top, bottom = (top + first_row) * width, (bottom + first_row) * width
    top_share, bottom_share = top_share / _SAMPLES**2, bottom_share / _SAMPLES**2
    cells = torch.stack([top + left, top + right, bottom + left, bottom + right], -1)
    shares = [top_share * left_share, top_share * right_share, bottom_share * left_share, bottom_share * right_share]
    taps = 4 * _SAMPLES**2
    weights = torch.stack(shares, -1).view(-1, taps).to(feature_map.dtype)
    pooled = F.embedding_bag(cells.view(-1, taps), as_rows(feature_map), mode="sum", per_sample_weights=weights)
    return pooled.view(len(rois), BINS, BINS, channels)


def pyramid_level(rois: Tensor, levels: int) -> Tensor:
    size = (rois[:, 2] * rois[:, 3]).sqrt()
    return torch.log2(size / _FINEST_LEVEL_SIZE + 1e-6).floor().clamp(0, levels - 1).long()


def pool_pyramid(maps: Sequence[Tensor], strides: Sequence[int], rois: Tensor, image_index: Tensor) -> Tensor:
    """(R, 7, 7, C) features, each RoI from the level that suits its size."""
    level = pyramid_level(rois, len(maps))
    pooled = maps[0].new_empty(len(rois), BINS, BINS, maps[0].shape[1])
    for index in level.unique().tolist():
        chosen = (level == index).nonzero()[:, 0]
        pooled.index_copy_(0, chosen, roi_align_rotated(maps[index], rois[chosen], image_index[chosen], strides[index]))
    return pooled


def _neighbours(position: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The two cells around each position and their shares. The edge extends one cell, then is 0."""
    on_map = ((position >= -1) & (position <= size)).to(position.dtype)
    position = position.nan_to_num().clamp(0, size - 1)
    low = position.int()
    high_share = (position - low) * on_map
    return low, (low + 1).clamp(max=size - 1), on_map - high_share, high_share
