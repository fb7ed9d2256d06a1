"""Pictures to network input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_COARSEST_STRIDE = 32


def network_input(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """(B, H, W, 3) RGB in 0..255 to a normalised, channels-last batch, padded right and below."""
    batch, height, width, _ = pixels.shape
    # Whole rows at a time: broadcasting over three channels does not vectorise.
    offset, divisor = (torch.tensor(values, device=pixels.device).repeat(width) for values in (mean, std))
    images = (pixels.flatten(2) - offset).div_(divisor).view(batch, height, width, 3)
    if height % _COARSEST_STRIDE or width % _COARSEST_STRIDE:
        images = F.pad(images, (0, 0, 0, -width % _COARSEST_STRIDE, 0, -height % _COARSEST_STRIDE))
    return images.permute(0, 3, 1, 2)
