"""The feature pyramid."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_exporting

STRIDES = (4, 8, 16, 32, 64)


class FeaturePyramid(nn.Module):
    """Four backbone maps to five maps of one width, at `STRIDES`.

    The papers use no `norm`. It steadies short schedules, and folds away for inference.
    """

    def __init__(self, in_widths: Sequence[int], width: int, *, norm: bool = False) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_projection(in_width, width, 1, norm) for in_width in in_widths)
        self.output = nn.ModuleList(_projection(width, width, 3, norm) for _ in in_widths)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.lateral, maps, strict=True)]
        for fine in reversed(range(len(merged) - 1)):
            if merged[fine].requires_grad or is_exporting():  # neither takes well to a view changed in place
                merged[fine] = merged[fine] + F.interpolate(merged[fine + 1], scale_factor=2)
                continue
            # Each coarse cell is added to the four under it, without building an enlarged map.
            quartered = merged[fine].unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
            quartered += merged[fine + 1][:, :, :, None, :, None]
        levels = [output(x) for output, x in zip(self.output, merged, strict=True)]
        return [*levels, levels[-1][:, :, ::2, ::2]]


def _projection(in_width: int, width: int, kernel: int, norm: bool) -> nn.Sequential:
    conv = nn.Conv2d(in_width, width, kernel, padding=kernel // 2, bias=not norm)
    nn.init.xavier_uniform_(conv.weight)
    if conv.bias is None:
        return nn.Sequential(conv, nn.BatchNorm2d(width))
    nn.init.zeros_(conv.bias)
    return nn.Sequential(conv)
