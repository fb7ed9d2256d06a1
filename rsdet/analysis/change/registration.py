"""How far the later date lies from the earlier, measured on the imagery, block by block."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from rsdet.analysis.change.grid import GridReader, detail
from rsdet.imagery.ground import Points
from rsdet.support.image_ops import Pixels

_BLOCK_PX = 384
_MOST_BLOCKS = 400
_NEIGHBOURS = 5
_OUTLIER_PX = 5  # a block this far from its neighbours has locked on to something else, such as a moving ship
# A true peak stands this many deviations above the other shifts' correlations, and this far above the next peak.
_PEAK_DEVIATIONS, _PEAK_RATIO = 5, 1.1


@dataclass(frozen=True)
class Registration:
    places: Points
    shifts: Points  # from the earlier date to the later, in grid pixels

    def shift_at(self, points: Points) -> Points:
        """Interpolated between the nearest blocks; zero if none could be measured."""
        if not len(self.places) or not len(points):
            return np.zeros_like(points)
        distances, nearest = KDTree(self.places).query(points, range(1, min(_NEIGHBOURS, len(self.places)) + 1))
        weights = 1 / (distances**2 + (_BLOCK_PX / 4) ** 2)[..., None]
        return np.asarray((self.shifts[nearest] * weights).sum(1) / weights.sum(1))


def register(before: GridReader, after: GridReader, objects: Points, reach_px: int) -> Registration:
    """Measures where there are objects, for shifts of up to `reach_px`."""
    if not len(objects):
        return Registration(objects, objects)
    _, block = np.unique(objects[:, ::-1] // _BLOCK_PX, axis=0, return_inverse=True)  # in rows, as rasters are stored
    centres = np.column_stack([np.bincount(block, axis) / np.bincount(block) for axis in objects.T])
    places, shifts = [], []
    for centre in centres[:: len(centres) // _MOST_BLOCKS + 1]:
        template = _texture(*before.read(centre, _BLOCK_PX, _BLOCK_PX))
        searched = _texture(*after.read(centre, _BLOCK_PX + 2 * reach_px, _BLOCK_PX + 2 * reach_px))
        if (peak := _clear_peak(np.asarray(cv2.matchTemplate(searched, template, cv2.TM_CCORR)))) is not None:
            places.append(centre)
            shifts.append(peak - reach_px)
    measured = Registration(np.reshape(places, (-1, 2)), np.reshape(shifts, (-1, 2)))
    return _without_outliers(measured) if len(places) > 2 else measured


def _texture(rgb: Pixels, valid: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Fine detail at an even contrast, so that neither exposure nor a few bright objects decide the shift."""
    fine = detail(rgb, valid, 1, 3) * valid
    contrast = np.sqrt(cv2.blur(np.square(fine), (25, 25)).clip(0))
    return np.asarray(fine / (contrast + 1), np.float32)


def _clear_peak(correlation: NDArray[np.float32]) -> Points | None:
    """Its x and y, to a fraction of a pixel."""
    y, x = np.unravel_index(correlation.argmax(), correlation.shape)
    if not (0 < y < correlation.shape[0] - 1 and 0 < x < correlation.shape[1] - 1):
        return None
    peak, others = correlation[y, x], correlation.copy()
    others[max(y - 4, 0) : y + 5, max(x - 4, 0) : x + 5] = 0
    if peak <= max(_PEAK_DEVIATIONS * others.std(), _PEAK_RATIO * others.max(), 1):
        return None
    sides = np.array([correlation[y, [x - 1, x + 1]], correlation[[y - 1, y + 1], x]], float)
    return np.asarray((x, y) + np.diff(sides)[:, 0] / np.maximum(2 * (2 * peak - sides.sum(1)), 1e-9))


def _without_outliers(measured: Registration) -> Registration:
    _, nearest = KDTree(measured.places).query(measured.places, min(_NEIGHBOURS, len(measured.places)))
    agreed = np.hypot(*(measured.shifts - np.median(measured.shifts[nearest], 1)).T) < _OUTLIER_PX
    return Registration(measured.places[agreed], measured.shifts[agreed])
