"""What every output records, and the formats for people: CSV, Excel, KML and previews."""

import csv
import hashlib
import html
import json
import sqlite3
import stat
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from helpers import UTM, BlobDetector, planted, polygon, write_raster
from PIL import Image

import rsdet
from rsdet.checkpoints.store import model_path
from rsdet.errors import LabelError, OutputError
from rsdet.outputs.formats import FORMATS
from rsdet.outputs.layers import write_layer
from rsdet.outputs.preview import scale_bar

HOSTILE = '=1+1 <img src="x"> & é'


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    boxes = [(100, 100, 50, 12, 0.4), (5, 200, 50, 12, 0), (298, 60, 40, 12, 0), (280, 250, 20, 12, 0)]
    values = planted(300, 400, boxes)
    values[..., 300:] = 0
    path = write_raster(tmp_path_factory.mktemp("provenance") / "port.tif", values, nodata=0, **UTM)
    with rasterio.open(path, "r+") as raster:
        raster.update_tags(ACQUISITION_DATE="2024-05-17")
    return path


@pytest.fixture(scope="module")
def layer(scene):
    detector = BlobDetector()
    detector.classes = (HOSTILE,)
    return rsdet.detect(scene, model=detector, tile=128, overlap=64)


@pytest.mark.parametrize("ending", FORMATS)
def test_every_format_gives_its_provenance_back(layer, tmp_path, ending):
    write_layer(layer, path := tmp_path / f"boxes{ending}")
    assert rsdet.read_provenance(path) == rsdet.read_provenance(layer) is not None
    plain = layer.copy()
    plain.attrs.clear()
    write_layer(plain, path)
    assert rsdet.read_provenance(path) is None


@pytest.mark.parametrize("ending", ["png", "jpg"])
def test_the_record_names_the_model_the_settings_and_the_ground(scene, tmp_path, ending):
    layer = rsdet.detect(scene, min_score=0.4, preview=tmp_path / f"a.{ending}")
    record = rsdet.read_provenance(tmp_path / f"a.{ending}")
    (model,), (entry,) = record.models, record.scenes
    assert record == rsdet.read_provenance(layer) and record.version == rsdet.__version__
    assert model.sha256 == hashlib.sha256(model_path(None).read_bytes()).hexdigest() and "research" in model.terms
    assert (record.settings["min_score"], entry.date, entry.crs) == (0.4, "2024-05-17", "EPSG:32631")
    assert shapely.from_wkt(entry.seen).equals(shapely.box(500_000, 4_999_925, 500_075, 5_000_000))


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("tile", [128, 1024])
def test_the_seen_ground_follows_a_slanted_collar_and_a_hole(tmp_path, fill, tile):
    valid, hole = polygon(250, 250, 380, 300, 0.5), polygon(250, 250, 60, 60, 0)
    values = planted(500, 500, [])
    y, x = np.mgrid[:500, :500] + 0.5
    values[:, ~shapely.contains_xy(valid, x, y)] = fill
    values[:, shapely.contains_xy(hole, x, y)] = 0
    values[:, 150:156, 200:240] = 0  # a shadow
    layer = rsdet.detect(write_raster(tmp_path / "a.png", values, "PNG"), model=BlobDetector(), tile=tile)
    seen = shapely.transform(shapely.from_wkt(rsdet.read_provenance(layer).scenes[0].seen), lambda xy: xy * (1, -1))
    assert (seen ^ (valid - hole)).area < 0.015 * valid.area and seen.contains(shapely.Point(220, 153))
    assert shapely.get_num_coordinates(seen) < 100  # of over a thousand steps


def test_objects_cut_by_the_edge_or_by_missing_data_are_flagged(layer):
    by_column = dict(zip(((layer.centroid.x - 500_000) * 4).round(-1), layer["at_edge"], strict=True))
    assert by_column == {100: False, 20: True, 290: True, 280: False}


def test_a_damaged_or_later_record_is_refused(layer, tmp_path):
    write_layer(layer, tmp_path / "a.shp")
    side_file = tmp_path / "a.shp.rsdet.json"
    for text, words in ((json.dumps({"format": 99}), "later rsdet"), (side_file.read_text()[:50], "cannot be read")):
        side_file.write_text(text)
        with pytest.raises(LabelError, match=words):
            rsdet.read_provenance(tmp_path / "a.shp")


def test_tables_hold_text_as_text_and_the_boxes_in_degrees(layer, tmp_path):
    write_layer(layer, tmp_path / "a.csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert {row["class"] for row in rows} == {f"'{HOSTILE}"}
    centres = shapely.get_coordinates(layer.centroid.to_crs(4326))
    assert np.array([(row["longitude"], row["latitude"]) for row in rows], float) == pytest.approx(centres, abs=1e-8)
    assert (
        pyogrio.read_dataframe(tmp_path / "a.csv")
        .geom_equals_exact(layer.to_crs(4326).set_crs(None, allow_override=True), 1e-8)
        .all()
    )
    assert rsdet.count(tmp_path / "a.csv")[["class", "count"]].values.tolist() == [[HOSTILE, 4]]

    write_layer(layer.assign(scene="007"), tmp_path / "a.xlsx")
    assert pyogrio.read_dataframe(tmp_path / "a.xlsx").loc[0, ["class", "scene"]].tolist() == [HOSTILE, "007"]


def test_kml_is_read_by_gdal_and_shows_no_html_of_the_users(layer, tmp_path):
    write_layer(layer, tmp_path / "a.kml")
    back = pyogrio.read_dataframe(tmp_path / "a.kml")
    assert (
        back[["class", "length_m", "at_edge"]].values.tolist()
        == layer[["class", "length_m", "at_edge"]].values.tolist()
    )
    assert back.to_crs(layer.crs).hausdorff_distance(layer).max() < 0.001
    balloon = ElementTree.parse(tmp_path / "a.kml").findtext(".//{*}description")
    assert "<img" not in balloon and f"class: {HOSTILE}<br/>" in html.unescape(balloon)
    with pytest.raises(OutputError, match="no CRS"):
        write_layer(layer.set_crs(None, allow_override=True), tmp_path / "b.kml")


def test_a_geopackage_is_styled_and_keeps_the_users_style_mode_and_link(layer, tmp_path):
    (link := tmp_path / "boxes.gpkg").symlink_to(path := tmp_path / "real.gpkg")
    write_layer(layer, link)
    assert pyogrio.read_dataframe(path, layer="boxes")["review"].isna().all()
    with closing(sqlite3.connect(path)) as database, database:
        assert database.execute("PRAGMA user_version").fetchone() == (10200,)
        (qml,) = database.execute("SELECT styleQML FROM layer_styles WHERE useAsDefault").fetchone()
        database.execute("UPDATE layer_styles SET styleName = 'mine'")
    assert [category.get("value") for category in ElementTree.fromstring(qml).iter("category")] == [HOSTILE, ""]
    path.chmod(0o600)
    for _ in range(2):
        write_layer(layer, link)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT styleName, useAsDefault FROM layer_styles").fetchall() == [
            ("mine", 1),
            ("rsdet", 0),
        ]
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    (tmp_path / "real.gpkg-wal").touch()
    with pytest.raises(OutputError, match="open in another program"):
        write_layer(layer, link)


def test_the_scale_bar_is_true(scene, tmp_path):
    assert [scale_bar(250, size, "m") for size in (0.1, 0.3, 9)] == [(200, "20 m"), (167, "50 m"), (222, "2 km")]
    rsdet.detect(scene, model=BlobDetector(), preview=tmp_path / "a.png")
    strip = np.array(Image.open(tmp_path / "a.png"))[768:]  # under the scene, whose 100 m are 1,024 pixels
    assert (strip[13, 8:].min(1) == 255).argmin() == 205  # 20 m
    assert (strip[26:] == (0, 230, 255)).all(2).any()  # the class's swatch
