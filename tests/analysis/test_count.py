import csv
import sqlite3
import subprocess
import sys
from contextlib import closing

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import pyproj
import pytest
import shapely
from helpers import UTM, BlobDetector, assert_one_sentence, planted, write_raster
from rasterio import Affine

import rsdet
from rsdet.errors import LabelError, OutputError
from rsdet.outputs.layers import write_layer

WEST, NORTH = 500_000, 5_000_000
BOXES = [(30 + 50 * column, 30 + 45 * row, 30, 10, 0.3 * column) for column in range(8) for row in range(8)]


def box(left, top, right, bottom):
    """In metres from the scene's corner."""
    return shapely.box(WEST + left, NORTH - bottom, WEST + right, NORTH - top)


def zones_of(**shapes):
    return geopandas.GeoDataFrame({"name": list(shapes)}, geometry=list(shapes.values()), crs=UTM["crs"])


def counts_of(table):
    return {zone: None if pd.isna(count) else count for zone, count in zip(table["zone"], table["count"], strict=True)}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """150 by 100 m. Its last 25 m have no data, and the 25 m before them no objects."""
    values = planted(400, 600, BOXES)
    values[..., 500:] = 0
    return write_raster(tmp_path_factory.mktemp("count") / "port.tif", values, nodata=0, **UTM)


@pytest.fixture(scope="module")
def boxes(scene):
    return rsdet.detect(scene, model=BlobDetector(), tile=256)


@pytest.mark.parametrize(
    ("ending", "zone_crs"),
    [("gpkg", 4326), ("geojson", 3857), ("shp", 2154), ("fgb", 32631), ("parquet", 4326), ("csv", 3035), ("kml", 4326)],
)
def test_counts_equal_a_spatial_join(boxes, tmp_path, ending, zone_crs):
    rng = np.random.default_rng(zone_crs)
    discs = shapely.buffer(shapely.points(rng.uniform(-40, 190, (60, 2)) * (1, -0.7) + (WEST, NORTH)), 25)
    zones = zones_of(**{f"zone {number}": disc for number, disc in enumerate(discs)})
    zones.to_crs(zone_crs).to_file(tmp_path / "zones.gpkg")
    write_layer(boxes, tmp_path / f"boxes.{ending}")
    table = rsdet.count(tmp_path / f"boxes.{ending}", zones=tmp_path / "zones.gpkg")

    joined = boxes.set_geometry(boxes.centroid).sjoin(zones, predicate="within")["name"].value_counts()
    seen_m2 = zones.intersection(box(0, 0, 125, 100)).area / 0.9996**2  # UTM's scale on its central meridian
    seen_m2[seen_m2 < 0.2] = 0  # a sliver, of under a ten-thousandth of the zone
    assert counts_of(table) == {
        name: joined.get(name, 0) if area else None for name, area in zip(zones["name"], seen_m2, strict=True)
    }
    assert {0, None} < set(counts_of(table).values()) and joined.sum() > len(boxes) == 64
    assert table["covered"].tolist() == pytest.approx((seen_m2 * 0.9996**2 / zones.area).tolist(), abs=1e-4)
    assert table["per_km2"].tolist() == pytest.approx(
        (table["count"].astype(float) / seen_m2 * 1e6).tolist(), rel=1e-3, nan_ok=True
    )


def test_without_zones_each_scene_is_one(scene, tmp_path):
    east, south = (UTM | {"transform": UTM["transform"] @ Affine.translation(*by)} for by in ((2000, 0), (0, 2000)))
    empty = write_raster(tmp_path / "empty.tif", planted(99, 99, []), **east)
    blank = write_raster(tmp_path / "blank.tif", planted(99, 99, [], background=0), nodata=0, **south)
    table = rsdet.count(rsdet.detect([scene, empty, blank], model=BlobDetector()))
    assert counts_of(table) == {"port.tif": 64, "empty.tif": 0, "blank.tif": None}
    table = table.set_index("zone").loc[["port.tif", "empty.tif", "blank.tif"]]
    assert table["covered"].tolist() == pytest.approx([5 / 6, 1, 0], abs=1e-4)
    assert table["per_km2"]["port.tif"] == pytest.approx(64 / 0.0125, rel=2e-3)


def test_ground_outside_the_area_of_interest_was_not_seen(scene, tmp_path):
    zones = zones_of(searched=box(0, 0, 50, 100), beside=box(50, 0, 100, 100)).to_crs(4326)
    zones[:1].to_file(tmp_path / "aoi.gpkg")
    table = rsdet.count(rsdet.detect(scene, model=BlobDetector(), aoi=tmp_path / "aoi.gpkg"), zones=zones)
    assert counts_of(table) == {"searched": 32, "beside": None}


def test_sheets_share_out_the_ground_and_the_objects(tmp_path):
    values = planted(400, 600, BOXES)
    for name, left in (("a", 0), ("b", 300)):
        transform = UTM["transform"] @ Affine.translation(left, 0)
        write_raster(tmp_path / f"{name}.tif", values[..., left : left + 300], crs=UTM["crs"], transform=transform)
    table = rsdet.count(rsdet.detect(tmp_path, model=BlobDetector()), zones=box(0, 0, 100, 100))
    assert table[["scene", "count", "covered"]].values.tolist() == [
        ["a.tif", 48, pytest.approx(0.75, abs=1e-4)],
        ["b.tif", 16, pytest.approx(0.25, abs=1e-4)],
    ]


def test_an_object_on_a_shared_border_is_counted_once(boxes):
    on_border = boxes[:1].set_geometry([box(48, 49, 52, 51)], crs=boxes.crs)
    quarters = {f"{x} {y}": box(x, y, x + 50, y + 50) for x in (0, 50) for y in (0, 50)}
    assert sorted(rsdet.count(on_border, zones=zones_of(**quarters))["count"]) == [0, 0, 0, 1]


def test_a_review_counts(scene, tmp_path):
    rsdet.detect(scene, out := tmp_path / "boxes.gpkg", model=BlobDetector())
    drawn = geopandas.GeoDataFrame({"class": ["Target", None]}, geometry=[box(110, 5, 115, 7)] * 2, crs=UTM["crs"])
    pyogrio.write_dataframe(drawn, out, "boxes", append=True)
    with closing(sqlite3.connect(out)) as database, database:
        for (trigger,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            database.execute(f'DROP TRIGGER "{trigger}"')  # they need GDAL's functions
        database.execute(
            "UPDATE boxes SET review = CASE WHEN fid < 4 THEN 'rejected' WHEN fid = 4 THEN ' Rejected' END"
        )
    table = rsdet.count(out)
    assert table[["scene", "class", "count"]].values.tolist() == [
        ["port.tif", "target", 61],
        ["port.tif", "(no class)", 1],
    ]
    with pytest.raises(OutputError, match=r"reviewed or drawn by hand \(6\)"):
        rsdet.detect(scene, out, model=BlobDetector())


def test_a_result_without_provenance_gives_no_false_zero(boxes, tmp_path, caplog):
    boxes.to_file(tmp_path / "old.geojson", RFC7946="YES")
    table = rsdet.count(tmp_path / "old.geojson", zones=zones_of(full=box(0, 0, 50, 100), empty=box(105, 0, 120, 100)))
    assert counts_of(table) == {"full": 32, "empty": None} and table[["covered", "per_km2"]].isna().all(axis=None)
    assert "does not record" in caplog.text
    for ending in ("gpkg", "fgb", "shp", "kml"):
        assert counts_of(rsdet.count(tmp_path / "old.geojson", tmp_path / f"scenes.{ending}")) == {"port.tif": 64}
        assert pyogrio.read_dataframe(tmp_path / f"scenes.{ending}")["count"].tolist() == [64]
    boxes[:0].to_file(tmp_path / "none.gpkg")
    assert counts_of(rsdet.count(tmp_path / "none.gpkg")) == {"none.gpkg": None}


def test_results_with_scenes_of_one_name_stay_apart(boxes, tmp_path):
    write_layer(boxes, may := tmp_path / "may.gpkg")
    write_layer(boxes[:5], june := tmp_path / "june.gpkg")
    assert counts_of(rsdet.count([may, june])) == {f"{may}: port.tif": 64, f"{june}: port.tif": 5}
    with pytest.raises(LabelError, match="twice"):
        rsdet.count([may, may])


def test_zones_of_one_name_are_joined_only_on_request(boxes):
    zones = zones_of(a=box(0, 0, 50, 100), b=box(25, 0, 75, 100), c=box(75, 0, 99, 100)).assign(name=["x", "x", None])
    assert counts_of(rsdet.count(boxes, zones=zones)) == {"x (feature 1)": 32, "x (feature 2)": 32, "(feature 3)": 16}
    assert counts_of(rsdet.count(boxes, zones=zones, zone_field="NAME")) == {"x": 48, "(feature 3)": 16}


def test_zones_meet_a_scene_across_the_antimeridian(tmp_path):
    x, y = pyproj.Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -17)
    transform = Affine(0.25, 0, x - 48, 0, -0.25, y)
    scene = write_raster(tmp_path / "a.tif", planted(400, 420, BOXES), crs="EPSG:32760", transform=transform)
    rsdet.detect(scene, tmp_path / "a.geojson", model=BlobDetector())
    halves = geopandas.GeoSeries([shapely.box(179, -18, 180, -16), shapely.box(-180, -18, -179, -16)], crs=4326)
    table = rsdet.count(tmp_path / "a.geojson", zones=halves)
    assert table["count"].tolist() == [32, 32]
    assert (table["count"] / table["per_km2"]).sum() == pytest.approx(0.0105, rel=0.01)


@pytest.mark.parametrize(("pixel_size", "per_km2"), [(None, np.nan), (0.5, 3200)])
def test_a_plain_picture_is_counted_in_pixels(tmp_path, pixel_size, per_km2):
    picture = write_raster(tmp_path / "a.png", planted(400, 420, BOXES), "PNG")
    rsdet.detect(picture, tmp_path / "a.geojson", model=BlobDetector(), pixel_size=pixel_size)
    table = rsdet.count(tmp_path / "a.geojson", zones=shapely.box(0, -200, 100, 0))
    assert table[["count", "covered"]].values.tolist() == [[8, 1]]
    assert table["per_km2"][0] == pytest.approx(per_km2 / 2, nan_ok=True)


def test_the_command_needs_no_torch_and_keeps_names_as_text(boxes, tmp_path):
    write_layer(boxes, tmp_path / "boxes.gpkg")
    zones = zones_of(**{'=HYPERLINK("x")': box(0, 0, 50, 100), "[red]Île, 2": box(200, 0, 300, 100)})
    zones.to_file(tmp_path / "zones.gpkg")
    script = "import sys; sys.modules['torch'] = None; from rsdet.cli import main; main()"
    command = [sys.executable, "-c", script, "count", "boxes.gpkg", "--zones", "zones.gpkg", "--out", "counts.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "[red]Île, 2" in done.stdout, done.stderr
    header, seen, unseen = csv.reader((tmp_path / "counts.csv").read_text("utf-8-sig").splitlines())
    assert header == ["zone", "scene", "class", "count", "per_km2", "covered"]
    assert seen[:4] == ['\'=HYPERLINK("x")', "port.tif", "target", "32"]
    assert unseen == ["[red]Île, 2", "", "", "", "", "0.0"]
    provenance = rsdet.read_provenance(tmp_path / "counts.csv")
    assert provenance.models == rsdet.read_provenance(boxes).models and provenance.inputs[0].settings["tile"] == 256


def test_bad_input_gets_one_sentence(cli, boxes, tmp_path):
    write_layer(boxes, result := tmp_path / "boxes.gpkg")
    zones_of(a=box(0, 0, 9, 9)).to_file(zones := tmp_path / "zones.gpkg")
    zones_of(a=shapely.Point(WEST, NORTH)).to_file(points := tmp_path / "points.gpkg")
    rsdet.count(result, counts := tmp_path / "counts.gpkg")
    for arguments, words in (
        ([result, "--zones", points], [points, "polygons"]),
        ([result, "--zones", zones, "--zone-field", "marina"], [zones, "'marina'", "name"]),
        ([result, "--zones", zones, "--out", zones], [zones, "inputs"]),
        ([result, "--classes", "boat"], ["'boat'", "target"]),
        ([zones], [zones, "`class`"]),
        ([counts], [counts, "rsdet count"]),
        ([tmp_path / "missing.gpkg"], ["missing.gpkg"]),
    ):
        assert_one_sentence(cli("count", *arguments), *words)


def test_zones_from_a_spreadsheet_in_degrees_with_empty_rows(boxes, tmp_path, caplog):
    zones = zones_of(west=box(0, 0, 50, 100), east=box(50, 0, 100, 100))
    rows = "".join(f'{name},"{shape.wkt}"\n,\n' for name, shape in zones.to_crs(4326).to_numpy())
    (tmp_path / "zones.csv").write_text(f"name,WKT\n{rows}undrawn,\n")
    assert counts_of(rsdet.count(boxes, zones=tmp_path / "zones.csv")) == {"west": 32, "east": 32, "undrawn": None}
    assert "without area get no count (1, such as undrawn)" in caplog.text


def test_a_raster_is_not_counted(scene, cli):
    assert_one_sentence(cli("count", scene), "run rsdet detect")
