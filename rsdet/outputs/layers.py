"""Writes a table of polygons in the format that a file's ending names."""

import io
import os
import shutil
import sqlite3
import tempfile
import warnings
from contextlib import closing
from pathlib import Path

import pyogrio
from geopandas import GeoDataFrame
from pyogrio.errors import DataLayerError, DataSourceError

from rsdet.errors import OutputError
from rsdet.support.files import staged, writing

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
    driver = _DRIVERS[path.suffix.lower()]
    if driver == "ESRI Shapefile" and os.path.exists(path.with_suffix(".prj")) and not os.path.exists(path):
        raise OutputError(
            f"{path} would replace {path.with_suffix('.prj')}, which is another file's; choose another name."
        )
    if driver == "GPKG" and path.stem.lower().startswith("gpkg"):
        raise OutputError(f"{path} begins with gpkg, which a GeoPackage's layers may not; choose another name.")
    if driver == "GPKG" and os.path.isfile(path):
        with writing(path), path.open("rb") as file:
            if file.read(6) not in (b"SQLite", b""):
                raise OutputError(f"{path} exists and is not a GeoPackage; delete it, or choose another name.")
    if os.path.exists(f"{path}-wal"):
        raise OutputError(f"{path} is open in another program; close it there, or choose another name.")


def write_layer(layer: GeoDataFrame, path: Path) -> None:
    check_layer_path(path)
    driver = _DRIVERS[path.suffix.lower()]
    with staged(path, DataSourceError, DataLayerError, sqlite3.Error) as draft, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if driver == "Parquet":
            layer.to_parquet(draft)
        elif driver in ("GeoJSON", "FlatGeobuf"):  # through memory, as these drivers do not notice a full disk
            _write(layer, content := io.BytesIO(), path.stem, driver)
            draft.write_bytes(content.getbuffer())
        else:
            _write_files(layer, path, draft, driver)
    if driver == "ESRI Shapefile":
        for ending in (*_SHAPEFILE_INDEXES, *([] if layer.crs else [".prj"])):
            path.with_suffix(ending).unlink(missing_ok=True)  # they describe the layer that was replaced


def _write(layer: GeoDataFrame, target: Path | io.BytesIO, name: str, driver: str) -> None:
    options = _RFC_7946 if driver == "GeoJSON" and layer.crs else {}
    # Without a stated type, an empty Shapefile would be a layer of lines.
    pyogrio.write_dataframe(layer, target, name, driver, geometry_type="Polygon", layer_options=options)


def _write_files(layer: GeoDataFrame, path: Path, draft: Path, driver: str) -> None:
    """Under a plain name first, since pyogrio cuts a path at any ; or !."""
    with tempfile.TemporaryDirectory() as folder:
        plain, name = Path(folder, f"layer{path.suffix.lower()}"), path.stem if driver == "GPKG" else "layer"
        if driver == "GPKG" and path.exists():  # its other layers are the user's, and stay
            with closing(sqlite3.connect(path)) as earlier, closing(sqlite3.connect(plain)) as copy:
                earlier.backup(copy)
        _write(layer, plain, name, driver)
        # GDAL does not report a disk that fills while it closes the file.
        back = pyogrio.read_dataframe(plain, layer=name)
        indexed = driver != "GPKG" or pyogrio.read_info(plain, layer=name)["capabilities"]["fast_spatial_filter"]
        if len(back) != len(layer) or back.geometry.isna().any() or not indexed:
            raise OSError(f"only part of it reached {tempfile.gettempdir()}")
        for part in Path(folder).iterdir():
            shutil.copyfile(part, draft if part == plain else draft.with_suffix(part.suffix))
