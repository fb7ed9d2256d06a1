"""A labelled scene as the trainer sees it: tensors and pixels, with no map or file behind them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rsdet.models.assignment.targets import Targets

type ReadWindow = Callable[[int, int, int, int], NDArray[np.uint8]]  # x, y, width, height to (height, width, bands)


@dataclass(frozen=True)
class TrainingScene:
    """Sizes and boxes are in the pixels that the model runs at. `read` is in stored pixels, which may be coarser."""

    name: str
    source: str  # the dataset that it comes from
    width: int
    height: int
    read: ReadWindow
    targets: Targets
    labelled_boxes: NDArray[np.float64]  # (N, 4) upright boxes that cover the labelled part
    round_classes: Tensor
    enlargement: float = 1  # the model's pixels along a stored one
    gsd_m: float | None = None  # of the model's pixels
    is_tile: bool = False  # already cut from a larger scene
    upright: bool = False  # its labels give no angles
    negatives: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 3)))  # x, y, length of false alarms

    @property
    def stored_size(self) -> tuple[int, int]:
        return round(self.width / self.enlargement), round(self.height / self.enlargement)

    def has_pixels_at(self, point: NDArray[np.float64]) -> bool:
        """False on nodata, and outside the labelled part."""
        x, y = (point / self.enlargement).clip(0, np.subtract(self.stored_size, 1)).astype(int).tolist()
        return bool(self.read(x, y, 1, 1).any())

    @property
    def areas(self) -> NDArray[np.float64]:
        return np.asarray((self.labelled_boxes[:, 2:] - self.labelled_boxes[:, :2]).prod(1))
