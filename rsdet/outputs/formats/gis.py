"""GeoJSON, Shapefile, FlatGeobuf and GeoParquet, and what every format that GDAL writes shares."""

import codecs
import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet
import pyogrio
from geopandas import GeoDataFrame

from rsdet.errors import OutputError
from rsdet.outputs.provenance import KEY

# Nine decimals of a degree are a tenth of a millimetre; GDAL's seven would bend a drone's boxes.
_RFC_7946 = {"RFC7946": "YES", "COORDINATE_PRECISION": "9"}
_FLATGEOBUF_METADATA_BYTES = 9 << 20  # GDAL writes a header of over 10 MB, and then cannot read it


def write_geojson(layer: GeoDataFrame, draft: Path, path: Path) -> None:
    options = dict(_RFC_7946) if layer.crs else {}
    if KEY in layer.attrs:
        options["FOREIGN_MEMBERS_COLLECTION"] = f'{{"{KEY}":{layer.attrs[KEY]}}}'
    _write_through_memory(layer, draft, "GeoJSON", layer_options=options)


def geojson_provenance(path: Path, _: str) -> bytes | None:
    text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    # Other programs' files are not parsed, as GDAL takes more than strict JSON.
    members = msgspec.json.decode(text, type=dict[str, msgspec.Raw]) if f'"{KEY}"'.encode() in text else {}
    return bytes(members[KEY]) if KEY in members else None


def write_flatgeobuf(layer: GeoDataFrame, draft: Path, path: Path) -> None:
    if len(layer.attrs.get(KEY, "").encode()) > _FLATGEOBUF_METADATA_BYTES:
        raise OutputError(f"{path} cannot hold the outlines of so many scenes; write a .gpkg or .parquet.")
    shapeless = (layer.geometry.isna() | layer.geometry.is_empty).any()  # its index has no place for those
    options = {"SPATIAL_INDEX": "NO"} if shapeless else {}
    _write_through_memory(layer, draft, "FlatGeobuf", layer_options=options, layer_metadata=layer_metadata(layer))


def layer_metadata(layer: GeoDataFrame) -> dict[str, str] | None:
    return {KEY: layer.attrs[KEY]} if KEY in layer.attrs else None


def layer_metadata_provenance(path: Path, name: str) -> str | None:
    names = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
    if name not in names and len(names) != 1:
        return None
    return (pyogrio.read_info(path, layer=name if name in names else names[0])["layer_metadata"] or {}).get(KEY)


def write_parquet(layer: GeoDataFrame, draft: Path, path: Path) -> None:
    layer.to_parquet(draft)  # which stores `attrs`


def parquet_provenance(path: Path, _: str) -> str | None:
    metadata = pyarrow.parquet.read_metadata(path).metadata or {}
    return json.loads(metadata.get(b"PANDAS_ATTRS", "{}")).get(KEY)


def write_shapefile(layer: GeoDataFrame, draft: Path, path: Path) -> None:
    with under_plain_name(draft) as plain:
        write_with_gdal(layer, plain, "layer", "ESRI Shapefile")
        check_written(layer, plain, "layer")


def write_with_gdal(layer: GeoDataFrame, target: Path | io.BytesIO, name: str, driver: str, **options: Any) -> None:
    # Without a stated type, an empty Shapefile would be a layer of lines.
    several = bool((layer.geom_type == "MultiPolygon").any()) and driver != "GeoJSON"
    geometry_type = "MultiPolygon" if several else "Polygon"
    pyogrio.write_dataframe(
        layer, target, name, driver, geometry_type=geometry_type, promote_to_multi=several, **options
    )


def _write_through_memory(layer: GeoDataFrame, draft: Path, driver: str, **options: Any) -> None:
    """For the drivers that do not notice a full disk."""
    write_with_gdal(layer, content := io.BytesIO(), draft.stem, driver, **options)
    draft.write_bytes(content.getbuffer())


@contextmanager
def under_plain_name(draft: Path) -> Iterator[Path]:
    """Yields a path to write in place of `draft`, since pyogrio cuts a path at any ; or !."""
    with tempfile.TemporaryDirectory() as folder:
        yield (plain := Path(folder, f"layer{draft.suffix.lower()}"))
        for part in Path(folder).iterdir():
            shutil.copyfile(part, draft if part == plain else draft.with_suffix(part.suffix))


def check_written(layer: GeoDataFrame, plain: Path, name: str) -> None:
    """GDAL does not report a disk that fills while it closes a file."""
    shapes = pyogrio.read_dataframe(plain, layer=name, use_arrow=True).geometry
    indexed = plain.suffix != ".gpkg" or pyogrio.read_info(plain, layer=name)["capabilities"]["fast_spatial_filter"]
    if len(shapes) != len(layer) or (shapes.area > 0).sum() != (layer.area > 0).sum() or not indexed:
        raise OSError(f"only part of it reached {tempfile.gettempdir()}")
