"""One grid of square pixels on which both dates' boxes and imagery are compared."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS
from rasterio.windows import Window

from rsdet.imagery.ground import PIXELS_AS_MAP, Points
from rsdet.imagery.scene import Scene
from rsdet.outputs.provenance import SceneEntry, outlines_in
from rsdet.outputs.reprojection import WGS84, reproject_points
from rsdet.support.image_ops import Pixels, as_rgb

_OPEN_SCENES = 8
_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])


@dataclass(frozen=True)
class Grid:
    """Its x runs east and its y south. Without a CRS, it lies on the rasters' own coordinates."""

    crs: CRS | None
    pixel_size: float = 1  # in metres, or without a CRS in map units

    @classmethod
    def around(cls, point: Points, crs: CRS | None) -> Self:
        """In a conformal projection, where a box on the ground is a rectangle."""
        longitude, latitude = reproject_points(point, crs, WGS84).round(1)
        return cls(crs and CRS(proj="stere", lon_0=longitude, lat_0=latitude, datum="WGS84"))

    def from_map(self, points: Points, crs: CRS | None) -> Points:
        return np.asarray(reproject_points(points, crs, self.crs) * PIXELS_AS_MAP / self.pixel_size)

    def to_map(self, points: Points, crs: CRS | None) -> Points:
        return reproject_points(points * PIXELS_AS_MAP * self.pixel_size, self.crs, crs)

    def outlines(self, scenes: Sequence[SceneEntry], outline: str = "seen") -> NDArray[np.object_]:
        shapes = outlines_in(scenes, self.crs, outline)
        return np.asarray(shapely.transform(shapes, lambda points: self.from_map(points, None)))


class GridReader:
    """Reads one date's imagery on a grid. Use it as a context manager."""

    def __init__(self, scenes: Sequence[Callable[[], Scene]], extents: Sequence[shapely.Geometry], grid: Grid) -> None:
        """Each scene is given as a function that opens it, and as its extent on the grid."""
        self._openers, self._extents, self._grid = scenes, shapely.STRtree(extents), grid
        self._open: dict[int, Scene] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for scene in self._open.values():
            scene.__exit__()

    def read(
        self, centre: Points, width: int, height: int, step: float = 1, angle_rad: float = 0
    ) -> tuple[Pixels, NDArray[np.bool_]]:
        """RGB pixels of `step` grid pixels each, with rows along the angle, and which of them hold data."""
        size, cos, sin = np.array([width, height]), math.cos(angle_rad), math.sin(angle_rad)
        corners = centre + (_CORNERS - 0.5) * size * step @ np.array([[cos, sin], [-sin, cos]])
        rgb, valid = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), bool)
        for index in np.sort(self._extents.query(shapely.multipoints(corners))):
            scene = self._scene(int(index))
            pixels, filled = _resample(
                scene, scene.ground.to_pixels(self._grid.to_map(corners, scene.ground.crs)), size
            )
            cv2.copyTo(pixels, (filled & ~valid).view(np.uint8), rgb)
            if (valid := valid | filled).all():
                break
        return rgb, valid

    def _scene(self, index: int) -> Scene:
        self._open[index] = self._open.pop(index) if index in self._open else self._openers[index]()
        if len(self._open) > _OPEN_SCENES:
            self._open.pop(next(iter(self._open))).__exit__()
        return self._open[index]


def _resample(scene: Scene, corners: Points, size: NDArray[np.int64]) -> tuple[Pixels, NDArray[np.bool_]]:
    """The parallelogram with these corners in a raster's pixels, as a picture of this width and height."""
    steps = (corners[1:3] - corners[0]) / size[:, None]
    reduction = max(math.sqrt(abs(np.linalg.det(steps))), 1)
    start = np.maximum(np.floor(corners.min(0) - reduction), 0)
    extent = np.minimum(np.ceil(corners.max(0) + reduction), (scene.width, scene.height)) - start
    if not (extent > 0).all():
        return np.zeros((*size[::-1], 3), np.uint8), np.zeros(size[::-1], bool)
    columns, rows = np.maximum((extent / reduction).round(), 1).astype(int).tolist()
    pixels, zoom = as_rgb(scene.read_rgb(Window(*start, *extent), rows, columns)), (columns, rows) / extent
    # OpenCV counts from the centre of the first pixel.
    matrix = np.vstack([steps * zoom, (corners[0] + steps.sum(0) / 2 - start) * zoom - 0.5]).T
    has_data = cv2.bitwise_not(cv2.inRange(pixels, (0, 0, 0), (0, 0, 0)))
    rgb, share = (
        cv2.warpAffine(values, matrix, tuple(size), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        for values in (pixels, has_data)
    )
    return np.asarray(rgb, np.uint8), np.asarray(share == 255)


def detail(rgb: Pixels, valid: NDArray[np.bool_], finest_px: float, coarsest_px: float) -> NDArray[np.float32]:
    """The brightness between two scales: a difference of Gaussians, in which missing pixels have no part."""
    weights = valid.astype(np.float32)
    brightness = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) * weights
    fine, coarse = (
        cv2.GaussianBlur(brightness, (0, 0), sigma) / np.maximum(cv2.GaussianBlur(weights, (0, 0), sigma), 1e-6)
        for sigma in (finest_px, coarsest_px)
    )
    return np.asarray(fine - coarse, np.float32)
