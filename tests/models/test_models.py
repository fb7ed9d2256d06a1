import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import detections
from torch import nn

from rsdet.checkpoints.store import load_model
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.models.architectures import build_detector
from rsdet.models.assignment.targets import AssignerConfig, Sampler, Targets
from rsdet.models.backbones.mobilenet import TIMM_NAME, MobileNet
from rsdet.models.backbones.resnet import ResNet
from rsdet.models.cascade_head import CascadeHead
from rsdet.models.detector import Detector
from rsdet.models.fpn import FeaturePyramid
from rsdet.models.hybrid_rpn import HybridAnchorRpn
from rsdet.models.ops.cpu_layers import DepthwiseConv, Dropout
from rsdet.models.ops.deform_conv import ModulatedDeformableConv
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.models.optimize.int8 import Int8Conv, Int8Linear
from rsdet.models.optimize.winograd import TrainableWinogradConv, WinogradConv
from rsdet.models.proposals import assign_anchors
from rsdet.models.rpn import OrientedRpn
from rsdet.models.scale_ranges import join_ranges, reduce
from rsdet.models.strip_head import StripHead
from rsdet.models.stripnet import StripNet
from rsdet.support.hardware import has_bf16
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.trainer import assigner_for

CROP_ASSIGNER = assigner_for(build_detector("strip-rcnn-n", 1), TrainingSettings("strip-rcnn-n"))


@pytest.mark.parametrize(("block", "dilation"), [(4, 1), (6, 1), (6, 3), (7, 1)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 9), (1, 130, 257), (300, 7, 7), (0, 7, 7), (1, 4, 1600)])
@torch.no_grad()
def test_winograd_equals_the_convolution(block, dilation, shape):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(8, 6, 3, padding=dilation, dilation=dilation), torch.randn(shape[0], 8, *shape[1:])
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
    tuned = optimize_for_inference(detector, torch.device("cpu"), dtype)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in tuned.modules())
    for ours, plain in zip(tuned.features(image.to(dtype)), detector.features(image), strict=True):
        assert (ours - plain).abs().max() < limit * plain.abs().max()
    assert tuned.predict(image.to(dtype), [(96, 128)])[0].boxes.dtype == torch.float32


@torch.no_grad()
def test_a_tuned_network_passes_an_overflow_on():
    layers = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4), nn.ReLU())
    tuned = optimize_for_inference(layers, torch.device("cpu"), torch.float32)
    x = torch.randn(50, 8, 3, 3)
    torch.testing.assert_close(tuned(x), layers(x))
    assert tuned(x * torch.nan).isnan().all()


def test_the_proposal_budget_grows_to_fit_a_crowd(monkeypatch):
    detector = build_detector("strip-rcnn-n", 1).eval()
    # 4,096 promising anchors, one in each cell of the finest level, and a head that accepts them all.
    with torch.no_grad():
        for layer in (
            detector.rpn.objectness,
            detector.rpn.deltas,
            detector.head.class_logits,
            detector.head.box_deltas,
        ):
            layer.weight.zero_()
        detector.rpn.objectness.bias.copy_(torch.tensor([-9, 3, -9]))
        detector.rpn.deltas.bias.view(3, 6)[1] = torch.tensor([0, 0, -2, -2, 1, 1])
        detector.head.class_logits.bias[0] = 5
    found = detector.predict(torch.zeros(1, 3, 256, 256), [(256, 256)])[0]
    assert len(found.boxes[:, :2].round().unique(dim=0)) == 64 * 64
    # With a budget of 8 for each image, both images of a batch need further attempts.
    for found in detector.predict(torch.zeros(2, 3, 32, 32), [(32, 32)] * 2, budget=1):
        assert len(found.boxes[:, :2].round().unique(dim=0)) == 8 * 8


@pytest.mark.parametrize("kind", ["floor", "papers", "hybrid"])
def test_an_image_gets_the_same_boxes_in_a_batch_as_alone(kind):
    torch.manual_seed(0)
    rpn = HybridAnchorRpn(8) if kind == "hybrid" else OrientedRpn(8, min_objectness=0.02 * (kind == "floor"))
    head = CascadeHead(8, 16, 3) if kind == "hybrid" else StripHead(8, 16, 3)
    detector = Detector(backbone=StripNet([8] * 4, [1] * 4), neck=FeaturePyramid([8] * 4, 8), rpn=rpn, head=head).eval()
    nn.init.normal_(rpn.objectness.weight)
    images, sizes = torch.randn(3, 3, 96, 64), [(96, 64), (70, 64), (96, 40)]
    for image, size, found in zip(images, sizes, detector.predict(images, sizes, budget=12), strict=True):
        assert len(found) > 2
        torch.testing.assert_close(
            found.rows(), detector.predict(image[None], [size], budget=12)[0].rows(), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("rotate_taps", [False, True])
def test_o_aware_taps_follow_the_true_angle_only_when_asked(monkeypatch, rotate_taps):
    rpn, seen = HybridAnchorRpn(8), []
    maps = [torch.randn(1, 8, 32 >> level, 32 >> level) for level in range(5)]
    levels = rpn(maps, [(128, 128)])
    rpn.aware_conv.register_forward_pre_hook(lambda _, given: seen.append(torch.cat(given[2:], 2)))
    assigner = AssignerConfig(
        Sampler(0.7, 0.7, 10**6, 0.5, rescue_iou=0.3), anchors_inside_only=False, rotate_taps=rotate_taps
    )
    rpn.losses(levels, [(128, 128)], [targets([[64, 64, 40, 12, -0.6]])], assigner)
    taps = torch.cat(seen)
    along = taps[:, 5] - taps[:, 3]
    angles = torch.atan2(along[:, 1], along[:, 0])
    turned = angles.abs() > 1e-4
    assert along.norm(dim=1).min() > 1  # every cell's taps are spread, as at inference
    assert bool(turned.any()) == rotate_taps and turned.sum() < 10
    assert angles[turned].tolist() == pytest.approx([-0.6] * int(turned.sum()), abs=1e-4)


def test_deformable_gradients_equal_torchvisions():
    torch.manual_seed(0)
    conv = ModulatedDeformableConv(8, 2, 4, 2)
    given = [torch.randn(2, channels, side, side, requires_grad=True) for channels, side in ((8, 9), (36, 5), (18, 5))]
    theirs = torchvision.ops.deform_conv2d(given[0], given[1], conv.taps.weight, stride=2, padding=1, mask=given[2])
    gradients = [
        torch.autograd.grad(out.square().sum(), [*given, conv.taps.weight]) for out in (conv.deform(*given), theirs)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("mixture", ["StripNet under HA-RDet's heads", "the strip head on a ResNet"])
def test_the_papers_mixtures_learn_and_predict(mixture):
    widths = (32, 64, 160, 256)
    if mixture.startswith("StripNet"):
        backbone, rpn, head = StripNet(widths, (1, 1, 1, 1)), HybridAnchorRpn(32), CascadeHead(32, 64, 2)
    else:
        backbone, rpn, head, widths = ResNet("r50"), OrientedRpn(32), StripHead(32, 64, 2), (256, 512, 1024, 2048)
    detector, images = (
        Detector(backbone=backbone, neck=FeaturePyramid(widths, 32), rpn=rpn, head=head),
        torch.randn(2, 3, 96, 96),
    )
    sum(
        detector.losses(
            images, [(96, 96)] * 2, [targets([[48, 48, 40, 24, 0.3]]), targets([])], AssignerConfig()
        ).values()
    ).backward()
    assert all(value.grad.isfinite().all() for value in detector.parameters() if value.requires_grad)
    assert len(detector.eval().predict(images, [(96, 96)] * 2)[1]) > 0


def test_resnets_take_timms_weights(monkeypatch):
    theirs, ours = timm.create_model("resnet50", zero_init_last=False).eval(), ResNet("r50").train()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: theirs)
    ours.load_imagenet()
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(ours(image)[-1], theirs.forward_features(image))


def targets(boxes, labelled=(True, True)):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(-1, 5)
    return Targets(boxes, torch.zeros(len(boxes), dtype=torch.long), torch.tensor(labelled), torch.zeros(0, 5))


@pytest.mark.parametrize("kind", ["empty", "sub-pixel", "sub-pixel in bf16", "10,000"])
def test_hard_batches_give_finite_losses_and_gradients(kind):
    crowd = np.random.default_rng(0).uniform((0, 0, 6, 3, -1.5), (256, 256, 12, 6, 1.5), (10_000, 5))
    boxes = {"empty": [], "sub-pixel": [[9, 9, 0.3, 0.01, 0.4], [40, 40, 200, 0.05, 0]], "10,000": crowd}[
        kind.split()[0]
    ]
    detector = build_detector("strip-rcnn-n", 2)
    detector.rpn.objectness.bias.data.fill_(-2)  # so that even empty ground has false alarms to learn from
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in kind):
        losses = detector.losses(torch.randn(2, 3, 256, 256), [(256, 256)] * 2, [targets(boxes)] * 2, CROP_ASSIGNER)
    total = sum(losses.values())
    total.backward()
    assert total > 0 and torch.nn.utils.clip_grad_norm_(detector.parameters(), 1).isfinite()


def test_unlabelled_classes_are_not_taught_as_background():
    detector, image = build_detector("strip-rcnn-n", 2), torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        detector.head.class_logits.bias[1] = 30  # it takes everything for class 1
        detector.rpn.objectness.bias.zero_()

    def class_loss(labelled):
        return detector.losses(image, [(64, 64)] * 2, [targets([], labelled)] * 2, CROP_ASSIGNER)["roi_class"]

    assert class_loss((True, False)) < 1e-3 and class_loss((True, True)) > 10


def test_ignored_boxes_are_neither_objects_nor_background():
    anchors = torch.tensor([[0.0, 0, 20, 20], [50, 50, 70, 70], [100, 100, 120, 120]])
    labels = targets([[10, 10, 20, 20, 0]])
    labels = Targets(labels.boxes, labels.labels, labels.labelled, torch.tensor([[60.0, 60, 20, 20, 0]]))
    assert assign_anchors(anchors, (128, 128), labels, AssignerConfig())[0].tolist() == [0, -2, -1]


@pytest.mark.parametrize("architecture", ["strip-rcnn-t", "ha-rdet-x101", "lsknet-t", "rtmdet-r-tiny"])
@pytest.mark.parametrize("int8", [False, True])
def test_every_family_predicts_in_bf16(architecture, int8):
    if int8 and not has_bf16(torch.device("cpu")):
        pytest.skip("int8 is paired with bf16 only on a CPU that has it, and emulating both takes minutes")
    tuned = optimize_for_inference(build_detector(architecture, 2), torch.device("cpu"), torch.bfloat16, int8)
    (found,) = tuned.predict(torch.randn(1, 3, 64, 64).bfloat16(), [(64, 64)], min_score=0.01, budget=20)
    assert found.boxes.dtype == torch.float32 and found.boxes.isfinite().all()


@pytest.mark.parametrize("layer", ["3x3", "dilated", (5, 5), (1, 19)])
def test_faster_layers_have_the_stock_gradients(layer):
    torch.manual_seed(0)
    if isinstance(layer, str):
        dilation = 3 if layer == "dilated" else 1
        stock = nn.Conv2d(8, 8, 3, padding=dilation, dilation=dilation)
        ours, plain = TrainableWinogradConv(stock, 6), stock
    else:
        ours = stock = DepthwiseConv(8, *layer)
        plain = lambda x: nn.Conv2d.forward(stock, x)  # noqa: E731
    x, gradient = torch.randn(2, 2, 8, 37, 50).unbind()
    given = [x.contiguous(memory_format=torch.channels_last).requires_grad_(), stock.weight, stock.bias]
    outputs = [run(given[0]) for run in (ours, plain)]
    assert type(outputs[0].grad_fn) is not type(outputs[1].grad_fn)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, given, gradient)] for y in outputs), atol=5e-3, rtol=1e-3)


def test_dropout_keeps_its_rate_and_the_mean():
    torch.manual_seed(0)
    x = torch.ones(2, 16, 100, 100, requires_grad=True)
    y = Dropout(0.1)(x)
    assert (y == 0).float().mean((0, 2, 3)).tolist() == pytest.approx([0.1] * 16, abs=0.01)
    assert y.mean().item() == pytest.approx(1, abs=0.003) and torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("low", "high"), [(-3, 5), (0, 900), (-2, -1), (0, 0), (1e-4, 2e-4)])
@torch.no_grad()
def test_int8_layers_are_close_on_any_range(dtype, low, high):
    torch.manual_seed(0)
    conv, pointwise, linear = nn.Conv2d(32, 24, 3, 2, 1), nn.Conv2d(200, 24, 1), nn.Linear(300, 24)
    for exact, rough, shape in (
        (conv, Int8Conv(conv), (2, 32, 9, 9)),
        (pointwise, Int8Linear(pointwise.weight, pointwise.bias), (2, 200, 5, 9)),
        (linear, Int8Linear(linear.weight, linear.bias), (7, 300)),
    ):
        x = torch.empty(shape).uniform_(low, high).to(dtype)
        assert (rough(x) - exact(x.float())).norm() < 0.02 * exact(x.float()).norm()


def test_a_long_object_comes_whole_from_the_reduced_tile_and_its_neighbours_stay():
    ship, bow, crane, boat = [400, 100, 600, 80, 0], [620, 100, 150, 70, 0], [300, 100, 20, 8, 0], [400, 160, 90, 20, 0]
    close_up = detections([[*bow, 0.95, 0], [*crane, 0.9, 1], [*boat, 0.8, 0]])
    joined = join_ranges(close_up, detections([[*ship, 0.78, 0], [*boat, 0.99, 0]]), 256)
    assert joined.rows().tolist() == [[*crane, 0.9, 1], [*boat, 0.8, 0], [*ship, 0.78, 0]]
    # A faint long box, such as one over a row of boats, does not displace a sure one inside it.
    assert join_ranges(close_up, detections([[*ship, 0.3, 0]]), 256).rows().tolist() == close_up.rows().tolist()
    pixels = torch.randint(256, (2, 20, 31, 3), dtype=torch.uint8)
    torch.testing.assert_close(
        reduce(pixels), torch.nn.functional.avg_pool2d(pixels.movedim(3, 1).float(), 3).movedim(1, 3)
    )


@pytest.mark.parametrize("seed", range(5))
def test_joining_the_ranges_is_nms_where_nothing_is_a_fragment(seed):
    generator = torch.manual_seed(seed)
    rows = torch.rand(2, 30, 7, generator=generator) * torch.tensor([900, 900, 0, 0, 3, 1, 2])
    # Thin boxes of one size that cross are never mostly within each other.
    rows[..., 2:4], rows[0, :, 4], rows[1, :, 4] = torch.tensor([200.0, 70]), 0, 1.5
    near, far = (Detections.from_rows(part).suppress(NMS_IOU) for part in rows)
    expected = Detections.join([near, far]).suppress(NMS_IOU)
    assert len(expected) < len(near) + len(far) and torch.equal(join_ranges(near, far, 256).rows(), expected.rows())


def test_only_the_peaks_of_objectness_become_proposals():
    rpn = OrientedRpn(4, anchor_scale=1)
    rpn.keep_to_peaks()
    (level, *_) = rpn([torch.zeros(1, 4, 8, 8)] * 5, [(32, 32)])
    logits = level.logits.view(8, 8, 3).fill_(-9)
    # A peak, another aspect of its cell, its neighbour, a peak two cells away, one in a corner, and a faint one.
    logits[[3, 3, 4, 3, 7, 0], [3, 3, 4, 1, 7, 6], [1, 0, 1, 2, 0, 1]] = torch.tensor([2, 1.9, 1.8, 1, 0, -2])
    proposed = rpn.propose([level], torch.tensor([[32, 32]]), 100, rpn.min_objectness)
    assert proposed.boxes[:, :2].tolist() == [[12, 12], [4, 12], [28, 28]]
    # Their anchors are 4, 5.7 and 5.7 pixels long.
    long = rpn.propose(
        [level._replace(deltas=torch.tensor([0, 0, 0, 0, 0.99, 0.99]).expand(1, 192, 6))],
        torch.tensor([[32, 32]]),
        100,
        rpn.min_objectness,
        5,
    )
    assert long.boxes[:, :2].tolist() == [[4, 12], [28, 28]]
