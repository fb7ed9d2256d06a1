"""Quadrilaterals on a map as a table of measured features."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pyproj import CRS

from rsdet.imagery.ground import Geodesy, Georeference, Points
from rsdet.outputs.reprojection import WGS84, Shapes

log = logging.getLogger(__name__)


class Features(NamedTuple):
    """Plain arrays, as a GeoDataFrame takes longer to make than a small scene takes to detect in."""

    columns: dict[str, NDArray[Any]]
    polygons: Shapes
    crs: CRS | None


def features(
    quads: Points,
    fields: Mapping[str, NDArray[Any]],
    scene: str | NDArray[np.object_],
    where: Georeference | CRS | None,
) -> Features:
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
        **fields,
        f"length_{unit}": sides.max(1).round(3),
        f"width_{unit}": sides.min(1).round(3),
        "azimuth": (azimuths[np.arange(len(quads)), sides.argmax(1)] % 180).round(2) % 180,
        "scene": np.full(len(quads), scene, object),
    }
    return Features(table, shapely.polygons(quads), crs)


def as_layer(parts: Sequence[Features]) -> GeoDataFrame:
    layers = []
    for (crs, names), group in itertools.groupby(parts, lambda part: (part.crs, [*part.columns])):
        alike = list(group)
        columns = {name: np.concatenate([part.columns[name] for part in alike]) for name in names}
        table = {name: pd.Series(own, dtype=str if own.dtype == object else None) for name, own in columns.items()}
        layers.append(GeoDataFrame(table, geometry=np.concatenate([part.polygons for part in alike]), crs=crs))
    return combine(layers)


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
