"""RoIAlign, for rotated and upright RoIs alike."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_exporting

from rsdet.geometry.boxes import hulls
from rsdet.models.fpn import STRIDES
from rsdet.models.ops.bilinear import sample_sums

BINS = 7  # along a RoI's side, in the papers' models
_LEVELS = 4
_FINEST_LEVEL_SIZE = 56
_MOST_SAMPLES = 255  # along a bin's side; no box in a tile comes near


def roi_align(
    feature_map: Tensor, rois: Tensor, image: Tensor, stride: int, samples: tuple[int, int] = (2, 2), bins: int = BINS
) -> Tensor:
    """(R, bins, bins, C) features, with columns along each RoI's w side. A bin averages (down, across) `samples`."""
    down, across = (
        ((torch.arange(bins * n, device=rois.device) + 0.5) / (bins * n) - 0.5).view(bins, n) for n in samples
    )
    # Ordered bin row, bin column, sample row, sample column, so that a bin's samples are adjacent.
    v, u = (grid.flatten() for grid in torch.broadcast_tensors(down[:, None, :, None], across[None, :, None]))
    cx, cy, w, h = (rois[:, :4, None] / stride).unbind(1)
    cos, sin = rois[:, 4:].cos(), rois[:, 4:].sin()
    shape = (rois.shape[0], bins * bins, 1, samples[0] * samples[1])
    x = (cx - 0.5 + u * (w * cos) - v * (h * sin)).view(shape)
    y = (cy - 0.5 + u * (w * sin) + v * (h * cos)).view(shape)
    return sample_sums(feature_map, image, x, y, 1 / shape[3], zero_padded=False).unflatten(1, (bins, bins))


def pyramid_level(rois: Tensor) -> Tensor:
    size = (rois[:, 2] * rois[:, 3]).sqrt()
    return torch.log2(size / _FINEST_LEVEL_SIZE + 1e-6).floor().nan_to_num().clamp(0, _LEVELS - 1).long()


def pool_pyramid(maps: Sequence[Tensor], rois: Tensor, image: Tensor, bins: int, *, adaptive: bool = False) -> Tensor:
    """Each RoI's features from the level that suits its size. `adaptive` takes a sample for each cell of a bin."""
    level = pyramid_level(rois)
    samples = torch.full_like(rois[:, 2:4], 2, dtype=torch.long)
    if adaptive and not is_exporting():
        cells = rois[:, [3, 2]] / (bins * rois.new_tensor(STRIDES)[level, None])
        samples = cells.ceil().nan_to_num().clamp(1, _MOST_SAMPLES).long()
    kinds = level << 16 | samples[:, 0] << 8 | samples[:, 1]
    pooled = maps[0].new_empty(rois.shape[0], bins, bins, maps[0].shape[1])
    for kind in [index << 16 | 2 << 8 | 2 for index in range(_LEVELS)] if is_exporting() else kinds.unique().tolist():
        chosen, (index, down, across) = (kinds == kind).nonzero()[:, 0], kind.to_bytes(3)
        where = (maps[index], rois[chosen], image[chosen], STRIDES[index])
        own = (
            _exported_adaptive(*where, bins) if adaptive and is_exporting() else roi_align(*where, (down, across), bins)
        )
        pooled.index_copy_(0, chosen, own)
    return pooled


def _exported_adaptive(feature_map: Tensor, rois: Tensor, image: Tensor, stride: int, bins: int) -> Tensor:
    """ONNX has this operator, for upright RoIs."""
    from torchvision import ops

    places = torch.cat([image[:, None].float(), hulls(rois)], 1)
    return ops.roi_align(feature_map, places, bins, 1 / stride, sampling_ratio=0, aligned=True).permute(0, 2, 3, 1)
