import numpy as np
import pytest
import shapely
import torch
import torch.nn.functional as F

from rsdet.geometry.boxes import corners
from rsdet.models.architectures import build_detector
from rsdet.models.assignment.quality_losses import task_aligned_losses
from rsdet.models.assignment.targets import IGNORED, AssignerConfig, Targets
from rsdet.models.assignment.task_aligned import BatchTargets, assign
from rsdet.models.ops.cpu_layers import DepthwiseConv
from rsdet.models.proposals import LevelOutput
from rsdet.models.rpn import OrientedRpn
from rsdet.models.strip_head import StripHead


def spaced_targets(rng, count, ignored=0):
    """Objects from 8 to 200 pixels long, on a grid that keeps their centres apart."""
    cells = rng.permutation(16)[: count + ignored]
    centres = np.column_stack([cells % 4, cells // 4]) * 64 + rng.uniform(16, 48, (len(cells), 2))
    length = np.exp(rng.uniform(np.log(8), np.log(200), len(cells)))
    shapes = [length, length / rng.uniform(1, 3, len(cells)).clip(length / 25), rng.uniform(-1.5, 1.5, len(cells))]
    boxes = torch.tensor(np.column_stack([centres, *shapes])).float()
    return Targets(boxes[:count], torch.arange(count) % 2, torch.tensor([True, True]), boxes[count:])


@pytest.mark.parametrize("seed", range(4))
def test_every_object_gets_anchors_of_its_own_near_its_centre(seed):
    rng, detector = np.random.default_rng(seed), build_detector("strip-rcnn-n", 2)
    targets = BatchTargets.of([spaced_targets(rng, count) for count in (9, 0, 3)])
    levels = detector.rpn([torch.randn(3, 64, 64 >> level, 64 >> level) for level in range(5)], [])
    dense = LevelOutput(*(torch.cat([level[field] for level in levels], 1) for field in range(3)), None)
    anchor, target = assign(detector.rpn, levels, dense, targets)
    assert target.unique().tolist() == list(range(12))
    assert len(set(zip(targets.image[target].tolist(), anchor.tolist(), strict=True))) == len(anchor)
    centres, objects = dense.anchors[0, anchor].view(-1, 2, 2).mean(1), targets.boxes[target]
    assert ((centres - objects[:, :2]).norm(dim=1) < objects[:, 2] + 4).all()


def test_the_best_match_is_shapelys_within_each_image():
    rng = np.random.default_rng(0)
    images = [spaced_targets(rng, 5, ignored=2), spaced_targets(rng, 1, ignored=6)]
    objects = torch.stack([torch.cat([image.boxes, image.ignore_boxes]) for image in images])
    boxes = objects.flip(1) + torch.tensor([1.0, -1, 2, 1, 0.05])
    targets = BatchTargets.of(images)
    iou, match = targets.best_match(boxes)
    ours, theirs = shapely.polygons(corners(boxes))[:, :, None], shapely.polygons(corners(objects))[:, None]
    expected = shapely.area(shapely.intersection(ours, theirs)) / shapely.area(shapely.union(ours, theirs))
    assert iou.numpy() == pytest.approx(expected.max(2), abs=1e-4) and (match.numpy() == expected.argmax(2)).all()
    assert (targets.padded_labels.gather(1, match) == IGNORED).sum(1).tolist() == [2, 6]


def test_proposals_on_an_ignored_box_are_not_taught_as_background():
    detector, image = build_detector("strip-rcnn-n", 2), torch.randn(2, 3, 32, 32)
    detector.rpn.objectness.bias.data.zero_()
    grid = torch.tensor([[x, y, side, side, 0.0] for x in (0, 16, 32) for y in (0, 16, 32) for side in (20, 60, 170)])

    def losses(ignored):
        labels = Targets(torch.zeros(0, 5), torch.zeros(0).long(), torch.tensor([True, True]), ignored)
        return sum(detector.losses(image, [(32, 32)] * 2, [labels] * 2, AssignerConfig(task_aligned=True)).values())

    assert losses(grid) < 0.3 * losses(grid[:0])


@pytest.mark.parametrize(("logit", "is_weak"), [(-3, True), (9, False)])
def test_a_class_that_a_crop_does_not_label_is_never_rewarded_there(logit, is_weak):
    """A weak claim to it is taught as background, in both stages. A confident one is left alone."""
    detector = build_detector("strip-rcnn-n", 2)
    for layer, bias in ((detector.rpn.objectness, [-0.6] * 3), (detector.head.class_logits, [0, logit, 0])):
        layer.weight.data *= 1e-3
        layer.bias.data = torch.tensor(bias).float()
    labels = Targets(torch.zeros(0, 5), torch.zeros(0).long(), torch.tensor([True, False]), torch.zeros(0, 5))
    losses = detector.losses(torch.randn(2, 3, 64, 64), [(64, 64)] * 2, [labels] * 2, AssignerConfig(task_aligned=True))
    sum(losses.values()).backward()
    for push in (detector.head.class_logits.bias.grad[1], detector.rpn.objectness.bias.grad.sum()):
        assert push > 0 if is_weak else push == 0


@pytest.mark.parametrize(("kernel", "stride"), [((5, 5), 1), ((5, 5), 2), ((3, 3), 2), ((1, 11), 1)])
@pytest.mark.parametrize("size", [(8, 8), (9, 14)])
def test_depthwise_gradients_are_pytorchs(kernel, stride, size):
    conv, x = DepthwiseConv(6, *kernel, stride=stride), torch.randn(2, 6, *size, requires_grad=True)
    inputs = (x, conv.weight, conv.bias)
    outputs = conv(x), F.conv2d(*inputs, stride, conv.padding, groups=6)
    ours, theirs = (torch.autograd.grad(output.square().sum(), inputs) for output in outputs)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_offsets_that_overshoot_still_give_a_proposal_with_a_width():
    rpn = OrientedRpn(8)
    anchors, deltas = torch.tensor([[0.0, 0, 100, 100]]), torch.tensor([[0, 0, 0, 0, 1.2, -1.2]])
    assert rpn.decode(anchors, deltas, None)[0, 3] < 1e-3  # as in the papers
    rpn.keep_to_peaks()
    assert rpn.decode(anchors, deltas, None)[0, 2:4].tolist() == pytest.approx([141.4, 11.8], abs=0.1)


def test_false_peaks_are_taught_as_background_beside_a_crowd():
    """The left half is full of ignored cars, whose anchors are all more confident than any on the empty right half."""
    rpn, head = OrientedRpn(64, kernel=1, anchor_scale=4), StripHead(64, 64, 2, light=True)
    maps = [torch.rand(1, 64, 64 >> level, 64 >> level, requires_grad=True) for level in range(5)]
    levels = rpn(maps, [])
    for level in levels:
        level.logits.fill_(-9)
    finest = levels[0].logits.view(64, 64, 3)
    off_centre = (torch.arange(64) % 4 - 1).abs()
    finest[:, :32, 1], finest[8::16, 56, 1] = 9 - off_centre[:, None] - off_centre[:32], 0
    cars = torch.tensor([[x, y, 16, 16, 0.0] for x in range(4, 128, 16) for y in range(4, 256, 16)])
    labels = Targets(cars[:0], torch.zeros(0).long(), torch.tensor([True, True]), cars)
    losses = task_aligned_losses(rpn, head, maps, levels, [labels])
    for stage in ("rpn_class", "roi_class"):
        (gradient,) = torch.autograd.grad(losses[stage], maps[0], retain_graph=True)
        assert gradient[0, :, 8::16, 56].any(0).all()
