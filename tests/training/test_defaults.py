"""What a run decides for the user: the ground that it holds out, its thresholds, and how its model scores."""

import json

import numpy as np
import pytest
import torch
from helpers import scattered, write_dota
from timm.layers import BatchNormAct2d
from torch import nn

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.evaluation.matching import GroundTruth
from rsdet.evaluation.metrics import Scores
from rsdet.evaluation.results import Results
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.training.thresholds import choose_thresholds

QUICK = {"crop": 64, "batch": 2, "steps": 1}


def test_scenes_that_the_starting_model_has_seen_are_not_held_out(tmp_path):
    old = {f"old{seed}": scattered(seed) for seed in range(8)}
    first = rsdet.train(write_dota(tmp_path / "first", old), tmp_path / "one", val=0, **QUICK)
    both = write_dota(tmp_path / "both", old | {f"new{seed}": scattered(20 + seed) for seed in range(5)})
    for resume in (False, True):
        rsdet.train(both, tmp_path / "two", start_from=first, val=0.4, resume=resume, **QUICK)
        scored = json.loads((tmp_path / "two/validation.json").read_text())["scenes"]
        assert len(scored) == 2 and all(name.startswith("new") for name in scored)


def scores_of(hits, false_alarms, objects):
    """Objects in a row, the first of them found with the scores `hits`."""
    quads = np.array([[0.0, 0], [20, 0], [20, 10], [0, 10]]) + np.arange(1000)[:, None, None] * (40, 0)
    places = np.concatenate([quads[: len(hits)], quads[objects : objects + len(false_alarms)]])
    zeros = np.zeros(len(places), int)
    found = Results(["ship"], zeros, zeros, np.concatenate([hits, false_alarms]), places)
    truth = GroundTruth(np.zeros(objects, int), np.zeros(objects, int), quads[:objects], np.zeros(objects, bool))
    return Scores(found, truth, metric="voc07", strictly_above=True)


def test_a_class_threshold_gives_the_labelled_count():
    scores = scores_of(np.linspace(0.3, 0.95, 380), np.linspace(0.1, 0.6, 300), objects=400)
    threshold = choose_thresholds(scores, whole_scenes=True)[1]["ship"]
    assert (scores.found.score >= threshold).sum() == pytest.approx(400, rel=0.05)


def test_objects_that_are_never_found_do_not_let_false_alarms_in():
    scores = scores_of(np.linspace(0.9, 0.99, 300), np.linspace(0.1, 0.5, 200), objects=400)
    assert 0.5 < choose_thresholds(scores, whole_scenes=True)[1]["ship"] < 0.9


def test_validation_near_the_labels_alone_sets_a_higher_threshold():
    scores = scores_of(np.linspace(0.7, 0.95, 200), np.zeros(0), objects=200)
    whole, near = (choose_thresholds(scores, whole_scenes)[1]["ship"] for whole_scenes in (True, False))
    assert whole < 0.55 and 0.6 < near < 0.72


def test_three_validation_objects_still_give_a_threshold():
    shared, by_class = choose_thresholds(scores_of(np.array([0.8, 0.85, 0.9]), np.array([0.3]), 3), True)
    assert 0.3 < shared < 0.8 and 0.3 < by_class["ship"] < 0.8


def test_a_recipes_model_is_scored_by_its_head_alone(tmp_path):
    data = write_dota(tmp_path / "data", {"a": scattered(0)})
    for name, recipe in (("ours", None), ("papers", "dota")):
        run = rsdet.train(data, tmp_path / name, recipe=recipe, start_from="strip-rcnn-n", val=0, overlap=16, **QUICK)
        assert load_model(run).detector.rpn.rates_fit == (recipe is None)


def test_folding_keeps_an_activation_that_is_part_of_a_norm():
    layers, x = nn.Sequential(nn.Conv2d(3, 4, 1), BatchNormAct2d(4)).eval(), torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(optimize_for_inference(layers, torch.device("cpu"), torch.float32)(x), layers(x))
