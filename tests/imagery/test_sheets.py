"""A raster delivered as sheets gives the objects of the uncut one."""

import numpy as np
import pytest
import rasterio
from helpers import UTM, BlobDetector, planted, write_raster
from rasterio import Affine

import rsdet
from rsdet.imagery import mosaic

# Across an upright edge, a level one, a corner, and none.
BOXES = [(195, 60, 60, 14, 0.2), (90, 153, 50, 12, 1.4), (204, 146, 70, 16, 0.8), (330, 240, 40, 12, 2)]
WINDOWS = {"nw": (0, 0, 200, 150), "ne": (200, 0, 400, 150), "sw": (0, 150, 200, 300), "se": (200, 150, 400, 300)}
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
    folder.mkdir()
    profile = UTM | profile
    for name, (left, top, right, bottom) in windows.items():
        placed = profile | {"transform": profile["transform"] @ Affine.translation(left, top)}
        write_raster(folder / f"{name} & co.tif", values[:, top:bottom, left:right], **placed)
    return folder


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
    [(0, {}, True), (-2, {}, True), (-30, {}, False), (1, {}, False), (-0.5, {}, False), (0, {"nodata": 7}, False)],
)
def test_only_like_sheets_that_meet_are_joined(tmp_path, shift, profile, joined):
    beside = UTM | {"transform": UTM["transform"] @ Affine.translation(100 + shift, 20)} | profile
    sources = {
        name: str(write_raster(tmp_path / f"{name}.tif", planted(100, 100, []), **own))
        for name, own in (("a", UTM), ("b", beside))
    }
    groups = [each.names for each in mosaic.join_sheets(sources, None, None, tmp_path)]
    assert groups == ([["a", "b"]] if joined else [["a"], ["b"]])


def test_a_long_row_of_sheets_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(mosaic, "_LARGEST_SIDE_PX", 200)
    windows = {f"s{left:03}": (left, 0, left + 100, 300) for left in range(0, 400, 100)}
    sheets = write_sheets(tmp_path / "sheets", planted(300, 400, [(100, 50, 40, 12, 0), (300, 90, 50, 12, 0)]), windows)
    found = in_order(rsdet.detect(sheets, model=(detector := BlobDetector())))
    assert [tile.shape[1] for tile in detector.tiles] == [200, 200] and found.length_m.round().tolist() == [10, 13]
