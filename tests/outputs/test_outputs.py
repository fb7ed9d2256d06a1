import json

import geopandas
import numpy as np
import pyogrio
import pyproj
import pytest
import shapely
from helpers import UTM, BlobDetector, planted, write_raster
from PIL import Image

import rsdet
from rsdet.errors import OutputError

ENDINGS = ["geojson", "shp", "gpkg", "fgb", "parquet"]


def read(path):
    return geopandas.read_parquet(path) if path.suffix == ".parquet" else pyogrio.read_dataframe(path, layer=0)


@pytest.fixture
def scene(tmp_path):
    boxes = [(60 + 70 * step, 100, 50, 12, step * 0.45) for step in range(8)]
    return write_raster(tmp_path / "scène 港.tif", planted(200, 620, boxes), **UTM)


def test_geojson_follows_rfc_7946_even_from_a_custom_crs(tmp_path):
    crs = "+proj=tmerc +lon_0=25 +x_0=500000 +datum=WGS84"
    scene = write_raster(tmp_path / "a.tif", planted(99, 99, [(50, 50, 40, 9, 1)]), crs=crs, transform=UTM["transform"])
    rsdet.detect(scene, tmp_path / "a.geojson", model=BlobDetector())
    content = json.loads((tmp_path / "a.geojson").read_text())
    (ring,) = content["features"][0]["geometry"]["coordinates"]
    assert "crs" not in content and len(ring) == 5 and ring[0] == ring[-1] and shapely.LinearRing(ring).is_ccw
    assert ring[0] == pytest.approx([25, 45.135], abs=0.001)


def test_fields_agree_with_the_polygons(scene):
    layer = rsdet.detect(scene, model=BlobDetector())
    assert len(layer) == 8 and (layer.length_m >= layer.width_m).all()
    assert layer.azimuth.between(0, 180, inclusive="left").all()
    for shape, azimuth in zip(layer.geometry, layer.azimuth, strict=True):
        edges = np.diff(shapely.get_coordinates(shape), axis=0)
        east, north = edges[np.hypot(*edges.T).argmax()]
        assert abs((np.degrees(np.arctan2(east, north)) - azimuth + 90) % 180 - 90) < 0.02


@pytest.mark.parametrize("ending", ENDINGS)
def test_users_text_survives(scene, tmp_path, ending):
    detector = BlobDetector()
    detector.classes = ("bateau de pêche 船'); --",)
    out = tmp_path / f"it's; 港.{ending}"
    rsdet.detect(scene, out, model=detector)
    for part in tmp_path.glob("it's*"):  # pyogrio cannot read such a name
        part.rename(tmp_path / f"plain{part.suffix}")
    out = tmp_path / f"plain.{ending}"
    assert set(read(out)["class"]) == set(detector.classes) and set(read(out)["scene"]) == {scene.name}


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_found_gives_a_valid_empty_layer(tmp_path, ending):
    out = tmp_path / f"none.{ending}"
    rsdet.detect(write_raster(tmp_path / "a.tif", planted(99, 99, []), **UTM), out, model=BlobDetector())
    assert read(out).empty and read(out).crs
    if ending in ("shp", "gpkg", "fgb"):
        info = pyogrio.read_info(out, layer=0)
        assert info["geometry_type"] == "Polygon" and info["dtypes"].tolist()[:2] == ["object", "float64"]


def test_a_geopackage_keeps_its_other_layers(scene, tmp_path):
    out = tmp_path / "project.gpkg"
    geopandas.GeoSeries([shapely.Point(1, 2)], crs=4326).to_file(out, layer="wells")
    for _ in range(2):
        rsdet.detect(scene, out, model=BlobDetector())
    assert {name: len(pyogrio.read_dataframe(out, layer=name)) for name, _ in pyogrio.list_layers(out)} == {
        "wells": 1,
        "project": 8,
        "layer_styles": 1,
    }


def test_a_replaced_shapefile_leaves_no_stale_parts(scene, tmp_path):
    out = tmp_path / "boxes.shp"
    rsdet.detect(scene, out, model=BlobDetector())
    out.with_suffix(".qix").touch()
    rsdet.detect(write_raster(tmp_path / "plain.tif", planted(99, 99, [])), out, model=BlobDetector())
    assert {path.suffix for path in tmp_path.glob("*boxes*")} == {".shp", ".shx", ".dbf", ".cpg", ".json"}


def test_an_input_is_never_overwritten(tmp_path):
    scene = write_raster(tmp_path / "a.png", planted(99, 99, []), "PNG")
    with pytest.raises(OutputError, match="one of the inputs"):
        rsdet.detect(scene, model=BlobDetector(), preview=scene)


def test_the_preview_of_a_huge_scene_is_bounded_and_shows_the_box(tmp_path):
    values = np.zeros((1, 300, 40_000), np.uint8)
    values[:, :, 30_000:30_600] = planted(300, 600, [(300, 150, 400, 100, 0)])[:1]
    rsdet.detect(write_raster(tmp_path / "a.tif", values, tiled=True), model=BlobDetector(), preview=tmp_path / "a.png")
    picture = np.array(Image.open(tmp_path / "a.png")).astype(int)[:30]
    coloured = np.nonzero(picture[..., 2] - picture[..., 0] > 100)[1]
    assert picture.shape[1] == 4096 and np.percentile(coloured, (0, 100)) == pytest.approx((3082, 3123), abs=2)


def test_an_input_layer_is_never_replaced_but_may_gain_a_neighbour(scene, tmp_path):
    project = tmp_path / "port.gpkg"
    for name in ("port", "quay"):
        geopandas.GeoSeries([shapely.box(500_000, 4_999_900, 500_200, 5_000_000)], crs=UTM["crs"]).to_file(
            project, layer=name
        )
    with pytest.raises(OutputError, match="one of the inputs"):
        rsdet.detect(scene, project, model=BlobDetector(), aoi=f"{project}|layername=port")
    assert len(rsdet.detect(scene, project, model=BlobDetector(), aoi=f"{project}|layername=quay")) == 8


def test_a_pictures_prj_is_read_and_never_replaced(tmp_path):
    scene = write_raster(tmp_path / "s.png", planted(99, 99, [(50, 50, 40, 10, 0)]), "PNG")
    (tmp_path / "s.pgw").write_text("0.5\n0\n0\n-0.5\n500000\n5000000\n")
    (tmp_path / "s.prj").write_text(pyproj.CRS(32631).to_wkt("WKT1_ESRI"))
    assert rsdet.detect(scene, model=BlobDetector()).length_m[0] == pytest.approx(20, abs=0.01)
    with pytest.raises(OutputError, match=r"would replace .*s\.prj"):
        rsdet.detect(scene, tmp_path / "s.shp", model=BlobDetector())


@pytest.mark.parametrize("ending", ["png", "jpg"])
def test_a_folder_run_again_takes_in_no_previews_or_hidden_copies(scene, tmp_path, ending):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / ".ipynb_checkpoints/copy.tif").write_bytes(scene.read_bytes())
    for name in "ab":
        assert len(rsdet.detect(tmp_path, model=BlobDetector(), preview=tmp_path / f"{name}.{ending}")) == 8
