"""Vector layers, and areas of interest over rasters."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS, Transformer

from rsdet.errors import LabelError
from rsdet.imagery.ground import Georeference, on_earth
from rsdet.imagery.scene import Scene
from rsdet.support.files import LAYER_MARK, PathLike


def read_layer(source: PathLike) -> geopandas.GeoDataFrame:
    layer = _read_file(source)
    return layer.set_crs(on_earth(layer.crs), allow_override=True)


def _read_file(source: PathLike) -> geopandas.GeoDataFrame:
    name, _, layer = str(source).partition(LAYER_MARK)
    path = Path(name)
    if not path.exists():
        raise LabelError(f"{path} does not exist; check the path.")
    if "|subset=" in layer:
        raise LabelError(f"{source} has a filter, which is not read; export the filtered features as a layer.")
    try:
        if path.suffix.lower() in (".parquet", ".geoparquet"):
            return geopandas.read_parquet(path)
        if ";" in path.name or "!" in str(path):
            raise LabelError(f"{path} has a ; or ! in its path, where the reader would cut it; rename it.")
        layers = [name for name, geometry in pyogrio.list_layers(path) if geometry]
        if layer not in layers if layer else len(layers) > 1:
            raise LabelError(f'{path} has the layers {", ".join(layers)}; choose one as "{path}{LAYER_MARK}NAME".')
        if not layers:
            raise ValueError("it has no geometry")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return pyogrio.read_dataframe(path, layer=layer or layers[0], on_invalid="fix")
    except (DataSourceError, DataLayerError, ValueError, OSError) as error:
        cause = " ".join(str(error).split()).partition(";")[0].rstrip(".")
        raise LabelError(f"{path} cannot be read as a map layer ({cause}); export it again as GeoPackage.") from error


def to_raster_pixels(shapes: np.ndarray, crs: CRS | None, ground: Georeference) -> np.ndarray:
    """A layer without a CRS, or over a raster without one, is taken to be in the raster's coordinates."""
    reproject = Transformer.from_crs(crs, ground.crs, always_xy=True) if crs and ground.crs else None

    def move(points: np.ndarray) -> np.ndarray:
        if reproject:
            points = np.column_stack(reproject.transform(points[:, 0], points[:, 1]))
        # What the raster's projection cannot reach is certainly not on the raster.
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(ground.to_pixels(points), nan=1e12, posinf=1e12, neginf=-1e12)

    return np.asarray(shapely.transform(shapes, move))


class Area:
    """The polygons of an area-of-interest layer."""

    def __init__(self, source: PathLike) -> None:
        self.source = source
        self.layer = read_layer(source)
        shapes = shapely.make_valid(self.layer.geometry.to_numpy())
        if not len(shapes) or not (shapely.area(shapes) > 0)[~shapely.is_missing(shapes)].all():
            raise LabelError(f"{source} must hold polygons only, and at least one; buffer its points and lines.")
        shapes = shapes[~shapely.is_missing(shapes)]
        # A long edge bends under reprojection.
        self.shapes = shapely.segmentize(shapes, shapely.length(shapes) / 256)

    def on(self, scene: Scene) -> shapely.Geometry:
        """The area in a scene's pixels; empty if it misses the scene."""
        shapes, crs = self.shapes, self.layer.crs
        if crs and scene.ground.crs:
            # Cut to the scene's neighbourhood first: a country may not fit the scene's projection.
            outline = Transformer.from_crs(scene.ground.crs, crs, always_xy=True).transform(*scene.ground.outline().T)
            near = shapely.MultiPoint(np.column_stack(outline)).envelope
            if np.isfinite(outline).all() and not (crs.is_geographic and np.abs(outline[0]).max() > 179):
                shapes = shapely.intersection(shapes, near.buffer(near.length / 8))
        inside = shapely.union_all(shapely.make_valid(to_raster_pixels(shapes, crs, scene.ground)))
        return inside.intersection(shapely.box(0, 0, scene.width, scene.height))


def missed_raster(source: PathLike, layer: geopandas.GeoDataFrame, scene: Scene) -> LabelError:
    def extent(bounds: Sequence[float], crs: CRS | None) -> str:
        left, bottom, right, top = bounds
        return f"x {left:.8g} to {right:.8g}, y {bottom:.8g} to {top:.8g} in {crs.name if crs else 'no CRS'}"

    raster = extent(shapely.MultiPoint(scene.ground.outline()).bounds, scene.ground.crs)
    return LabelError(
        f"{source} ({extent(layer.total_bounds.tolist(), layer.crs)}) does not overlap {scene.name} ({raster}); "
        "check that they belong together, and the CRS of each."
    )


def column(layer: geopandas.GeoDataFrame, *names: str) -> pd.Series | None:
    """The first of these fields that the layer has, in any letter case."""
    present = {str(name).strip().lower(): name for name in layer.columns}
    return next((layer[present[name.lower()]] for name in names if name.lower() in present), None)
