"""A scene as a model sees it: square ground pixels of a suitable size, never mirrored."""

import math

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.windows import Window

from rsdet.errors import RasterError, SettingsError
from rsdet.imagery.ground import Points
from rsdet.imagery.scene import Scene
from rsdet.imagery.stretch import SQUARE
from rsdet.support.image_ops import channels_for, warp

MAX_ENLARGEMENT = 6
_FINEST_PIXEL_M = 1e-4
_WIDEST_CACHED_PX = 100_000
_TOLERANCE = 0.03  # a distortion that costs a model less than resampling would


class SceneView:
    """View pixels are the raster's, scaled on each axis, then flipped and unsheared if need be.

    `gsd_m` sets their size; without it they are the raster's finer side, held within `gsd_range_m`.
    The raster's pixels are measured in the middle of `area`, the part of it that will be read.
    """

    def __init__(
        self,
        scene: Scene,
        *,
        gsd_m: float | None = None,
        gsd_range_m: tuple[float, float] | None = None,
        scale: float = 1,
        area: shapely.Geometry | None = None,
    ) -> None:
        self.scene = scene
        self.native_gsd_m: float | None = None
        self.gsd_m: float | None = None
        self._flipped, self._shear = False, 0.0
        zoom = np.ones(2)
        if area is None or area.is_empty:
            axes = scene.ground.pixel_axes_m
        else:
            axes = scene.ground.pixel_axes_at(shapely.get_coordinates(area.centroid)[0])
        if axes is not None:
            signed_area = float(np.linalg.det(axes)) if np.isfinite(axes).all() else 0
            if abs(signed_area) < _FINEST_PIXEL_M**2:  # as when degrees are tagged as metres
                raise RasterError(f"{scene.name} has coordinates that its CRS cannot have; correct its CRS.")
            across = float(np.linalg.norm(axes[:, 0]))
            sides = np.array([across, abs(signed_area) / across])
            self.native_gsd_m = float(sides.min())
            self.gsd_m = gsd_m or self._suitable_gsd(self.native_gsd_m, gsd_range_m)
            zoom = sides / self.gsd_m
            if np.abs(zoom - 1).max() < _TOLERANCE:
                zoom, self.gsd_m = np.ones(2), self.native_gsd_m
            self.gsd_m /= scale
            self._flipped = signed_area < 0
            shear = float(axes[:, 0] @ axes[:, 1]) / signed_area
            self._shear = shear if abs(shear) > _TOLERANCE else 0.0
        elif gsd_m:
            raise SettingsError(f"{scene.name} has no known pixel size, so --gsd cannot apply; add --pixel-size.")
        size = np.array([scene.width, scene.height])
        scaled = np.maximum((size * zoom * scale).round(), 1)
        self._zoom = scaled / size
        self._scaled_width, self.height = int(scaled[0]), int(scaled[1])
        self._shift = max(-self._shear * self.height, 0)
        self.width = self._scaled_width + math.ceil(abs(self._shear) * self.height)

    def __str__(self) -> str:
        scene = self.scene
        size = f"{scene.width:,} x {scene.height:,} pixels"
        if self.native_gsd_m:
            size += f" of {self.native_gsd_m:.3g} m" + (
                f", run at {self.gsd_m:.3g} m" if (self._zoom != 1).any() else ""
            )
        placed = [] if scene.ground.method in ("geotransform", "pixels") else [f"placed by {scene.ground.method}"]
        radar = [f"radar {scene.radar_encoding.unit}"] if scene.radar_encoding else []
        return "; ".join([f"{scene.name}: {size}", str(scene.bands), *radar, *placed]) + "."

    def to_raster(self, points: Points) -> Points:
        x, y = points[..., 0] - self._shear * points[..., 1] - self._shift, points[..., 1]
        return np.asarray(np.stack([x, self.height - y if self._flipped else y], -1) / self._zoom)

    def from_raster(self, pixels: Points) -> Points:
        x, y = np.moveaxis(pixels * self._zoom, -1, 0)
        y = self.height - y if self._flipped else y
        return np.stack([x + self._shear * y + self._shift, y], -1)

    def is_blank(self, x: int, y: int, width: int, height: int) -> bool:
        left, right = self._scaled_span(x, y, width, height)
        return left >= right or self.scene.is_blank(self._window(left, right, y, height))

    def read(self, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """A part of the view, which must lie inside it, as (height, width, 3) RGB."""
        left, right = self._scaled_span(x, y, width, height)
        if left >= right:
            return np.zeros((height, width, channels_for(self.scene.bands.indexes)), np.uint8)
        rgb = self.scene.read_rgb(self._window(left, right, y, height), height, right - left)
        if self._flipped:
            rgb = np.ascontiguousarray(rgb[::-1])
        if self._shear:
            unshear = np.array([[1, self._shear, left - x + self._shift + self._shear * (y + 0.5)], [0, 1, 0]])
            rgb = warp(rgb, unshear, width, height, cv2.INTER_CUBIC)
        return rgb

    def cache_bytes(self, rows: int, columns: int) -> int:
        """What GDAL must hold so that reading windows of this size, row by row, decodes nothing twice."""
        raster = self.scene.raster
        block_height, block_width = raster.block_shapes[0]
        # A mosaic hides how its members are laid out. Small blocks are cheap to decode again.
        by_strips = block_width == raster.width or raster.driver == "VRT"
        margin = 2 * SQUARE  # the stretch reads ahead
        two_tiles = 2 * ((columns + margin) / self._zoom[0] + block_width)
        width = min(raster.width, _WIDEST_CACHED_PX if by_strips else two_tiles)
        height = min(raster.height, (rows + margin) / self._zoom[1] + 2 * block_height)
        return int(1.25 * width * height * (raster.count * np.dtype(raster.dtypes[0]).itemsize + 1))

    def _suitable_gsd(self, native: float, gsd_range_m: tuple[float, float] | None) -> float:
        if gsd_range_m is None:
            return native
        finest, coarsest = gsd_range_m
        if native > coarsest * MAX_ENLARGEMENT:
            raise RasterError(
                f"{self.scene.name} has {native:.3g} m pixels, far too coarse for a model made for "
                f"{finest:.3g} to {coarsest:.3g} m; use finer imagery, or --gsd {native:.3g} to run it anyway."
            )
        return min(max(native, finest), coarsest)

    def _scaled_span(self, x: int, y: int, width: int, height: int) -> tuple[int, int]:
        slides = [self._shift + self._shear * row for row in (y, y + height)]
        margin = 2 if self._shear else 0
        left, right = math.floor(x - max(slides)) - margin, math.ceil(x + width - min(slides)) + margin
        return max(left, 0), min(right, self._scaled_width)

    def _window(self, left: int, right: int, y: int, height: int) -> Window:
        top = self.height - y - height if self._flipped else y
        (x0, y0), (x1, y1) = np.array([[left, top], [right, top + height]]) / self._zoom
        return Window(x0, y0, min(x1, self.scene.width) - x0, min(y1, self.scene.height) - y0)
