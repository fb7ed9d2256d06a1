"""A GeoPackage that opens in QGIS styled, and ready for review. Its other layers are the user's, and stay."""

import os
import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd
from geopandas import GeoDataFrame

from rsdet.errors import OutputError
from rsdet.outputs.colours import layer_colours
from rsdet.outputs.formats.gis import check_written, layer_metadata, under_plain_name, write_with_gdal
from rsdet.outputs.formats.markup import xml_text
from rsdet.outputs.provenance import BOX_COMMANDS, Provenance
from rsdet.support.files import writing

_VERSION = "1.2"  # GDAL before 3.7, and the QGIS built on it, warns about 1.4
_STYLE_NAME = "rsdet"
# The table in which QGIS keeps styles.
_STYLES_TABLE = """
CREATE TABLE IF NOT EXISTS layer_styles (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, f_table_catalog TEXT(256), f_table_schema TEXT(256),
    f_table_name TEXT(256), f_geometry_column TEXT(256), styleName TEXT(30), styleQML TEXT, styleSLD TEXT,
    useAsDefault BOOLEAN, description TEXT, owner TEXT(30), ui TEXT(30), update_time DATETIME
);
INSERT OR IGNORE INTO gpkg_contents (table_name, data_type, identifier, srs_id)
VALUES ('layer_styles', 'attributes', 'layer_styles', 0);
"""
# A default style that the user saved stays the default.
_ADD_STYLE = """
INSERT INTO layer_styles
    (f_table_catalog, f_table_schema, f_table_name, f_geometry_column, styleName, styleQML, useAsDefault)
VALUES ('', '', :layer, 'geom', :style, :qml,
    NOT EXISTS (SELECT 1 FROM layer_styles WHERE f_table_name = :layer AND useAsDefault))
"""


def check(path: Path) -> None:
    if path.stem.lower().startswith("gpkg") or path.stem.lower() == "layer_styles":
        raise OutputError(f"{path} has a name that a GeoPackage's layers may not have; choose another name.")
    if os.path.exists(f"{os.path.realpath(path)}-wal"):
        raise OutputError(f"{path} is open in another program; close it there, or choose another name.")
    if not os.path.isfile(path):
        return
    with writing(path, sqlite3.Error):
        with path.open("rb") as file:
            if file.read(6) not in (b"SQLite", b""):
                raise OutputError(f"{path} exists and is not a GeoPackage; delete it, or choose another name.")
        if reviewed := _reviewed_boxes(path):
            raise OutputError(
                f"{path} has boxes that were reviewed or drawn by hand ({reviewed:,}), and they would be lost; "
                "choose another name, or delete it."
            )


def _reviewed_boxes(path: Path) -> int:
    """In the layer that would be replaced. A box without a score was drawn by hand."""
    with closing(sqlite3.connect(path)) as database:
        fields = {name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", [path.stem])}
        if not {"review", "score"} <= fields:
            return 0
        table = '"' + path.stem.replace('"', '""') + '"'
        return int(database.execute(f"SELECT count(*) FROM {table} WHERE review != '' OR score IS NULL").fetchone()[0])


def write(layer: GeoDataFrame, draft: Path, path: Path) -> None:
    provenance = Provenance.of(layer)
    for_review = provenance is not None and provenance.command in BOX_COMMANDS
    if for_review and "review" not in layer:
        layer = layer.assign(review=pd.Series(None, layer.index, str))
    with under_plain_name(draft) as plain:
        if path.exists():
            with closing(sqlite3.connect(path)) as earlier, closing(sqlite3.connect(plain)) as copy:
                earlier.backup(copy)
        options = {"dataset_options": {"VERSION": _VERSION}, "layer_metadata": layer_metadata(layer)}
        write_with_gdal(layer, plain, path.stem, "GPKG", **options)
        _set_style(plain, path.stem, _qgis_style(layer) if for_review else None)
        check_written(layer, plain, path.stem)


def _set_style(path: Path, layer_name: str, qml: str | None) -> None:
    values = {"layer": layer_name, "style": _STYLE_NAME, "qml": qml}
    with closing(sqlite3.connect(path)) as database, database:
        if qml:
            database.executescript(_STYLES_TABLE)
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'layer_styles'").fetchone():
            database.execute("DELETE FROM layer_styles WHERE f_table_name = :layer AND styleName = :style", values)
        if qml:
            database.execute(_ADD_STYLE, values)


def _qgis_style(layer: GeoDataFrame) -> str:
    field, colours = layer_colours(layer)
    present = set(layer[field].unique())
    template = jinja2.Template((files(__package__) / "style.qml").read_text("utf-8"), autoescape=True)
    return xml_text(template.render(field=field, colours=colours, present=present))
