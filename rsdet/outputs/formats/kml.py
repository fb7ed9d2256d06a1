"""KML, for Google Earth. GDAL's writer can store neither provenance nor shared styles."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jinja2
import pandas as pd
import shapely
from geopandas import GeoDataFrame

from rsdet.errors import OutputError
from rsdet.outputs.colours import layer_colours
from rsdet.outputs.formats.markup import xml_text
from rsdet.outputs.provenance import KEY
from rsdet.outputs.reprojection import WGS84

_FIELD_TYPES = {"f": "double", "i": "int", "b": "bool"}


def write(layer: GeoDataFrame, draft: Path, path: Path) -> None:
    if layer.crs is None:
        raise OutputError(f"{path} needs longitudes and latitudes, and the result has no CRS; write a .gpkg instead.")
    table = pd.DataFrame(layer.drop(columns=layer.geometry.name))
    coloured_by, colours = layer_colours(layer)
    styles = {value: index for index, value in enumerate(colours)}
    shapes = shapely.orient_polygons(layer.geometry.to_crs(WGS84).to_numpy())

    def placemarks() -> Iterator[tuple[str, int | None, list[tuple[str, Any]], list[list[str]]]]:
        for row, shape in zip(table.itertuples(index=False), shapes, strict=True):
            values: dict[str, Any] = {
                field: int(value) if isinstance(value, bool) else value
                for field, value in zip(table.columns, row, strict=True)
                if not pd.isna(value)
            }
            title = values.get("zone", values.get("class", ""))
            yield title, styles.get(values.get(coloured_by, "")), list(values.items()), _rings(shape)

    template = jinja2.Template((files(__package__) / "layer.kml").read_text("utf-8"), autoescape=True)
    pieces = template.generate(
        name=path.stem,
        colours=colours.values(),
        key=KEY,
        provenance=layer.attrs.get(KEY),
        fields={field: _FIELD_TYPES.get(dtype.kind, "string") for field, dtype in table.dtypes.items()},
        placemarks=placemarks(),
    )
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(map(xml_text, pieces))


def _rings(shape: shapely.Geometry | None) -> list[list[str]]:
    """The coordinates of each ring of each polygon."""
    return [
        [" ".join(f"{x:.9f},{y:.9f}" for x, y in shapely.get_coordinates(ring)) for ring in shapely.get_rings(polygon)]
        for polygon in shapely.get_parts(shape)
    ]


def stored_provenance(path: Path, _: str) -> str | None:
    with path.open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            if element.get("name") == KEY and element.tag.endswith("}Data"):
                return element.findtext("{*}value")
            if element.tag.endswith("}Placemark"):
                break
    return None
