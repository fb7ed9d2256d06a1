"""CSV and Excel tables. A box's row has its centre, and in a CSV also its outline."""

import csv
import io
from pathlib import Path

import pandas as pd
import pyogrio
import shapely
from geopandas import GeoDataFrame

from rsdet.errors import OutputError
from rsdet.outputs.reprojection import WGS84, centres

# A spreadsheet runs a cell that begins with one of these as a formula. An apostrophe before it prevents that.
_FORMULA_START = r"'*\s*[=+\-@]|'*[\t\r]"
_XLSX_ROWS = 1_048_575


def write_csv(table: pd.DataFrame, draft: Path, path: Path) -> None:
    cells = _without_shapes(table, outlines=True)
    for field in _text_fields(cells):
        cells[field] = cells[field].str.replace(f"^({_FORMULA_START})", r"'\1", regex=True)
    text = cells.to_csv(index=False, quoting=csv.QUOTE_MINIMAL, lineterminator="\r\n")
    # Excel reads UTF-8 only after a byte order mark, which some other programs take for part of the first name.
    draft.write_text(text, "ascii" if text.isascii() else "utf-8-sig", newline="")


def from_csv(layer: GeoDataFrame) -> GeoDataFrame:
    """A layer as it was before `write_csv`, from what GDAL reads."""
    for field in _text_fields(layer):
        layer[field] = layer[field].str.replace(f"^'({_FORMULA_START})", r"\1", regex=True)
    return layer.set_crs(WGS84, allow_override=True) if "longitude" in layer else layer


def write_xlsx(table: pd.DataFrame, draft: Path, path: Path) -> None:
    """Its cells have types, so a name such as 007 or 1-2 stays text too."""
    if len(table) > _XLSX_ROWS:
        raise OutputError(f"{path} would have more rows than Excel's {_XLSX_ROWS:,}; write a .csv instead.")
    pyogrio.write_dataframe(_without_shapes(table, outlines=False), content := io.BytesIO(), "rsdet", "XLSX")
    draft.write_bytes(content.getbuffer())


def _without_shapes(table: pd.DataFrame, outlines: bool) -> pd.DataFrame:
    if not isinstance(table, GeoDataFrame):
        return table.copy()
    shapes = table.geometry.to_crs(WGS84) if table.crs else table.geometry
    cells = pd.DataFrame(table.drop(columns=shapes.name))
    cells[["longitude", "latitude"] if table.crs else ["x", "y"]] = centres(shapes.to_numpy(), shapes.crs).round(9)
    if outlines:  # GDAL and QGIS take a field of this name as the shape
        cells["WKT"] = shapely.to_wkt(shapes.to_numpy(), rounding_precision=9)
    return cells


def _text_fields(table: pd.DataFrame) -> list[str]:
    return [field for field, dtype in table.dtypes.items() if isinstance(dtype, pd.StringDtype)]
