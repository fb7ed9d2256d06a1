"""The formats that a table of features is written in, by file ending."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rsdet.outputs.formats import geopackage, gis, kml, spreadsheets


@dataclass(frozen=True)
class Format:
    write: Callable[[Any, Path, Path], None]  # the table, the draft to write, and the path that it will move to
    # The provenance in a file, or in one named layer of it. A format without this gets a side file.
    stored_provenance: Callable[[Path, str], str | bytes | None] | None = None
    check: Callable[[Path], None] | None = None  # refuses a path, before any work is done
    is_spreadsheet: bool = False  # it also takes a table without shapes


_GEOJSON = Format(gis.write_geojson, gis.geojson_provenance)
_PARQUET = Format(gis.write_parquet, gis.parquet_provenance)
FORMATS = {
    ".geojson": _GEOJSON,
    ".json": _GEOJSON,
    ".gpkg": Format(geopackage.write, gis.layer_metadata_provenance, geopackage.check),
    ".shp": Format(gis.write_shapefile),
    ".fgb": Format(gis.write_flatgeobuf, gis.layer_metadata_provenance),
    ".parquet": _PARQUET,
    ".geoparquet": _PARQUET,
    ".kml": Format(kml.write, kml.stored_provenance),
    ".csv": Format(spreadsheets.write_csv, is_spreadsheet=True),
    ".xlsx": Format(spreadsheets.write_xlsx, is_spreadsheet=True),
}
