"""Quadrilaterals on a map as a table of measured features."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pyproj import CRS

from rsdet.imagery.ground import Geodesy, Georeference, Points
from rsdet.outputs.reprojection import WGS84

log = logging.getLogger(__name__)


def features(
    quads: Points,
    fields: Mapping[str, NDArray[Any]],
    scene: str | NDArray[np.object_],
    where: Georeference | CRS | None,
) -> GeoDataFrame:
    """`quads` are (N, 4, 2) map coordinates. Sizes are measured between the middles of opposite sides."""
    ground, crs = (where, where.crs) if isinstance(where, Georeference) else (None, where)
    middles = (quads + np.roll(quads, -1, 1)) / 2
    if measure := ground or (Geodesy(crs) if crs else None):
        azimuths, sides = measure.between(middles[:, :2], middles[:, 2:])
    else:
        east, north = np.moveaxis(middles[:, 2:] - middles[:, :2], -1, 0)
        azimuths, sides = np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    unit = ground.unit if ground else "m" if crs else "px"
    table = {
        **{name: pd.Series(values, dtype=str if values.dtype == object else None) for name, values in fields.items()},
        f"length_{unit}": sides.max(1).round(3),
        f"width_{unit}": sides.min(1).round(3),
        "azimuth": (azimuths[np.arange(len(quads)), sides.argmax(1)] % 180).round(2) % 180,
        "scene": pd.Series(scene, range(len(quads)), dtype=str),
    }
    return GeoDataFrame(table, geometry=shapely.polygons(quads), crs=crs)


def combine(layers: Sequence[GeoDataFrame]) -> GeoDataFrame:
    """In the first layer's CRS, unless that cannot hold the others."""
    crs = layers[0].crs
    if any(layer.crs != crs for layer in layers):
        moved = [layer.to_crs(crs) for layer in layers]
        if not all(np.isfinite(shapely.get_coordinates(layer.geometry)).all() for layer in moved):
            log.warning("The scenes lie too far apart for %s, so the layer is in WGS 84.", crs.name)
            moved = [layer.to_crs(WGS84) for layer in layers]
        layers = moved
    return pd.concat(layers, ignore_index=True)
