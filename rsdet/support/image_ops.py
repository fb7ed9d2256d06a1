"""8-bit (height, width, bands) pixels. OpenCV resamples four bands at most, and a model may take more."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]


def channels_for(band_numbers: Sequence[int] | None) -> int:
    """A single band is shown as grey."""
    return len(band_numbers) if band_numbers and len(band_numbers) > 1 else 3


def resize(pixels: Pixels, width: int, height: int, method: int) -> Pixels:
    return _in_fours(pixels, lambda part: cv2.resize(part, (width, height), interpolation=method))


def warp(
    pixels: Pixels, matrix: NDArray[np.float64], width: int, height: int, method: int = cv2.INTER_LINEAR, fill: int = 0
) -> Pixels:
    return _in_fours(
        pixels, lambda part: cv2.warpAffine(part, matrix, (width, height), flags=method, borderValue=(fill,) * 4)
    )


def as_rgb(pixels: Pixels) -> Pixels:
    """For people to look at: the first three bands."""
    return np.ascontiguousarray(pixels[..., [0, 1, min(2, pixels.shape[2] - 1)]])


def _in_fours(pixels: Pixels, change: Callable[[Pixels], Any]) -> Pixels:
    if pixels.shape[2] <= 4:
        return np.asarray(change(pixels))
    return np.dstack([change(pixels[..., first : first + 4]) for first in range(0, pixels.shape[2], 4)])
