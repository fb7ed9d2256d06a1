"""From quadrilaterals, as labels and saved results have them, to boxes."""

import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.datasets.labelled import minimum_rectangles, outlines
from rsdet.geometry.boxes import from_corners


def boxes_around(quads: NDArray[np.float64]) -> torch.Tensor:
    """The smallest (N, 5) box around each of (N, 4, 2) quadrilaterals."""
    return from_corners(torch.from_numpy(minimum_rectangles(outlines(quads))))
