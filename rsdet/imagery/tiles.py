"""Where tiles fall on a picture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.features import geometry_mask

from rsdet.errors import SettingsError

MIN_TILE, MAX_TILE = 64, 8192
_STRIDE = 32


class Tile(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.width, self.y + self.height

    def pixels_in(self, area: shapely.Geometry) -> NDArray[np.bool_]:
        """(height, width): true where a pixel's centre lies in an area."""
        area = shapely.clip_by_rect(area, *self.bounds)
        if not area.area:
            return np.zeros((self.height, self.width), bool)
        shift = Affine.translation(self.x, self.y)
        return np.asarray(geometry_mask([area], (self.height, self.width), shift, invert=True))


def default_overlap(tile: int) -> int:
    return tile * 200 // 1024


def check_tiling(tile: int, overlap: int, min_overlap: int = 0) -> None:
    if not MIN_TILE <= tile <= MAX_TILE:
        raise SettingsError(f"--tile is {tile}; give {MIN_TILE} to {MAX_TILE} pixels.")
    if not min_overlap <= overlap < tile:
        raise SettingsError(
            f"--overlap is {overlap}; give at least {min_overlap} and less than the tile's {tile} pixels."
        )


def check_scales(scales: Sequence[float]) -> None:
    if not scales or not all(0.125 <= scale <= 4 for scale in scales):
        raise SettingsError("--scales needs values from 0.125 to 4, such as 0.5,1,1.5.")


def tile_starts(length: int, tile: int, overlap: int) -> list[int]:
    """Starts along one axis; the last tile is pulled back to end at the edge."""
    return [*range(0, length - tile, tile - overlap), max(length - tile, 0)]


def even_spans(length: int, largest: int, overlap: int) -> list[tuple[int, int]]:
    """(start, size) of as many tiles as `tile_starts` gives, no larger than they need to be.

    A picture one pixel wider than a tile then costs two half tiles and not two whole ones.
    """
    count = len(tile_starts(length, largest, overlap))
    needed = (length + (count - 1) * overlap) / count
    size = min(_STRIDE * math.ceil(needed / _STRIDE), largest, length)
    return [(start, size) for start in tile_starts(length, size, overlap)] if count > 1 else [(0, length)]
