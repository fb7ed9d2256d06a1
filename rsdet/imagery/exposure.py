"""The black point, white point and gamma that suit one neighbourhood, judged from its detail.

Counting pixels would let cloud or open sea decide. So cloud is left out, and each cell of 8 x 8 pixels counts by its
contrast: boats, cars and roofs set the exposure, however little of the ground they cover.
"""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

CELL = 8
Floats = NDArray[np.float32]

_BLACK, _WHITE = 0.005, 0.985  # quantiles of the detailed cells' darkest and brightest values
_BLACK_LEVEL = 0.1  # of full scale: where ordinary imagery has its darkest ground
_DARKEST_MIDTONE, _STRONGEST_GAMMA = 0.34, 0.45  # linear sensor values need a gamma to look like a photograph
_FULLY_CORRECTED, _WELL_EXPOSED = 120, 160  # ranges of 8-bit values; between them the correction fades out
_STRONGEST_8_BIT_GAIN = 12
# Ground is flat if its strongest contrast is only a few times its weakest, as in noise and waves.
_FLAT, _DETAILED = 3, 6
_FLAT_SPAN = 36  # times the weakest contrast, which leaves noise of 2 to 5 levels in 255
_CLOUD_LEVEL = 1.1  # times the white point of the small things on the ground
_SAMPLES = 2048


class Cells(NamedTuple):
    """The extremes of each cell, as (bands, rows, columns). NaN where a cell touches a gap."""

    low: Floats
    high: Floats

    @classmethod
    def of(cls, values: NDArray[Any], valid: NDArray[np.bool_] | None) -> Cells:
        low, high = (_reduce(values, extreme).astype(np.float32) for extreme in (np.minimum, np.maximum))
        if valid is not None:
            low[:, ~_reduce(valid[None], np.minimum)[0]] = np.nan
        return cls(low, high)

    @property
    def contrast(self) -> Floats:
        return np.asarray((self.high - self.low).mean(0))


class Levels(NamedTuple):
    """A band's value is shown as ((value - black) / span) ** gamma of full scale."""

    black: Floats
    span: Floats
    gamma: float = 1

    @classmethod
    def unchanged(cls, bands: int) -> Levels:
        return cls(np.zeros(bands, np.float32), np.full(bands, 255, np.float32))

    @property
    def is_unchanged(self) -> bool:
        return self.gamma == 1 and not self.black.any() and bool((self.span == 255).all())


def is_fill(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Where every band has one of the values that files use for no data without saying so."""
    if values.dtype.kind == "u":
        return np.asarray(~values.any(0))
    return np.asarray(((values == 0) | np.isin(values, (-999, -9999, -32767, -32768)) | (values < -1e9)).all(0))


def is_well_exposed(cells: Cells) -> bool:
    """Whether these are ordinary 8-bit values, with small things that stand out well."""
    if (ground := _ground(cells)) is None or ground.high.max() > 255 or ground.low.min() < 0:
        return False
    black, white = _extremes(ground, _weakest_contrast(ground, 2))
    return bool((white - black).max() >= _WELL_EXPOSED)


def fit_levels(cells: Cells) -> Levels:
    if (ground := _ground(cells)) is None:
        return Levels.unchanged(len(cells.low))
    is_integer = not (ground.high % 1).any()  # whatever the file's type
    weakest = _weakest_contrast(ground, 2 if is_integer else 0)  # rounding alone gives a contrast of 1 or 2
    black, white = _extremes(ground, weakest)
    span = white - black
    flatness = _flatness(ground, weakest, float(span.mean() / (np.abs(white).mean() or 1)))
    if is_integer and black.min() >= 0 and 0 < white.max() <= 255:
        return _corrected_8_bit(black, float(span.max()), flatness)
    noise = np.quantile(ground.high - ground.low, 0.05, axis=1)
    span = np.maximum.reduce([span, flatness * _FLAT_SPAN * noise, flatness * np.abs(black)])
    span = np.where(span > 0, span, 1)
    midtone = min(max(_midtone(ground, weakest, black, span), 1e-6), _DARKEST_MIDTONE)
    gamma = max(math.log(_DARKEST_MIDTONE) / math.log(midtone), _STRONGEST_GAMMA) ** (1 - flatness)
    margin = _margin(black, span, gamma)
    return Levels(black - margin, span + margin, gamma)


def _corrected_8_bit(black: Floats, span: float, flatness: float) -> Levels:
    """Such values were made for the eye, so their colours and gamma stay, and flat ground stays as it is."""
    strength = (1 - flatness) * float(np.interp(span, (_FULLY_CORRECTED, _WELL_EXPOSED), (1, 0)))
    if not strength:
        return Levels.unchanged(len(black))
    # Haze lifts the black point. Without it, a gain alone undoes the underexposure.
    haze = float(np.interp(black.mean() / (black.mean() + span), (0.25, 0.4), (0, 1)))
    margin = haze * _margin(black, np.full_like(black, span), 1) + (1 - haze) * black
    gain = min(255 / max(span + float(margin.max()), 1), _STRONGEST_8_BIT_GAIN)
    # Both ends move by the same share of the way, so that a partial correction clips nothing.
    partial_gain = 1 + strength * (gain - 1)
    return Levels((black - margin) * strength * gain / partial_gain, np.full_like(black, 255 / partial_gain))


def _margin(black: Floats, span: Floats, gamma: float) -> Floats:
    """Room below the black point. It stops at zero, which is black in any sensor."""
    share = _BLACK_LEVEL ** (1 / gamma)
    return np.minimum(span * share / (1 - share), np.where(black >= 0, black, np.inf))


def _ground(cells: Cells) -> Cells | None:
    """The cells that are neither gap, fill nor cloud, as (bands, N)."""
    with np.errstate(over="ignore", invalid="ignore"):  # nodata is often the largest float
        low, high = cells.low.mean(0), cells.high.mean(0)
        valid = np.isfinite(low + high) & ~is_fill(cells.high)
    if not valid.any():
        return None
    # The edge of a collar would pass for detail, and lossy compression smears it. But very dark ground has zeros too.
    inner = valid & ~is_fill(cells.low) & ~grown(is_fill(cells.high), 5)
    if inner.any() and np.isin(low[valid], (0, 1)).mean() < 0.25:
        valid = inner
    clear = valid & ~_cloud(np.where(valid, low, low[valid].max()), high, valid)
    return Cells(*(extreme[:, clear if clear.any() else valid] for extreme in cells))


def _cloud(low: Floats, high: Floats, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Wide patches that are brighter throughout than the small bright things elsewhere, with their edges."""
    floor = cv2.erode(low, np.ones((3, 3), np.uint8))
    surroundings = cv2.dilate(np.where(valid, floor, floor.min()), np.ones((9, 9), np.uint8))
    low, high = low[valid], high[valid]
    black, rise = float(np.quantile(low, _BLACK)), high - surroundings[valid]
    ripple = np.quantile((high - low)[low <= black + (low.max() - black) / 4], 0.05)
    # A cloud's own texture is faint beside its brightness, and the sea's is no small thing on the ground.
    weights = np.where(rise > 0.4 * (high - black), np.maximum(rise - _FLAT * ripple, 0), 0)
    white = float(np.quantile(high[_weighted_sample(weights)], _WHITE)) if weights.any() else np.inf
    return grown(valid & (floor > black + _CLOUD_LEVEL * (white - black)), 9)


def _weakest_contrast(ground: Cells, least: float) -> float:
    return max(float(np.quantile(ground.contrast, 0.05)), least)


def _extremes(ground: Cells, weakest: float) -> tuple[Floats, Floats]:
    """Each band's black and white points."""
    chosen = _weighted_sample(np.maximum(ground.contrast - _FLAT * weakest, 0))
    chosen = chosen[np.argsort(ground.high[:, chosen].mean(0))]
    # A few cells far above all the rest are glints, or a cloud too narrow to be known by its width.
    brightest = round(_SAMPLES * 0.85)
    heights = ground.high[:, chosen[brightest:]].mean(0) - ground.low[:, chosen].mean(0).min()
    if (leaps := np.flatnonzero(heights[1:] > 2 * heights[:-1])).size:
        chosen = chosen[: brightest + leaps[0] + 1]
    return np.quantile(ground.low[:, chosen], _BLACK, axis=1), np.quantile(ground.high[:, chosen], _WHITE, axis=1)


def _midtone(ground: Cells, weakest: float, black: Floats, span: Floats) -> float:
    """How bright the textured ground is, as a share of the span."""
    texture = (ground.contrast / span.mean() - 0.06).clip(0, 0.06) * (ground.contrast > _FLAT * weakest)
    middles = (ground.low + ground.high)[:, _weighted_sample(texture)].mean(0) / 2
    return float((np.median(middles) - black.mean()) / span.mean())


def _flatness(ground: Cells, weakest: float, relative_span: float) -> float:
    """1 for water or bare ground, and 0 where anything stands out from it."""
    contrast = ground.contrast
    rank = max(len(contrast) - 4, 0)  # one car fills more cells than this, and a hot pixel fewer
    strongest = float(np.partition(contrast, rank)[rank])
    # Swell varies more than noise does, but little beside the water's own brightness.
    doubt = min(max(0.45 / max(relative_span, 1e-6), 1), 2.5)
    return float(np.interp(strongest / (doubt * weakest or 1e-30), (_FLAT, _DETAILED), (1, 0)))


def _weighted_sample(weights: NDArray[Any]) -> NDArray[np.intp]:
    """Indexes, drawn evenly by weight. Faint texture counts for little, and a glint for no more than a roof."""

    def draw(odds: NDArray[Any]) -> NDArray[np.intp]:
        total = np.cumsum(odds, dtype=float)
        return np.searchsorted(total, (np.arange(_SAMPLES) + 0.5) * (total[-1] / _SAMPLES))

    if not weights.any():
        return draw(np.ones(len(weights)))
    return draw(np.minimum(weights / np.quantile(weights[draw(weights)], 0.75), 1) ** 2)


def grown(mask: NDArray[np.bool_], side: int) -> NDArray[np.bool_]:
    return np.asarray(cv2.dilate(mask.view(np.uint8), np.ones((side, side), np.uint8)), bool)


def _reduce(values: NDArray[Any], extreme: np.ufunc) -> NDArray[Any]:
    """The extreme of each cell. Those at the right and bottom may be partial."""
    for _ in range(2):
        cells = values[:, ::CELL].copy()
        for offset in range(1, CELL):
            rows = values[:, offset::CELL]
            extreme(cells[:, : rows.shape[1]], rows, out=cells[:, : rows.shape[1]])
        values = cells.swapaxes(1, 2)
    return np.ascontiguousarray(values)
