import json
import math
import os
import socket
import subprocess
import sys
from dataclasses import replace

import geopandas
import numpy as np
import pytest
import shapely
import torch
from helpers import (
    EXAMPLES,
    UTM,
    BlobDetector,
    assert_one_sentence,
    planted,
    sampler,
    scattered,
    write_dota,
    write_raster,
)

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.datasets.loading import LabelSource
from rsdet.errors import TrainingError
from rsdet.geometry.overlap import paired_iou
from rsdet.models.architectures import build_detector
from rsdet.models.assignment.targets import Targets
from rsdet.models.detector import Detector
from rsdet.training import trainer as loop
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.augment import CropTransform, crop_targets
from rsdet.training.data.scene import TrainingScene

QUICK = {"crop": 64, "batch": 2, "val": 0}


@pytest.fixture
def data(tmp_path):
    write_dota(tmp_path / "data/train", {"a": scattered(0), "b": scattered(1), "empty": []})
    write_dota(tmp_path / "data/val", {"c": scattered(2)})
    return tmp_path / "data"


def test_a_new_class_is_learnt_and_training_scenes_are_kept_out_of_the_score(cli, data, tmp_path):
    code, out, _ = cli("train", data, "--out", tmp_path / "run", "--steps", 160, "--crop", 128, "--batch", 2)
    assert code == 0 and "model.safetensors" in out and "bright bar" in out and "Validation mAP50" in out
    info = load_model(tmp_path / "run").info
    assert info.classes == ("bright bar",) and "research" in info.terms
    assert json.loads((tmp_path / "run/validation.json").read_text())["scenes"] == ["c"]
    assert rsdet.eval(data, model=tmp_path / "run")["map"] > 0.8
    assert_one_sentence(cli("eval", data, "--split", "train", "--model", tmp_path / "run"), "--include-trained")
    assert rsdet.eval(data / "train", model=tmp_path / "run", include_trained=True)["trained_on"] == ["a", "b", "empty"]


def weights(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def command(data, run, *flags, before=""):
    code = f"import rsdet.cli, rsdet.training.trainer as loop; {before}rsdet.cli.main()"
    given = ["train", data / "train", "--out", run, "--crop", 64, "--val", 0, *flags]
    return [sys.executable, "-c", code, *map(str, given)]


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_a_run_stopped_and_resumed_equals_an_unbroken_one(data, tmp_path, stop):
    """A killed run has its periodic checkpoint. Ctrl-C finishes the step and saves it."""
    broken, source = tmp_path / "broken", data / "train"
    stopper = (
        f"import signal; loop.SAVE_EVERY_S = {0 if stop == 'SIGKILL' else 999}; step = loop.Trainer.train_step; "
        f"loop.Trainer.train_step = lambda self, *given: self.step == 4 and signal.raise_signal(signal.{stop}) "
        "or step(self, *given); "
    )
    assert subprocess.run(command(data, broken, "--steps", 8, "--batch", 2, before=stopper)).returncode
    assert weights(broken)["step"] == (4 if stop == "SIGKILL" else 5)
    with pytest.raises(TrainingError, match="--resume"):
        rsdet.train(source, broken, steps=8, **QUICK)
    resumed = load_model(rsdet.train(source, broken, resume=True))
    unbroken = load_model(rsdet.train(source, tmp_path / "unbroken", steps=8, **QUICK))
    torch.testing.assert_close(resumed.detector.state_dict(), unbroken.detector.state_dict())


def test_two_processes_take_the_same_steps_as_one(data, tmp_path):
    # Three passes for two processes, some without objects, and then a step with too few crops to go round.
    flags = ["--steps", 4, "--batch", 3, "--pass-size", 1, "--set", "background_share=0.5", "--set", "optimiser=sgd"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(command(data, tmp_path / "two", *flags), env=os.environ | meeting | {"RANK": rank})
        for rank in "01"
    ]
    own = {"pass_size": 1, "background_share": 0.5, "optimiser": "sgd"}
    rsdet.train(data / "train", tmp_path / "one", steps=4, **QUICK | {"batch": 3}, **own)
    assert [process.wait(300) for process in processes] == [0, 0]
    one, two = (weights(tmp_path / run)["detector"] for run in ("one", "two"))
    start = load_model().detector.state_dict()
    learnt = [name for name in one if name.endswith("weight") and name.startswith(("neck", "rpn", "head.box"))]
    steps = [torch.cat([(run[name] - start[name]).flatten() for name in learnt]) for run in (one, two)]
    assert (steps[0] - steps[1]).norm() < 0.01 * steps[0].norm()


def test_a_loss_that_is_not_finite_skips_the_step_and_then_stops_the_run(data, tmp_path, monkeypatch, caplog):
    losses, calls = Detector.losses, []

    def spoilt(detector, images, *rest):
        calls.append(1)
        return losses(detector, images * (math.nan if len(calls) == 2 or len(calls) > 4 else 1), *rest)

    monkeypatch.setattr(Detector, "losses", spoilt)
    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    with pytest.raises(TrainingError, match="10 steps in a row"):
        rsdet.train(data, tmp_path / "run", steps=50, **QUICK)
    assert "Step 1 was skipped" in caplog.text
    assert load_model(tmp_path / "run").info.classes == ("bright bar",)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 4


def test_training_never_falls_back_on_a_validation_split(cli, tmp_path):
    write_dota(tmp_path / "data/val", {"c": scattered(2)})
    assert_one_sentence(cli("train", tmp_path / "data", "--out", tmp_path / "run"), "no train split")


@pytest.mark.parametrize("architecture", ["strip-rcnn-n", "strip-rcnn-t", "ha-rdet-r50"])
def test_each_architecture_trains_from_scratch_within_a_time(data, tmp_path, architecture):
    path = rsdet.train(data / "train", tmp_path / "run", model=architecture, start_from="scratch", time="0.5s", **QUICK)
    torch.manual_seed(0)
    before, after = build_detector(architecture, 1), weights(tmp_path / "run")["detector"]
    changed = {name.split(".")[0] for name, value in before.named_parameters() if not value.equal(after[name])}
    assert changed == {"backbone", "neck", "rpn", "head"} and load_model(path).info.architecture == architecture


def test_a_raster_under_a_layer_trains_and_sets_the_range_of_resolution(tmp_path):
    path = rsdet.train(
        EXAMPLES / "harbour.tif", tmp_path / "run", labels=EXAMPLES / "harbour.geojson", steps=1, **QUICK
    )
    info = load_model(path).info
    assert info.gsd_range_m[0] < 0.2 < info.gsd_range_m[1] < 0.25 and len(info.classes) == 4


def test_each_folder_labels_only_its_own_classes(tmp_path):
    ships = write_dota(tmp_path / "ships", {"s": scattered(0, "Ship")})
    both = write_dota(tmp_path / "both", {"b": scattered(0, "car")})
    (both / "classes.txt").write_text("car\nship\n")
    crops = sampler(LabelSource().load([ships, both], ["train"]), ["car", "ship"])
    assert [scene.targets.labelled.tolist() for scene in crops.scenes] == [[False, True], [True, True]]


def test_empty_scenes_reach_the_optimiser(data):
    crops = sampler(
        LabelSource().load([data], ["train"]),
        ["bright bar"],
        TrainingSettings("strip-rcnn-n", crop=64, background_share=0.6),
    )
    names = [crop.scene.name for step in range(40) for crop in crops.plan(step)]
    assert names.count("empty") / len(names) == pytest.approx(0.2, abs=0.07)


def test_pixels_outside_the_labelled_area_are_not_shown(tmp_path):
    scene = write_raster(tmp_path / "a.tif", planted(200, 400, [(100, 100, 40, 12, 0), (300, 100, 40, 12, 0)]), **UTM)
    for name, corners in (("boats", [(80, 106), (120, 94)]), ("aoi", [(0, 200), (200, 0)])):
        shape = shapely.box(*UTM["transform"] @ corners[0], *UTM["transform"] @ corners[1])
        geopandas.GeoSeries([shape], crs=UTM["crs"]).to_file(tmp_path / f"{name}.gpkg")
    datasets = LabelSource(labels=tmp_path / "boats.gpkg", aoi=tmp_path / "aoi.gpkg").load([scene], [])
    pixels = sampler(datasets, ["boats"]).scenes[0].read(0, 0, 400, 200)
    assert pixels[:, :200].min() == 40 and pixels[:, 200:].max() == 0


def scene_of(boxes, pixels=None):
    labels = Targets(
        torch.tensor(boxes).float(), torch.zeros(len(boxes)).long(), torch.tensor([True]), torch.zeros(0, 5)
    )

    def read(x, y, width, height):
        return pixels[y : y + height, x : x + width]

    return TrainingScene("a", "set", 400, 300, read, labels, np.array([[0.0, 0, 400, 300]]), torch.tensor([False]))


@pytest.mark.parametrize("seed", range(12))
def test_boxes_follow_their_pixels_through_augmentation(seed):
    rng, box = np.random.default_rng(seed), (210, 140, 90, 30, 0.5)
    pixels = np.ascontiguousarray(planted(300, 400, [box]).transpose(1, 2, 0))
    transform = CropTransform(np.array([200.0, 150]), rng.uniform(0.5, 1.5), rng.uniform(-3, 3), bool(seed % 2), 256)
    scene = scene_of([box], pixels)
    if seed % 3 == 0:  # the same pixels, stored at half the model's resolution
        scene = replace(
            scene_of([np.multiply(box, (2, 2, 2, 2, 1)).tolist()], pixels), width=800, height=600, enlargement=2
        )
        transform = replace(transform, centre=transform.centre * 2, zoom=transform.zoom / 2)
    taught, seen = (
        crop_targets([scene], [transform])[0].boxes.double(),
        BlobDetector()(transform.render(scene), 0).boxes,
    )
    assert paired_iou(taught, seen) > 0.96 and (taught - seen)[0, :2].norm() < 0.15


def test_a_cut_object_is_taught_as_its_visible_part():
    scene = scene_of([[90.0, 50, 60, 10, 0], [115, 20, 40, 10, 0]])
    (taught,) = crop_targets([scene], [CropTransform(np.array([50.0, 50]), 1, 0, False, 100)])
    assert taught.boxes.tolist() == [pytest.approx([80, 50, 40, 10, 0], abs=1)] and len(taught.ignore_boxes) == 1


@pytest.mark.parametrize("architecture", ["strip-rcnn-n", "ha-rdet-x101", "lsknet-t"])
def test_a_step_in_mixed_precision_is_finite(data, tmp_path, monkeypatch, caplog, architecture):
    monkeypatch.setattr(loop, "has_bf16", lambda device: True)
    monkeypatch.setattr(loop, "build_optimisers", lambda *_: [])
    monkeypatch.setattr(loop.Trainer, "save", lambda trainer: saved.append(trainer.history.rows[0]))
    saved, data = [], data / "train"
    rsdet.train(data, tmp_path / "run", model=architecture, start_from="scratch", steps=1, **QUICK)
    assert math.isfinite(saved[0]["roi_class"]) and "skipped" not in caplog.text


def test_the_bands_of_training_are_used_in_detection(cli, data, tmp_path):
    rsdet.train(data, tmp_path / "run", bands=(3, 2, 1), steps=1, **QUICK)
    assert (
        "bands 3,2,1"
        in cli("detect", data / "val/images", "--model", tmp_path / "run", "--out", tmp_path / "a.gpkg")[2]
    )
    assert_one_sentence(cli("train", data, "--out", tmp_path / "run", "--resume", "--epochs", 50), "keeps the schedule")


def test_without_an_aoi_unlabelled_objects_far_from_the_labels_are_not_shown(tmp_path, monkeypatch):
    scene = write_raster(tmp_path / "a.tif", planted(200, 900, [(100, 100, 40, 12, 0), (700, 100, 40, 12, 0)]), **UTM)
    shape = shapely.box(*UTM["transform"] @ (80, 106), *UTM["transform"] @ (120, 94))
    geopandas.GeoSeries([shape], crs=UTM["crs"]).to_file(tmp_path / "boats.gpkg")
    shown = []
    monkeypatch.setattr(loop.Trainer, "fit", lambda _, crops, __: shown.append(crops.scenes[0].read(0, 0, 900, 200)))
    rsdet.train(scene, tmp_path / "run", labels=tmp_path / "boats.gpkg")
    assert shown[0][60:140, 40:160].min() == 40 and shown[0][:, 200:].max() == 0
