"""Scales, flips, calibration and fusion."""

import json
import math
from dataclasses import replace

import geopandas
import numpy as np
import pytest
import shapely
from helpers import (
    EXAMPLES,
    UTM,
    BlobDetector,
    assert_one_sentence,
    detections,
    iou,
    planted,
    polygon,
    quad,
    scattered,
    write_dota,
    write_raster,
)

import rsdet
from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.model_file import save_model
from rsdet.checkpoints.store import load_model
from rsdet.detection.calibrations import Member, member_calibrations
from rsdet.detection.fusion import fuse_members, fuse_views
from rsdet.detection.pipeline import InferencePipeline
from rsdet.detection.settings import InferenceSettings
from rsdet.errors import LabelError, ModelError, SettingsError
from rsdet.imagery.view import SceneView
from rsdet.outputs.provenance import Provenance

BOXES = [(100, 80, 60, 20, 0.4), (700, 150, 90, 24, -1.0), (1050, 220, 300, 30, 0.1)]


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", planted(300, 1300, BOXES), **UTM)


def on_map(box):
    return shapely.affinity.affine_transform(polygon(*box), UTM["transform"].to_shapely())


@pytest.mark.parametrize(
    "options", [{"scales": (0.5, 1, 1.5)}, {"scales": (2,)}, {"flip": True}, {"scales": (1, 0.7), "flip": True}]
)
@pytest.mark.parametrize("merge", ["auto", "nms"])
def test_scales_and_flips_give_one_box_for_each_object(scene, options, merge):
    layer = rsdet.detect(scene, model=BlobDetector(), merge=merge, **options)
    assert len(layer) == 3 and layer.score.tolist() == pytest.approx([0.9] * 3)
    assert iou(layer.geometry.to_numpy()[:, None], np.array([on_map(box) for box in BOXES])).max(0).min() > 0.9


def test_a_box_that_one_view_alone_sees_ranks_below_one_that_all_see():
    shared, lone = [50, 50, 40, 10, 0, 0.8, 0], [150, 50, 40, 10, 0, 0.9, 0]
    views = [detections([shared, lone]), detections([shared]), detections([shared])]
    assert fuse_views(views, vote=True).scores.tolist() == pytest.approx([0.8, 0.6])
    assert fuse_views(views, vote=False).scores.tolist() == pytest.approx([0.9, 0.8])


def test_a_vote_keeps_neighbours_that_the_views_told_apart():
    wing_to_wing = detections([[50, 50, 40, 40, 0, 0.9, 0], [77, 50, 40, 40, 0, 0.8, 0]])
    assert fuse_views([wing_to_wing] * 2, vote=True).boxes[:, 0].tolist() == pytest.approx([50, 77])


def test_voting_is_right_across_the_angle_wrap_and_swapped_sides():
    near = math.pi / 2 - 0.02
    pool = detections([[0, 0, 60, 20, near, 0.9, 0], [0, 0, 60, 20, -near, 0.9, 0], [0, 0, 20, 60, 0, 0.9, 0]])
    kept, boxes = fuse_members(pool, vote=True)
    assert kept.tolist() == [0] and iou(polygon(*boxes[0].tolist()), polygon(0, 0, 60, 20, math.pi / 2)) > 0.997


def test_the_fit_is_the_isotonic_regression():
    rng = np.random.default_rng(0)
    scores = rng.random(60).round(1)
    ious = (scores + rng.normal(0, 0.5, 60)).clip(0, 1)
    points = np.unique(scores)
    # The max-min formula, which shares nothing with the pooling algorithm.
    expected = [
        max(
            min(ious[(scores >= low) & (scores <= high)].mean() for high in points[points >= at])
            for low in points[points <= at]
        )
        for at in points
    ]
    fitted = Calibration.fit(scores, ious, "", "")(points)
    assert fitted == pytest.approx(expected, abs=1.1e-3) and (np.diff(fitted) > 0).all()


def simulate(folder, seed):
    """Labels, and the results of a strong, modest detector and of a weak, overconfident one."""
    rng, truth, lines = np.random.default_rng(seed), {}, {"strong": [], "weak": []}
    for name in "abcd":
        truth[name] = [
            ((x, y, 50, 16, rng.uniform(-2, 2)), "ship") for x in range(50, 1000, 90) for y in range(50, 1000, 90)
        ]
        for member, recall, jitter, hits, alarms, alarm_scores in (
            ("strong", 0.85, 1, (0.3, 0.7), 30, (0.05, 0.35)),
            ("weak", 0.6, 3, (0.85, 1), 120, (0.75, 0.95)),
        ):
            found = [
                (np.add(box, [*rng.normal(0, jitter, 2), 0, 0, 0]), hits)
                for box, _ in truth[name]
                if rng.random() < recall
            ]
            found += [((*rng.uniform((1100, 0), (3000, 1000)), 50, 16, 0), alarm_scores) for _ in range(alarms)]
            lines[member] += [
                f"{name} {rng.uniform(*scores)} {' '.join(map(str, quad(*box).ravel()))}\n" for box, scores in found
            ]
    write_dota(folder / "labels", truth, images=False)
    for member, text in lines.items():
        (folder / member).mkdir()
        (folder / member / "Task1_ship.txt").write_text("".join(text))
    return folder


@pytest.mark.parametrize("merge", ["nms", "vote"])
def test_calibration_rescues_a_pool_from_a_weak_overconfident_member(cli, tmp_path, merge):
    fit, test = simulate(tmp_path / "fit", 0), simulate(tmp_path / "test", 1)
    members, flags = [test / "strong", test / "weak"], []
    for member in ("strong", "weak"):
        assert (
            cli("calibrate", fit / "labels", "--detections", fit / member, "--out", tmp_path / f"{member}.json")[0] == 0
        )
        flags += ["--calibration", tmp_path / f"{member}.json"]
    assert_one_sentence(cli("ensemble", *members, "--out", tmp_path / "raw.zip"), "no calibration")
    assert "WITHOUT" in cli("ensemble", *members, "--out", tmp_path / "raw.zip", "--uncalibrated")[2]
    assert cli("ensemble", *members, "--out", tmp_path / "fused.geojson", *flags, "--merge", merge)[0] == 0
    strong, weak, raw, fused = (
        rsdet.eval(test / "labels", detections=path, metric="voc12")["map"]
        for path in (*members, tmp_path / "raw.zip", tmp_path / "fused.geojson")
    )
    assert weak < raw < strong - 0.1 and fused > strong


def level(path, iou):
    Calibration((0.0, 1.0), (iou, iou)).save(path)
    return path


def test_several_models_read_each_tile_once_and_may_differ_in_classes(scene, tmp_path, monkeypatch):
    class Other(BlobDetector):
        classes = ("extra", "TARGET")

        def __call__(self, pixels, min_score):
            rows = super().__call__(pixels, min_score).rows()
            rows[:, 6] = rows[:, 2] > 80
            return detections(rows.tolist())

    reads, read = [], SceneView.read
    monkeypatch.setattr(SceneView, "read", lambda *given: reads.append(given) or read(*given))
    members = [BlobDetector((0.1, 0.5)), Other((0.2, 1))]
    layer = rsdet.detect(
        scene,
        min_score=0.2,
        model=members,
        calibration=[level(tmp_path / "a.json", 0.5), level(tmp_path / "b.json", 0.7)],
    )
    assert len(reads) == len(members[0].tiles) == len(members[1].tiles) == 2
    assert sorted(zip(layer["class"], layer.score.round(2), strict=True)) == [
        ("extra", 0.7),
        ("target", 0.5),
        ("target", 0.7),
        ("target", 0.7),
    ]


@pytest.mark.parametrize("merge", ["nms", "vote"])
def test_layers_in_different_crs_and_from_other_tools_are_fused(scene, tmp_path, merge):
    rsdet.detect(scene, tmp_path / "ours.gpkg", model=BlobDetector())
    shapes = [on_map(box) for box in (BOXES[0], (400, 200, 40, 20, 0))]
    theirs = geopandas.GeoDataFrame(
        {"Label": ["Target", "car"], "confidence": [0.99, 0.6]}, geometry=shapes, crs=UTM["crs"]
    )
    theirs.to_crs(4326).to_file(tmp_path / "theirs.geojson")
    calibrations = [level(tmp_path / "a.json", 0.8), level(tmp_path / "b.json", 0.4)]
    layer = rsdet.ensemble([tmp_path / "ours.gpkg", tmp_path / "theirs.geojson"], calibration=calibrations, merge=merge)
    assert layer.crs.to_epsg() == 32631 and set(layer.scene) == {"scene.tif"}
    assert layer["class"].tolist() == ["target"] * 3 + ["car"] and layer.score.round(2).tolist() == [0.8] * 3 + [0.4]
    assert iou(layer.geometry[3], shapes[1]) > 0.999 and layer.length_m[3] == pytest.approx(10, abs=0.01)


def test_results_on_the_map_and_in_pixels_are_not_mixed(scene, tmp_path):
    rsdet.detect(scene, tmp_path / "ours.gpkg", model=BlobDetector())
    with pytest.raises(LabelError, match="in pixels"):
        rsdet.ensemble([tmp_path / "ours.gpkg", simulate(tmp_path, 0) / "weak"], uncalibrated=True)


def test_a_model_file_can_carry_its_calibration(cli, tmp_path):
    scene, model, out = EXAMPLES / "harbour.tif", tmp_path / "calibrated.safetensors", tmp_path / "boxes.gpkg"
    assert cli("calibrate", scene, "--labels", EXAMPLES / "harbour.geojson", "--out", model)[0] == 0
    assert "detections in 1 scene" in rsdet.model_info(model)["calibrated_on"]
    bundled, plain = load_model(), tmp_path / "plain.safetensors"
    save_model(plain, bundled.detector, replace(bundled.info, calibration=None))
    assert_one_sentence(
        cli("detect", scene, "--out", out, "--model", model, "--model", plain), "plain.safetensors has no calibration"
    )
    assert rsdet.detect(scene, model=model).equals(rsdet.detect(scene))
    twice = rsdet.eval(scene, labels=EXAMPLES / "harbour.geojson", model=[model, model])
    assert "calibrated" in twice["protocol"]["detections"]
    assert twice["map"] == pytest.approx(rsdet.eval(scene, labels=EXAMPLES / "harbour.geojson")["map"], abs=0.02)


def test_calibration_format_1_opens_and_damage_is_refused(tmp_path):
    content = {"format_version": 1, "scores": [0.2, 0.8], "ious": [0.1, 0.7], "detector": "d", "fitted_on": "f"}
    (path := tmp_path / "c.json").write_text(json.dumps(content), "utf-8-sig")
    assert Calibration.load(path)(np.array([0, 0.5, 1])) == pytest.approx([0.1, 0.4, 0.7], abs=1e-3)
    for damage in ({"ious": [0.7, 0.1]}, {"scores": []}, {"ious": [0, None]}, {"format_version": 3}, {"scores": 3}):
        path.write_text(json.dumps(content | damage))
        with pytest.raises(ModelError):
            Calibration.load(path)


def test_sizes_stay_in_pixels_under_a_world_file(tmp_path):
    scene = write_raster(tmp_path / "a.tif", planted(200, 200, BOXES[:1]), transform=UTM["transform"])
    alone = rsdet.detect(scene, tmp_path / "a.gpkg", model=BlobDetector())
    assert rsdet.ensemble([tmp_path / "a.gpkg"] * 2, uncalibrated=True).length_px[0] == pytest.approx(
        alone.length_px[0], abs=0.02
    )


def test_calibrations_of_format_1_find_the_members_that_they_name(tmp_path):
    for name, detector in (("a", "run in fp32; scale 1"), ("b", "theirs.gpkg")):
        content = {"format_version": 1, "scores": [0.5], "ious": [0.5], "detector": detector, "fitted_on": name}
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    files = [tmp_path / "b.json", tmp_path / "a.json"]
    for names, order in ((["run", "theirs.gpkg"], "ab"), (["x", "y"], "ba")):
        calibrations = member_calibrations([Member(name, "weights") for name in names], files, False)
        assert "".join(calibration.fitted_on for calibration in calibrations) == order


def test_calibrations_in_the_wrong_order_are_told_apart_by_their_scores(tmp_path, caplog):
    fit, test = simulate(tmp_path / "fit", 0), simulate(tmp_path / "test", 1)
    files = [tmp_path / "strong.json", tmp_path / "weak.json"]
    for file in files:
        rsdet.calibrate(fit / "labels", file, detections=fit / file.stem)
    members = [(test / "strong").rename(test / "first"), (test / "weak").rename(test / "second")]
    assert rsdet.ensemble(members, calibration=files[::-1]).equals(rsdet.ensemble(members, calibration=files))
    assert "Nothing shows" not in caplog.text


def test_a_calibration_is_bound_to_its_weights_and_not_to_their_name(scene, tmp_path):
    data = write_dota(tmp_path / "val", {name: scattered(0, "target") for name in "ab"})
    first, second, retrained = detectors = [BlobDetector() for _ in range(3)]
    for number, detector in enumerate(detectors):
        detector.fingerprint = f"weights {number}"
        rsdet.detect(scene, tmp_path / f"{number}.gpkg", model=detector)
    files = [tmp_path / "first.json", tmp_path / "second.json"]
    for detector, file, iou_at_all_scores in zip((first, second), files, (0.4, 0.8), strict=True):
        replace(rsdet.calibrate(data, model=detector), ious=(iou_at_all_scores,)).save(file)
    pipeline = InferencePipeline(InferenceSettings(model=[second, first], calibration=files))
    assert [calibration.ious for calibration in pipeline.calibrations] == [(0.8,), (0.4,)]
    with pytest.raises(SettingsError, match=r"first\.json was fitted for other weights"):
        rsdet.detect(scene, model=retrained, calibration=files[0])
    fused = rsdet.ensemble([tmp_path / "1.gpkg", tmp_path / "0.gpkg"], calibration=files)
    assert len(fused) == 3 and not fused.at_edge.any() and len(Provenance.of(fused).models) == 2
    with pytest.raises(SettingsError, match="other weights"):
        rsdet.ensemble([tmp_path / "1.gpkg", tmp_path / "2.gpkg"], calibration=files)


def test_scene_names_survive_a_feature_without_one(tmp_path):
    shapes = [polygon(50, -50, 40, 10, 0)] * 3
    columns = {"class": "ship", "score": 0.9, "length_px": 40, "scene": ["P0001", "P0002", None]}
    geopandas.GeoDataFrame(columns, geometry=shapes).to_parquet(layer := tmp_path / "a.parquet")
    assert rsdet.ensemble([layer, layer], uncalibrated=True).scene.tolist() == ["", "P0001", "P0002"]


def test_rejected_boxes_stay_out_of_an_ensemble(scene, tmp_path):
    layer = rsdet.detect(scene, model=BlobDetector()).assign(review=["accepted", "Rejected", None])
    layer.to_file(reviewed := tmp_path / "reviewed.gpkg")
    assert len(rsdet.ensemble([reviewed, reviewed], uncalibrated=True)) == 2
