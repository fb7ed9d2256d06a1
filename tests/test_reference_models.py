"""Strip R-CNN against the authors' code, loaded from files in their layout."""

import functools
import json

import cv2
import numpy as np
import pytest
import torch
from reference import assert_dense, assert_same_boxes, seeded_state

from rsdet.checkpoints.model_file import load_model
from rsdet.checkpoints.published import our_name
from rsdet.classes import DOTA_CLASSES
from rsdet.detection.predictor import Predictor
from rsdet.models.inputs import network_input
from rsdet.models.roi_align import pyramid_level
from rsdet.models.rpn_loss import assign_anchors
from rsdet.models.targets import Sampler, Targets, Teaching

SIZE = (256, 320)
EVERYTHING = Teaching(Sampler(0.7, 0.3, 10**6, 0.5, rescue_iou=0.3), Sampler(0.5, 0.5, 10**6, 0.25))


@pytest.fixture(scope="module")
def load(shared, tmp_path_factory):
    @functools.cache
    def model(name):
        path = tmp_path_factory.mktemp("weights") / f"{name}.pth"
        state = seeded_state(shared / "reference" / name / "keys.json")
        torch.save({"state_dict": state, "meta": {"CLASSES": DOTA_CLASSES}}, path)
        loaded = load_model(path)
        path.unlink()
        return loaded

    return model


@pytest.fixture(scope="module")
def pixels(shared):
    return cv2.imread(str(shared / "reference/input.png"), cv2.IMREAD_COLOR_RGB)


@pytest.fixture(scope="module")
def inputs(shared):
    return {name: torch.from_numpy(array) for name, array in np.load(shared / "reference/inputs.npz").items()}


@pytest.fixture(scope="module")
def image(pixels, inputs, load):
    info = load("strip-rcnn-s").info
    normalised = network_input(torch.from_numpy(pixels)[None], info.mean, info.std)
    assert_dense(normalised[0, :, ::8, ::8], inputs["normalized_s8"].numpy(), 1e-6)
    return normalised


@pytest.mark.parametrize("name", ["strip-rcnn-s", "strip-rcnn-t"])
@torch.no_grad()
def test_maps_and_proposals(name, load, shared, image, inputs):
    detector, theirs = load(name).detector, np.load(shared / "reference" / name / "vectors.npz")
    stages = detector.backbone(image)
    maps = detector.neck(stages)
    for prefix, ours in (("c", stages), ("p", maps)):
        for level, values in enumerate(ours, 2):
            step = {2: 3, 3: 2}.get(level, 1)
            assert_dense(values[0, ::5, ::step, ::step], theirs[f"{prefix}{level}"])
    levels = detector.rpn(maps)
    for number, (level, feature_map) in enumerate(zip(levels, maps, strict=True), 2):
        for kind, values in (("cls", level.logits), ("reg", level.deltas)):
            assert_dense(values.reshape(*feature_map.shape[2:], -1).permute(2, 0, 1), theirs[f"rpn_{kind}_p{number}"])
    boxes, scores, _ = detector.rpn.propose(levels, 0, 2000)
    assert_same_boxes(boxes, scores, torch.zeros(len(boxes)), theirs["proposals"], np.zeros(2000))
    assert pyramid_level(inputs["rois"], 4).tolist() == theirs["roi_level"].tolist()
    pooled = detector.pool(maps, inputs["rois"], torch.zeros(48, dtype=torch.long))
    assert_dense(pooled.permute(0, 3, 1, 2)[:, ::32], theirs["roi_feats"])


@pytest.mark.parametrize("name", ["strip-rcnn-s", "strip-rcnn-t", "strip-rcnn-s-unshared"])
@pytest.mark.parametrize("tuned", [False, True])
@torch.no_grad()
def test_head_and_detections(name, tuned, load, shared, image, inputs):
    model, theirs = load(name), np.load(shared / "reference" / name / "vectors.npz")
    assert model.info.architecture == name
    detector = Predictor(model, "cpu", "fp32").detector if tuned else model.detector
    features = detector.pool(detector.features(image), inputs["rois"], torch.zeros(48, dtype=torch.long))
    logits, hidden = detector.head.classify(features)
    deltas = detector.head.localise(features, hidden)
    assert_dense(logits, theirs["roi_cls"])
    assert_dense(deltas, theirs["roi_reg"])
    assert_dense(detector.head.coder.decode(inputs["rois"], deltas, SIZE), theirs["roi_boxes"])
    (found,) = detector.predict(image, [SIZE])
    assert_same_boxes(found.boxes, found.scores, found.labels, theirs["dets"], theirs["labels"])


def test_resizing_pipeline(load, shared, pixels):
    theirs = np.load(shared / "reference/strip-rcnn-s/pipeline.npz")
    found = Predictor(load("strip-rcnn-s"), "cpu", "fp32", fit_px=1024)(pixels, 0.05)
    assert_same_boxes(found.boxes, found.scores, found.labels, theirs["dets"], theirs["labels"])


def all_labelled(boxes, labels):
    return Targets(torch.as_tensor(boxes), torch.as_tensor(labels), torch.ones(15, dtype=torch.bool), torch.zeros(0, 5))


@pytest.mark.parametrize("batch", ["batch1", "batch2"])
def test_losses_and_gradients(batch, load, shared, image, inputs):
    folder, detector = shared / "reference/strip-rcnn-s", load("strip-rcnn-s").detector
    theirs, arrays = json.loads((folder / "train.json").read_text())[batch], np.load(folder / "train.npz")
    targets = [all_labelled(inputs["gt_boxes"], inputs["gt_labels"])]
    if batch == "batch2":
        image = torch.cat([image, image.flip(3)])
        targets.append(all_labelled(arrays["gt_boxes_flipped"], arrays["gt_labels_flipped"]))
    detector.zero_grad()
    losses = detector.losses(image, [SIZE] * len(targets), targets, EVERYTHING)
    sum(losses.values()).backward()
    names = {"rpn_class": "loss_rpn_cls", "rpn_box": "loss_rpn_bbox", "roi_class": "loss_cls", "roi_box": "loss_bbox"}
    for ours, their_name in names.items():
        assert losses[ours].item() == pytest.approx(theirs["losses"][their_name], rel=1e-4)
    norms = {name: parameter.grad.double().norm().item() for name, parameter in detector.named_parameters()}
    assert np.linalg.norm(list(norms.values())) == pytest.approx(theirs["grad_norm_total"], rel=1e-3)
    for key, norm in theirs["grad_norms"].items():
        assert norms[our_name(key)] == pytest.approx(norm, rel=1e-3), key


@torch.no_grad()
def test_anchor_assignment(load, shared, image, inputs):
    detector, theirs = load("strip-rcnn-s").detector, np.load(shared / "reference/strip-rcnn-s/train.npz")
    anchors = torch.cat([level.anchors for level in detector.rpn(detector.features(image))])
    assigned, _ = assign_anchors(anchors, SIZE, all_labelled(inputs["gt_boxes"], inputs["gt_labels"]), EVERYTHING)
    assert (assigned.clamp(max=0) + 1).tolist() == theirs["rpn_labels"].tolist()
    wanted = detector.rpn.coder.encode(anchors[assigned >= 0], inputs["gt_boxes"][assigned[assigned >= 0]])
    assert_dense(wanted, theirs["rpn_pos_targets"])
