"""Pictures to network input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_COARSEST_STRIDE = 32


def network_input(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """(B, H, W, C) pixels in 0..255 to a normalised, channels-last batch, padded right and below."""
    batch, height, width, channels = pixels.shape
    # Whole rows at a time: broadcasting over three channels does not vectorise.
    offset, divisor = (
        torch.tensor(values, dtype=torch.float32, device=pixels.device).repeat(width) for values in (mean, std)
    )
    rows = pixels.flatten(2).to(torch.float32, copy=True)  # arithmetic on mixed types is several times slower
    images = rows.sub_(offset).div_(divisor).view(batch, height, width, channels)
    if height % _COARSEST_STRIDE or width % _COARSEST_STRIDE:
        images = F.pad(images, (0, 0, 0, -width % _COARSEST_STRIDE, 0, -height % _COARSEST_STRIDE))
    return images.permute(0, 3, 1, 2)


@torch.no_grad()
def set_channels(detector: nn.Module, channels: int) -> None:
    """Has the first convolution take that many bands, and answer as before to the same brightness."""
    conv = next(module for module in detector.modules() if isinstance(module, nn.Conv2d))
    if conv.in_channels != channels:
        kept = F.pad(conv.weight, (0, 0, 0, 0, 0, channels - conv.in_channels))
        conv.weight = nn.Parameter(kept + conv.weight[:, channels:].sum(1, keepdim=True) / channels)
        conv.in_channels = channels
    if channels != 3:  # ImageNet's filters do not know these bands, so they may not stay frozen
        conv.requires_grad_(True)
