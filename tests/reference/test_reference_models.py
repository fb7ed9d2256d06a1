"""Strip R-CNN against the authors' code, loaded from files in their layout."""

import functools
import itertools
import json

import cv2
import numpy as np
import pytest
import torch
from reference_data import assert_dense, assert_same_boxes, seeded_state

from rsdet.checkpoints.key_names import our_name
from rsdet.checkpoints.store import load_model
from rsdet.classes import DOTA_CLASSES
from rsdet.detection.predictor import Predictor
from rsdet.geometry.boxes import hulls, upright
from rsdet.models.assignment.targets import AssignerConfig, Sampler, Targets
from rsdet.models.hybrid_rpn import assign_cells
from rsdet.models.ops.roi_align import pyramid_level
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.models.preprocess import network_input
from rsdet.models.proposals import assign_anchors

SIZE = (256, 320)
EVERYTHING = AssignerConfig(Sampler(0.7, 0.3, 10**6, 0.5, rescue_iou=0.3), Sampler(0.5, 0.5, 10**6, 0.25))
EVERYTHING_HYBRID = AssignerConfig(
    Sampler(0.7, 0.7, 10**6, 0.5, rescue_iou=0.3), EVERYTHING.rois, anchors_inside_only=False
)
TWO_STAGE = [
    "strip-rcnn-s", "strip-rcnn-t", "strip-rcnn-s-unshared", "lsknet-s", "oriented-rcnn-r50",
    "ha-rdet-r50", "ha-rdet-r101", "ha-rdet-x101-dcn",
]  # fmt: skip


@pytest.fixture(scope="module")
def load(shared, tmp_path_factory):
    @functools.lru_cache(3)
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


def assert_maps(theirs, **kinds):
    for prefix, maps in kinds.items():
        for level, values in enumerate(maps, 2 if "c2" in theirs else 3):
            step = {2: 3, 3: 2}.get(level, 1)
            assert_dense(values[0, ::5, ::step, ::step], theirs[f"{prefix}{level}"])


def assert_proposals(detector, maps, theirs):
    levels, hybrid = detector.rpn(maps, [SIZE]), "rpn1_cls_p2" in theirs
    for number, level in enumerate(levels, 2):
        for kind, values in (("cls", level.logits), ("reg", level.deltas)):
            by_cell = values.reshape(*level.source.shape[2:], -1).permute(2, 0, 1)
            assert_dense(by_cell, theirs[f"rpn{'1' * hybrid}_{kind}_p{number}"])
        if hybrid:
            assert_dense(level.anchors[0], theirs[f"rpn0_boxes_p{number}"])
    boxes, scores, *_ = detector.rpn.propose(levels, torch.tensor([SIZE]), 2000)
    rows = theirs["proposals"]
    if hybrid:
        rows = np.column_stack([upright(torch.from_numpy(rows[:, :4])), rows[:, 4]])
    assert_same_boxes(boxes, scores, torch.zeros(len(boxes)), rows, np.zeros(len(rows)))


def assert_head(head, maps, rois, theirs, prefix="roi", size=SIZE):
    features = head.pool(maps, rois, torch.zeros(48, dtype=torch.long))
    if f"{prefix}_feats" in theirs:
        assert pyramid_level(rois).tolist() == theirs[f"{prefix}_level"].tolist()
        assert_dense(features.permute(0, 3, 1, 2)[:, ::32], theirs[f"{prefix}_feats"])
    logits, hidden = head.classify(features)
    deltas = head.localise(features, hidden, torch.arange(48))
    assert_dense(logits, theirs[f"{prefix}_cls"])
    assert_dense(deltas.flatten(1), theirs[f"{prefix}_reg"])
    assert_dense(
        torch.cat([head.coder.decode(rois, each, size) for each in deltas.unbind(1)], 1), theirs[f"{prefix}_boxes"]
    )


@pytest.mark.parametrize("tuned", [False, True], ids=["plain", "tuned"])
@pytest.mark.parametrize("name", TWO_STAGE)
@torch.no_grad()
def test_two_stage_models(name, tuned, load, shared, image, inputs):
    model, theirs = load(name), np.load(shared / "reference" / name / "vectors.npz")
    assert model.info.architecture == name.removesuffix("-dcn")
    detector = optimize_for_inference(model.detector, torch.device("cpu"), torch.float32) if tuned else model.detector
    maps = detector.neck(stages := detector.backbone(image))
    if "proposals" in theirs:
        assert_maps(theirs, c=stages, p=maps)
        assert_proposals(detector, maps, theirs)
    if name.startswith("ha-rdet"):
        assert_head(detector.head.upright, maps, upright(inputs["hrois"]), theirs, "roi0", size=None)
        assert_head(detector.head.oriented, maps, inputs["rois"], theirs, "roi1")
    else:
        assert_head(detector.head, maps, inputs["rois"], theirs)
    (found,) = detector.predict(image, [SIZE])
    assert_same_boxes(found.boxes, found.scores, found.labels, theirs["dets"], theirs["labels"])


@pytest.mark.parametrize(("name", "limit", "distance"), [("rtmdet-r-tiny", 1e-4, 0.05), ("rtmdet-r-l", 5e-4, 0.2)])
@torch.no_grad()
def test_rtmdet(name, limit, distance, load, shared, image, pixels):
    model, theirs = load(name), np.load(shared / "reference" / name / "vectors.npz")
    stages = model.detector.backbone(image.flip(1))
    assert_maps(theirs, c=stages, p=model.detector.neck(stages))
    for level, outputs in enumerate(model.detector(image.flip(1)), 3):
        for kind, values in zip(("cls", "dist", "angle"), outputs, strict=True):
            assert_dense(values[0], theirs[f"head_{kind}_p{level}"], limit)
    found = Predictor(model, "cpu", "fp32")(pixels, 0.05)
    assert_same_boxes(found.boxes, found.scores, found.labels, theirs["dets"], theirs["labels"], distance)


@pytest.mark.parametrize("name", ["rtmdet-r-tiny", "ha-rdet-r50", "strip-rcnn-s"])
def test_resizing_pipeline(name, load, shared, pixels):
    theirs = np.load(shared / "reference" / name / "pipeline.npz")
    found = Predictor(load(name), "cpu", "fp32", fit_px=1024)(pixels, 0.05)
    assert_same_boxes(found.boxes, found.scores, found.labels, theirs["dets"], theirs["labels"])


def all_labelled(boxes, labels):
    return Targets(torch.as_tensor(boxes), torch.as_tensor(labels), torch.ones(15, dtype=torch.bool), torch.zeros(0, 5))


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        *itertools.product(["strip-rcnn-s", "oriented-rcnn-r50"], ["batch1", "batch2"]),
        ("ha-rdet-r50", "batch1_repaired"),
    ],
)
def test_losses_and_gradients(name, batch, load, shared, image, inputs):
    folder, detector = shared / "reference" / name, load(name).detector
    theirs, arrays = json.loads((folder / "train.json").read_text())[batch], np.load(folder / "train.npz")
    targets = [all_labelled(inputs["gt_boxes"], inputs["gt_labels"])]
    if batch == "batch2":
        image = torch.cat([image, image.flip(3)])
        targets.append(all_labelled(arrays["gt_boxes_flipped"], arrays["gt_labels_flipped"]))
    detector.zero_grad()
    hybrid = name.startswith("ha-rdet")
    losses = detector.losses(image, [SIZE] * len(targets), targets, EVERYTHING_HYBRID if hybrid else EVERYTHING)
    sum(losses.values()).backward()
    order = ["rpn_free_box", "rpn_class", "rpn_box", "upright_roi_class", "upright_roi_box", "roi_class", "roi_box"]
    ours = [losses[term].item() for term in order if term in losses]
    assert [*ours, sum(ours)] == pytest.approx(list(theirs["losses"].values()), rel=1e-4)
    norms = {
        key: value.grad.double().norm().item() for key, value in detector.named_parameters() if value.requires_grad
    }
    assert np.linalg.norm(list(norms.values())) == pytest.approx(theirs["grad_norm_total"], rel=1e-3)
    for key, norm in theirs["grad_norms"].items():
        assert norms[our_name(key, name)] == pytest.approx(norm, rel=1e-3), key


@torch.no_grad()
def test_anchor_assignment(load, shared, image, inputs):
    detector, theirs = load("strip-rcnn-s").detector, np.load(shared / "reference/strip-rcnn-s/train.npz")
    anchors = torch.cat([level.anchors[0] for level in detector.rpn(detector.features(image), [SIZE])])
    assigned, _ = assign_anchors(anchors, SIZE, all_labelled(inputs["gt_boxes"], inputs["gt_labels"]), EVERYTHING)
    assert (assigned.clamp(max=0) + 1).tolist() == theirs["rpn_labels"].tolist()
    wanted = detector.rpn.coder.encode(anchors[assigned >= 0], inputs["gt_boxes"][assigned[assigned >= 0]])
    assert_dense(wanted, theirs["rpn_pos_targets"])


def test_cell_assignment(shared, inputs):
    theirs = np.load(shared / "reference/ha-rdet-r50/train.npz")["rpn0_assigned"]
    ours = assign_cells(hulls(inputs["gt_boxes"]), [(64 >> level, 80 >> level) for level in range(5)])
    assert (ours + 1).clamp(min=0).tolist() == theirs.clip(0).tolist()
