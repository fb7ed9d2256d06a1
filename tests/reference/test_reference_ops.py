"""Geometry and sampling against mmcv's and mmrotate's outputs."""

import numpy as np
import pytest
import torch

from rsdet.datasets.labelled import minimum_rectangles, outlines
from rsdet.geometry.boxes import corners, from_corners, hulls, upright
from rsdet.geometry.coders import MidpointCoder, RotatedCoder, decode_hulls
from rsdet.geometry.detections import Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.geometry.overlap import intersection_area, paired_iou, sparse_iou
from rsdet.models.cascade_head import REFINING_CODER, TURNING_CODER
from rsdet.models.fpn import STRIDES
from rsdet.models.hybrid_rpn import ANCHORED_STDS, FREE_STDS
from rsdet.models.ops.deform_conv import ModulatedDeformableConv
from rsdet.models.ops.roi_align import roi_align
from rsdet.models.proposals import grid_anchors
from rsdet.models.rpn import ASPECTS


@pytest.fixture(scope="module")
def ops(shared):
    return {name: torch.from_numpy(array) for name, array in np.load(shared / "reference/ops.npz").items()}


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-6, check_dtype=False)


def test_overlap(ops):
    first, second, iou = sparse_iou(ops["iou_a"], ops["iou_b"])
    assert_near(torch.zeros(64, 48).index_put((first, second), iou), ops["iou_exact"])
    a, b = ops["iou_a"][first], ops["iou_b"][second]
    assert_near(intersection_area(a, b) / a[:, 2:4].prod(1), ops["iof"][first, second])
    assert_near(paired_iou(ops["edge_a"], ops["edge_b"]), ops["edge_iou_exact"])


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_nms(ops, threshold):
    assert rotated_nms(ops["nms_boxes"], ops["nms_scores"], threshold).tolist() == ops[f"nms_keep_{threshold}"].tolist()


def test_nms_by_class(ops):
    box, label = (ops["mc_scores"][:, :-1] > 0.05).nonzero().T
    kept = Detections(ops["nms_boxes"][box], ops["mc_scores"][box, label], label).suppress(0.1).rows()[:100]
    assert_near(kept[:, :6], ops["mc_dets"])
    assert kept[:, 6].tolist() == ops["mc_labels"].tolist()


def test_roi_align_and_its_gradient(ops):
    features, rois = ops["align_feat"].clone().requires_grad_(), ops["align_rrois"]
    pooled = roi_align(features, rois[:, 1:], rois[:, 0].long(), 4).permute(0, 3, 1, 2)
    pooled.backward(ops["align_grad_out"])
    assert_near(pooled, ops["align_rotated"])
    assert_near(features.grad, ops["align_rotated_grad"])


def test_coders(ops):
    assert_near(MidpointCoder().encode(ops["coder_hrois"], ops["coder_gt"]), ops["midpoint_encoded"])
    assert_near(MidpointCoder().decode(ops["coder_hrois"], ops["midpoint_deltas"]), ops["midpoint_decoded"])
    assert_near(RotatedCoder().encode(ops["coder_rrois"], ops["coder_gt"]), ops["rot_encoded"])
    assert_near(RotatedCoder().decode(ops["coder_rrois"], ops["rot_deltas"], (180, 200)), ops["rot_decoded"])


def test_ha_rdets_coders(ops):
    for name, coder, rois, size in (
        ("h2r", TURNING_CODER, upright(ops["coder_hrois"]), None),
        ("rot_ha", REFINING_CODER, ops["coder_rrois"], (180, 200)),
    ):
        assert_near(coder.encode(rois, ops["coder_gt"]), ops[f"{name}_encoded"])
        assert_near(coder.decode(rois, ops[f"{name}_deltas"], size), ops[f"{name}_decoded"])
    for name, stds in (("h0", FREE_STDS), ("h1", ANCHORED_STDS)):
        decoded = decode_hulls(ops["coder_hrois"], ops[f"{name}_deltas"], stds)
        assert_near(decoded.clamp(min=0).minimum(torch.tensor([200, 180] * 2)), ops[f"{name}_decoded"])


def test_upright_roi_align(ops):
    for roi, expected in zip(ops["align_hrois"], ops["align_horizontal"], strict=True):
        box = upright(roi[None, 1:])
        samples = (box[0, [3, 2]] / 28).ceil().long().tolist()
        if min(samples) > 0:  # a proposal without area is dropped before it is pooled
            assert_near(roi_align(ops["align_feat"], box, roi[:1], 4, samples)[0].permute(2, 0, 1), expected)


@pytest.mark.parametrize(("name", "stride", "groups"), [("dcn", 1, 1), ("dcn2", 2, 4)])
def test_deformable_convolution(ops, name, stride, groups):
    conv, offsets = ModulatedDeformableConv(8, stride, groups, 1), ops[f"{name}_offset"]
    conv.taps.weight.data = ops[f"{name}_weight"]
    mask = ops.get(f"{name}_mask", torch.ones_like(offsets[:, :9]))
    assert_near(conv.deform(ops["dcn_x"], offsets, mask), ops[f"{name}_out"])


def test_corners_hulls_and_anchors(ops):
    assert_near(corners(ops["coder_gt"]).flatten(1), ops["coder_gt_corners"])
    assert_near(hulls(ops["coder_gt"]), ops["coder_gt_hbox"])
    assert_near(torch.stack([grid_anchors(2, 3, stride, 8, ASPECTS, "cpu") for stride in STRIDES]), ops["anchors_2x3"])


def test_labels_become_the_same_rectangles(ops):
    ours = from_corners(torch.from_numpy(minimum_rectangles(outlines(ops["quad"].view(-1, 4, 2).double().numpy()))))
    theirs = ops["quad_to_box"].double()
    torch.testing.assert_close(ours[:, 2:4].prod(1), theirs[:, 2:4].prod(1), rtol=1e-4, atol=0)
    # A symmetric quadrilateral has two smallest rectangles, and either is right.
    assert (paired_iou(ours, theirs) > 1 - 1e-4).double().mean() > 0.9
