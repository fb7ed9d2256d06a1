import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import rasterio
import torch
from helpers import EXAMPLES, assert_one_sentence, detections

from rsdet.checkpoints.model_file import save_model
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor
from rsdet.errors import ModelError
from rsdet.export import onnx as export


def test_stock_onnx_runtime_goes_from_image_to_the_same_boxes(cli, tmp_path):
    bundled = load_model()
    # Without the look at a reduced tile, which runs the same code and would double the tracing.
    info = replace(bundled.info, crop_px=None, classes=("Boot groß", *bundled.info.classes[1:]))
    save_model(tmp_path / "model.safetensors", bundled.detector, info)
    code, _, err = cli("models", "export", tmp_path / "model.safetensors", "--out", tmp_path / "a.onnx", "--tile", 384)
    assert code == 0 and "boxes are the same" in err
    assert str(EXAMPLES.parent).encode() not in (tmp_path / "a.onnx").read_bytes()

    session = onnxruntime.InferenceSession(tmp_path / "a.onnx", providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    assert [output.name for output in session.get_outputs()] == ["boxes", "scores", "labels"]
    assert json.loads(metadata["classes"]) == list(info.classes) and "radians" in metadata["boxes"]
    with rasterio.open(EXAMPLES / "harbour.tif") as raster:
        pixels = np.ascontiguousarray(raster.read().transpose(1, 2, 0)[:384, :384])
    predictor = Predictor(load_model(tmp_path / "model.safetensors"), "cpu", "fp32")
    for shown, least in ((pixels, 30), (np.zeros_like(pixels), 0)):
        found, expected = np.column_stack(session.run(None, {"image": shown})), predictor(shown, 0.05).rows().numpy()
        assert len(found) == len(expected) >= least
        assert all(np.abs(found - row).max(1).min() < 0.02 for row in expected)


@pytest.mark.parametrize("fault", ["moved", "rescored", "relabelled", "missing", "features"])
def test_an_export_that_differs_is_refused(fault):
    rows, features = np.array([[20, 20, 30, 10, 0, 0.9, 0], [80, 20, 30, 10, 0, 0.8, 1]]), torch.ones(4)
    changed = rows.copy()
    if column := {"moved": 1, "rescored": 5, "relabelled": 6}.get(fault):
        changed[0, column] += 0.05 if fault == "rescored" else 1
    export._compare("m", detections(rows), detections(rows), features, features)
    with pytest.raises(ModelError, match="nothing was written"):
        found = detections(changed[: 1 if fault == "missing" else 2])
        export._compare("m", found, detections(rows), features + 0.01 * (fault == "features"), features)


@pytest.mark.parametrize("options", ["--out a.txt", "--out a.onnx --tile 100", "--out a.onnx --check-on none.tif"])
def test_bad_export_options_give_one_sentence(cli, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    assert_one_sentence(cli("models", "export", *options.split()))
