"""What is known of a raster before joining it, and whether two rasters show the same picture."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS, Transformer
from rasterio import Affine
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from rsdet.imagery import vrt
from rsdet.imagery.exposure import grown, is_fill
from rsdet.imagery.ground import Geodesy, Points
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import reading

_OPEN_SCENES = 16
_SIDE = 512  # of the windows that are compared
_MOST_WINDOWS = 16
# What compression and resampling may change, as shares of the picture's standard deviation: overall, and in any spot.
_TYPICAL_DIFFERENCE, _LARGEST_DIFFERENCE = 0.15, 0.6
_SPOT = 7


@dataclass(eq=False)
class Sheet:
    name: str
    source: str
    gdal_name: str
    grid: Affine | None  # None unless a geotransform places it
    size: tuple[int, int]
    crs: CRS | None
    steps: tuple[float, ...]  # equal where the pixels have one size and direction on the map
    meaning: Hashable  # equal where the values mean the same
    date: date | None
    band_count: int  # without alpha
    alpha_band: int | None
    has_mask_band: bool
    nodata: float | None
    collar: int = 0  # the value of a border that it does not declare

    @classmethod
    def of(cls, name: str, scene: Scene) -> Sheet:
        raster, grid, shown = scene.raster, scene.raster.transform, scene.bands.indexes
        with reading(scene.source):
            meaning = (
                *(
                    (band, *(facts[band - 1] for facts in (raster.dtypes, raster.scales, raster.offsets)))
                    for band in shown
                ),
                raster.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE"),
                raster.dtypes[0] == "uint8" and raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", "8"),
                raster.colorinterp[0] == ColorInterp.palette and tuple(raster.colormap(1).values()),
            )
            return cls(
                name,
                scene.source,
                vrt.gdal_name(raster),
                grid if scene.ground.method == "geotransform" and not grid.is_degenerate else None,
                (scene.width, scene.height),
                scene.ground.crs,
                tuple(float(f"{step:.7g}") for step in (grid.a, grid.b, grid.d, grid.e)),
                meaning,
                scene.date,
                raster.count - (scene.alpha_band == raster.count),
                scene.alpha_band,
                vrt.has_mask_band(raster, shown[0]),
                raster.nodatavals[shown[0] - 1],
            )

    def is_on_grid_of(self, other: Sheet) -> bool:
        return self.steps == other.steps and self.crs == other.crs


class SceneOpener:
    """Keeps the last few scenes open, as neighbours are compared in turn."""

    def __init__(self, bands: Sequence[int] | None, crs: str | None) -> None:
        self._bands, self._crs = bands, crs
        self._scenes: OrderedDict[str, Scene] = OrderedDict()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for scene in self._scenes.values():
            scene.raster.close()

    def __call__(self, source: str) -> Scene:
        if source not in self._scenes:
            self._scenes[source] = Scene(source, bands=self._bands, crs=self._crs)
        self._scenes.move_to_end(source)
        if len(self._scenes) > _OPEN_SCENES:
            self._scenes.popitem(last=False)[1].raster.close()
        return self._scenes[source]


def outline_in_degrees(scene: Scene) -> shapely.Geometry:
    """Empty for a scene that is not on the Earth."""
    if scene.ground.crs is None:
        return shapely.Polygon()
    degrees = Geodesy(scene.ground.crs).degrees(scene.ground.outline())
    if not np.isfinite(degrees).all():
        return shapely.Polygon()
    degrees[:, 0] = np.unwrap(degrees[:, 0], period=360)
    return shapely.MultiPoint(degrees).convex_hull


def between_scenes(source: Scene, target: Scene) -> Callable[[Points], Points]:
    """From one scene's pixels to another's."""
    crss = source.ground.crs, target.ground.crs
    transformer = None if crss[0] == crss[1] else Transformer.from_crs(*crss, always_xy=True)

    def move(pixels: Points) -> Points:
        places = source.ground.to_map(pixels)
        return target.ground.to_pixels(np.stack(transformer.transform(*places.T), -1) if transformer else places)

    return move


class Overlap:
    """The ground that two scenes share, compared at the first one's resolution, in windows spread over it."""

    def __init__(self, first: Scene, second: Scene) -> None:
        self._first, self._second = first, second
        self._to_second = between_scenes(first, second)
        self.white_collars = [False, False]  # as far as `is_same_picture` has looked

    def is_same_picture(self) -> bool:
        """Compression, bit depth and exposure may differ, but nothing may have come, gone or moved."""
        for window in self._windows():
            ours, valid = _brightness(self._first, window, (window.height, window.width))
            theirs, their_valid = self._second_on(window)
            for side, (values, other) in enumerate(((ours, theirs), (theirs, ours))):
                collar = ~grown(values != 255, 31) & (other < 240) & valid & their_valid
                self.white_collars[side] |= bool(collar.any())
            for values, has_collar in zip((ours, theirs), self.white_collars, strict=True):
                valid &= ~(has_collar & (values == 255))
            valid = ~grown(~(valid & their_valid), 17)  # lossy compression smears a collar's edge
            if valid.any() and not _look_alike(ours, theirs, valid):
                return False
        return True

    def _windows(self) -> Iterator[Window]:
        first, second = self._first, self._second
        outline = shapely.box(0, 0, second.width, second.height).segmentize(max(second.width, second.height) / 16)
        shared = shapely.transform(outline, between_scenes(second, first)).convex_hull
        shared &= shapely.box(0, 0, first.width, first.height)
        if shared.area < 1:
            return
        left, top, right, bottom = map(round, shared.bounds)
        columns, rows = math.ceil((right - left) / _SIDE), math.ceil((bottom - top) / _SIDE)
        for cell in np.linspace(0, columns * rows - 1, min(columns * rows, _MOST_WINDOWS)).round().astype(int).tolist():
            x, y = left + cell % columns * _SIDE, top + cell // columns * _SIDE
            yield Window(x, y, min(_SIDE, right - x), min(_SIDE, bottom - y))

    def _second_on(self, window: Window) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The second scene's brightness, resampled to a window of the first."""
        size, second = (window.width, window.height), self._second
        corners = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]]) * size
        placed = self._to_second(np.add(corners, (window.col_off, window.row_off))).round(3)
        start = np.floor(placed.min(0)).clip(0, (second.width - 1, second.height - 1))
        extent = np.ceil(placed.max(0)).clip(start + 1, (second.width, second.height)) - start
        width, height = np.ceil(extent / max(math.dist(*placed[:2]) / window.width - 1e-3, 1)).astype(int).tolist()
        values, valid = _brightness(second, Window(*start, *extent), (height, width))
        # OpenCV counts from the centres of pixels.
        in_values = (placed - start) * (width, height) / extent
        matrix = cv2.getAffineTransform(*((points[:3] - 0.5).astype(np.float32) for points in (in_values, corners)))
        return cv2.warpAffine(values, matrix, size), cv2.warpAffine(valid * np.uint8(255), matrix, size) == 255


def _brightness(scene: Scene, window: Window, shape: tuple[int, int]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    values, declared = scene.read_values(window, shape)
    valid = grown(~is_fill(values), 3) & (True if declared is None else declared)  # a black speck is no gap
    return np.where(valid, values, 0).mean(0, dtype=np.float32), valid


def _look_alike(ours: NDArray[Any], theirs: NDArray[Any], valid: NDArray[np.bool_]) -> bool:
    if np.array_equal(ours[valid], theirs[valid]):
        return True
    ours, theirs = (cv2.blur(values, (_SPOT, _SPOT))[valid] for values in (ours, theirs))
    # On water, the noise of compression is all the detail that there is.
    if np.abs(ours - theirs).max() <= max(0.03 * abs(ours.mean()), 3 * (16 < ours.mean() <= 255)):
        return True
    if not ours.std() or not theirs.std():
        return False
    # A parabola takes up a difference of gamma as well as of exposure.
    standard = (theirs - theirs.mean()) / theirs.std()
    curve = np.polynomial.Polynomial(np.polynomial.polynomial.polyfit(standard[::5], ours[::5], 2, full=True)[0])
    difference = np.abs(ours - curve(standard)) / ours.std()
    return bool(np.sqrt((difference**2).mean()) < _TYPICAL_DIFFERENCE and difference.max() < _LARGEST_DIFFERENCE)
