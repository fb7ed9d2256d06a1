"""Thresholds, aliases, areas of interest, batches, and models that fail."""

import copy
import hashlib
from dataclasses import replace

import geopandas
import numpy as np
import pytest
import shapely
import torch
from helpers import UTM, BlobDetector, assert_one_sentence, detections, iou, planted, polygon, write_raster
from rasterio import Affine

import rsdet
from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import Model
from rsdet.checkpoints.store import load_model, model_path
from rsdet.detection import predictor as predictor_module
from rsdet.detection.predictor import Predictor
from rsdet.errors import ModelError, SettingsError
from rsdet.models.architectures import build_detector
from rsdet.outputs.layers import read_provenance

NOISE = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)


class Fixed:
    """A sure car, a doubtful car, a doubtful ship, and a truck that might be a car."""

    classes, gsd_range_m, fingerprint = ("car", "ship", "truck"), None, "fixed"

    def __init__(self, **stated):
        self.info = ModelInfo("custom", self.classes, **stated)

    def __call__(self, pixels, min_score):
        cars = [[20, 20, 16, 8, 0, 0.9, 0], [60, 20, 16, 8, 0, 0.4, 0]]
        others = [[100, 60, 80, 20, 0, 0.35, 1], [40, 100, 40, 10, 0, 0.8, 2], [40, 100, 40, 10, 0, 0.5, 0]]
        return detections([row for row in cars + others if row[5] > min_score])


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", planted(160, 160, []), **UTM)


def found(layer):
    return [f"{name} {score:g}" for name, score in zip(layer["class"], layer.score, strict=True)]


@pytest.mark.parametrize(
    ("min_score", "expected"),
    [
        (None, ["car 0.9", "truck 0.8", "ship 0.35"]),
        (0.38, ["car 0.9", "truck 0.8", "car 0.4"]),
        ({"CAR": 0.1}, ["car 0.9", "truck 0.8", "car 0.4", "ship 0.35"]),
        (" 0.85, ship = 0.3,", ["car 0.9", "ship 0.35"]),
        (0.2, ["car 0.9", "truck 0.8", "car 0.5", "car 0.4", "ship 0.35"]),
    ],
)
def test_each_class_has_its_threshold(scene, min_score, expected):
    model = Fixed(min_score=0.45, class_min_scores={"ship": 0.2})
    assert found(rsdet.detect(scene, model=model, min_score=min_score)) == expected


@pytest.mark.parametrize("min_score", ["0,5", "car", "car=2", "car=0.1,Car=0.2", "nan", -1, "whale=0.5"])
def test_a_wrong_threshold_is_refused(scene, min_score):
    with pytest.raises(SettingsError, match=r"--min-score|whale"):
        rsdet.detect(scene, model=Fixed(), min_score=min_score)


def test_aliases_rename_and_join_classes(scene):
    joined = rsdet.detect(scene, model=Fixed(), aliases="car=vehicle,truck=vehicle", classes="vehicle", min_score=0.1)
    assert found(joined) == ["vehicle 0.9", "vehicle 0.8", "vehicle 0.4"]
    assert found(rsdet.detect(scene, model=Fixed(), aliases={"boat": "ship"}, classes=["boat"])) == ["ship 0.35"]
    with pytest.raises(SettingsError, match="neither"):
        rsdet.detect(scene, model=Fixed(), aliases="whale=fish")


def test_impossible_lengths_are_dropped_where_the_pixel_size_is_known(scene, tmp_path):
    model, picture = Fixed(class_lengths_m={"truck": (12, 25)}), write_raster(tmp_path / "a.tif", planted(160, 160, []))
    assert found(rsdet.detect(scene, model=model))[:2] == ["car 0.9", "car 0.5"]
    assert "truck 0.8" in found(rsdet.detect(picture, model=model))
    told = rsdet.detect(picture, model=model, pixel_size=0.5)
    assert told[told["class"] == "truck"].length_m.tolist() == [20]
    assert "truck 0.8" not in found(rsdet.detect(picture, model=model, pixel_size=1))


@pytest.mark.parametrize("seed", range(8))
def test_a_small_area_on_a_long_object_gives_all_of_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(520, 680, 2)
    long, small = (x, y, rng.uniform(500, 1000), 16, rng.uniform(0, 3)), (40, 40, 20, 8, 0)
    scene, detector = write_raster(tmp_path / "a.tif", planted(1200, 1200, [long, small]), **UTM), BlobDetector()
    to_map = UTM["transform"].to_shapely()
    area = shapely.affinity.affine_transform(shapely.box(x - 20, y - 20, x + 20, y + 20), to_map)
    geopandas.GeoSeries([area], crs=UTM["crs"]).to_file(tmp_path / "aoi.gpkg")
    layer = rsdet.detect(scene, model=detector, aoi=tmp_path / "aoi.gpkg", tile=160, overlap=50)
    assert len(layer) == 1 and iou(layer.geometry[0], shapely.affinity.affine_transform(polygon(*long), to_map)) > 0.85
    assert not layer.at_edge[0] and len(detector.tiles) < 50  # of 121


def sheet(path, column, boxes=((60, 60, 40, 12, 0.3),)):
    grid = UTM["transform"] @ Affine.translation(256 * column, 0)
    return write_raster(path, planted(256, 256, boxes), crs=UTM["crs"], transform=grid)


def test_a_batch_carries_on_past_broken_scenes_and_sheets(tmp_path):
    for column in (0, 1, 2, 3, 10, 20):
        sheet(tmp_path / f"{column}.tif", column)
    for name in ("1.tif", "10.tif"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100_000])
    (tmp_path / "text.tif").write_text("no picture")
    with pytest.raises(rsdet.RsdetError, match=r"\.tif cannot be read"):
        rsdet.detect(tmp_path, model=BlobDetector())
    layer = rsdet.detect(tmp_path, tmp_path / "out.gpkg", model=BlobDetector(), keep_going=True)
    seen = [entry.name for entry in read_provenance(tmp_path / "out.gpkg").scenes]
    assert sorted(layer.scene) == sorted(seen) == ["0.tif", "2.tif", "20.tif", "3.tif"]
    assert sorted(layer.attrs["failures"]) == ["1.tif", "10.tif", "text.tif"]


def test_the_command_lists_counts_and_failures_by_scene(cli, tmp_path, monkeypatch):
    detect = rsdet.detect
    monkeypatch.setattr(rsdet, "detect", lambda *given, **flags: detect(*given, **flags | {"model": BlobDetector()}))
    scenes = [sheet(tmp_path / "full.tif", 0), sheet(tmp_path / "empty.tif", 5, []), tmp_path / "missing.tif"]
    code, out, err = cli("detect", *scenes, "--out", tmp_path / "a.gpkg", "--keep-going")
    rows = [line.split() for line in out.splitlines()]
    assert ["full.tif", "1", "target", "1"] in rows and ["empty.tif", "0"] in rows
    assert code == 1 and "Failed: missing.tif" in err and len(geopandas.read_file(tmp_path / "a.gpkg", layer="a")) == 1
    assert_one_sentence(cli("detect", scenes[2], "--out", tmp_path / "b.gpkg", "--keep-going"), "missing.tif")


def test_the_result_names_its_model_file_and_its_settings(scene, tmp_path):
    rsdet.detect(scene, tmp_path / "a.gpkg", min_score="0.6", flip=True, precision="fp32")
    provenance = read_provenance(tmp_path / "a.gpkg")
    assert provenance.models[0].sha256 == hashlib.sha256(model_path(None).read_bytes()).hexdigest()
    assert [provenance.settings[name] for name in ("min_score", "flip", "precision")] == [0.6, True, ["fp32"]]


def test_an_overflow_is_run_again_in_fp32_or_refused(monkeypatch, caplog):
    model = load_model()
    loud = replace(model, info=replace(model.info, std=(1e-4,) * 3))  # its input is beyond fp16
    with pytest.raises(ModelError, match="not finite in fp16; use --precision fp32"):
        Predictor(loud, "cpu", "fp16")(NOISE, 0.3)
    expected = Predictor(loud, "cpu", "fp32")(NOISE, 0.3)
    monkeypatch.setattr(predictor_module, "choose_precision", lambda *_: "fp16")
    assert torch.equal(Predictor(loud, "cpu")(NOISE, 0.3).rows(), expected.rows()) and "overflows" in caplog.text


@pytest.mark.parametrize("architecture", ["strip-rcnn-n", "rtmdet-r-tiny"])
def test_a_nan_anywhere_in_a_network_is_no_empty_tile(architecture):
    detector, info = build_detector(architecture, 1).eval(), ModelInfo(architecture, ("ship",))
    for part, _ in list(detector.named_children())[:3]:
        broken = copy.deepcopy(detector)
        next(getattr(broken, part).parameters()).data[0] = torch.nan
        with pytest.raises(ModelError, match="not finite"):
            Predictor(Model(part, broken, info), "cpu", "fp32")(NOISE, 0.3)


def test_a_custom_detectors_nan_is_refused(scene):
    class Broken(BlobDetector):
        def __call__(self, pixels, min_score):
            return detections([[20, 20, 16, 8, 0, np.nan, 0]])

    with pytest.raises(ModelError, match="not finite"):
        rsdet.detect(scene, model=Broken())


def test_making_a_predictor_leaves_the_process_alone(monkeypatch):
    model = load_model()
    monkeypatch.setattr("ctypes.CDLL", None)
    monkeypatch.setattr("torch.set_num_threads", None)
    assert Predictor(model).classes == model.info.classes


def test_an_array_with_its_transform_gives_the_objects_of_its_file(tmp_path):
    values = planted(160, 200, [(60, 60, 40, 12, 0.3), (150, 100, 40, 12, 1)])
    expected = rsdet.detect(write_raster(tmp_path / "a.tif", values, **UTM), model=BlobDetector())
    area = expected.iloc[:1].buffer(1)
    assert rsdet.detect(values, model=BlobDetector(), **UTM).geometry.equals(expected.geometry)
    assert len(rsdet.detect(values.transpose(1, 2, 0), model=BlobDetector(), aoi=area, **UTM)) == 1


@pytest.mark.parametrize(("crop_px", "tiles"), [(320, [(200, 1504)] * 2), (None, [(200, 896)] * 4)])
def test_a_model_that_learnt_from_crops_gets_large_tiles(tmp_path, crop_px, tiles):
    detector = BlobDetector()
    detector.info = ModelInfo("custom", detector.classes, crop_px=crop_px)
    rsdet.detect(write_raster(tmp_path / "a.tif", planted(200, 2880, [])), model=detector)
    assert [tile.shape[:2] for tile in detector.tiles] == tiles


def test_each_scene_has_a_preview_with_a_plain_name(tmp_path):
    for column, year in ((0, "2023"), (5, "2024")):
        (tmp_path / year).mkdir()
        sheet(tmp_path / year / "port.tif", column)
    rsdet.detect(tmp_path, model=BlobDetector(), preview=tmp_path / "both.png")
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["both-2023-port.tif.png", "both-2024-port.tif.png"]


def test_a_box_without_an_area_is_no_object(tmp_path):
    class WithALine(BlobDetector):
        def __call__(self, pixels, min_score):
            return detections([[30, 30, 20, 0, 0.5, 0.9, 0], [70, 70, 20, 8, 0.5, 0.8, 0]])

    found = rsdet.detect(write_raster(tmp_path / "a.tif", planted(100, 100, []), **UTM), model=WithALine())
    assert found.width_m.tolist() == pytest.approx([2], abs=0.01)
