"""Writes a table of polygons in the format that a file's ending names."""

import io
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import pyogrio
from geopandas import GeoDataFrame
from pyogrio.errors import DataLayerError, DataSourceError

from rsdet.errors import OutputError
from rsdet.files import staged

_DRIVERS = {
    ".geojson": "GeoJSON",
    ".json": "GeoJSON",
    ".gpkg": "GPKG",
    ".shp": "ESRI Shapefile",
    ".fgb": "FlatGeobuf",
    ".parquet": "Parquet",
    ".geoparquet": "Parquet",
}
# Nine decimals of a degree are a tenth of a millimetre; GDAL's seven would bend a drone's boxes.
_RFC_7946 = {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}
_SHAPEFILE_INDEXES = (".qix", ".sbn", ".sbx")


def check_layer_path(path: Path) -> None:
    if path.suffix.lower() not in _DRIVERS:
        raise OutputError(f"{path} does not end in a known format; use .geojson, .gpkg, .shp, .fgb or .parquet.")
    if path.with_name(f"{path.name}-wal").exists():
        raise OutputError(f"{path} is open in another program; close it there, or choose another name.")


def write_layer(layer: GeoDataFrame, path: Path) -> None:
    check_layer_path(path)
    driver = _DRIVERS[path.suffix.lower()]
    with staged(path, DataSourceError, DataLayerError, sqlite3.Error) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        if driver == "Parquet":
            layer.to_parquet(draft)
            return
        if driver == "GPKG" and path.exists():  # its other layers are the user's, and stay
            with closing(sqlite3.connect(path)) as earlier, closing(sqlite3.connect(draft)) as copy:
                earlier.backup(copy)
        # GDAL does not notice a full disk under these two drivers.
        target = io.BytesIO() if driver in ("GeoJSON", "FlatGeobuf") else draft
        options = _RFC_7946 if driver == "GeoJSON" and layer.crs else {}
        # Without a stated type, an empty Shapefile would be a layer of lines.
        pyogrio.write_dataframe(layer, target, path.stem, driver, geometry_type="Polygon", layer_options=options)
        if isinstance(target, io.BytesIO):
            draft.write_bytes(target.getbuffer())
    if driver == "ESRI Shapefile":
        for ending in (*_SHAPEFILE_INDEXES, *([] if layer.crs else [".prj"])):
            path.with_suffix(ending).unlink(missing_ok=True)  # they describe the layer that was replaced
