"""Boxes land where GDAL puts their pixels, and are measured on the ground."""

import json
import math

import geopandas
import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import shapely
from helpers import UTM, BlobDetector, detections, planted, write_raster
from pyproj import Geod, Transformer
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer
from rasterio.vrt import WarpedVRT
from rasterio.warp import Resampling, reproject

import rsdet
from rsdet.errors import RasterError, SettingsError
from rsdet.imagery.scene import Scene
from rsdet.imagery.view import SceneView

FOOT = 1200 / 3937


def ship_scene(path, crs, lon, lat, pixel):
    """A 40 x 10 m ship that lies north-east, warped by GDAL onto a grid with this pixel, centred on it."""
    local = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84"
    source = planted(800, 800, [(400, 400, 160, 40, -math.pi / 4)])
    centre = Transformer.from_crs(4326, crs, always_xy=True).transform(lon, lat)
    transform = Affine.translation(*centre) @ pixel * Affine.translation(-190, -170)
    values = np.zeros((3, 360, 400), np.uint8)
    reproject(
        source,
        values,
        src_transform=Affine(0.25, 0, -100, 0, -0.25, 100),
        src_crs=local,
        dst_transform=transform,
        dst_crs=crs,
        resampling=Resampling.bilinear,
    )
    return write_raster(path, values, crs=crs, transform=transform)


GRIDS = {
    "utm": ("EPSG:32631", 3, 45, Affine.scale(0.25, -0.25)),
    "utm far from its meridian": ("EPSG:32633", 25, 70, Affine.scale(0.25, -0.25)),
    "degrees at 60 north": ("EPSG:4326", 10, 60, Affine.scale(3e-6, -3e-6)),
    "degrees in the east": ("EPSG:4326", 120, 30, Affine.scale(2.5e-6, -2.5e-6)),
    "grads from Paris": ("EPSG:27572", 2, 47, Affine.scale(0.25, -0.25)),
    "us feet": ("EPSG:2263", -74, 40.7, Affine.scale(0.25 / FOOT, -0.25 / FOOT)),
    "web mercator": ("EPSG:3857", 10, 60, Affine.scale(0.5, -0.5)),
    "northing first": ("EPSG:4549", 120, 30, Affine.scale(0.25, -0.25)),
    "oblong pixels": ("EPSG:32631", 3, 45, Affine.scale(0.15, -0.4)),
    "south up": ("EPSG:32631", 3, 45, Affine.scale(0.25, 0.25)),
    "rotated": ("EPSG:32631", 3, 45, Affine.rotation(30) @ Affine.scale(0.25, -0.25)),
    "sheared": ("EPSG:32631", 3, 45, Affine.shear(25, 0) @ Affine.scale(0.25, -0.25)),
    "sheared and south up": ("EPSG:32631", 3, 45, Affine.shear(25, 0) @ Affine.scale(0.25, 0.3)),
    "polar": ("EPSG:3031", 100, -80, Affine.scale(0.25, -0.25)),
}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("tile", [1024, 128])
def test_position_size_and_azimuth_are_true_on_any_grid(tmp_path, grid, tile):
    crs, lon, lat, pixel = GRIDS[grid]
    out = tmp_path / "ship.geojson"
    detector = BlobDetector((0.2, 0.3))
    rsdet.detect(ship_scene(tmp_path / "ship.tif", crs, lon, lat, pixel), out, model=detector, tile=tile, overlap=40)
    (feature,) = json.loads(out.read_text())["features"]
    centre = np.mean(feature["geometry"]["coordinates"][0][:4], 0)
    found, joined = feature["properties"], tile < 1024  # a blob's moments fit a cut piece only roughly
    assert Geod(ellps="WGS84").inv(*centre, lon, lat)[2] < (1.5 if joined else 0.1)
    assert found["length_m"] == pytest.approx(40, rel=0.1 if joined else 0.01)
    assert found["width_m"] == pytest.approx(10, rel=0.25 if joined else 0.01)
    assert found["azimuth"] == pytest.approx(45, abs=3 if joined else 0.3)


def test_a_box_over_the_antimeridian_is_cut_in_geojson(tmp_path):
    for crs, pixel in (("EPSG:32660", Affine.scale(0.25, -0.25)), ("EPSG:4326", Affine.scale(3e-6, -3e-6))):
        out = tmp_path / "ship.geojson"
        rsdet.detect(ship_scene(tmp_path / "ship.tif", crs, 180, 52, pixel), out, model=BlobDetector())
        (feature,) = json.loads(out.read_text())["features"]
        parts = shapely.geometry.shape(feature["geometry"]).geoms
        assert sorted(round(part.centroid.x) for part in parts) == [-180, 180]
        assert feature["properties"]["length_m"] == pytest.approx(40, rel=0.01)


@pytest.mark.parametrize("ending", ["geojson", "shp", "gpkg", "fgb", "parquet"])
def test_a_planted_target_comes_back_within_half_a_pixel(tmp_path, ending):
    scene = write_raster(tmp_path / "scene.tif", planted(300, 1500, [(1230, 105, 60, 20, 0)]), **UTM)
    out = tmp_path / f"boxes.{ending}"
    rsdet.detect(scene, out, model=BlobDetector())
    layer = geopandas.read_parquet(out) if ending == "parquet" else pyogrio.read_dataframe(out)
    fields = ["class", "score", "length_m", "width_m", "azimuth", "scene", "at_edge"]
    assert [name for name in layer.columns if name != "review"] == [*fields, "geometry"]
    assert layer.crs.to_epsg() == (4326 if ending == "geojson" else 32631)
    expected = shapely.box(*UTM["transform"] @ (1200, 115), *UTM["transform"] @ (1260, 95))
    assert shapely.hausdorff_distance(layer.to_crs(32631).geometry[0], expected) < 0.01 * 0.25
    assert layer.loc[0, ["class", "scene"]].tolist() == ["target", "scene.tif"]


def gdal_position(path):
    """Where the bright pixels lie once GDAL has warped the raster onto the map."""
    with rasterio.open(path) as raster, WarpedVRT(raster, crs="EPSG:32631", resampling=Resampling.bilinear) as warped:
        rows, columns = np.nonzero(warped.read(1) > 140)
        return shapely.Point(warped.xy(rows.mean(), columns.mean()))


def linear_rpcs():
    def terms(index, sign=1):
        return [sign * float(position == index) for position in range(20)]

    scaling = {
        "height_off": 0,
        "height_scale": 500,
        "lat_off": 45,
        "long_off": 3,
        "lat_scale": 3e-4,
        "long_scale": 6e-4,
    }
    return RPC(
        **scaling,
        **{"line_off": 150, "line_scale": 150, "samp_off": 200, "samp_scale": 200},
        **{
            "line_num_coeff": terms(2, -1),
            "line_den_coeff": terms(0),
            "samp_num_coeff": terms(1),
            "samp_den_coeff": terms(0),
        },
    )


@pytest.mark.parametrize("method", ["gcps", "rpcs"])
def test_gcps_and_rpcs_agree_with_gdal(tmp_path, method):
    grid = UTM["transform"] @ Affine.rotation(20)
    points = [GroundControlPoint(y, x, *grid @ (x, y)) for x in (0, 400) for y in (0, 300)]
    placing = {"gcps": points, "crs": UTM["crs"]} if method == "gcps" else {"rpcs": linear_rpcs()}
    scene = write_raster(tmp_path / "scene.tif", planted(300, 400, [(290, 80, 60, 20, 0.4)]), **placing)
    (found,) = rsdet.detect(scene, model=BlobDetector()).to_crs(32631).geometry
    assert found.centroid.distance(gdal_position(scene)) < 0.06


def test_a_world_file_places_a_picture_and_crs_names_its_system(tmp_path):
    scene = write_raster(tmp_path / "scene.png", planted(100, 200, [(50, 30, 40, 10, 0)]), "PNG")
    (tmp_path / "scene.pgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n")
    bare, named = (rsdet.detect(scene, model=BlobDetector(), crs=crs) for crs in (None, "EPSG:32631"))
    assert bare.crs is None and bare.length_px[0] == 40
    assert named.length_m[0] == pytest.approx(20, rel=1e-3)
    assert (
        bare.geometry[0].centroid.coords[0] == named.geometry[0].centroid.coords[0] == pytest.approx((500025, 4999985))
    )


def test_a_plain_picture_gives_pixels_with_y_negated(tmp_path, caplog):
    scene = write_raster(tmp_path / "scene.png", planted(100, 200, [(50, 50, 60, 10, -math.pi / 6)]), "PNG")
    layer = rsdet.detect(scene, model=BlobDetector())
    assert layer.crs is None and layer.geometry[0].centroid.coords[0] == pytest.approx((50, -50), abs=0.1)
    assert layer.loc[0, ["length_px", "width_px", "azimuth"]].tolist() == pytest.approx([60, 10, 60], abs=0.5)
    assert "Without georeferencing" in caplog.text


@pytest.mark.parametrize(
    ("gsd", "side"), [(0.03, 60), (0.2, 400), (0.3, 400), (1.2, 1200), (2, 2001)]
)  # UTM shrinks by 0.04%
def test_pixels_are_brought_into_the_models_range(tmp_path, gsd, side):
    transform = Affine(gsd, 0, 500_000, 0, -gsd, 5_000_000)
    scene = write_raster(tmp_path / "scene.tif", planted(400, 400, []), crs=UTM["crs"], transform=transform)
    rsdet.detect(scene, model=(detector := BlobDetector((0.2, 0.4))), tile=2048)
    assert [tile.shape for tile in detector.tiles] == [(side, side, 3)]


def test_far_too_coarse_is_refused_with_both_figures_unless_gsd_is_given(tmp_path):
    transform = Affine(10, 0, 500_000, 0, -10, 5_000_000)
    scene = write_raster(
        tmp_path / "s2.tif", planted(99, 99, [(50, 50, 20, 8, 0)]), crs=UTM["crs"], transform=transform
    )
    with pytest.raises(RasterError, match=r"10 m pixels.*0\.2 to 0\.4 m"):
        rsdet.detect(scene, model=BlobDetector((0.2, 0.4)))
    assert rsdet.detect(scene, model=BlobDetector((0.2, 0.4)), gsd=10).length_m[0] == pytest.approx(200, rel=0.001)


def test_a_box_that_hangs_over_the_edge_keeps_its_angle(tmp_path):
    class Overhanging(BlobDetector):
        def __call__(self, pixels, min_score):
            return detections([[5, 5, 60, 10, math.pi / 4, 0.9, 0]])

    layer = rsdet.detect(write_raster(tmp_path / "scene.tif", planted(99, 99, []), **UTM), model=Overhanging())
    assert layer.loc[0, ["length_m", "azimuth"]].tolist() == pytest.approx([15, 135], abs=0.02)


def test_several_scenes_share_the_first_ones_crs_and_keep_their_own_objects(tmp_path):
    for folder, crs in (("2023", "EPSG:32631"), ("2024", "EPSG:32632")):
        (tmp_path / folder).mkdir()
        ship_scene(tmp_path / folder / "port.tif", crs, 6, 45, Affine.scale(0.25, -0.25))
    layer = rsdet.detect(tmp_path, model=BlobDetector(), preview=tmp_path / "look.png")
    assert layer.crs.to_epsg() == 32631 and layer.scene.tolist() == ["2023/port.tif", "2024/port.tif"]
    assert layer.geometry[0].centroid.distance(layer.geometry[1].centroid) < 0.1
    assert len(list(tmp_path.glob("look-*.png"))) == 2


def test_aoi_narrower_than_a_tile_yields_its_objects_and_reads_only_its_tiles(tmp_path):
    boxes = [(x, y, 30, 10, 0.3) for x in (100, 2500) for y in (100, 900, 1500)]
    scene = write_raster(tmp_path / "scene.tif", planted(1800, 3400, boxes), tiled=True, **UTM)
    strip = shapely.box(*UTM["transform"] @ (90, 1600), *UTM["transform"] @ (110, 50))
    geopandas.GeoSeries([strip], crs=UTM["crs"]).to_crs(4326).to_file(tmp_path / "aoi.geojson")
    layer = rsdet.detect(scene, model=(detector := BlobDetector()), aoi=tmp_path / "aoi.geojson")
    assert len(layer) == 3 and layer.intersects(strip).all() and len(detector.tiles) == 2


def test_impossible_georeferencing_is_refused(tmp_path):
    in_a_line = {"gcps": [GroundControlPoint(step, step, 500_000 + step, 5_000_000) for step in (0, 10, 20)]}
    for placing in (in_a_line, {"transform": Affine(2e-6, 0, 3, 0, -2e-6, 45)}):
        with pytest.raises(RasterError):
            rsdet.detect(
                write_raster(tmp_path / "a.tif", planted(99, 99, []), crs=UTM["crs"], **placing), model=BlobDetector()
            )


def test_a_long_object_centred_in_the_aoi_comes_out_whole(tmp_path):
    scene = write_raster(tmp_path / "scene.tif", planted(300, 1848, [(750, 150, 700, 30, 0)]), **UTM)
    spot = shapely.box(*UTM["transform"] @ (740, 160), *UTM["transform"] @ (760, 140))
    geopandas.GeoSeries([spot], crs=UTM["crs"]).to_file(tmp_path / "aoi.gpkg")
    (length_m,) = rsdet.detect(scene, model=BlobDetector(), aoi=tmp_path / "aoi.gpkg").length_m
    assert length_m == pytest.approx(175, abs=1)


@pytest.mark.parametrize("placing", [{}, {"transform": Affine(3, 0, 70, 0, -3, 900)}], ids=["picture", "local grid"])
def test_a_raster_without_a_crs_can_be_told_its_pixel_size(tmp_path, placing):
    path = write_raster(tmp_path / "a.tif", planted(400, 800, []), **placing)
    with Scene(str(path), pixel_size=0.025) as scene:
        view = SceneView(scene, gsd_range_m=(0.2, 0.4))
        assert (view.width, view.height, view.gsd_m, scene.ground.unit) == (100, 50, 0.2, "m")
        ends = scene.ground.to_map(np.array([[0.0, 300], [300, 0]]))
        assert scene.ground.between(*ends) == pytest.approx((45, 7.5 * math.sqrt(2)))
    with pytest.raises(SettingsError, match="above 0"):
        Scene(str(path), pixel_size=0)


def test_a_crs_outranks_a_stated_pixel_size(tmp_path):
    with Scene(str(write_raster(tmp_path / "a.tif", planted(9, 9, []), **UTM)), pixel_size=3) as scene:
        assert SceneView(scene).gsd_m == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize(
    ("crs", "metres"),
    [('LOCAL_CS["site",UNIT["metre",1]]', 0.1), ('LOCAL_CS["site",UNIT["foot",0.3048]]', 0.03048), (None, None)],
)
def test_a_local_grid_that_states_its_unit_is_measured_in_metres(tmp_path, crs, metres):
    path = write_raster(tmp_path / "a.tif", planted(9, 9, []), crs=crs, transform=Affine(0.1, 0, 7, 0, -0.1, 9))
    with Scene(str(path)) as scene:
        assert scene.ground.crs is None and SceneView(scene).gsd_m == pytest.approx(metres)


@pytest.mark.parametrize("count", [4, 5])
def test_corner_gcps_place_an_oblique_picture(tmp_path, count):
    def place(x, y):
        return 500_000 + (x - 200) / (4 + y / 150), 5_000_000 - y / (3 + y / 200)

    pixels = [(0, 0), (400, 0), (400, 300), (0, 300), (150, 100)][:count]
    gcps = [GroundControlPoint(y, x, *place(x, y)) for x, y in pixels]
    with Scene(str(write_raster(tmp_path / "a.tif", planted(300, 400, []), gcps=gcps, crs=UTM["crs"]))) as scene:
        assert scene.ground.to_map(np.array([290.0, 80])) == pytest.approx(place(290, 80), abs=1e-3)
        assert scene.ground.to_pixels(np.array(place(290, 80))) == pytest.approx((290, 80), abs=1e-3)


@pytest.mark.parametrize(("height", "rounding"), [(0, 1e-4), (400, 0)])
def test_rpcs_are_solved_at_the_height_that_rough_corners_show(tmp_path, height, rounding):
    rpcs = linear_rpcs()
    rpcs.samp_num_coeff[3] = 3  # a view from the side: 500 m of height shift the picture by 140 m
    pixels = np.array([[0.0, 0], [400, 0], [400, 300], [0, 300]])
    with RPCTransformer(rpcs) as transformer:
        places = np.column_stack(transformer.xy(*pixels.T[::-1], height, offset="ul"))
    gcps = [GroundControlPoint(y, x, *place + rounding) for (x, y), place in zip(pixels, places, strict=True)]
    with Scene(str(write_raster(tmp_path / "a.tif", planted(300, 400, []), gcps=gcps, crs=4326, rpcs=rpcs))) as scene:
        assert scene.ground.method == "RPCs" and scene.ground.to_map(pixels) == pytest.approx(places, abs=1e-6)


def test_exact_rpcs_outrank_a_nitf_headers_rounded_corners(tmp_path):
    exact = Affine(3e-6, 0, 3 - 3e-6 * 200.5, 0, -2e-6, 45 + 2e-6 * 150.5)
    source = write_raster(tmp_path / "a.tif", planted(300, 400, []), crs=4326, transform=exact, rpcs=linear_rpcs())
    with rasterio.Env(GDAL_PAM_ENABLED=False):
        rasterio.shutil.copy(source, tmp_path / "a.ntf", driver="NITF", ICORDS="G")
    with Scene(str(tmp_path / "a.ntf")) as scene:
        assert scene.ground.to_map(np.array([10.0, 20])) == pytest.approx(exact @ (10, 20), abs=1e-7)
        assert scene.raster.transform @ (10, 20) != pytest.approx(exact @ (10, 20), abs=1e-5)
