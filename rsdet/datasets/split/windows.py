"""Which windows a scene is split into, and which objects each holds, by mmrotate's rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.datasets.labelled import outlines
from rsdet.errors import SettingsError
from rsdet.imagery.tiles import Tile, check_scales, check_tiling, tile_starts

MAX_WINDOWS = 5_000_000
_MIN_IMAGE_SHARE = 0.6
_MIN_OBJECT_SHARE = 0.7


class SplitWindow(NamedTuple):
    size: int
    part: Tile  # what it shows of the scene; the rest is padding


@dataclass(frozen=True)
class Windowing:
    """A scale divides the window and its overlap. Pixels are never resampled."""

    tile: int
    overlap: int
    scales: Sequence[float] = (1,)

    def __post_init__(self) -> None:
        check_tiling(self.tile, self.overlap)
        check_scales(self.scales)

    def windows(self, region: Tile) -> tuple[list[SplitWindow], int]:
        """A region's windows by size, x and y, and how many more were mostly padding."""
        candidates = []
        for size, overlap in {int(self.tile / scale): int(self.overlap / scale) for scale in self.scales}.items():
            overlap = min(overlap, size - 1)
            if math.prod(max((side - overlap) / (size - overlap), 1) for side in region[2:]) > MAX_WINDOWS:
                raise SettingsError(
                    f"One scene would give over {MAX_WINDOWS:,} tiles; use a larger --tile or less --overlap."
                )
            extent = min(size, region.width), min(size, region.height)
            columns, rows = tile_starts(region.width, size, overlap), tile_starts(region.height, size, overlap)
            candidates += [SplitWindow(size, Tile(region.x + x, region.y + y, *extent)) for x in columns for y in rows]
        share = np.array([part.width * part.height / size**2 for size, part in candidates])
        kept = share > _MIN_IMAGE_SHARE if share.max() > _MIN_IMAGE_SHARE else share > share.max() - 0.01
        return [window for window, keep in zip(candidates, kept, strict=True) if keep], int((~kept).sum())


class ObjectIndex:
    def __init__(self, quads: NDArray[np.float64]) -> None:
        self._shapes = outlines(quads)
        self._bounds = shapely.bounds(self._shapes)
        self._tree = shapely.STRtree(self._shapes)

    def within(self, bounds: tuple[float, float, float, float]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """The objects that lie mostly within bounds, and which of those are cut."""
        frame = shapely.box(*bounds)
        near = np.sort(self._tree.query(frame))
        cut = (self._bounds[near, :2] < bounds[:2]).any(1) | (self._bounds[near, 2:] > bounds[2:]).any(1)
        share, crossing = np.ones(len(near)), self._shapes[near[cut]]
        share[cut] = shapely.area(shapely.intersection(crossing, frame)) / shapely.area(crossing)
        return near[share >= _MIN_OBJECT_SHARE], cut[share >= _MIN_OBJECT_SHARE]
