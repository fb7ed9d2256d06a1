import argparse
import hashlib
import json
import os
import pickle
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import EXAMPLES, assert_one_sentence
from reference_data import seeded_state

from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import read_weights, save_model
from rsdet.checkpoints.scene_record import SceneRecord
from rsdet.checkpoints.store import load_model, model_path
from rsdet.errors import ModelError
from rsdet.models.architectures import build_detector
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.init_weights import InitialWeights


def assert_same_weights(a, b):
    assert a.state_dict().keys() == b.state_dict().keys()
    assert all(torch.equal(tensor, b.state_dict()[name]) for name, tensor in a.state_dict().items())


def test_a_model_file_round_trips(tmp_path):
    scenes = (SceneRecord("#0123456789ab", "train", "00ff00ff00ff00ff"),)
    info = ModelInfo("strip-rcnn-n", ("bateau de pêche", "船"), "CC0", gsd_range_m=(0.1, 0.3), training_scenes=scenes)
    save_model(tmp_path / "m.safetensors", detector := build_detector("strip-rcnn-n", 2), info)
    loaded = load_model(tmp_path / "m.safetensors")
    assert loaded.info == info
    assert_same_weights(loaded.detector, detector)


def test_a_model_file_names_no_scene_or_folder(tmp_path):
    scenes = (
        SceneRecord("Toulon/toulon__512__0___0", "train", None),
        SceneRecord("toulon_32_5400", None, "00ff00ff00ff00ff", pixel_m=0.25),
    )
    calibration = Calibration((0, 1), (0, 1), "toulon/run", "99 detections in 2 scenes of toulon.gpkg", "toulon/run")
    info = ModelInfo("strip-rcnn-n", ("ship",), training_scenes=scenes, calibration=calibration)
    save_model(path := tmp_path / "m.safetensors", build_detector("strip-rcnn-n", 1), info)
    assert b"toulon" not in path.read_bytes().lower()
    digest = hashlib.sha256(b"toulon").hexdigest()[:12]
    assert [scene.name for scene in load_model(path).info.training_scenes] == [f"#{digest}__512__0___0", ""]


def test_the_bundled_model_is_small_and_states_its_terms():
    info = load_model().info
    assert model_path(None).stat().st_size < 30e6 and "research" in info.terms
    assert {scene.split for scene in info.training_scenes} <= {"train"}


class Hostile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("writer", ["zip", "legacy", "pickle"])
def test_a_hostile_pickle_runs_nothing(tmp_path, writer):
    content = {"state_dict": {}, "meta": Hostile(tmp_path / "proof")}
    if writer == "pickle":
        (tmp_path / "m.pth").write_bytes(pickle.dumps(content, 2))
    else:
        torch.save(content, tmp_path / "m.pth", _use_new_zipfile_serialization=writer == "zip")
    with pytest.raises(ModelError, match="would run code"):
        load_model(tmp_path / "m.pth")
    assert not (tmp_path / "proof").exists()


@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "html", "noise", "list", "tensor", "nan", "newer"])
def test_a_damaged_model_gives_one_sentence_and_spares_the_output(cli, tmp_path, damage):
    path, out, whole = tmp_path / "model.bin", tmp_path / "boxes.geojson", model_path(None).read_bytes()
    contents = {
        "empty": b"",
        "cut": whole[:-1000],
        "html": b"<html>Quota exceeded</html>",
        "noise": np.random.default_rng(0).bytes(9999),
    }
    if damage in contents:
        path.write_bytes(contents[damage])
    elif damage == "list":
        torch.save([1, 2], path)
    elif damage != "missing":
        tensors = safetensors.torch.load(whole)
        metadata = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])["__metadata__"]
        if damage == "tensor":
            del tensors[min(tensors)]
        elif damage == "nan":
            next(tensor for tensor in tensors.values() if tensor.ndim == 4)[0] = torch.nan
        else:
            metadata["rsdet_format_version"] = "99"
        safetensors.torch.save_file(tensors, path, metadata)
    out.write_text("earlier")
    assert_one_sentence(cli("detect", EXAMPLES / "harbour.tif", "--out", out, "--model", path), path)
    assert out.read_text() == "earlier"


@pytest.fixture(scope="module")
def authors_state(shared):
    return seeded_state(shared / "reference/strip-rcnn-t/keys.json")


def test_other_spellings_and_containers_give_the_same_model(authors_state, tmp_path):
    torch.save(authors_state, tmp_path / "bare.pth")
    old = {
        f"module.{key}".replace("conv_spatial", "strip_conv"): t
        for key, t in authors_state.items()
        if "num_batches" not in key
    }
    old["module.roi_head.bbox_head.fc_reg.weight"] = torch.zeros(5, 12544)
    meta = {"CLASSES": tuple("abcdefghijklmno"), "config": "raise SystemExit", "epoch": 12, "hook_msgs": {}}
    torch.save({"state_dict": old, "meta": meta, "optimizer": {"state": {}}}, tmp_path / "old.pth")
    bare, respelt = load_model(tmp_path / "bare.pth"), load_model(tmp_path / "old.pth")
    assert_same_weights(bare.detector, respelt.detector)
    assert bare.info.classes[6] == "ship" and respelt.info.classes[6] == "g"


def test_openmmlabs_usual_extras_are_passed_over(authors_state, tmp_path, monkeypatch):
    class HistoryBuffer:
        def __init__(self):
            self.values, self.statistics = np.arange(3.0), {"mean": HistoryBuffer.mean}

        def mean(self):
            raise AssertionError

    class ConfigDict(dict):
        pass

    for kind, module in ((HistoryBuffer, "mmengine.logging.history_buffer"), (ConfigDict, "mmcv.utils.config")):
        kind.__module__, kind.__qualname__ = module, kind.__name__
        for depth in (1, 2, 3):
            monkeypatch.setitem(
                sys.modules, ".".join(module.split(".")[:depth]), types.SimpleNamespace(**{kind.__name__: kind})
            )
    HistoryBuffer.mean.__module__, HistoryBuffer.mean.__qualname__ = HistoryBuffer.__module__, "HistoryBuffer.mean"
    content = {
        "state_dict": authors_state
        | {"data_preprocessor.mean": torch.zeros(3), "ema_backbone_norm1_bias": torch.zeros(32)},
        "meta": {"dataset_meta": {"classes": tuple("abcdefghijklmno")}, "cfg": ConfigDict(a=1), "seed": np.int64(3)},
        "message_hub": {"log_scalars": {"train/loss": HistoryBuffer()}},
        "ema_state_dict": {"steps": torch.tensor(5)},
    }
    torch.save(content, tmp_path / "m.pth")
    assert load_model(tmp_path / "m.pth").info.classes[6] == "g"


RADAR = "mean=[21.55, 21.55, 21.55], std=[24.42, 24.42, 24.42]"


@pytest.mark.parametrize(
    ("meta", "first_band"),
    [
        ({"config": f"img_norm_cfg = dict({RADAR}, to_rgb=True)\nraise SystemExit"}, "red"),
        ({"config": f"norm = dict({RADAR}, to_rgb=False)\ntest_pipeline = [dict(type='Normalize', **norm)]"}, "blue"),
        (
            {
                "config": "img_norm_cfg = dict(mean=[1, 2, 3], std=[4, 5, 6])\n"
                f"data = dict(test=dict(pipeline=[dict(transforms=[dict(type='Normalize', {RADAR})])]))"
            },
            "red",
        ),
        ({"cfg": f"model = dict(data_preprocessor=dict({RADAR}))"}, "blue"),
        ({"cfg": {"model": {"data_preprocessor": {"mean": [21.55], "std": [24.42], "bgr_to_rgb": True}}}}, "red"),
    ],
)
def test_a_checkpoints_own_normalisation_is_used(authors_state, tmp_path, meta, first_band):
    torch.save({"state_dict": authors_state, "meta": meta}, tmp_path / "m.pth")
    info = read_weights(tmp_path / "m.pth").info
    assert (info.mean, info.std, info.bands[0]) == ((21.55,) * 3, (24.42,) * 3, first_band)


def test_a_model_that_cannot_be_reached_is_not_called_missing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ModelError, match="cannot be read"):
        load_model(tmp_path / "loop")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("backbone.block2.1.mlp.fc1.weight", None, "lacks"),
        ("roi_head.bbox_head.fc_cls.weight", None, "lacks"),
        (
            "roi_head.bbox_head.fc_reg_theta.weight",
            torch.zeros(1, 12544),
            r"fc_reg_theta.weight \[1, 12544\] in place of \[1, 1024",
        ),
        ("neck.fpn_convs.0.gn.weight", torch.zeros(1), r"unknown tensors \(neck.fpn_convs.0.gn.weight"),
    ],
)
def test_no_layer_is_left_at_random(authors_state, tmp_path, key, tensor, message):
    torch.save(
        {name: value for name, value in (authors_state | {key: tensor}).items() if value is not None},
        tmp_path / "m.pth",
    )
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path / "m.pth")


def test_a_backbone_file_is_named_as_one_and_starts_training(authors_state, tmp_path):
    state = {
        key.removeprefix("backbone."): tensor for key, tensor in authors_state.items() if key.startswith("backbone.")
    }
    path = tmp_path / "stripnet_t.pth.tar"
    torch.save({"state_dict": state | {"head.weight": torch.zeros(1000, 256)}, "args": argparse.Namespace(lr=1)}, path)
    with pytest.raises(ModelError, match="only a backbone"):
        load_model(path)
    started = InitialWeights(None, path).build(["ship"], TrainingSettings("strip-rcnn-t"))
    assert torch.equal(started.backbone.stages[3].blocks[1].mlp_out.weight, state["block4.1.mlp.fc2.weight"])
