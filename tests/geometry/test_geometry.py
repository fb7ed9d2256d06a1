import math

import numpy as np
import pytest
import shapely
import torch
import torchvision
from helpers import iou, polygon

from rsdet.geometry.boxes import canonical, corners, from_corners, hulls
from rsdet.geometry.coders import MidpointCoder, RotatedCoder
from rsdet.geometry.nms import hull_nms, rotated_nms
from rsdet.geometry.overlap import paired_iou, sparse_iou, touching_pairs


def random_boxes(count, seed, spread=100):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.uniform((0, 0, 2, 2, -4), (spread, spread, 80, 30, 4), (count, 5)))


def shapes(boxes):
    return np.array([polygon(*box) for box in boxes.tolist()])


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
def test_iou_equals_polygon_clipping(dtype, limit):
    a, b = random_boxes(1000, 0).to(dtype), random_boxes(1000, 1).to(dtype)
    assert np.abs(paired_iou(a, b).numpy() - iou(shapes(a), shapes(b))).max() < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_iou_where_edges_coincide(dtype):
    a = random_boxes(3000, 2)
    _, _, w, h, angle = a.T
    along = torch.stack([w * angle.cos(), w * angle.sin(), 0 * w, 0 * w, 0 * w], 1)
    for b, expected in (
        (a, 1),
        (a + torch.tensor([0, 0, 0, 0, math.pi]), 1),
        (torch.column_stack([a[:, :2], h, w, angle + math.pi / 2]), 1),
        (a * torch.tensor([1, 1, 0.8, 1, 1]), 0.8),
        (a * torch.tensor([1, 1, 0.5, 0.5, 1]), 0.25),
        (a + along, 0),
        (a + along / 2, 1 / 3),
    ):
        assert (paired_iou(a.to(dtype), b.to(dtype)) - expected).abs().max() < 1e-4


def test_iou_of_extreme_sides():
    sides = torch.cartesian_prod(*[torch.tensor([1e-7, 1e-3, 1, 1e4, 1e10])] * 2)
    boxes = torch.column_stack([torch.full_like(sides, 50), sides, torch.linspace(-1, 1, len(sides))])
    _, _, values = sparse_iou(boxes, boxes)
    assert len(values) == 25**2 and ((values >= 0) & (values <= 1)).all()
    assert (paired_iou(boxes, boxes) - 1).abs().max() < 1e-5
    assert paired_iou(torch.zeros(1, 5), torch.zeros(1, 5)).item() == 0


def test_touching_pairs_equal_a_spatial_index():
    a, b = hulls(random_boxes(700, 3, 1000)), hulls(random_boxes(900, 4, 1000))
    expected = shapely.STRtree(shapely.box(*b.T.numpy())).query(shapely.box(*a.T.numpy()))
    assert set(map(tuple, torch.column_stack(touching_pairs(a, b)).tolist())) == set(map(tuple, expected.T.tolist()))


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_nms_equals_the_plain_greedy_loop(threshold):
    boxes, scores = random_boxes(250, 5, 150), torch.rand(250, generator=torch.manual_seed(0))
    groups, outlines, kept = torch.arange(250) % 2, shapes(boxes), []
    for index in scores.argsort(descending=True).tolist():
        rivals = [other for other in kept if groups[other] == groups[index]]
        if not (iou(outlines[index], outlines[rivals]) > threshold).any():
            kept.append(index)
    assert rotated_nms(boxes, scores, threshold, groups).tolist() == kept


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.8])
def test_upright_nms_equals_torchvision(threshold):
    outlines, scores = hulls(random_boxes(2000, 6)), torch.rand(2000, generator=torch.manual_seed(0)).double()
    assert hull_nms(outlines, scores, threshold).tolist() == torchvision.ops.nms(outlines, scores, threshold).tolist()


def test_nms_of_nothing():
    assert rotated_nms(torch.zeros(0, 5), torch.zeros(0), 0.1).tolist() == []


@pytest.mark.parametrize("degrees", [0, 45, -45, 90, -90, 17])
@pytest.mark.parametrize("sides", [(40, 10), (10, 40), (20, 20)])
def test_corners_round_trip(degrees, sides):
    box = torch.tensor([[100.0, 50, *sides, math.radians(degrees)]])
    back = from_corners(corners(box))
    assert back[0, 2] >= back[0, 3] and abs(back[0, 4]) <= math.pi / 2 + 1e-6
    assert shapely.hausdorff_distance(shapes(back)[0], shapes(box)[0]) < 1e-3


def test_coders_undo_themselves():
    boxes, rois = canonical(random_boxes(500, 7)), random_boxes(500, 8)
    assert paired_iou(RotatedCoder().decode(rois, RotatedCoder().encode(rois, boxes), (999, 999)), boxes).min() > 0.9999
    anchors = hulls(rois)
    # Corners within 0.1 pixel of the top count as level, which costs thin, upright boxes a little.
    assert paired_iou(MidpointCoder().decode(anchors, MidpointCoder().encode(anchors, boxes)), boxes).median() > 0.9999
