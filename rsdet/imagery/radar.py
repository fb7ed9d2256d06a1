"""Radar values as 8-bit linear amplitude: dark, speckled sea, and ships at or near white."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from rsdet.imagery.exposure import Cells, Levels, grown, is_fill

# White, in multiples of the sea's clutter. SSDD's pictures have a median of about 11.
_DIMMEST_WHITE, _BRIGHTEST_WHITE = 7, 14
_BRIGHTEST_CLIPPED_WHITE = 100  # for a picture that has been given its white already
_LARGEST_DB = 100


@dataclass(frozen=True)
class RadarEncoding:
    """What a radar file's numbers mean."""

    unit: Literal["amplitude", "power", "decibels"]
    scale: float = 1
    offset: float = 0

    @classmethod
    def of(cls, raster: DatasetReader, band: int, samples: Iterable[NDArray[Any]]) -> RadarEncoding:
        """By the band's name or unit, or else by `samples`: pieces of it, with NaN for gaps."""
        scale, offset = raster.scales[band - 1], raster.offsets[band - 1]
        stated = f"{raster.units[band - 1]} {raster.descriptions[band - 1]}".lower()
        says_db = re.search(r"(?<![a-z])db(?![a-z])|decibel", stated)
        if raster.dtypes[band - 1] == "uint8" and (scale, offset) == (1, 0) and not says_db:
            return cls("amplitude")
        if pieces := [piece * scale + offset for piece in samples if np.isfinite(piece).any()]:
            values = np.concatenate([piece[np.isfinite(piece)] for piece in pieces])
            if says_db or np.median(values) < 0 or _is_logarithmic(pieces, values):
                # Integers often hold tenths or hundredths of a decibel.
                step = next((step for step in (1, 0.1) if abs(np.median(values)) * step < 0.6 * _LARGEST_DB), 0.01)
                step = 1 if values.min() >= 0 and values.max() <= _LARGEST_DB else step
                return cls("decibels", scale * step, offset * step)
        is_power = re.search(r"intensity|power|(sigma|gamma|beta)_?(0|nought)", stated) and "amplitude" not in stated
        return cls("power" if is_power else "amplitude", scale, offset)

    def amplitude(self, values: NDArray[Any]) -> NDArray[np.float32]:
        with np.errstate(over="ignore", invalid="ignore"):  # nodata is often the largest float
            scaled = values.astype(np.float32) * np.float32(self.scale) + np.float32(self.offset)
            if self.unit == "decibels":
                return np.asarray(np.exp(scaled * np.float32(np.log(10) / 20)))
            return np.asarray(np.sqrt(np.maximum(scaled, 0)) if self.unit == "power" else scaled)

    def fit_levels(self, cells: Cells) -> Levels:
        """A gain for each band, set by the clutter of the darkest ground, which is the sea if there is any."""
        valid = ~np.isnan(cells.low).any(0) & ~grown(is_fill(cells.low) & is_fill(cells.high), 3)
        if not valid.any():
            return Levels.unchanged(len(cells.low))
        low, high = (self.amplitude(extreme[:, valid]) for extreme in cells)
        clutter, top = np.quantile((low + high) / 2, 0.15, axis=1), high.max(1)
        is_clipped = (high == top[:, None]).sum(1) > 1
        white = np.where(
            is_clipped & (top > 1.5 * clutter),
            np.minimum(top, _BRIGHTEST_CLIPPED_WHITE * clutter),
            top.clip(_DIMMEST_WHITE * clutter, _BRIGHTEST_WHITE * clutter),
        )
        return Levels(np.zeros_like(white), np.where(white > 0, white, 1))


def _is_logarithmic(pieces: list[NDArray[Any]], values: NDArray[Any]) -> bool:
    """Speckle has a long bright tail in amplitude, and a long dark one in decibels."""
    if not 10 < values.max() <= _LARGEST_DB:
        return False
    speckle = np.concatenate([(piece - cv2.blur(np.nan_to_num(piece), (5, 5))).ravel() for piece in pieces])
    return bool((speckle > 0).sum() > (speckle < 0).sum())
