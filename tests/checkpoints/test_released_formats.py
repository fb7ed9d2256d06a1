"""What users stored with an earlier release still opens whole.

Each folder of `released/` holds what that commit wrote when it trained on `training_data` and was stopped after two
steps of four. Text is kept as it was written, less the scenes inherited from the bundled model. `tensors.json` keeps
the names, shapes and optimiser settings of checkpoint.pt, whose values are drawn here.

Never rewrite these files: add a folder for each new format.
"""

import json
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pytest
import safetensors.torch
import shapely
import torch
from helpers import UTM, planted, polygon, write_raster

import rsdet
from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.store import load_model

RELEASED = Path(__file__).with_name("released")
FORMATS = {"e1681b8": 1, "71ab34b": 2}


def training_data(folder):
    boxes = [(x, y, 36, 12, (x + y) / 100) for x in range(40, 800, 80) for y in range(50, 600, 100)]
    write_raster(folder / "scene.tif", planted(600, 800, boxes), **UTM)
    shapes = [shapely.affinity.affine_transform(polygon(*box), UTM["transform"].to_shapely()) for box in boxes]
    labels = geopandas.GeoDataFrame({"class": ["boat", "pontón"] * 30}, geometry=shapes, crs=UTM["crs"])
    labels.to_file(folder / "labels.gpkg")
    return folder / "scene.tif", folder / "labels.gpkg"


def drawn(name, shape):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(2)
    if name == "step":
        return torch.tensor(2.0)
    return torch.ones(shape) if name.endswith("running_var") else torch.rand(shape) / 100


def stored_run(commit, folder):
    """The run's folder, and the weights in it."""
    shutil.copytree(RELEASED / commit, folder, ignore=shutil.ignore_patterns("tensors.json", "*.metadata.json"))
    layout = json.loads((RELEASED / commit / "tensors.json").read_text())
    torch.manual_seed(0)
    weights = {name: drawn(name, shape) for name, shape in layout.pop("weights").items()}
    for optimiser in layout["optimisers"]:
        slots = optimiser.pop("slots")
        optimiser["state"] = {
            int(index): {slot: drawn(slot, shape) for slot in slots} for index, shape in optimiser["state"].items()
        }
    torch.save({"detector": weights, "average": weights, **layout}, folder / "checkpoint.pt")
    metadata = json.loads((RELEASED / commit / "model.metadata.json").read_text())
    assert metadata["rsdet_format_version"] == str(FORMATS[commit])
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata)
    return weights, json.loads(metadata["rsdet"])


@pytest.mark.parametrize("commit", FORMATS)
def test_a_model_file_opens_whole(tmp_path, commit):
    weights, stated = stored_run(commit, tmp_path / "run")
    model = load_model(tmp_path / "run/model.safetensors")
    torch.testing.assert_close(model.detector.state_dict(), weights, rtol=0, atol=0)
    opened = json.loads(model.info.to_json())
    assert opened.pop("architecture").startswith(stated.pop("architecture"))
    for scene, stated_scene in zip(opened.pop("training_scenes"), stated.pop("training_scenes"), strict=True):
        assert scene[: len(stated_scene)] == stated_scene
    assert stated.items() <= opened.items() and stated["classes"] == ["boat", "pontón"]
    rsdet.detect(write_raster(tmp_path / "a.tif", planted(64, 64, []), **UTM), model=tmp_path / "run")


@pytest.mark.parametrize("commit", FORMATS)
def test_an_unfinished_run_goes_on_from_its_checkpoint(tmp_path, caplog, commit):
    weights, _ = stored_run(commit, tmp_path / "run")
    scene, labels = training_data(tmp_path)
    earlier_metrics = (tmp_path / "run/metrics.jsonl").read_text()
    with caplog.at_level("INFO", "rsdet"):
        model = load_model(rsdet.train(scene, tmp_path / "run", labels=labels, resume=True))
    metrics = (tmp_path / "run/metrics.jsonl").read_text()
    assert "at step 2" in caplog.text and metrics.startswith(earlier_metrics)
    assert json.loads(metrics.splitlines()[-1])["step"] == 4
    changes = [(tensor - weights[name]).abs().max() for name, tensor in model.detector.named_parameters()]
    assert 0 < max(changes) < 0.05


def test_a_calibration_opens_alone_and_inside_a_model_file(tmp_path):
    path = RELEASED / "calibration-71ab34b.json"
    stated = json.loads(path.read_text())
    weights, description = stored_run("71ab34b", tmp_path / "run")
    assert stated.pop("format_version") == 1
    metadata = {"rsdet_format_version": "2", "rsdet": json.dumps(description | {"calibration": stated})}
    safetensors.torch.save_file(weights, tmp_path / "m.safetensors", metadata)
    for calibration in (Calibration.load(path), load_model(tmp_path / "m.safetensors").info.calibration):
        assert calibration(np.array(stated["scores"])) == pytest.approx(stated["ious"], abs=1e-3)
        assert (calibration.detector, calibration.fitted_on) == (stated["detector"], stated["fitted_on"])
