import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

import rsdet
from rsdet.geometry.boxes import canonical, hull_sizes, upright
from rsdet.geometry.overlap import paired_iou
from rsdet.models.assignment.targets import Targets
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.data.pack import open_pack
from rsdet.training.data.scene import TrainingScene
from rsdet.training.orientation.chips import STEP_RAD, cut_chip, mirror_symmetry
from rsdet.training.orientation.relabel import orient_labels
from rsdet.training.orientation.shapes import fit_to_labels, label_sizes

CELL = 64
RECTANGLE, DISC = shapely.box(-0.5, -0.5, 0.5, 0.5), shapely.Point(0, 0).buffer(0.5, 64)
DIAMOND = shapely.Polygon([(0.5, 0), (0, 0.5), (-0.5, 0), (0, -0.5)])
HALF_PLANE = [(0.5, 0), (0.4, 0.07), (0.15, 0.07), (-0.1, 0.5), (-0.2, 0.5), (-0.1, 0.07), (-0.4, 0.07), (-0.5, 0.2)]
PLANE = shapely.Polygon(HALF_PLANE + [(x, -y) for x, y in reversed(HALF_PLANE)])


def placed(outline, box):
    x, y, length, width, angle = map(float, box)
    turned = affinity.rotate(affinity.scale(outline, length, width, origin=(0, 0)), angle, (0, 0), use_radians=True)
    return affinity.translate(turned, x, y)


def painted(outline, aspects, count, *, source="boats", enlargement=1, bands=3, seed=0):
    """A scene with tight upright labels, and its objects' true boxes."""
    rng = np.random.default_rng(seed)
    lengths, middles = rng.uniform(28, 44, count), (np.arange(count) + 0.5) * CELL
    sides = [lengths, lengths / rng.uniform(*aspects, count)]
    truth = torch.tensor(np.column_stack([middles, np.full(count, CELL / 2), *sides, rng.uniform(-1.57, 1.57, count)]))
    shapes, pixels = [placed(outline, box) for box in truth], np.full((CELL, CELL * count), 60, np.uint8)
    for shape in shapes:
        points = ((shapely.get_coordinates(shape) - 0.5) * 16).round().astype(np.int32)
        cv2.fillPoly(pixels, [points], 200, cv2.LINE_AA, 4)
    pixels = (pixels[..., None] + rng.normal(0, 8, (*pixels.shape, bands))).clip(0, 255).astype(np.uint8)
    scale = torch.tensor([enlargement] * 4 + [1])
    labels = canonical(upright(torch.tensor(shapely.bounds(shapes)))).float() * scale
    width, height = CELL * count * enlargement, CELL * enlargement
    scene = TrainingScene(
        source,
        source,
        width,
        height,
        lambda x, y, w, h: pixels[y : y + h, x : x + w],
        Targets(labels, torch.zeros(count, dtype=torch.long), torch.tensor([True]), torch.zeros(0, 5)),
        np.array([[0.0, 0, width, height]]),
        torch.tensor([False]),
        enlargement=enlargement,
        upright=True,
    )
    return scene, truth.float() * scale


def degrees_off(angles, true_angles):
    return ((angles - true_angles + math.pi / 4) % (math.pi / 2) - math.pi / 4).abs().rad2deg()


@pytest.fixture(scope="module")
def mixed_run():
    """Each dataset's scene before, its true boxes, and its scene after."""
    pairs = {
        "boats": painted(RECTANGLE, (3, 5), 40),
        "coarse": painted(RECTANGLE, (3, 5), 15, enlargement=2, bands=5, seed=1),
        "planes": painted(PLANE, (1, 1.1), 40, source="planes", seed=2),
        "silos": painted(DISC, (1, 1), 10, source="silos"),
    }
    scene, truth = painted(RECTANGLE, (3, 5), 5, source="oriented")
    pairs["oriented"] = replace(scene, targets=replace(scene.targets, boxes=truth), upright=False), truth
    results = orient_labels([scene for scene, _ in pairs.values()], seconds=8)
    return {name: (*pair, result) for (name, pair), result in zip(pairs.items(), results, strict=True)}


@pytest.mark.parametrize("name", ["boats", "coarse"])
def test_long_objects_get_their_true_boxes(mixed_run, name):
    before, truth, after = mixed_run[name]
    assert paired_iou(before.targets.boxes, truth).mean() < 0.55
    assert paired_iou(after.targets.boxes, truth).mean() > 0.8
    assert paired_iou(after.targets.boxes, truth).min() > 0.55
    assert not after.upright


def test_a_planes_box_follows_its_fuselage_and_reaches_past_a_tight_label(mixed_run):
    _, truth, after = mixed_run["planes"]
    assert degrees_off(after.targets.boxes[:, 4], truth[:, 4]).max() < 8
    slanted = degrees_off(truth[:, 4], 0) > 30
    # A box that fitted inside the label would have an IoU near 0.4.
    assert paired_iou(after.targets.boxes, truth)[slanted].mean() > 0.5


def test_circles_keep_their_boxes_and_become_a_round_class_of_their_dataset_alone(mixed_run):
    before, _, after = mixed_run["silos"]
    assert torch.equal(after.targets.boxes, before.targets.boxes)
    assert [name for name, (*_, scene) in mixed_run.items() if scene.round_classes[0]] == ["silos"]


def test_oriented_scenes_pass_through(mixed_run):
    before, _, after = mixed_run["oriented"]
    assert after is before


def test_named_round_classes_and_empty_scenes_need_no_pixels():
    scene = replace(painted(RECTANGLE, (3, 5), 3)[0], round_classes=torch.tensor([True]), read=None)
    empty = replace(scene, targets=replace(scene.targets, boxes=torch.zeros(0, 5), labels=torch.zeros(0).long()))
    assert torch.equal(orient_labels([empty, scene])[1].targets.boxes, scene.targets.boxes)
    assert orient_labels([empty])[0].targets.boxes.shape == (0, 5)


def test_the_seed_alone_decides_even_for_awkward_labels(monkeypatch):
    monkeypatch.setattr("rsdet.training.orientation.relabel._FEWEST_STEPS", 3)
    scene, _ = painted(RECTANGLE, (3, 5), 3)
    scene.targets.boxes[:2] = torch.tensor([[0.0, 0, 900, 0, 0], [100, 60, 0.2, 0.2, 0]])
    results = []
    for outer_seed, seed in ((1, 0), (2, 0), (2, 1)):
        state = torch.manual_seed(outer_seed).get_state()
        results.append(orient_labels([scene], seed, seconds=0)[0].targets.boxes)
        assert torch.equal(torch.get_rng_state(), state)
    assert results[0].isfinite().all()
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[1], results[2])


def test_symmetry_is_measured_from_the_labels_own_sides():
    """On a turned grid, a label that is upright on the map is not upright in the pixels."""
    scene, truth = painted(PLANE, (1, 1.1), 12)
    labels = truth + torch.tensor([0, 0, 0, 0, 0.4])
    axes = mirror_symmetry(torch.stack([cut_chip(scene, label) for label in labels])).argmax(1)
    assert degrees_off(axes * STEP_RAD, -0.4).max() < 4


@pytest.mark.parametrize(("outline", "roundness"), [(RECTANGLE, 0), (DISC, 0.5), (DIAMOND, 0.999)])
def test_label_sizes_agree_with_shapely(outline, roundness):
    boxes = torch.tensor(np.random.default_rng(0).uniform((0, 0, 5, 5, -4), (0, 0, 90, 90, 4), (100, 5)))
    bounds = shapely.bounds([placed(outline, box) for box in boxes])
    sizes = label_sizes(torch.cat([boxes[:, 2:4].log(), boxes[:, 4:]], 1), torch.tensor(roundness)).exp()
    np.testing.assert_allclose(sizes, bounds[:, 2:] - bounds[:, :2], rtol=2e-3)


def test_the_label_corrects_a_guess_except_for_its_aspect_at_45_degrees():
    truth = torch.tensor([[0, 0, 40, 10, 0], [0, 0, 40, 10, math.pi / 4]])
    sizes = hull_sizes(truth)
    guesses = torch.cat([torch.tensor([[44.0, 14]] * 2).log(), truth[:, 4:]], 1)
    level, slanted = fit_to_labels(guesses, torch.zeros(2), sizes.log())[:, :2].exp().tolist()
    assert level == pytest.approx([40, 10], rel=0.03)
    assert sum(slanted) == pytest.approx(50, rel=0.02)
    assert slanted[0] / slanted[1] == pytest.approx(44 / 14, rel=0.15)


@pytest.mark.parametrize("learn_angles", [True, False])
def test_train_packs_oriented_boxes_for_upright_yolo_labels(tmp_path, learn_angles):
    scene, truth = painted(RECTANGLE, (3, 5), 12)
    for name in ("images", "labels"):
        (tmp_path / "data" / name).mkdir(parents=True)
    cv2.imwrite(tmp_path / "data/images/row.png", scene.read(0, 0, scene.width, scene.height))
    shares = torch.cat([truth[:, :2], hull_sizes(truth)], 1) / torch.tensor([scene.width, scene.height] * 2)
    (tmp_path / "data/labels/row.txt").write_text("".join("0 {} {} {} {}\n".format(*row) for row in shares.tolist()))
    (tmp_path / "data/classes.txt").write_text("boat\n")
    rsdet.train(tmp_path / "data", tmp_path / "run", steps=20, val=0, pack_only=True, learn_angles=learn_angles)
    (packed,) = open_pack(RunFolder(tmp_path / "run").pack)
    true_angles = truth[:, 4] * learn_angles
    assert degrees_off(packed.targets.boxes[:, 4], true_angles).max() < 6
