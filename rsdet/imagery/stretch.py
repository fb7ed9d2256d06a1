"""Maps a raster's values to 8 bits, by levels that follow the ground and never jump.

The raster is divided into fixed squares. Each corner between four squares has the levels that suit those four, and a
pixel blends the levels of the corners around it. So its value depends only on ground within two squares of it, and not
on the window that reads it. Every corner that affects a pixel has seen that pixel, so nothing is stretched unseen.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.windows import Window

from rsdet.imagery.exposure import Cells, Levels, fit_levels, is_well_exposed
from rsdet.imagery.radar import RadarEncoding

SQUARE = 512  # pixels a side, at the resolution that is read
_KEPT_SQUARES = 1024  # 100 kB each for three bands

# From a window and the (height, width) to read it at, its values and which pixels are valid.
Reader = Callable[[Window, tuple[int, int]], tuple[NDArray[Any], NDArray[np.bool_] | None]]


class _Axis:
    """The squares along one side. The last takes up the remainder, and a corner bears the next square's number."""

    def __init__(self, length: int, side: int) -> None:
        self.length, self.side, self.count = length, side, max(round(length / side), 1)

    def extent(self, square: int) -> tuple[int, int]:
        return square * self.side, self.length if square == self.count - 1 else (square + 1) * self.side

    def squares_at(self, corner: int) -> range:
        return range(corner - 1, min(corner + 1, self.count))

    def blend(self, start: float, length: float, pixels: int) -> tuple[range, NDArray[np.float32]]:
        """The corners that affect a row of pixels, and their weights as (pixels, corners)."""
        centres = start + (np.arange(pixels) + 0.5) * (length / pixels)
        places = (centres / self.side).clip(1, max(self.count - 1, 1))
        corners = range(int(places[0]), int(np.ceil(places[-1])) + 1)
        return corners, (1 - np.abs(places[:, None] - corners)).clip(0).astype(np.float32)


class Stretch:
    """For reading one raster at `reduction` times its pixel size. It reads only the squares that it needs."""

    def __init__(self, read: Reader, width: int, height: int, reduction: int, radar: RadarEncoding | None) -> None:
        self._read, self._reduction, self._radar = read, reduction, radar
        self._rows, self._columns = _Axis(height, SQUARE * reduction), _Axis(width, SQUARE * reduction)
        self._cells = functools.lru_cache(_KEPT_SQUARES)(self._read_cells)
        self._well_exposed: dict[tuple[int, int], bool] = {}
        self._levels: dict[tuple[int, int], Levels] = {}

    def apply(self, values: NDArray[Any], window: Window) -> NDArray[np.uint8]:
        """(bands, H, W) values of a window. Ordinary 8-bit values come back as the same array."""
        bands, height, width = values.shape
        rows, row_weights = self._rows.blend(window.row_off, window.height, height)
        columns, column_weights = self._columns.blend(window.col_off, window.width, width)
        levels = [[self._corner_levels(row, column, window, bands) for column in columns] for row in rows]
        if values.dtype == np.uint8 and not self._radar and all(c.is_unchanged for row in levels for c in row):
            return values

        def blended(pick: Callable[[Levels], Any]) -> Any:
            at_corners = np.array([[pick(corner) for corner in row] for row in levels], np.float32)
            if (at_corners == at_corners[0, 0]).all():
                return at_corners[0, 0]
            return row_weights @ at_corners @ column_weights.T

        gamma, stretched = blended(lambda corner: corner.gamma), np.empty(values.shape, np.uint8)
        for band in range(bands):
            black = blended(lambda corner, band=band: corner.black[band])  # type: ignore[misc]
            span = blended(lambda corner, band=band: corner.span[band])  # type: ignore[misc]
            with np.errstate(over="ignore", invalid="ignore"):  # nodata is often the largest float
                linear = self._radar.amplitude(values[band]) if self._radar else values[band].astype(np.float32)
                shown = np.fmin(np.fmax((linear - black) / span, 0), 1)
            if np.any(gamma != 1):
                shown **= gamma
            stretched[band] = np.maximum(shown * 255 + 0.5, 1)  # 0 means no data
        return stretched

    def _corner_levels(self, row: int, column: int, window: Window, bands: int) -> Levels:
        if (row, column) not in self._levels:
            rows, columns = self._rows.squares_at(row), self._columns.squares_at(column)
            # One well-exposed square settles a corner, so ordinary imagery is seldom read beyond the window.
            nearest_first = sorted(itertools.product(rows, columns), key=lambda square: self._distance(square, window))
            if not self._radar and any(map(self._is_well_exposed, nearest_first)):
                levels = Levels.unchanged(bands)
            else:
                squares = [[self._cells(row, column) for column in columns] for row in rows]
                cells = Cells(*(np.block([[square[end] for square in row] for row in squares]) for end in (0, 1)))
                levels = self._radar.fit_levels(cells) if self._radar else fit_levels(cells)
            self._levels[row, column] = levels
        return self._levels[row, column]

    def _distance(self, square: tuple[int, int], window: Window) -> tuple[bool, float]:
        (top, bottom), (left, right) = self._rows.extent(square[0]), self._columns.extent(square[1])
        centre = 2 * window.row_off + window.height, 2 * window.col_off + window.width
        return square not in self._well_exposed, abs(top + bottom - centre[0]) + abs(left + right - centre[1])

    def _is_well_exposed(self, square: tuple[int, int]) -> bool:
        if square not in self._well_exposed:
            self._well_exposed[square] = is_well_exposed(self._cells(*square))
        return self._well_exposed[square]

    def _read_cells(self, row: int, column: int) -> Cells:
        window = Window.from_slices(self._rows.extent(row), self._columns.extent(column))
        shape = -(-window.height // self._reduction), -(-window.width // self._reduction)
        return Cells.of(*self._read(window, shape))
