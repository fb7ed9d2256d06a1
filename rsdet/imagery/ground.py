"""Where a raster's pixels lie on the map, and how large they are on the ground."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS, Geod, Transformer
from pyproj.crs import GeographicCRS
from pyproj.exceptions import CRSError
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer

from rsdet.errors import RasterError, SettingsError

Points = NDArray[np.float64]  # (..., 2), x first
PIXELS_AS_MAP = np.array([1, -1])  # QGIS draws a plain image below the x axis


def on_earth(stated: object) -> CRS | None:
    """None for a local or undefined grid, on which nothing can be measured or reprojected."""
    crs = CRS.from_user_input(stated).to_2d() if stated else None
    return crs if crs and crs.geodetic_crs and not crs.name.lower().startswith("undefined") else None


@dataclass(frozen=True)
class Geodesy:
    """Measures on the ellipsoid of a CRS, whatever its units and distortion."""

    crs: CRS

    @cached_property
    def _to_degrees(self) -> Transformer:
        # Some geodetic systems count in grads, so the datum is kept and the axes are not.
        geodetic = self.crs.geodetic_crs
        assert geodetic is not None
        return Transformer.from_crs(self.crs, GeographicCRS(datum=geodetic.datum), always_xy=True)

    def degrees(self, points: Points) -> Points:
        """Longitude and latitude."""
        return np.stack(self._to_degrees.transform(points[..., 0], points[..., 1]), -1)

    def between(self, start: Points, end: Points) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Azimuth in degrees clockwise from true north, and distance in metres."""
        geod = self.crs.get_geod()
        assert isinstance(geod, Geod)
        longitude, latitude = np.moveaxis(self.degrees(np.stack([start, end])), -1, 0)
        azimuth, _, distance = geod.inv(longitude[0], latitude[0], longitude[1], latitude[1])
        return azimuth, distance


class Georeference:
    """A raster's georeferencing: its geotransform, else its GCPs, else its RPCs, as GDAL ranks them.

    With none of them, map coordinates are pixels with y negated. `crs` and `pixel_size`, the width of a pixel
    in metres, stand in for what the raster does not state.
    """

    def __init__(self, raster: DatasetReader, crs: str | None = None, pixel_size: float | None = None) -> None:
        if pixel_size is not None and not 0 < pixel_size < math.inf:
            raise SettingsError(f"--pixel-size is {pixel_size:g}; give the width of a pixel in metres, above 0.")
        self._pixel_size = pixel_size
        self._size = np.array([raster.width, raster.height], float)
        self._affine = np.array(raster.transform).reshape(3, 3)[:2]
        gcps, gcp_crs = raster.gcps
        self._gcps, self._rpcs = None, None
        stated = raster.crs
        if not raster.transform.is_identity:
            self.method = "geotransform"
        elif len(gcps) >= 3:
            self.method, self._gcps, stated = "ground control points", gcps, gcp_crs
        elif raster.rpcs:
            self.method, self._rpcs, stated = "RPCs", raster.rpcs, "EPSG:4326"
        else:
            self.method, self._affine, stated, crs = "pixels", np.eye(2, 3) * PIXELS_AS_MAP[:, None], None, None
        beside = Path(raster.name).with_suffix(".prj")  # ArcGIS's companion to a world file, which GDAL passes over
        try:
            self.crs = on_earth(stated) or on_earth(crs)
        except CRSError as error:
            raise SettingsError(f"{crs!r} is not a known CRS; give one such as EPSG:32631.") from error
        if self.crs is None and self.method == "geotransform" and beside.is_file():
            try:
                self.crs = on_earth(beside.read_text("utf-8-sig", "replace"))
            except CRSError as error:
                raise RasterError(f"{beside} does not hold a CRS; correct it, or give --crs.") from error
        if self._gcps:
            self.outline()  # GDAL refuses points that fix no position, such as three in a line

    def to_map(self, pixels: Points) -> Points:
        if self._gcps is None and self._rpcs is None:
            return pixels @ self._affine[:, :2].T + self._affine[:, 2]
        if not pixels.size:
            return pixels
        # GDAL's inverse of RPCs stops a tenth of a pixel from the answer, which would bend small boxes.
        exact = {"RPC_PIXEL_ERROR_THRESHOLD": 1e-4}
        with GCPTransformer(self._gcps) if self._gcps else RPCTransformer(self._rpcs, **exact) as transformer:
            x, y = transformer.xy(pixels[..., 1].ravel(), pixels[..., 0].ravel(), offset="ul")
        return np.stack([x, y], -1).reshape(pixels.shape)

    def to_pixels(self, points: Points) -> Points:
        if self.crs and self.crs.is_geographic:
            # A scene over the antimeridian runs on past 180 degrees, where layers start again at -180.
            turns = np.round((points[..., :1] - self.to_map(self._size / 2)[0]) / 360)
            points = points - turns * (360, 0)
        if self._gcps is None and self._rpcs is None:
            return (points - self._affine[:, 2]) @ np.linalg.inv(self._affine[:, :2]).T
        if not points.size:
            return points
        with GCPTransformer(self._gcps) if self._gcps else RPCTransformer(self._rpcs) as transformer:
            row, column = transformer.rowcol(points[..., 0].ravel(), points[..., 1].ravel(), op=np.positive)
        return np.stack([column, row], -1).reshape(points.shape)

    def outline(self, inset_px: float = 0) -> Points:
        """Points along the raster's edge, on the map."""
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (self._size - 2 * inset_px) + inset_px
        return self.to_map(np.linspace(corners, np.roll(corners, -1, 0), 16, endpoint=False, axis=1).reshape(-1, 2))

    @cached_property
    def metres_per_unit(self) -> float | None:
        """The length of one map unit, for a raster that has no CRS and was told its pixel size."""
        if self.crs or not self._pixel_size:
            return None
        return self._pixel_size / math.dist(*self.to_map(self._size / 2 + [[0, 0], [1, 0]]))

    @property
    def unit(self) -> str:
        """Of the distances that `between` gives."""
        return "m" if self.crs or self._pixel_size else "px"

    def between(self, start: Points, end: Points) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """From map points, the azimuth in degrees clockwise from north (without a CRS, from up), and the distance."""
        if self.crs:
            return Geodesy(self.crs).between(start, end)
        if self.metres_per_unit:
            step = (end - start) * self.metres_per_unit
        else:
            step = (self.to_pixels(end) - self.to_pixels(start)) * PIXELS_AS_MAP
        east, north = np.moveaxis(step, -1, 0)
        return np.degrees(np.arctan2(east, north)), np.hypot(east, north)

    @cached_property
    def pixel_axes_m(self) -> NDArray[np.float64] | None:
        """Columns: one pixel right and one down at the raster's centre, in metres east and south."""
        if self.unit != "m":
            return None
        centre = np.tile(self._size / 2, (2, 1))
        azimuth, distance = self.between(self.to_map(centre), self.to_map(centre + np.eye(2)))
        return np.array([np.sin(np.radians(azimuth)), -np.cos(np.radians(azimuth))]) * distance
