"""Where a raster's pixels lie on the map, and how large they are on the ground."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import rasterio
import shapely
from numpy.typing import NDArray
from pyproj import CRS, Geod, Transformer
from pyproj.crs import GeographicCRS
from pyproj.exceptions import CRSError
from rasterio.control import GroundControlPoint
from rasterio.io import DatasetReader
from rasterio.transform import GCPTransformer, RPCTransformer

from rsdet.errors import RasterError, SettingsError

Points = NDArray[np.float64]  # (..., 2), x first
PIXELS_AS_MAP = np.array([1, -1])  # QGIS draws a plain image below the x axis
_DEFAULT_HEIGHT_M = 0.0  # at which GDAL and QGIS draw a raster with RPCs
_FEW_GCPS = 5  # up to here GDAL fits no curved surface
_ROUNDED_M = 30  # an arc second, to which a NITF header rounds its corners
_WELL_SPREAD = 0.1  # the share of a raster that its GCPs enclose


def on_earth(stated: object) -> CRS | None:
    """None for a local or undefined grid, on which nothing can be reprojected."""
    if isinstance(stated, rasterio.CRS):
        stated = stated.to_wkt(version="WKT2_2019")
    return _on_earth(stated) if stated else None


@functools.lru_cache(maxsize=256)  # PROJ takes milliseconds over each, and thousands of scenes may share one
def _on_earth(stated: object) -> CRS | None:
    crs = CRS.from_user_input(stated).to_2d()
    return crs if crs.geodetic_crs and not crs.name.lower().startswith("undefined") else None


@functools.lru_cache(maxsize=256)
def _to_degrees(crs: CRS) -> Transformer:
    # Some geodetic systems count in grads, so the datum is kept and the axes are not.
    geodetic = crs.geodetic_crs
    assert geodetic is not None
    return Transformer.from_crs(crs, GeographicCRS(datum=geodetic.datum), always_xy=True)


@dataclass(frozen=True)
class Geodesy:
    """Measures on the ellipsoid of a CRS, whatever its units and distortion."""

    crs: CRS

    def degrees(self, points: Points) -> Points:
        """Longitude and latitude."""
        return np.stack(_to_degrees(self.crs).transform(points[..., 0], points[..., 1]), -1)

    def between(self, start: Points, end: Points) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Azimuth in degrees clockwise from true north, and distance in metres."""
        geod = self.crs.get_geod()
        assert isinstance(geod, Geod)
        longitude, latitude = np.moveaxis(self.degrees(np.stack([start, end])), -1, 0)
        azimuth, _, distance = geod.inv(longitude[0], latitude[0], longitude[1], latitude[1])
        return azimuth, distance


class Georeference:
    """A raster's georeferencing: its geotransform, else its GCPs, else its RPCs, which also outrank rough corners.

    With none of them, map coordinates are pixels with y negated. `crs` and `pixel_size`, the width of a pixel
    in metres, stand in for what the raster does not state.
    """

    def __init__(self, raster: DatasetReader, crs: str | None = None, pixel_size: float | None = None) -> None:
        if pixel_size is not None and not 0 < pixel_size < math.inf:
            raise SettingsError(f"--pixel-size is {pixel_size:g}; give the width of a pixel in metres, above 0.")
        self._size = np.array([raster.width, raster.height], float)
        self._matrix = np.array(raster.transform).reshape(3, 3)  # pixels to map, in homogeneous coordinates
        self._gcps, self._rpcs, self._height_m = None, None, _DEFAULT_HEIGHT_M
        (gcps, gcp_crs), stated = raster.gcps, raster.crs
        if _is_roughly_placed(raster) and raster.rpcs:
            self.method, self._rpcs, stated = "RPCs", raster.rpcs, "EPSG:4326"
            self._height_m = _terrain_height(raster)
        elif not raster.transform.is_identity:
            self.method = "geotransform"
        elif len(gcps) >= 3:
            self.method, stated = "ground control points", gcp_crs
            if (homography := _homography(gcps, self._size)) is None:
                self._gcps = gcps
            else:
                self._matrix = homography
        elif raster.rpcs:
            self.method, self._rpcs, stated = "RPCs", raster.rpcs, "EPSG:4326"
        else:
            self.method, self._matrix, stated, crs = "pixels", np.diag([*PIXELS_AS_MAP, 1.0]), None, None
        beside = Path(os.path.splitext(raster.name)[0] + ".prj")  # ArcGIS writes it, and GDAL passes over it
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
        self.metres_per_unit: float | None = None  # of the map, for a raster that has a scale but no CRS
        if self.crs is None and pixel_size:
            self.metres_per_unit = pixel_size / math.dist(*self.to_map(self._size / 2 + [[0, 0], [1, 0]]))
        elif self.crs is None and stated:
            self.metres_per_unit = _local_unit_m(CRS.from_user_input(stated))

    def to_map(self, pixels: Points) -> Points:
        if self._gcps is None and self._rpcs is None:
            return _project(self._matrix, pixels)
        if not pixels.size:
            return pixels
        with self._transformer() as transformer:
            x, y = transformer.xy(pixels[..., 1].ravel(), pixels[..., 0].ravel(), offset="ul")
        return np.stack([x, y], -1).reshape(pixels.shape)

    def to_pixels(self, points: Points) -> Points:
        if self.crs and self.crs.is_geographic:
            # A scene over the antimeridian runs on past 180 degrees, where layers start again at -180.
            turns = np.round((points[..., :1] - self.to_map(self._size / 2)[0]) / 360)
            points = points - turns * (360, 0)
        if self._gcps is None and self._rpcs is None:
            return _project(np.linalg.inv(self._matrix), points)
        if not points.size:
            return points
        with self._transformer() as transformer:
            row, column = transformer.rowcol(points[..., 0].ravel(), points[..., 1].ravel(), op=np.positive)
        return np.stack([column, row], -1).reshape(points.shape)

    def outline(self, inset_px: float = 0) -> Points:
        """Points along the raster's edge, on the map."""
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (self._size - 2 * inset_px) + inset_px
        return self.to_map(np.linspace(corners, np.roll(corners, -1, 0), 16, endpoint=False, axis=1).reshape(-1, 2))

    @property
    def unit(self) -> str:
        """Of the distances that `between` gives."""
        return "m" if self.crs or self.metres_per_unit else "px"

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
        """`pixel_axes_at` the raster's centre."""
        return self.pixel_axes_at(self._size / 2)

    def pixel_axes_at(self, pixel: Points) -> NDArray[np.float64] | None:
        """Columns: one pixel right and one down, in metres east and south. None if the scale is not known."""
        if self.unit != "m":
            return None
        start = np.tile(pixel, (2, 1))
        azimuth, distance = self.between(self.to_map(start), self.to_map(start + np.eye(2)))
        return np.array([np.sin(np.radians(azimuth)), -np.cos(np.radians(azimuth))]) * distance

    def _transformer(self) -> GCPTransformer | RPCTransformer:
        if self._gcps:
            return GCPTransformer(self._gcps)
        # GDAL's inverse of RPCs stops a tenth of a pixel from the answer, which would bend small boxes.
        return RPCTransformer(self._rpcs, RPC_PIXEL_ERROR_THRESHOLD=1e-4, RPC_HEIGHT=self._height_m)


def _project(matrix: NDArray[np.float64], points: Points) -> Points:
    projected = points @ matrix[:, :2].T + matrix[:, 2]
    return projected[..., :2] / projected[..., 2:]


def _local_unit_m(grid: CRS) -> float | None:
    """A site's grid states its unit. The stand-ins that GDAL and GeoPackage write for no CRS do not mean theirs."""
    if not grid.is_engineering or not grid.axis_info:
        return None
    axis = grid.axis_info[0]
    is_stand_in = any(name.lower().startswith(("undefined", "unknown")) for name in (grid.name, axis.unit_name))
    return None if is_stand_in else axis.unit_conversion_factor


def _spread(gcps: Sequence[GroundControlPoint], size: Points) -> float:
    """The share of the raster that the points enclose. A clip keeps the points that now lie outside it."""
    hull = shapely.MultiPoint([(point.col, point.row) for point in gcps]).convex_hull
    return float((hull & shapely.box(0, 0, *size)).area / size.prod())


def _is_roughly_placed(raster: DatasetReader) -> bool:
    """By a NITF header's rounded corners, or by a few GCPs that are only its corners or lie in one part of it."""
    if raster.driver == "NITF":
        return "NITF_IGEOLO" in raster.tags() and "GEOLOB" not in raster.tags(ns="TRE")
    gcps, size = raster.gcps[0], np.array([raster.width, raster.height])
    is_by_few_gcps = raster.transform.is_identity and 3 <= len(gcps) <= _FEW_GCPS
    return is_by_few_gcps and not _WELL_SPREAD < _spread(gcps, size) < 0.98


def _terrain_height(raster: DatasetReader) -> float:
    """The RPCs' own mean height or, if the rough points contradict that, the height at which the two agree."""
    rpcs, (gcps, crs) = raster.rpcs, raster.gcps
    if gcps:
        pixels, places = np.array([[(point.col, point.row), (point.x, point.y)] for point in gcps]).swapaxes(0, 1)
    else:
        pixels, crs = np.array([[raster.width, raster.height]]) / 2, raster.crs
        places = _project(np.array(raster.transform).reshape(3, 3), pixels)
    if (crs := on_earth(crs)) is None:
        return float(rpcs.height_off)
    with RPCTransformer(rpcs) as transformer:
        usual, higher = (
            np.column_stack(transformer.xy(pixels[:, 1], pixels[:, 0], rpcs.height_off + rise, offset="ul"))
            for rise in (0, rpcs.height_scale)
        )
    metres = np.array([np.cos(np.radians(rpcs.lat_off)), 1]) * 111_000
    slope, miss = (((points - usual) * metres).mean(0) for points in (higher, Geodesy(crs).degrees(places)))
    share = np.clip(miss @ slope / (slope @ slope or 1), -1, 1)  # the RPCs hold only within their range of heights
    return float(rpcs.height_off + share * rpcs.height_scale * (math.hypot(*share * slope) > _ROUNDED_M))


def _homography(gcps: Sequence[GroundControlPoint], size: Points) -> NDArray[np.float64] | None:
    """The perspective that four or five GCPs fix, as in GDAL's warper. None where it would be wild away from them."""
    if not 4 <= len(gcps) <= _FEW_GCPS or _spread(gcps, size) < _WELL_SPREAD:
        return None
    pixels = np.array([[point.col / size[0], point.row / size[1], 1] for point in gcps])
    places = np.array([[point.x, point.y] for point in gcps])
    centre, scale = places.mean(0), np.ptp(places, axis=0).max() or 1
    x, y = ((places - centre) / scale).T[..., None]
    equations = np.block([[pixels, 0 * pixels, -x * pixels], [0 * pixels, pixels, -y * pixels]])
    _, strengths, solutions = np.linalg.svd(equations)
    unit_square = solutions[-1].reshape(3, 3)
    depths = unit_square[2] @ [[0, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]]
    is_fixed = strengths[7] > 1e-3 * strengths[0] and abs(np.linalg.det(unit_square)) > 1e-6
    if not is_fixed or depths.min() * depths.max() <= 0:  # points in a line, or a horizon within the raster
        return None
    to_map = np.array([[scale, 0, centre[0]], [0, scale, centre[1]], [0, 0, 1]])
    return np.asarray(to_map @ unit_square @ np.diag([*1 / size, 1]))
