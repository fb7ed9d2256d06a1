"""Folders and files as vendors and other programs write them."""

import os

import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from helpers import UTM, write_raster
from pictures import assert_close, picture, town
from rasterio import Affine

from rsdet.errors import RasterError
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.mosaic import join_sheets
from rsdet.imagery.scene import Scene

TOWN = town(200, 200)
COARSE = UTM | {"transform": UTM["transform"] @ Affine.scale(4)}


@pytest.fixture(autouse=True)
def messages(caplog):
    caplog.set_level("INFO", "rsdet")


def only_source(scenes, bands=None, crs=None):
    (mosaic,) = join_sheets(find_rasters(scenes, bands), bands, crs)
    return mosaic.source


def test_pleiades_neos_two_files_are_one_raster(tmp_path):
    write_raster(tmp_path / "IMG_PNEO_NED_R1C1.TIF", TOWN[::-1, ::-1], **UTM)
    write_raster(tmp_path / "IMG_PNEO_RGB_R1C1.TIF", TOWN, **UTM)
    assert_close(picture(only_source(tmp_path)), TOWN, 0)
    assert_close(picture(only_source(tmp_path), bands=(4, 5, 6)), TOWN[::-1, ::-1], 0)


@pytest.mark.parametrize("names", [("red", "green", "blue"), ("B04", "B03", "B02"), ("band1", "band2", "band3")])
def test_a_file_for_each_band_makes_one_colour_picture(tmp_path, names):
    for name, band in zip(names, TOWN, strict=True):
        write_raster(tmp_path / f"port_20240501_{name}.tif", band[None], **UTM)
    write_raster(tmp_path / "port_20240501_cloud_mask.tif", TOWN[:1] // 200, **UTM)
    assert_close(picture(only_source(tmp_path)), TOWN, 0)
    with Scene(only_source(tmp_path)) as scene:
        assert str(scene.date) == "2024-05-01" and scene.raster.transform == UTM["transform"]


@pytest.mark.parametrize(
    ("pan", "colour"),
    [("0_PAN/24MAY01-P2AS-05.TIF", "0_MUL/24MAY01-M2AS-05.TIF"), ("P_20240501_7.TIF", "MS_20240501_8.TIF")],
)
def test_of_a_bundle_the_panchromatic_file_is_run(tmp_path, caplog, pan, colour):
    for name, values, placing in ((pan, TOWN[:1], UTM), (colour, town(50, 50, 1), COARSE)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_raster(tmp_path / name, values, **placing)
    assert only_source(tmp_path) == str(tmp_path / pan) and os.path.basename(colour) in caplog.text


def test_a_model_of_several_bands_gets_the_file_that_has_them(tmp_path):
    write_raster(tmp_path / "a_pan.tif", TOWN[:1], **UTM)
    colour = write_raster(tmp_path / "a_ms.tif", town(50, 50), **COARSE)
    assert only_source(tmp_path, (3, 2, 1)) == str(colour)


def test_browse_pictures_and_archives_are_passed_over_by_name(tmp_path, caplog):
    scene = write_raster(tmp_path / "s_R1C1.TIF", TOWN, **UTM)
    for name in ("s-BROWSE.JPG", "logo.jpg"):
        write_raster(tmp_path / name, TOWN, "JPEG")
    for name in ("more.zip", "README.TXT", "licence", "s.XML"):
        (tmp_path / name).write_text("text")
    assert only_source(tmp_path) == str(scene)
    assert all(name in caplog.text for name in ("s-BROWSE.JPG", "logo.jpg", "more.zip"))


@pytest.mark.parametrize(
    ("driver", "ending", "options"),
    [("GPKG", "gpkg", {"tile_format": "PNG"}), ("ENVI", "dat", {}), ("netCDF", "nc", {}), ("Zarr", "zarr", {})],
)
def test_any_raster_format_in_a_folder_is_found_and_joined(tmp_path, driver, ending, options):
    write_raster(tmp_path / "west.tif", TOWN[..., :100], **UTM)
    beside = UTM | {"transform": UTM["transform"] @ Affine.translation(100, 0)}
    east = write_raster(tmp_path / ".east.tif", TOWN[..., 100:], **beside)
    rasterio.shutil.copy(east, tmp_path / f"east.{ending}", driver, **options)
    crs = UTM["crs"] if driver == "Zarr" else None  # GDAL writes none for several bands
    assert_close(picture(only_source(tmp_path, crs=crs)), TOWN, 0)
    assert_close(picture(only_source(tmp_path / f"east.{ending}")), TOWN[..., 100:], 0)


def test_subdatasets_open_by_gdals_names(tmp_path):
    scene = write_raster(tmp_path / "s.tif", TOWN, **UTM)
    rasterio.shutil.copy(scene, tmp_path / "s.nc", "netCDF")
    assert_close(picture(only_source(f"GTIFF_DIR:1:{scene}")), TOWN, 0)
    ((name, source),) = find_rasters(f'NETCDF:"{tmp_path / "s.nc"}":Band2').items()
    assert name == "s.nc:Band2"
    assert_close(picture(source), TOWN[[1, 1, 1]], 0)


def test_linked_folders_are_followed_once_and_a_broken_link_is_an_error(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "job").mkdir()
    write_raster(tmp_path / "store/a.tif", TOWN, **UTM)
    for name, target in (("one", "store"), ("two", "store"), ("loop", "job")):
        (tmp_path / "job" / name).symlink_to(tmp_path / target)
    assert list(find_rasters(tmp_path / "job")) == ["a.tif"]
    (tmp_path / "job/b.tif").symlink_to(tmp_path / "gone.tif")
    with pytest.raises(RasterError, match=r"b\.tif"):
        only_source(tmp_path / "job")


def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    write_raster(tmp_path / "a.tif", TOWN)
    (tmp_path / "locked").mkdir()
    scandir = os.scandir

    def as_another_user(path):  # the tests may run as root, whom no permission stops
        if os.path.basename(path) == "locked":
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    with pytest.raises(RasterError, match=r"locked cannot be read \(Permission denied\)"):
        find_rasters(tmp_path)


@pytest.mark.parametrize(
    ("name", "tags", "date"),
    [
        ("a.tif", {"ACQUISITION_DATE": "2023-07-04T10:00:00Z"}, "2023-07-04"),
        ("S2_20230704T101559_x.tif", {}, "2023-07-04"),
        ("tile_20236645.tif", {"TIFFTAG_DATETIME": "2025:01:01 00:00:00"}, "None"),
    ],
)
def test_the_date_is_the_acquisitions_and_not_the_files(tmp_path, name, tags, date):
    with rasterio.open(write_raster(tmp_path / name, np.ones((1, 4, 4), np.uint8)), "r+") as raster:
        raster.update_tags(**tags)
    with Scene(str(tmp_path / name)) as scene:
        assert str(scene.date) == date


@pytest.mark.parametrize("ending", ["gpkg", "geojson", "shp"])
def test_a_map_layer_given_as_imagery_is_named_as_one(tmp_path, ending):
    geopandas.GeoSeries.from_xy([3], [45], crs=4326).to_file(path := tmp_path / f"boxes.{ending}")
    with pytest.raises(RasterError, match="it is a map layer"):
        picture(path)
