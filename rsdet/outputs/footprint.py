"""The ground that had valid pixels, gathered from a scene's tiles as they pass."""

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.features import shapes

from rsdet.imagery.tiles import Tile
from rsdet.support.image_ops import Pixels

# A black or white patch narrower than this is a shadow or a roof, and not a gap.
_SMALLEST_GAP_PX = 17
_TOLERANCE_PX = 1.5  # of an outline, which would otherwise have a step for every pixel of a slanted edge


def valid_pixels(pixels: Pixels) -> NDArray[np.bool_] | None:
    """False on missing data, which is read as black, and on a mosaic's white collar. None if all is valid."""
    black, white = (_patches(pixels, value) for value in (0, 255))
    if white is not None:  # a collar comes in from the side, unlike a large overexposed roof
        _, patch = cv2.connectedComponents(white.view(np.uint8))
        white &= np.isin(patch, np.concatenate([patch[0], patch[-1], patch[:, 0], patch[:, -1]]))
    gaps = [gap for gap in (black, white) if gap is not None and gap.any()]
    return ~np.logical_or.reduce(gaps) if gaps else None


def _patches(pixels: Pixels, value: int) -> NDArray[np.bool_] | None:
    # Even a patch that the tile's corner cuts holds four neighbours of these. Most tiles are spared a closer look.
    sampled = pixels[:: _SMALLEST_GAP_PX // 4, :: _SMALLEST_GAP_PX // 4, 0] == value
    if min(sampled.shape) > 1 and not (sampled[1:, 1:] & sampled[1:, :-1] & sampled[:-1, 1:] & sampled[:-1, :-1]).any():
        return None
    filled = np.logical_and.reduce([pixels[..., band] == value for band in range(pixels.shape[2])])
    kernel = np.ones((_SMALLEST_GAP_PX,) * 2, np.uint8)
    return np.asarray(cv2.morphologyEx(filled.view(np.uint8), cv2.MORPH_OPEN, kernel)).view(bool)


class Footprint:
    def __init__(self) -> None:
        self._runs: list[list[int]] = []  # the bounds of rows of wholly valid tiles
        self._parts: list[shapely.Geometry] = []  # of the other tiles

    def add(self, tile: Tile, pixels: Pixels) -> None:
        valid = valid_pixels(pixels)
        if valid is not None:
            outlines = shapes(valid.view(np.uint8), valid, transform=Affine.translation(tile.x, tile.y))
            self._parts += [shapely.geometry.shape(outline) for outline, _ in outlines]
            return
        left, top, right, bottom = tile.bounds
        run = self._runs[-1] if self._runs else None
        if run and run[1::2] == [top, bottom] and run[0] <= left <= run[2]:
            run[2] = max(run[2], right)
        else:
            self._runs.append([left, top, right, bottom])

    def outline(self) -> shapely.Geometry:
        """In the tiles' pixels."""
        whole = shapely.union_all([*(shapely.box(*run) for run in self._runs), *self._parts])
        return shapely.simplify(whole, _TOLERANCE_PX)
