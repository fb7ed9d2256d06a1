"""A raster delivered as sheets gives the objects of the uncut one."""

import pickle
import subprocess
import sys

import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from helpers import UTM, BlobDetector, planted, polygon, write_raster
from pictures import assert_close, picture, town
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

import rsdet
from rsdet.imagery import mosaic
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.memory import original_sources
from rsdet.imagery.scene import Scene
from rsdet.imagery.sheets import Overlap
from rsdet.imagery.view import SceneView

# Across an upright edge, a level one, a corner, and none.
BOXES = [(195, 60, 60, 14, 0.2), (90, 153, 50, 12, 1.4), (204, 146, 70, 16, 0.8), (330, 240, 40, 12, 2)]
WINDOWS = {"nw": (0, 0, 200, 150), "ne": (200, 0, 400, 150), "sw": (0, 150, 200, 300), "se": (200, 150, 400, 300)}
TOWN = town(600, 600)
FORMS = {
    "plain": lambda values: (values, {}),
    "16-bit with nodata": lambda values: (values.astype(np.uint16) * 16, {"nodata": 65535}),
    "floats": lambda values: (values.astype(np.float32) / 8 - 35, {}),
    "alpha": lambda values: (np.concatenate([values, values[:1] | 255]), {"photometric": "RGB", "alpha": "YES"}),
    "turned": lambda values: (values, {"transform": UTM["transform"] @ Affine.rotation(25)}),
    "fine": lambda values: (values, {"transform": UTM["transform"] @ Affine.scale(0.37)}),
    "in degrees": lambda values: (values, {"crs": "EPSG:4326", "transform": Affine(3e-6, 0, 5, 0, -2e-6, 50)}),
}


def write_sheets(folder, values, windows=WINDOWS, **profile):
    folder.mkdir(exist_ok=True)
    profile = UTM | profile
    for name, (left, top, right, bottom) in windows.items():
        placed = profile | {"transform": profile["transform"] @ Affine.translation(left, top)}
        write_raster(folder / f"{name} & co.tif", values[:, top:bottom, left:right], **placed)
    return folder


def quarters(overlap):
    """Of `TOWN`."""
    spans = (0, 300 + overlap // 2), (300 - overlap // 2, 600)
    return {
        row + column: (left, top, right, bottom)
        for row, (top, bottom) in zip("ns", spans, strict=True)
        for column, (left, right) in zip("we", spans, strict=True)
    }


def mosaics(folder):
    return mosaic.join_sheets(find_rasters(folder))


def groups(folder):
    return [joined.names for joined in mosaics(folder)]


def in_order(layer):
    return layer.sort_values("length_m")


@pytest.mark.parametrize("form", FORMS)
def test_sheets_give_the_objects_of_the_whole(tmp_path, form):
    values, profile = FORMS[form](planted(300, 400, BOXES))
    whole = write_raster(tmp_path / "whole.tif", values, **UTM | profile)
    sheets = write_sheets(tmp_path / "sheets", values, **profile)
    expected, found = (in_order(rsdet.detect(path, model=BlobDetector((0.15, 0.4)))) for path in (whole, sheets))
    assert found.crs == expected.crs and [name[:2] for name in found.scene] == ["se", "sw", "nw", "ne"]
    a, b = (layer.to_crs(32631).geometry.to_numpy() for layer in (found, expected))
    assert all(ours.hausdorff_distance(theirs) < 0.15 for ours, theirs in zip(a, b, strict=True))


def test_a_missing_sheet_and_a_mask_are_gaps(tmp_path):
    values = planted(300, 400, BOXES)
    sheets = write_sheets(tmp_path / "sheets", values, {name: WINDOWS[name] for name in ("ne", "nw", "sw")})
    for path in sheets.iterdir():
        with rasterio.open(path, "r+") as raster:
            raster.write_mask(np.tile(np.arange(200) >= 40, (150, 1)) | (path.name[1] == "e"))
    rsdet.detect(sheets, model=(detector := BlobDetector()), preview=tmp_path / "look.png")
    values[:, :, :40] = values[:, 150:, 200:] = 0
    assert len(detector.tiles) == 1 and np.array_equal(detector.tiles[0], values.transpose(1, 2, 0))
    assert (tmp_path / "look.png").exists()


def test_two_dates_of_the_same_sheets_stay_apart(tmp_path):
    for year, boxes in (("2023", BOXES), ("2024", BOXES[:3])):
        write_sheets(tmp_path / year, planted(300, 400, boxes))
    found = rsdet.detect(tmp_path, model=BlobDetector())
    assert found.scene.str[:4].value_counts().to_dict() == {"2023": 4, "2024": 3}


@pytest.mark.parametrize(
    ("shift", "profile", "joined"),
    [
        (0, {}, True),
        (-2, {}, True),
        (-30, {}, True),
        (-0.3, {}, True),
        (0, {"nodata": 7}, True),
        (1, {}, False),
        (0, {"crs": "EPSG:32632"}, False),
    ],
)
def test_sheets_that_meet_are_joined(tmp_path, shift, profile, joined):
    beside = UTM | {"transform": UTM["transform"] @ Affine.translation(100 + shift, 20)} | profile
    for name, placing in (("a", UTM), ("b", beside)):
        write_raster(tmp_path / f"{name}.tif", planted(100, 100, []), **placing)
    assert groups(tmp_path) == ([["a.tif", "b.tif"]] if joined else [["a.tif"], ["b.tif"]])


@pytest.mark.parametrize("overlap", [0, 30, 250])
@pytest.mark.parametrize("form", ["plain", "16-bit with nodata", "floats", "alpha"])
def test_overlapping_sheets_are_the_whole_pixel_for_pixel(tmp_path, overlap, form):
    values, profile = FORMS[form](TOWN)
    (joined,) = mosaics(write_sheets(tmp_path / "sheets", values, quarters(overlap), **profile))
    assert_close(picture(joined.source), picture(write_raster(tmp_path / "whole.tif", values, **profile)), 0)
    assert joined.sheet_at(np.array([[299.0, 299], [599, 599]])).tolist() == [
        "ne & co.tif" if overlap else "nw & co.tif",
        "se & co.tif",
    ]


@pytest.mark.parametrize("gsd", [0.125, 0.18, 0.3])
@pytest.mark.parametrize("form", ["plain", "16-bit with nodata"])
def test_resampled_sheets_have_no_seam(tmp_path, gsd, form):
    values, profile = FORMS[form](TOWN)
    (joined,) = mosaics(write_sheets(tmp_path / "sheets", values, quarters(0), **profile))
    shown = []
    for source in (joined.source, write_raster(tmp_path / "whole.tif", values, **UTM | profile)):
        with Scene(str(source)) as scene:
            view = SceneView(scene, gsd_m=gsd)
            shown.append(view.read(11, 7, view.width - 11, view.height - 20))
    assert_close(*shown, 0)


def test_compressed_sheets_of_unequal_exposure_are_joined(tmp_path):
    for gain, (name, window) in zip((1, 0.9, 0.8, 0.95), quarters(100).items(), strict=True):
        write_sheets(tmp_path, (TOWN * gain).astype(np.uint8), {name: window}, compress="jpeg", photometric="ycbcr")
    assert [len(group) for group in groups(tmp_path)] == [4]


@pytest.mark.parametrize(("collar", "profile"), [(0, {}), (255, {}), (255, {"nodata": 255})])
def test_a_collar_does_not_hide_the_sheet_beneath(tmp_path, collar, profile):
    west, east = TOWN.copy(), TOWN.copy()
    west[..., 330:], east[..., :270] = collar, collar
    write_sheets(tmp_path, west, {"w": (0, 0, 400, 600)}, **profile)
    (joined,) = mosaics(write_sheets(tmp_path, east, {"e": (200, 0, 600, 600)}, **profile))
    assert_close(picture(joined.source), TOWN, 0)


@pytest.mark.parametrize("overlap", [0, 100])
def test_dates_in_one_folder_stay_apart_though_one_car_is_all_that_moved(tmp_path, overlap):
    later = TOWN.copy()
    later[:, 100:110, 100:122] = 255 * (TOWN[:, 100:110, 100:122].mean() < 128)
    for month, values in (("may", TOWN), ("june", later)):
        write_sheets(tmp_path, values, {f"{name} {month}": window for name, window in quarters(overlap).items()})
    assert [{name.split()[1] for name in group} for group in groups(tmp_path)] == [{"june"}, {"may"}]


def test_stated_dates_stay_apart(tmp_path):
    windows = {"w_2024-05-01": (0, 0, 300, 600), "e_20240609": (300, 0, 600, 600)}
    dates = []
    for sheet in mosaics(write_sheets(tmp_path, TOWN, windows)):
        with sheet.open() as scene:
            dates.append(str(scene.date))
    assert dates == ["2024-06-09", "2024-05-01"]


def test_a_stray_clip_joins_the_sheets_or_stays_apart_but_does_not_part_them(tmp_path):
    write_sheets(tmp_path, TOWN, quarters(0) | {"clip": (200, 250, 380, 400)})
    write_sheets(tmp_path, town(600, 600, 1), {"another": (100, 100, 300, 300)})
    assert [[name[:2] for name in group] for group in groups(tmp_path)] == [["an"], ["ne", "nw", "se", "sw", "cl"]]


@pytest.mark.parametrize("seed", [0, 1], ids=["same picture", "another date"])
def test_a_coarser_copy_in_another_crs_is_left_out_with_a_word(tmp_path, caplog, seed):
    caplog.set_level("INFO", "rsdet")
    source = write_raster(tmp_path / ".source.tif", town(600, 600, seed).astype(np.uint16) * 9, **UTM)
    write_raster(tmp_path / "port.tif", TOWN, **UTM)
    with rasterio.open(source) as raster, WarpedVRT(raster, crs=3857, resampling=Resampling.bilinear) as warped:
        grid = warped.transform @ Affine.scale(warped.width / 300, warped.height / 300)
        values = warped.read(out_shape=(3, 300, 300), resampling=Resampling.average)
    write_raster(tmp_path / "for the web.tif", values, crs="EPSG:3857", transform=grid)
    assert groups(tmp_path) == [["for the web.tif"]] * seed + [["port.tif"]]
    assert ("Left out for the web.tif" in caplog.text) == (not seed)


def write_warped(path, source, crs, coarser):
    with rasterio.open(source) as raster, WarpedVRT(raster, crs=crs) as exact:
        grid = exact.transform @ Affine.scale(coarser)
        size = {"width": round(exact.width / coarser), "height": round(exact.height / coarser)}
        with WarpedVRT(raster, crs=crs, transform=grid, resampling=Resampling.bilinear, **size) as warped:
            rasterio.shutil.copy(warped, path, driver="GTiff")


@pytest.mark.parametrize(
    ("crs", "coarser", "overlap", "form"),
    [
        (32632, 1, 120, "plain"),
        (32631, 2, 120, "alpha"),
        (32631, 2, 0, "floats"),
        (4326, 1.3, 30, "16-bit with nodata"),
    ],
)
def test_sheets_on_different_grids_give_each_object_once(tmp_path, monkeypatch, crs, coarser, overlap, form):
    values, profile = FORMS[form](planted(300, 400, BOXES))
    write_sheets(tmp_path / "sheets", values, {"w": (0, 0, 200 + overlap // 2, 300)}, **profile)
    write_sheets(tmp_path, values, {"e": (200 - overlap // 2, 0, 400, 300)}, **profile)
    write_warped(tmp_path / "sheets/e.tif", tmp_path / "e & co.tif", crs, coarser)
    monkeypatch.chdir(tmp_path)
    found = in_order(rsdet.detect("sheets", model=BlobDetector()))
    truth = geopandas.GeoSeries([polygon(*BOXES[index]) for index in (3, 1, 0, 2)])
    truth = truth.affine_transform(UTM["transform"].to_shapely())
    assert [name[0] for name in found.scene[:2]] == ["e", "w"] and len(found) == 4
    assert shapely.hausdorff_distance(found.to_crs(32631).geometry.to_numpy(), truth.to_numpy()).max() < 0.5
    (joined,) = mosaics("sheets")
    assert len(original_sources(joined.source)) == 2


@pytest.mark.parametrize(("seed", "name", "joined"), [(0, "e", True), (1, "e", False), (0, "e 2019", False)])
def test_sheets_on_different_grids_are_joined_only_if_they_are_one_picture(tmp_path, seed, name, joined):
    write_sheets(tmp_path / "sheets", TOWN, {"w 2023": (0, 0, 400, 600)})
    write_sheets(tmp_path, town(600, 600, seed), {"e": (200, 0, 600, 600)})
    write_warped(tmp_path / f"sheets/{name}.tif", tmp_path / "e & co.tif", 32632, 1.5)
    assert len(groups(tmp_path / "sheets")) == 2 - joined


def test_a_stack_of_dates_is_not_compared_pair_by_pair(tmp_path, monkeypatch):
    for seed in range(40):
        write_raster(tmp_path / f"{seed}.tif", town(64, 64, seed), **UTM)
    compared, original = [], Overlap.is_same_picture
    monkeypatch.setattr(Overlap, "is_same_picture", lambda overlap: compared.append(1) or original(overlap))
    assert len(groups(tmp_path)) == 40 and len(compared) <= 80


def test_a_mosaic_opens_in_another_process(tmp_path):
    (joined,) = mosaics(write_sheets(tmp_path, TOWN, quarters(20)))
    code = "import pickle, sys, rasterio; print(rasterio.open(pickle.load(sys.stdin.buffer)).read().sum())"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(joined.source), capture_output=True)
    assert int(done.stdout) == TOWN.sum()


def test_a_long_row_of_sheets_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(mosaic, "_LARGEST_SIDE_PX", 200)
    windows = {f"s{left:03}": (left, 0, left + 100, 300) for left in range(0, 400, 100)}
    sheets = write_sheets(tmp_path / "sheets", planted(300, 400, [(100, 50, 40, 12, 0), (300, 90, 50, 12, 0)]), windows)
    found = in_order(rsdet.detect(sheets, model=(detector := BlobDetector())))
    assert [tile.shape[1] for tile in detector.tiles] == [200, 200] and found.length_m.round().tolist() == [10, 13]
