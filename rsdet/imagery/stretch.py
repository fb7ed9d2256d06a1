"""One mapping from a scene's values to 8 bits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Bright objects are rare and must keep their detail, so very little is clipped.
_PERCENTILES = (0.05, 99.9)
# A few glints can leave everything else near black; a gamma then lifts the median this far.
_DARKEST_MEDIAN = 0.18
_STRONGEST_GAMMA = 0.45
_FILL_DISTANCE = 2  # times the range of the other values
_LEVELS = 4095


@dataclass(frozen=True)
class Stretch:
    low: tuple[float, ...]
    high: tuple[float, ...]
    gamma: float = 1

    @classmethod
    def fit(cls, values: NDArray[Any]) -> Stretch:
        """From valid pixels, as (bands, N)."""
        if not values.size:
            return cls((0.0,) * len(values), (1.0,) * len(values))
        values = _without_fill(values)
        low, median, high = np.percentile(values, (_PERCENTILES[0], 50, _PERCENTILES[1]), axis=1)
        # Where nearly all of a scene is one value, the rest is what there is to see.
        low, high = np.where(high > low, [low, high], [values.min(1), values.max(1)])
        low = np.where(high > low, low, high - 1)
        brightness = float(np.clip(((median - low) / (high - low)).mean(), 1e-6, _DARKEST_MEDIAN))
        gamma = max(math.log(_DARKEST_MEDIAN) / math.log(brightness), _STRONGEST_GAMMA)
        return cls(tuple(low.tolist()), tuple(high.tolist()), gamma)

    @cached_property
    def _curve(self) -> NDArray[np.uint8]:
        return (np.linspace(0, 1, _LEVELS + 1) ** self.gamma * 255).round().astype(np.uint8)

    def apply(self, bands: NDArray[Any]) -> NDArray[np.uint8]:
        """(bands, H, W) values to 8 bits; NaN becomes 0."""
        stretched = np.empty(bands.shape, np.uint8)
        for band, low, high, out in zip(bands, self.low, self.high, stretched, strict=True):
            with np.errstate(over="ignore", invalid="ignore"):  # nodata is often the largest float
                level = np.subtract(band, low, dtype=np.float32) * np.float32(_LEVELS / (high - low))
            self._curve.take(np.fmin(np.fmax(level, 0, out=level), _LEVELS, out=level).astype(np.uint16), out=out)
        return stretched

    def __str__(self) -> str:
        ranges = ", ".join(f"{low:.5g} to {high:.5g}" for low, high in zip(self.low, self.high, strict=True))
        return f"stretched from {ranges}" + (f" with gamma {self.gamma:.2f}" if self.gamma < 1 else "")


def _without_fill(values: NDArray[Any]) -> NDArray[Any]:
    """An undeclared fill such as -9999 is one value, the same in every band and far from all others."""
    for extreme in (values.min(), values.max()):
        rest = values[:, (values != extreme).any(0)]
        if 0 < rest.size < values.size:
            low, high = float(rest.min()), float(rest.max())
            if max(low - float(extreme), float(extreme) - high) > _FILL_DISTANCE * (high - low) > 0:
                values = rest
    return values
