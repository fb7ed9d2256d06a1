"""Moves points and areas from one CRS to another. Without both systems, they stay as they are."""

import functools

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS, Transformer

from rsdet.imagery.ground import Points

type Shapes = NDArray[np.object_]

WGS84 = CRS("EPSG:4326")


@functools.lru_cache(maxsize=256)
def _transformer(source: CRS, target: CRS) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


def reproject_points(points: Points, source: CRS | None, target: CRS | None) -> Points:
    """Points that the target cannot hold become infinite."""
    if source is None or target is None or source == target or not points.size:
        return points
    return np.stack(_transformer(source, target).transform(points[..., 0], points[..., 1]), -1)


def reproject(areas: Shapes, source: CRS | None, target: CRS | None) -> Shapes:
    """Polygons, cut at the antimeridian if the target is in degrees. Those that it cannot hold become None."""
    if source is None or target is None:
        return areas
    if source != target:
        areas = shapely.transform(densified(areas), lambda points: reproject_points(points, source, target))
        points, owner = shapely.get_coordinates(areas, return_index=True)
        areas[owner[~np.isfinite(points).all(1)]] = None
    if target.is_geographic:
        areas = areas.copy()
        west, _, east, _ = shapely.bounds(areas).T
        for index in np.flatnonzero((east - west > 180) | (west < -180) | (east > 180)):
            areas[index] = _cut_at_antimeridian(areas[index], wrapped=source != target)
    return np.asarray(shapely.make_valid(areas, method="structure", keep_collapsed=False))


def densified(areas: Shapes, pieces: int = 64) -> Shapes:
    """With outlines in at least this many pieces, since a straight edge bends under reprojection."""
    return np.asarray(shapely.segmentize(areas, np.fmax(shapely.length(areas) / pieces, 1e-9)))


def _cut_at_antimeridian(area: shapely.Geometry, wrapped: bool) -> shapely.Geometry:
    """`wrapped` says that its longitudes jump from 180 to -180. Otherwise they run on past 180."""
    if wrapped:
        area = shapely.transform(
            area, lambda points: np.column_stack([np.unwrap(points[:, 0], period=360), points[:, 1]])
        )
    area, world = shapely.make_valid(area), shapely.box(-180, -90, 180, 90)
    return shapely.union_all([shapely.affinity.translate(area, turn) & world for turn in (-360, 0, 360)])


def centres(boxes: Shapes, crs: CRS | None) -> Points:
    """(N, 2), also of boxes that GeoJSON has cut at the antimeridian. NaN where there is no shape."""
    if crs and crs.is_geographic:
        west, _, east, _ = shapely.bounds(boxes).T
        boxes, cut = boxes.copy(), east - west > 180
        boxes[cut] = shapely.transform(boxes[cut], lambda points: points + (points < 0) * (360, 0))
    points = np.full((len(boxes), 2), np.nan)
    coordinates, owner = shapely.get_coordinates(shapely.centroid(boxes), return_index=True)
    points[owner] = coordinates
    if crs and crs.is_geographic:
        points[:, 0] -= 360 * np.round(points[:, 0] / 360)
    return points
