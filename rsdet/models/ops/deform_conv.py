"""3x3 convolutions whose nine taps may read anywhere."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_exporting

from rsdet.models.ops.bilinear import as_rows, sample_sums

_VALUES_AT_ONCE = {"cpu": 1 << 22, "onnx": 1 << 25}  # of gathered taps, which then stay in cache
_MOST_VALUES_AT_ONCE = 1 << 27


def tap_grid(like: Tensor) -> tuple[Tensor, Tensor]:
    """x and y, from -1 to 1, of the nine taps in a kernel's order."""
    taps = torch.arange(9, device=like.device)
    return (taps % 3 - 1).float(), (taps // 3 - 1).float()


class DeformableConv(nn.Module):
    def __init__(self, channels: int, groups: int = 1) -> None:
        super().__init__()
        self.groups = groups
        self.weight = nn.Parameter(torch.empty(channels, channels // groups, 3, 3))
        nn.init.kaiming_normal_(self.weight, mode="fan_out")
        self.product: nn.Module | None = None  # tuning may put a cheaper form of the kernel here

    def kernel(self) -> Tensor:
        return self.weight.permute(0, 2, 3, 1).flatten(1)

    def forward(self, feature_map: Tensor, image: Tensor, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """(N, C) outputs, whose taps read at (N, 9, G) positions in cells, for G groups of channels."""
        kernel = self.kernel()
        step = _VALUES_AT_ONCE.get("onnx" if is_exporting() else x.device.type, _MOST_VALUES_AT_ONCE) // (
            9 * feature_map.shape[1]
        )
        outputs = []
        for part in (slice(start, start + step) for start in range(0, max(len(x), 1), step)):
            weight = 1.0 if mask is None else mask[part, ..., None]
            taps = sample_sums(
                feature_map, image[part], x[part, ..., None], y[part, ..., None], weight, zero_padded=True
            )
            if self.groups == 1:
                outputs.append(self.product(taps.flatten(1)) if self.product else F.linear(taps.flatten(1), kernel))
            else:
                grouped = taps.unflatten(2, (self.groups, -1)).permute(2, 0, 1, 3).flatten(2)
                outputs.append((grouped @ kernel.unflatten(0, (self.groups, -1)).mT).transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class ModulatedDeformableConv(nn.Module):
    """DCNv2: an ordinary convolution predicts where each tap reads, and how much it counts."""

    def __init__(self, channels: int, stride: int, groups: int, offset_groups: int) -> None:
        super().__init__()
        self.stride = stride
        self.taps = DeformableConv(channels, groups)
        self.offsets = nn.Conv2d(channels, 27 * offset_groups, 3, stride, 1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, feature_map: Tensor) -> Tensor:
        predicted = self.offsets(feature_map).float()
        groups = predicted.shape[1] // 27
        return self.deform(feature_map, predicted[:, : 18 * groups], predicted[:, 18 * groups :].sigmoid())

    def deform(self, feature_map: Tensor, offsets: Tensor, mask: Tensor) -> Tensor:
        """`offsets` are by group, then tap, then y before x."""
        batch, _, height, width = offsets.shape
        cell = torch.arange(batch * height * width, device=offsets.device)
        dy, dx = as_rows(offsets).unflatten(1, (-1, 9, 2)).permute(3, 0, 2, 1)
        tap_x, tap_y = tap_grid(offsets)
        x = (cell % width * self.stride).view(-1, 1, 1) + tap_x[:, None] + dx
        y = (cell // width % height * self.stride).view(-1, 1, 1) + tap_y[:, None] + dy
        rows = self.taps(feature_map, cell // (height * width), x, y, as_rows(mask).unflatten(1, (-1, 9)).mT)
        return rows.view(batch, height, width, -1).permute(0, 3, 1, 2)
