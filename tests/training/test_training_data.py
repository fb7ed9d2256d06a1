import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import scattered, write_dota
from torch.utils._python_dispatch import TorchDispatchMode

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.geometry.detections import Detections
from rsdet.models.architectures import build_detector
from rsdet.models.assignment.targets import AssignerConfig, Targets
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.augment import CropTransform, crop_targets
from rsdet.training.data.object_sampler import ObjectSampler
from rsdet.training.data.pack import open_pack, write_pack
from rsdet.training.data.scene import TrainingScene
from rsdet.training.data.sizes import class_lengths
from rsdet.training.mining import false_alarms

SETTINGS = TrainingSettings("strip-rcnn-n", crop=64, batch=50, background_share=0)


def targets_of(boxes, labels, labelled=(True, True)):
    return Targets(
        torch.tensor(boxes).view(-1, 5).float(), torch.tensor(labels).long(), torch.tensor(labelled), torch.zeros(0, 5)
    )


def scene_of(name, targets, pixels=None, side=3000):
    def read(x, y, width, height):
        return pixels[y : y + height, x : x + width]

    height, width = (side, side) if pixels is None else pixels.shape[:2]
    return TrainingScene(
        name, "set", width, height, read, targets, np.array([[0.0, 0, width, height]]), torch.tensor([False] * 2)
    )


def test_a_pack_gives_back_any_window_and_leaves_out_black_blocks(tmp_path):
    rng = np.random.default_rng(0)
    pictures = [rng.integers(1, 256, (*shape, 5), np.uint8) for shape in ((70, 2300), (2100, 33), (1, 1))]
    pictures[0][:, 128:2048] = 0
    scenes = [
        scene_of(str(number), targets_of([[9, 9, 8, 4, number]], [1]), pixels) for number, pixels in enumerate(pictures)
    ]
    write_pack(scenes, 5, tmp_path)
    for number, (scene, pixels) in enumerate(zip(open_pack(tmp_path), pictures, strict=True)):
        assert scene.name == str(number) and scene.targets.boxes.tolist() == [[9, 9, 8, 4, number]]
        for _ in range(30):
            x, y = rng.integers(0, (scene.width, scene.height))
            width, height = rng.integers(1, (scene.width - x + 1, scene.height - y + 1))
            assert np.array_equal(scene.read(x, y, width, height), pixels[y : y + height, x : x + width])
    assert (tmp_path / "pixels.bin").stat().st_size == (1 + 2 * 6 + 33 + 1) * 64 * 64 * 5


def test_a_packed_run_trains_without_geospatial_libraries_and_is_then_validated(tmp_path):
    write_dota(tmp_path / "data/train", {"a": scattered(0)})
    write_dota(tmp_path / "data/val", {"b": scattered(1)})
    run, settings = tmp_path / "run", {"steps": 3, "crop": 64, "batch": 2}
    rsdet.train(tmp_path / "data", run, pack_only=True, **settings)
    code = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['rasterio', 'shapely', 'pyproj', 'pandas', 'msgspec', "
        "'typer'])); runpy.run_module('rsdet.training.fit', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", code, run], check=True)
    packed = load_model(rsdet.train(tmp_path / "data", run, resume=True))
    direct = load_model(rsdet.train(tmp_path / "data", tmp_path / "direct", **settings))
    torch.testing.assert_close(packed.detector.state_dict(), direct.detector.state_dict())
    assert (run / "validation.json").exists() and not (run / "pack").exists()


def shares(sampler):
    names = Counter(crop.scene.name for step in range(30) for crop in sampler.plan(step))
    return {name: count / names.total() for name, count in names.items()}


def test_a_rare_class_is_lifted_but_does_not_take_over():
    spread = [[100 * (number % 20), 100 * (number // 20), 20, 10, 0] for number in range(400)]
    scenes = [scene_of("common", targets_of(spread, [0] * 400)), scene_of("rare", targets_of(spread[:4], [1] * 4))]
    assert 0.1 < shares(ObjectSampler(scenes, SETTINGS))["rare"] < 0.35  # it has 1% of the objects


def test_a_scene_of_unknown_pixel_size_is_also_shown_at_the_size_of_the_others():
    known = replace(scene_of("known", targets_of([[900, 900, 40, 20, 0]], [0])), gsd_m=0.3)
    coarse, fine = (scene_of(str(px), targets_of([[900, 900, px, px / 2, 0]], [0])) for px in (16, 44))
    sampler = ObjectSampler([known, coarse, fine], replace(SETTINGS, min_zoom=1, max_zoom=1))
    zooms = {(crop.scene.name, round(crop.transform.zoom, 3)) for step in range(3) for crop in sampler.plan(step)}
    assert zooms == {("known", 1), ("16", 1), ("16", 2.5), ("44", 1)}


def test_random_places_avoid_nodata():
    pixels = np.full((200, 200, 3), 90, np.uint8)
    pixels[:, :100] = 0
    sampler = ObjectSampler([scene_of("half", targets_of([[150, 90, 20, 9, 0]], [0]), pixels)], SETTINGS)
    rng = np.random.default_rng(0)
    assert np.mean([sampler.anywhere(rng)[1][0] >= 100 for _ in range(200)]) > 0.97


@pytest.mark.parametrize(("length", "zoom", "is_taught"), [(8, 1, True), (24, 1 / 3, False), (36, 1 / 3, True)])
def test_an_object_shrunk_to_a_speck_is_ignored(length, zoom, is_taught):
    scene = scene_of("a", targets_of([[900, 900, length, length / 2, 0]], [0]))
    (targets,) = crop_targets([scene], [CropTransform(np.array([900.0, 900]), zoom, 0, False, 64)])
    assert (len(targets.boxes), len(targets.ignore_boxes)) == (is_taught, not is_taught)


def test_rejected_and_mined_places_are_shown():
    empty, places = targets_of([], []), np.tile([500.0, 700, 20], (10, 1))
    scenes = [scene_of("objects", targets_of([[50, 50, 20, 10, 0]], [0])), scene_of("mined", empty)]
    sampler = ObjectSampler([*scenes, replace(scene_of("rejected", empty), negatives=places)], SETTINGS)
    sampler.mined = np.insert(places, 0, 1, axis=1)
    assert shares(sampler) == pytest.approx({"objects": 0.7, "mined": 0.15, "rejected": 0.15}, abs=0.04)
    for scene, transform, _ in sampler.plan(0):
        assert scene.name == "objects" or np.abs(transform.centre - (500, 700)).max() * transform.zoom < 32


def test_false_alarms_leave_out_labels_unlabelled_classes_and_unlabelled_crowds():
    def mined(columns, labels):
        boxes = torch.tensor([[x, 50.0, 20, 10, 0] for x in columns])
        found = Detections(boxes, torch.linspace(0.9, 0.5, len(boxes)), torch.tensor(labels))
        return false_alarms(found, targets_of([[50, 50, 20, 10, 0]], [0], (True, False))).boxes[:, 0].tolist()

    assert mined([52, 100, 150, 200], [0, 1, 0, 0]) == [150]
    assert mined(range(100, 400, 30), [0] * 10) == []


def test_plausible_lengths_are_in_metres_and_need_enough_objects():
    targets = targets_of([[9, 9, 40, 10, 0]] * 50, [0] * 45 + [1] * 5)
    scenes = [replace(scene_of("placed", targets), gsd_m=0.5), scene_of("plain", targets)]
    assert class_lengths(scenes, ["court", "rare"]) == {"court": (10, 50)}


def test_partly_labelled_crops_do_not_shift_all_logits_together():
    torch.manual_seed(0)
    detector = build_detector("strip-rcnn-n", 2)
    labels = [targets_of([[20, 20, 20, 10, 0.3]], [0], labelled=(True, False))] * 2
    losses = detector.losses(torch.randn(2, 3, 64, 64), [(64, 64)] * 2, labels, AssignerConfig(task_aligned=True))
    losses["roi_class"].backward()
    gradient = detector.head.class_logits.bias.grad
    assert gradient.sum().abs() < 1e-4 * gradient.abs().sum()


def test_waits_for_the_host_do_not_grow_with_the_batch():
    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.__name__
            by_mask = (
                name.startswith("index")
                and isinstance(args[1], list)
                and any(index is not None and index.dtype == torch.bool for index in args[1])
            )
            self.count += by_mask or any(word in name for word in ("nonzero", "local_scalar", "unique", "bincount"))
            return operator(*args, **kwargs or {})

    detector, counts = build_detector("strip-rcnn-n", 2), []
    for batch in (2, 8):
        labels = [targets_of([[20, 20, 20, 10, 0.3], [40, 45, 24, 8, -1]], [0, 1])] * batch
        with Waits() as waits:
            losses = detector.losses(
                torch.randn(batch, 3, 64, 64), [(64, 64)] * batch, labels, AssignerConfig(task_aligned=True)
            )
            sum(losses.values()).backward()
        counts.append(waits.count)
    assert 0 < counts[1] <= counts[0] < 25
