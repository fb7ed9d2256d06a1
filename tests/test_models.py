import numpy as np
import pytest
import timm
import torch
from torch import nn

from rsdet.checkpoints.model_file import load_model
from rsdet.geometry.detections import Detections
from rsdet.models.architectures import build_detector
from rsdet.models.mobilenet import TIMM_NAME, MobileNet
from rsdet.models.rpn import Proposals
from rsdet.models.rpn_loss import assign_anchors
from rsdet.models.targets import Targets
from rsdet.models.tuning import tune
from rsdet.models.winograd import WinogradConv
from rsdet.training.loop import CROP_TEACHING


@pytest.mark.parametrize("block", [6, 7])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 9), (1, 130, 257), (300, 7, 7), (0, 7, 7), (1, 4, 1600)])
@torch.no_grad()
def test_winograd_equals_the_convolution(block, shape):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(8, 6, 3, padding=1), torch.randn(shape[0], 8, *shape[1:])
    torch.testing.assert_close(WinogradConv(conv, block)(x), conv(x), atol=3e-4, rtol=0)


@torch.no_grad()
def test_the_small_backbone_is_timms(monkeypatch):
    theirs, ours = timm.create_model(TIMM_NAME).eval(), MobileNet().eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: theirs)
    ours.load_imagenet()
    image = torch.randn(1, 3, 96, 64)
    torch.testing.assert_close(ours(image)[-1], theirs.blocks[:4](theirs.bn1(theirs.conv_stem(image))))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
@torch.no_grad()
def test_tuning_keeps_the_function(dtype, limit):
    detector, image = load_model().detector, torch.randn(1, 3, 96, 128, generator=torch.manual_seed(0))
    tuned = tune(detector, torch.device("cpu"), dtype)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in tuned.modules())
    for ours, plain in zip(tuned.features(image.to(dtype)), detector.features(image), strict=True):
        assert (ours - plain).abs().max() < limit * plain.abs().max()
    assert tuned.predict(image.to(dtype), [(96, 128)])[0].boxes.dtype == torch.float32


def test_the_proposal_budget_grows_to_fit_a_crowd(monkeypatch):
    detector = build_detector("strip-rcnn-n", 1).eval()
    crowd = torch.tensor([[10.0 * x, 10.0 * y, 8, 4, 0] for x in range(60) for y in range(50)])

    def propose(levels, image, budget, *_):
        return Proposals(crowd[:budget], torch.ones(3000)[:budget], 0.9 * (budget < 3000))

    def refine(maps, proposals, *_):
        return Detections(proposals, torch.ones(len(proposals)), torch.zeros(len(proposals), dtype=torch.long))

    monkeypatch.setattr(detector.rpn, "propose", propose)
    monkeypatch.setattr(detector, "_refine", refine)
    assert len(detector.predict(torch.zeros(1, 3, 64, 64), [(64, 64)])[0]) == 3000


def targets(boxes, labelled=(True, True)):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(-1, 5)
    return Targets(boxes, torch.zeros(len(boxes), dtype=torch.long), torch.tensor(labelled), torch.zeros(0, 5))


@pytest.mark.parametrize("kind", ["empty", "sub-pixel", "10,000"])
def test_hard_batches_give_finite_losses_and_gradients(kind):
    crowd = np.random.default_rng(0).uniform((0, 0, 6, 3, -1.5), (256, 256, 12, 6, 1.5), (10_000, 5))
    boxes = {"empty": [], "sub-pixel": [[9, 9, 0.3, 0.01, 0.4], [40, 40, 200, 0.05, 0]], "10,000": crowd}[kind]
    detector = build_detector("strip-rcnn-n", 2)
    total = sum(
        detector.losses(torch.randn(2, 3, 256, 256), [(256, 256)] * 2, [targets(boxes)] * 2, CROP_TEACHING).values()
    )
    total.backward()
    assert total > 0 and torch.nn.utils.clip_grad_norm_(detector.parameters(), 1).isfinite()


def test_unlabelled_classes_are_not_taught_as_background():
    detector, image = build_detector("strip-rcnn-n", 2), torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        detector.head.class_logits.bias[1] = 30  # it takes everything for class 1

    def class_loss(labelled):
        return detector.losses(image, [(64, 64)] * 2, [targets([], labelled)] * 2, CROP_TEACHING)["roi_class"]

    assert class_loss((True, False)) < 1e-3 and class_loss((True, True)) > 10


def test_unsure_boxes_are_neither_objects_nor_background():
    anchors = torch.tensor([[0.0, 0, 20, 20], [50, 50, 70, 70], [100, 100, 120, 120]])
    labels = targets([[10, 10, 20, 20, 0]])
    labels = Targets(labels.boxes, labels.labels, labels.labelled, torch.tensor([[60.0, 60, 20, 20, 0]]))
    assert assign_anchors(anchors, (128, 128), labels, CROP_TEACHING)[0].tolist() == [0, -2, -1]
