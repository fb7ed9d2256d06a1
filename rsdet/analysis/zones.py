"""Named polygons to count in, and their areas on the ground."""

import logging
from typing import Self

import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pyproj import CRS

from rsdet.datasets.labelled import LayerLike
from rsdet.datasets.layers import as_text, column, layer_title, read_layer
from rsdet.errors import LabelError
from rsdet.imagery.ground import Points
from rsdet.outputs.reprojection import WGS84, Shapes, densified, reproject, reproject_points

log = logging.getLogger(__name__)

_NAME_FIELDS = ("zone", "name", "zone_name", "label", "title")
# Moves a point off a shared border, into just one of the zones: micrometres, in a direction that no grid has.
_NUDGE = np.array([1, 0.618]) * 1e-12


class Zones:
    def __init__(self, names: pd.Series, shapes: Shapes, crs: CRS | None) -> None:
        self.names, self.shapes, self.crs = names, shapes, crs

    @classmethod
    def read(cls, source: LayerLike, field: str | None, default_crs: CRS | None) -> Self:
        """Features that share a value of `field` are one zone. A layer without a CRS is in degrees or `default_crs`."""
        layer = read_layer(source)
        title, crs, shapes = layer_title(source), layer.crs or default_crs, layer.geometry.to_numpy()
        is_area = shapely.get_dimensions(shapes) == 2
        if not is_area.any() or not (is_area | shapely.is_missing(shapes) | shapely.is_empty(shapes)).all():
            raise LabelError(f"{title} must hold polygons only, and at least one; buffer its points and lines.")
        if crs and crs.is_projected and not layer.crs and (np.abs(layer.total_bounds) <= (180, 90, 180, 90)).all():
            log.info("%s has no CRS, and is read as longitude and latitude.", title)
            crs = WGS84
        shapes = shapely.make_valid(shapely.force_2d(shapes), method="structure", keep_collapsed=False)
        names = _zone_names(layer, field, title)
        if len(flat := names[~(shapely.area(shapes) > 0)]):
            log.warning("%s: zones without area get no count (%d, such as %s).", title, len(flat), flat.iloc[0])
        if names.duplicated().any():
            log.info("%s: features with the same %s are counted as one zone.", title, field)
            united = GeoDataFrame({"zone": names}, geometry=shapes).dissolve("zone", sort=False).reset_index()
            names, shapes = united["zone"], united.geometry.to_numpy()
        return cls(names, reproject(shapes, crs, crs) if default_crs else shapes, crs if default_crs else None)

    def holding(self, points: Points, crs: CRS | None) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The index of the zone and of the point, for each zone that holds a point."""
        points = reproject_points(points, crs, self.crs)
        reached = np.flatnonzero(np.isfinite(points).all(1))
        points = points[reached] + np.abs(points[reached]).max(1, initial=1, keepdims=True) * _NUDGE
        zone, point = shapely.STRtree(shapely.points(points)).query(self.shapes, "contains")
        return zone, reached[point]

    def overlaps(self, areas: Shapes) -> tuple[NDArray[np.intp], NDArray[np.intp], Shapes]:
        """The index of the zone and of the area, and their common part, for each pair that meets."""
        shapely.prepare(areas)
        area, zone = shapely.STRtree(self.shapes).query(areas, "intersects")
        common, cut = self.shapes[zone], ~shapely.covers(areas[area], self.shapes[zone])
        common[cut] = shapely.intersection(common[cut], areas[area[cut]])
        return zone, area, common


def ground_areas(shapes: Shapes, crs: CRS | None) -> NDArray[np.float64]:
    """In square metres on the ellipsoid, or without a CRS in square map units. A missing shape has NaN."""
    if crs and len(points := shapely.get_coordinates(shapes)):
        if crs.is_geographic:
            equal_area = CRS(proj="cea", datum="WGS84", over=True)
        else:  # one that has no seam at the antimeridian or the poles
            longitude, latitude = reproject_points(points[0], crs, WGS84).round()
            equal_area = CRS(proj="laea", datum="WGS84", lon_0=longitude, lat_0=latitude)
        shapes = shapely.transform(densified(shapes, 16), lambda points: reproject_points(points, crs, equal_area))
    return np.asarray(shapely.area(shapes))


def _zone_names(layer: GeoDataFrame, field: str | None, title: str) -> pd.Series:
    """Where no field was named, they are all different."""
    fields = layer.drop(columns=layer.geometry.name)
    numbers = pd.Series(range(1, len(layer) + 1), layer.index)
    values = column(fields, field) if field else _likely_names(fields)
    if values is None and field:
        choice = f"choose from {', '.join(map(str, fields.columns))}" if fields.shape[1] else "leave --zone-field out"
        raise LabelError(f"{title} has no field {field!r}; {choice}.")
    if values is None:
        log.info("%s: zones are numbered in their order; --zone-field names them.", title)
        return numbers.reset_index(drop=True)
    if not field:
        log.info("%s: zones are named by the field %r; --zone-field chooses another.", title, values.name)
    values = values.convert_dtypes()
    if values.dtype.kind != "i" or values.isna().any() or (not field and values.duplicated().any()):
        values = as_text(values).astype(str)
        unclear = (values == "") | (values.duplicated(keep=False) & (not field))
        values = values.mask(unclear, (values + " (feature " + numbers.astype(str) + ")").str.strip())
    return values.reset_index(drop=True)


def _likely_names(fields: pd.DataFrame) -> pd.Series | None:
    """A field that is called a name, else text that differs for each feature, else an id."""
    filled = fields.dropna(axis=1, how="all")
    distinct = (values for _, values in filled.items() if pd.api.types.is_string_dtype(values) and values.is_unique)
    candidates = (column(filled, *_NAME_FIELDS), next(distinct, None), column(filled, "id"))
    return next((values for values in candidates if values is not None), None)
