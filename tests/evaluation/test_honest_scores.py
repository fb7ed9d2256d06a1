"""`eval` runs as `detect` does, and compares only what the labels can tell."""

import base64
import json
import re
from dataclasses import replace

import cv2
import geopandas
import numpy as np
import pytest
import shapely
from helpers import (
    UTM,
    BlobDetector,
    assert_one_sentence,
    planted,
    polygon,
    quad,
    scattered,
    write_dota,
    write_raster,
)
from rasterio import Affine
from test_eval import write_task1

import rsdet
from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.store import load_model, model_path
from rsdet.detection.predictor import Predictor
from rsdet.errors import LabelError, OutputError


def write_layer(path, boxes, name="target", **fields):
    shapes = [shapely.affinity.affine_transform(polygon(*box), UTM["transform"].to_shapely()) for box in boxes]
    geopandas.GeoDataFrame({"class": name, **fields, "geometry": shapes}, crs=UTM["crs"]).to_file(path)
    return path


@pytest.mark.parametrize(
    ("stated", "options", "shape"),
    [
        ("0.5", {}, (600, 800)),
        ("null", {}, (300, 400)),
        ("0.0000013", {}, (300, 400)),
        ("4", {}, (300, 400)),
        ("0.5", {"pixel_size": 0.05}, (150, 200)),
    ],
)
def test_dotas_stated_resolution_is_used(tmp_path, stated, options, shape):
    data, detector = write_dota(tmp_path / "val", {"a": scattered(0, "target")}), BlobDetector((0.1, 0.25))
    (labels := data / "labelTxt/a.txt").write_text(f"imagesource:GoogleEarth\ngsd:{stated}\n{labels.read_text()}")
    assert rsdet.eval(data, model=detector, **options)["map"] == pytest.approx(1)
    assert detector.tiles[0].shape[:2] == shape


def test_a_protocols_resizing_and_the_precision_reach_every_kind_of_model(tmp_path, monkeypatch):
    data, detector = write_dota(tmp_path / "test", {"a": []}), BlobDetector()
    detector.classes = ("ship",)
    (data / "labelTxt/a.txt").unlink()
    box = "<xmin>0</xmin><xmax>40</xmax><ymin>0</ymin><ymax>9</ymax>"
    (data / "a.xml").write_text(f"<annotation><object><name>ship</name>{box}</object></annotation>")
    rsdet.eval(data, dataset="dior-r", model=detector)
    assert detector.tiles[0].shape[:2] == (600, 800)
    ran = []
    monkeypatch.setattr(
        Predictor,
        "_predict",
        lambda self, batch, _: ran.append((batch.shape, self.precision)) or [detector(batch[0], 0)],
    )
    rsdet.eval(data, dataset="dior-r", model=Predictor(load_model(), precision="bf16"), precision="fp32")
    assert ran == [((1, 600, 800, 3), "fp32")]


@pytest.fixture
def half_labelled(tmp_path):
    boxes = [(x, y, 40, 12, x + y) for x in range(40, 800, 80) for y in range(40, 400, 80)]
    return write_raster(tmp_path / "a.tif", planted(400, 800, boxes), **UTM), boxes


def test_a_half_labelled_raster_is_scored_and_calibrated_on_its_labelled_half(cli, half_labelled, tmp_path):
    scene, boxes = half_labelled
    labels = write_layer(tmp_path / "labels.gpkg", boxes[25:])
    rsdet.detect(scene, saved := tmp_path / "found.gpkg", model=BlobDetector())
    out = cli("eval", scene, "--labels", labels, "--detections", saved)[1]
    assert "mAP50: 100.0" in out and "Labelled only in part: a." in out
    assert rsdet.calibrate(scene, labels=labels, model=BlobDetector()).ious[-1] > 0.9
    whole = write_layer(tmp_path / "aoi.gpkg", [(400, 200, 800, 400, 0)])
    assert rsdet.eval(scene, labels=labels, aoi=whole, detections=saved)["classes"]["target"]["count_error"] == 1


@pytest.mark.parametrize(("alarms", "score"), [(25, 0.6), (3, 0.95)])
def test_weak_or_few_false_alarms_far_from_the_labels_still_count(half_labelled, tmp_path, alarms, score):
    scene, boxes = half_labelled
    labels = write_layer(tmp_path / "labels.gpkg", boxes[25:])
    saved = write_layer(tmp_path / "found.gpkg", boxes[:alarms] + boxes[25:], score=[score] * alarms + [0.9] * 25)
    summary = rsdet.eval(scene, labels=labels, detections=saved)
    assert summary["classes"]["target"]["count"] == 25 + alarms and not summary["partly_labelled"]


def test_upright_labels_meet_enclosing_boxes_and_round_objects_have_no_angle(cli, tmp_path):
    ships, tank = [(x, 60, 70, 10, 0.7) for x in range(50, 1000, 80)], (100, 200, 40, 40)
    bounds = [(0, polygon(*box).bounds) for box in ships] + [(1, polygon(*tank, 0).bounds)]
    planes = [(x, 200, 50, 50, np.pi / 4) for x in range(200, 900, 80)]
    bounds += [(2, (x - 25, 175, x + 25, 225)) for x, *_ in planes]  # tight around a cross, which has no corners
    lines = [
        f"{kind} {(a + c) / 2e3} {(b + d) / 6e2} {(c - a) / 1e3} {(d - b) / 3e2}\n" for kind, (a, b, c, d) in bounds
    ]
    for folder in ("images", "labels"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    write_raster(tmp_path / "data/images/a.png", planted(300, 1000, []), "PNG")
    (tmp_path / "data/labels/a.txt").write_text("".join(lines))
    (tmp_path / "data/data.yaml").write_text("names: [ship, storage tank, plane]")
    rows = [("ship", "a", 0.9, quad(*box)) for box in ships] + [("storage-tank", "a", 0.9, quad(*tank, np.pi / 4))]
    saved = write_task1(tmp_path / "found", rows + [("plane", "a", 0.9, quad(*box)) for box in planes])
    out = cli("eval", tmp_path / "data", "--detections", saved, "--json", tmp_path / "a.json")[1]
    assert "enclosing boxes" in out and json.loads((tmp_path / "a.json").read_text())["map50_95"] == pytest.approx(1)


def test_count_and_length_errors_are_those_of_the_boxes_that_detect_reports(tmp_path):
    class Stretching(BlobDetector):
        info = ModelInfo("custom", ("target",), class_min_scores={"target": 0.5})

        def __call__(self, pixels, min_score):
            objects = super().__call__(pixels, min_score)
            objects.boxes[:, 2] *= 1.1
            objects.scores[:3] = 0.4
            return objects

    data = write_dota(tmp_path / "val", {"a": scattered(0, "boat")})
    row = rsdet.eval(data, model=Stretching(), aliases="boat=target")["classes"]["target"]
    assert row["count"] == len(rsdet.detect(data / "images", model=Stretching())) == 12 and row["detections"] == 15
    assert (row["count_error"], row["length_error"], row["length_bias"]) == pytest.approx((-0.2, 0.1, 0.1), abs=0.01)
    assert rsdet.eval(data, model=Stretching(), aliases="target=boat", min_score="boat=0.3")["map"] == pytest.approx(1)


def test_a_scene_with_a_percent_sign_scores_its_own_submission(tmp_path):
    data = write_dota(tmp_path / "val", {"my%20scene": scattered(0, "target"), "my scene": scattered(1, "target")})
    rsdet.eval(data, model=BlobDetector(), submission=tmp_path / "s.zip")
    assert rsdet.eval(data, detections=tmp_path / "s.zip")["map"] == pytest.approx(1)
    rsdet.detect(data / "images", tmp_path / "a.gpkg", model=BlobDetector())
    assert rsdet.eval(data, detections=tmp_path / "a.gpkg")["map"] == pytest.approx(1)


def test_no_output_replaces_a_label_an_image_a_model_or_a_calibration(cli, tmp_path):
    data = write_dota(tmp_path / "data/val", {"a": scattered(0, "target"), "b": scattered(1, "target")})
    other_split = write_dota(tmp_path / "data/train", {"c": scattered(2)}) / "images/c.png"
    model, calibration = model_path(None).copy(tmp_path / "model.safetensors"), tmp_path / "c.json"
    Calibration((0.5,), (0.5,)).save(calibration)
    given = ["--model", model, "--calibration", calibration]
    for target in (data / "labelTxt/a.txt", data / "images/a.png", other_split, model, calibration):
        before = target.read_bytes()
        for flag in ("--json", "--report", "--submission", "--errors"):
            assert_one_sentence(cli("eval", data.parent, *given, flag, target), target.name, "input")
        assert target.read_bytes() == before
    with pytest.raises(OutputError, match="input"):
        rsdet.calibrate(data, model, model=model)
    with pytest.raises(OutputError, match="input"):
        rsdet.detect(data / "images", calibration, model=model, calibration=calibration)
    names = {"json": "a.json", "report": "a.html", "errors": "a.gpkg", "submission": "a.zip"}
    for _ in range(2):  # what the commands themselves wrote into the dataset may be written again
        rsdet.eval(data.parent, model=BlobDetector(), **{flag: data.parent / name for flag, name in names.items()})
        rsdet.calibrate(data.parent, data.parent / "b.json", model=BlobDetector())


def test_sheets_are_scored_as_the_mosaic_that_detect_reads(tmp_path):
    boxes = [(60, 60, 40, 12, 0.3), (200, 100, 60, 14, 0), (330, 150, 40, 12, 1)]  # the second is on the seam
    values, labels = planted(200, 400, boxes), write_layer(tmp_path / "labels.gpkg", boxes)
    (sheets := tmp_path / "sheets").mkdir()
    for name, left in (("west", 0), ("east", 200)):
        grid = UTM["transform"] @ Affine.translation(left, 0)
        write_raster(sheets / f"{name}.tif", values[..., left : left + 200], crs=UTM["crs"], transform=grid)
    rsdet.detect(sheets, saved := tmp_path / "found.gpkg", model=BlobDetector())
    rsdet.eval(sheets, labels=labels, model=BlobDetector(), submission=(own := tmp_path / "own.zip"))
    (by_sheet := tmp_path / "by sheet").mkdir()
    lines = [("west", quad(*boxes[0])), ("west", quad(*boxes[1])), ("east", quad(*boxes[2]) - (200, 0))]
    (by_sheet / "Task1_target.txt").write_text(
        "".join(f"{name} 0.9 {' '.join(map(str, corners.ravel()))}\n" for name, corners in lines)
    )
    for source in (*({"detections": path} for path in (saved, own, by_sheet)), {"model": BlobDetector()}):
        row = rsdet.eval(sheets, labels=labels, **source)["classes"]["target"]
        assert (row["objects"], row["count"], row["ap75"]) == (3, 3, pytest.approx(1))

    coarser = UTM["transform"] @ Affine.translation(200, 0) @ Affine.scale(2)
    write_raster(sheets / "east.tif", values[:, ::2, 200::2], crs=UTM["crs"], transform=coarser)
    assert rsdet.eval(sheets, labels=labels, model=BlobDetector())["map"] == pytest.approx(1)
    with pytest.raises(LabelError, match="different grids"):
        rsdet.eval(sheets, labels=labels, detections=by_sheet)


def test_the_reports_pictures_show_the_models_own_bands(tmp_path):
    values = np.concatenate([planted(200, 200, []), planted(200, 200, [(100, 100, 60, 30, 0)])])
    scene = write_raster(tmp_path / "a.tif", values, photometric="minisblack", **UTM)
    labels = write_layer(tmp_path / "labels.gpkg", [(100, 100, 60, 30, 0)], "ship")
    bundled = load_model()
    model = Predictor(replace(bundled, info=bundled.info.with_bands((4, 5, 6))))
    rsdet.eval(scene, labels=labels, model=model, min_score=1, report=tmp_path / "report.html")
    jpeg = base64.b64decode(re.search(r"jpeg;base64,([^\"]+)", (tmp_path / "report.html").read_text())[1])
    miss = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert miss[88, 88] > 200 and miss[5, 5] < 60
