import cv2
import numpy as np
import pytest
import rasterio
import rasterio.warp
import shapely
from helpers import UTM, BlobDetector, assert_one_sentence, planted, write_raster
from PIL import Image
from rasterio import Affine

import rsdet
from rsdet.errors import OutputError
from rsdet.outputs.colours import CHANGE_COLOURS

# Rows of cars 3 m apart, so that a shift of 3 m lays each on its neighbour.
CARS = [(40 + 12 * column, 60 + 70 * row, 18, 7, np.pi / 2) for row in range(4) for column in range(25)]
LEFT, ARRIVED = CARS[5::17], CARS[11::23]


def picture(cars, seed, ground_seed=0):
    ground = cv2.GaussianBlur(np.random.default_rng(ground_seed).normal(0, 60, (340, 400)), (0, 0), 2)
    values = planted(340, 400, cars, 60) + ground + np.random.default_rng(seed).normal(0, 3, (3, 340, 400))
    return values.clip(1, 255).astype(np.uint8)


def without(cars, absent):
    return [car for car in cars if car not in absent]


def dates(folder, shift_m=(3, 0), names=("may.tif", "june.tif")):
    before = write_raster(folder / names[0], picture(without(CARS, ARRIVED), 1), **UTM)
    transform = Affine.translation(*shift_m) @ UTM["transform"]
    values = (picture(without(CARS, LEFT), 2) * 0.9 + 5).astype(np.uint8)
    return before, write_raster(folder / names[1], values, crs=UTM["crs"], transform=transform)


def assert_changes(layer, shift_m=(3, 0), transform=UTM["transform"]):
    for name, cars, shift in (("left", LEFT, (0, 0)), ("arrived", ARRIVED, shift_m)):
        places = shapely.multipoints([np.add(transform @ car[:2], shift) for car in cars])
        boxes = layer.geometry[layer["change"] == name]
        assert len(boxes) == len(cars) and boxes.intersects(places).all()
    assert (layer["change"] == "stayed").sum() == len(layer) - len(LEFT + ARRIVED) == len(CARS) - len(LEFT + ARRIVED)


@pytest.mark.parametrize("shift_m", [(0, 0), (3, 0), (-7.3, 4.6)])
def test_a_misregistration_is_measured_and_corrected(tmp_path, shift_m):
    layer = rsdet.change(*dates(tmp_path, shift_m), model=BlobDetector())
    assert_changes(layer, shift_m)
    shift = rsdet.read_provenance(layer).settings["shift"]
    assert (shift["east"], shift["north"]) == pytest.approx(shift_m, abs=0.1)
    assert list(layer.columns[:6]) == ["class", "score", "length_m", "width_m", "azimuth", "scene"]


def test_the_dates_may_differ_in_crs_resolution_and_sheets(tmp_path):
    before, after = dates(tmp_path)
    with rasterio.open(after) as raster:
        values, transform = rasterio.warp.reproject(
            raster.read(), src_crs=raster.crs, src_transform=raster.transform, dst_crs="EPSG:3035", dst_resolution=0.35,
            resampling=rasterio.enums.Resampling.bilinear,
        )  # fmt: skip
    (folder := tmp_path / "june").mkdir()
    for left in (0, 160):
        placing = {"crs": "EPSG:3035", "transform": transform @ Affine.translation(left, 0), "nodata": 0}
        write_raster(folder / f"{left}.tif", values[..., left : left + 160], **placing)
    layer = rsdet.change(before, folder, model=BlobDetector())
    assert layer.crs == UTM["crs"]
    assert_changes(layer)


def test_plain_pictures_are_compared_in_pixels(tmp_path):
    before = write_raster(tmp_path / "a.png", picture(without(CARS, ARRIVED), 1), "PNG")
    after = write_raster(tmp_path / "b.png", np.roll(picture(without(CARS, LEFT), 2), 12, 2), "PNG")
    assert_changes(rsdet.change(before, after, model=BlobDetector()), (12, 0), Affine.scale(1, -1))


class Unsteady(BlobDetector):
    """Reads the blue band, and gives half of the objects of every second tile this score."""

    def __init__(self, score):
        super().__init__()
        self.score = score

    def __call__(self, pixels, min_score):
        boxes = super().__call__(pixels[..., [2, 2, 2]], min_score)
        if len(self.tiles) % 2 == 0:
            boxes.scores[::2] = self.score
        return boxes[boxes.scores >= min_score]


def test_an_object_that_the_model_misses_on_one_date_has_stayed(tmp_path):
    before, after = dates(tmp_path)
    verdicts = rsdet.change(before, after, model=Unsteady(0))["change"].value_counts()
    assert verdicts["left"] == len(LEFT) and verdicts["stayed"] == len(CARS) - len(LEFT + ARRIVED)


def test_a_weak_box_vouches_for_an_object_that_looks_different(tmp_path):
    before, _ = dates(tmp_path)
    values = picture(without(CARS, ARRIVED), 2)
    values[:2] = np.random.default_rng(0).integers(1, 255, values.shape[1:])  # the cars show in blue alone
    after = write_raster(tmp_path / "june.tif", values, **UTM)
    left = [(rsdet.change(before, after, model=Unsteady(score))["change"] == "left").sum() for score in (0.29, 0)]
    assert left[0] == 0 and left[1] > 20


def test_ground_that_one_date_lacks_is_unseen(tmp_path):
    before, _ = dates(tmp_path)
    values = picture(without(CARS, ARRIVED), 2)[:, :240]  # without the last row
    values[:, 100:160] = 0  # nor the second
    after = write_raster(tmp_path / "june.tif", values, nodata=0, **UTM)
    for pair in ((before, after), (after, before)):
        layer = rsdet.change(*pair, model=BlobDetector())
        rows = ((5_000_000 - layer.centroid.y) * 4 - 60) / 70
        assert layer["change"].tolist() == np.where(rows.round() % 2, "unseen", "stayed").tolist()
    counts = rsdet.count(layer)
    assert counts["count"].tolist() == [0, 0, (layer["change"] == "stayed").sum()]
    assert counts["covered"][0] == pytest.approx(180 / 340, abs=0.01)


def test_the_layer_the_preview_and_the_counts(tmp_path):
    for folder in ("may", "june"):
        (tmp_path / folder).mkdir()
    before, after = dates(tmp_path, names=("may/port.tif", "june/port.tif"))
    rsdet.change(before, after, out := tmp_path / "change.gpkg", model=BlobDetector(), preview=tmp_path / "a.png")
    assert [scene.name for scene in rsdet.read_provenance(out).scenes] == ["before/port.tif", "after/port.tif"]
    counts = rsdet.count(out).set_index("change")["count"].to_dict()
    assert counts == {"arrived": len(ARRIVED), "left": len(LEFT), "stayed": len(CARS) - len(LEFT + ARRIVED)}

    panels = np.array_split(np.array(Image.open(tmp_path / "a.png"))[:-60], 2, 1)
    for name, bright in (("left", [True, False]), ("arrived", [False, True])):
        outlines = [(panel == CHANGE_COLOURS[name]).all(2).astype(np.uint8) for panel in panels]
        centres = [cv2.connectedComponentsWithStats(outline)[3][1:].astype(int) for outline in outlines]
        assert [
            panel[y, x, 1].mean() > 140 for panel, (x, y) in zip(panels, map(np.transpose, centres), strict=True)
        ] == bright


def test_neither_date_is_overwritten(tmp_path):
    pair = [write_raster(tmp_path / f"{name}.png", planted(99, 99, []), "PNG") for name in "ab"]
    for date in pair:
        with pytest.raises(OutputError, match="one of the inputs"):
            rsdet.change(*pair, model=BlobDetector(), preview=date)


def test_empty_dates_give_an_empty_layer(tmp_path):
    scene = write_raster(tmp_path / "a.tif", planted(99, 99, []), **UTM)
    assert rsdet.change(scene, scene, tmp_path / "a.gpkg", model=BlobDetector(), preview=tmp_path / "a.jpg").empty


def test_dates_that_cannot_be_compared_get_one_sentence(cli, tmp_path):
    before, far = dates(tmp_path, shift_m=(500, 0))
    plain = write_raster(tmp_path / "plain.png", planted(99, 99, []), "PNG")
    assert_one_sentence(cli("change", before, far, "--out", tmp_path / "a.gpkg"), "june.tif", "no common ground")
    assert_one_sentence(cli("change", before, plain, "--out", tmp_path / "a.gpkg"), "plain.png", "CRS")
