"""Imagery that is no file here: arrays, open datasets, addresses, STAC items and tile services."""

import gc
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import geopandas
import numpy as np
import pystac
import pytest
import rasterio
import rioxarray
import shapely
from helpers import UTM, BlobDetector, planted, write_raster
from pictures import assert_close, picture, town
from pyproj import Transformer
from rasterio import Affine
from rasterio.vrt import WarpedVRT

import rsdet
from rsdet.errors import RasterError
from rsdet.imagery.arrays import ArrayRaster
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.memory import original_sources
from rsdet.imagery.mosaic import join_sheets
from rsdet.imagery.scene import Scene

TOWN = town(200, 300)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = [sys.executable, Path(__file__).with_name("file_server.py")]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{int(process.stdout.readline())}",
            requests=lambda: (tmp_path / "requests.log").read_text().split(),
        )
        process.kill()


def assert_is_the_town(scenes, expected=TOWN, transform=UTM["transform"], date=None, levels=0):
    (mosaic,) = join_sheets(find_rasters(scenes))
    assert_close(picture(mosaic.source), expected, levels)
    with mosaic.open() as scene:
        assert scene.ground.crs.to_epsg() == 32631 and scene.raster.transform.almost_equals(transform)
        assert (scene.date and str(scene.date)) == date


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)], ids=["rasterio's", "a picture's"])
def test_an_array_in_either_band_order(order):
    assert_is_the_town(ArrayRaster(TOWN.transpose(order), **UTM))


def test_masked_values_are_gaps_and_a_plain_array_is_a_picture():
    masked = np.ma.masked_array(TOWN, np.broadcast_to(np.arange(300) < 50, TOWN.shape))
    assert_is_the_town(ArrayRaster(masked, **UTM), masked.filled(0))
    assert_close(picture(find_rasters(TOWN[0])["array"]), TOWN[[0, 0, 0]], 0)


def test_an_arrays_copy_is_freed_with_its_source():
    path = "".join(find_rasters(TOWN)["array"])
    gc.collect()
    with pytest.raises(RasterError):
        Scene(path)


@pytest.mark.parametrize("bad", [np.zeros((2, 3, 9, 9)), np.zeros((3, 0, 9)), np.zeros((9, 9), complex), 7, None])
def test_what_is_no_picture_is_refused(bad):
    with pytest.raises(RasterError, match=r"no (picture|imagery)"):
        find_rasters(bad)


def test_open_datasets_are_read_as_they_are_and_stay_open(tmp_path):
    half = UTM["transform"] @ Affine.translation(150, 0)
    with rasterio.open(path := write_raster(tmp_path / "a.tif", TOWN, **UTM)) as raster:
        assert find_rasters(raster) == {"a.tif": str(path)}
        with WarpedVRT(raster, transform=half, width=150, height=200) as warped:
            assert_is_the_town(warped, TOWN[..., 150:], half)
        with rasterio.MemoryFile(path.read_bytes()) as memory, memory.open() as in_memory:
            assert_is_the_town(in_memory)
        assert not raster.closed
    with pytest.raises(RasterError, match="closed"):
        find_rasters(raster)


def test_a_data_array_sliced_transposed_and_dated(tmp_path):
    with rioxarray.open_rasterio(write_raster(tmp_path / "a.tif", TOWN[::-1], **UTM)) as opened:
        array = opened.assign_coords(band=["blue", "green", "red"]).isel(x=slice(40, None)).transpose("x", "y", "band")
        days = np.array(["2024-05-01", "2024-06-01"], "datetime64[ns]")
        moved = UTM["transform"] @ Affine.translation(40, 0)
        assert_is_the_town(array.expand_dims(time=days[:1]), TOWN[..., 40:], moved, "2024-05-01")
        with pytest.raises(RasterError, match="select one date"):
            find_rasters(array.expand_dims(time=days))


def write_halves(folder):
    for name, left in (("west", 0), ("east", 100)):
        grid = UTM["transform"] @ Affine.translation(left, 0)
        write_raster(folder / f"{name}.tif", TOWN[..., left : left + 200], "COG", crs=UTM["crs"], transform=grid)


def test_sheets_by_signed_url_are_joined(tmp_path, server):
    write_halves(tmp_path)
    urls = [f"{server.url}/{name}.tif?sig=SECRET&a=1" for name in ("west", "east")]
    assert list(find_rasters(urls)) == ["west.tif", "east.tif"]
    assert_is_the_town(urls)
    (mosaic,) = join_sheets(find_rasters(urls))
    with mosaic.open() as scene, pytest.raises(RasterError) as failure:
        (tmp_path / "east.tif").unlink()
        Scene(urls[1])
    assert "SECRET" not in f"{failure.value} {scene.name} {mosaic.source}" and failure.value.__cause__ is None


def test_a_cog_takes_few_requests_and_a_picture_still_finds_its_world_file(tmp_path, server):
    write_raster(tmp_path / "a.tif", TOWN, "COG", **UTM)
    assert_close(picture(find_rasters(f"{server.url}/a.tif")["a.tif"]), TOWN, 0)
    assert set(server.requests()) == {"/a.tif"} and len(server.requests()) <= 5
    write_raster(tmp_path / "b.png", TOWN, "PNG")
    (tmp_path / "b.pgw").write_text("0.5\n0\n0\n-0.5\n100\n200\n")
    with Scene(f"{server.url}/b.png") as scene:
        assert scene.ground.method == "geotransform"


def test_a_server_without_ranges_is_named_as_the_cause(tmp_path, server):
    write_raster(tmp_path / "no-ranges.tif", town(900, 900), **UTM)
    with pytest.raises(RasterError, match="download it"):
        picture(f"{server.url}/no-ranges.tif")


def item(name, assets, day="2024-05-01"):
    thumbnail = {"thumbnail": {"href": "missing.png", "roles": ["thumbnail"]}}
    return {
        **{"type": "Feature", "stac_version": "1.0.0", "id": name, "geometry": None, "links": []},
        **{"properties": {"datetime": f"{day}T10:00:00Z"}, "assets": thumbnail | assets},
    }


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_stac_item_gives_its_bands_nodata_scale_and_date(tmp_path, version):
    values, colours = TOWN[::-1].astype(np.uint16) * 6 + 1000, ("blue", "green", "red")
    values[..., :50] = 7
    write_raster(tmp_path / "a.tif", values, **UTM)
    meaning = {"scale": 1e-4, "offset": -0.1, "nodata": 7}
    bands = {"eo:bands": [{"common_name": colour} for colour in colours], "raster:bands": [meaning] * 3}
    if version == "1.1":
        bands = {"bands": [{"eo:common_name": colour} for colour in colours], "nodata": 7, "raster:scale": 1e-4}
    (tmp_path / "item.json").write_text(json.dumps(item("port", {"data": {"href": "./a.tif", **bands}})))
    for given in (tmp_path / "item.json", pystac.Item.from_file(tmp_path / "item.json")):
        assert_is_the_town(given, TOWN * (np.arange(300) >= 50), date="2024-05-01", levels=4)
    source = find_rasters(tmp_path / "item.json")["port"]
    with Scene(source) as scene:
        assert scene.raster.scales == (1e-4,) * 3 and str(tmp_path / "item.json") in original_sources(source)


def test_a_stac_search_by_url_joins_one_days_items_over_its_pages(tmp_path, server):
    write_halves(tmp_path)
    for colour, band in zip(("red", "green", "blue"), TOWN, strict=True):
        write_raster(tmp_path / f"{colour}.tif", band[None], **UTM)
    west, east = (item(name, {"visual": {"href": f"{name}.tif"}}) for name in ("west", "east"))
    later = item("later", {colour: {"href": f"{colour}.tif"} for colour in ("blue", "green", "red")}, "2024-06-01")
    for name, items, links in (("search", [west], [{"rel": "next", "href": "more"}]), ("more", [east, later], [])):
        (tmp_path / name).write_text(json.dumps({"type": "FeatureCollection", "features": items, "links": links}))
    mosaics = join_sheets(find_rasters(f"{server.url}/search?token=SECRET"))
    assert [mosaic.names for mosaic in mosaics] == [["west", "east"], ["later"]]
    for mosaic in mosaics:
        assert_close(picture(mosaic.source), TOWN, 0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not a STAC item"),
        ("[]", "not a STAC item"),
        ('{"type": "FeatureCollection", "features": [{"type": "Feature", "properties": {}}]}', "not a STAC item"),
        ('{"type": "FeatureCollection", "features": []}', "holds no STAC item"),
        (json.dumps(item("bare", {})), "bare has no picture"),
    ],
)
def test_json_without_imagery_is_refused(tmp_path, content, words):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(RasterError, match=words):
        find_rasters(tmp_path / "a.json")


def test_a_tile_service_is_read_only_near_the_area_and_measured_there(tmp_path, server, caplog):
    caplog.set_level("INFO", "rsdet")
    world, tile = 40_075_016.686, planted(256, 256, [(128, 128, 100, 20, 0)])
    x, y = Transformer.from_crs(4326, 3857, always_xy=True).transform(5.36, 43.29)
    column, row = (int((0.5 + metres / world) * 2**19) for metres in (x, -y))
    (tmp_path / f"19/{column}").mkdir(parents=True)
    write_raster(tmp_path / f"19/{column}/{row}.png", tile, "PNG")
    centre = shapely.Point(((column + 0.5) / 2**19 - 0.5) * world, (0.5 - (row + 0.5) / 2**19) * world)
    geopandas.GeoSeries([centre.buffer(20)], crs=3857).to_file(tmp_path / "port.gpkg")
    template, out = server.url + "/{z}/{x}/{y}.png?key=SECRET", tmp_path / "boxes.geojson"
    layer = rsdet.detect(template + "#zoom=19", out, aoi=tmp_path / "port.gpkg", model=BlobDetector((0.2, 0.4)))
    assert layer.length_m.tolist() == pytest.approx([21.7], abs=0.1) and layer.centroid[0].distance(centre) < 0.1
    assert "of 0.217 m" in caplog.text and "SECRET" not in caplog.text + out.read_text()
    assert len(server.requests()) <= 200
    with pytest.raises(RasterError, match="#zoom=19"):
        find_rasters(template)
