"""Recipes, settings files and flags."""

import json
from collections import Counter

import pytest
from helpers import assert_one_sentence, sampler, scattered, write_dota

import rsdet
from rsdet.datasets.loading import LabelSource
from rsdet.errors import SettingsError
from rsdet.training import init_weights as start
from rsdet.training.config.overrides import gather, resolve
from rsdet.training.config.recipes import RECIPES
from rsdet.training.data.batches import Batch
from rsdet.training.data.tile_sampler import TileSampler
from rsdet.training.optim import learning_rate


def resolved(architecture="strip-rcnn-n", file=None, **flags):
    return resolve(gather(file, flags), architecture)


@pytest.mark.parametrize(
    ("architecture", "recipe", "published"),
    [
        ("strip-rcnn-s", "DOTA-v1.0", ("adamw", 1e-4, 0.05, 8, 12, 1024, (1,))),
        ("strip-rcnn-t", "dota-ms", ("adamw", 1e-4, 0.05, 8, 12, 1024, (0.5, 1, 1.5))),
        ("strip-rcnn-s", "hrsc2016", ("adamw", 4e-4, 0.05, 16, 36, 800, (1,))),
        ("ha-rdet-r50", "dota1.5", ("sgd", 5e-3, 1e-4, 2, 24, 1024, (1,))),
        ("ha-rdet-x101", "dior-r", ("sgd", 5e-3, 1e-4, 2, 24, 800, (1,))),
    ],
)
def test_recipes_hold_the_papers_values(architecture, recipe, published):
    own = resolved(architecture, recipe=recipe)
    assert (
        own.optimiser,
        own.learning_rate,
        own.weight_decay,
        own.batch,
        own.epochs,
        own.crop,
        own.scales,
    ) == published


def test_the_rate_is_the_one_in_the_authors_log():
    settings = resolved("ha-rdet-r50", recipe="dota")
    rates = [learning_rate(settings, step, step / (24 * 6400)) for step in (49, 499, 8 * 6400, 11 * 6400)]
    assert rates == pytest.approx([1.993e-3, 4.993e-3, 5e-4, 5e-5], rel=1e-3)


def test_a_recipe_starts_from_the_authors_backbone(monkeypatch):
    def refuse(name):
        raise LookupError(name)

    monkeypatch.setattr(start, "model_path", refuse)
    with pytest.raises(LookupError, match="stripnet-s-imagenet"):
        start.InitialWeights(None, None, as_published=True)


def test_flags_outrank_a_file_which_outranks_a_recipe(tmp_path):
    text = '\ufeff# mine\r\nRecipe = "fair1m"\r\n\r\nlearning-rate = 3e-4\r\n'
    text += 'batch = 4\r\ntime = "1h30m"\r\nbands = [3, 2, 1]'
    (tmp_path / "a.toml").write_text(text, "utf-8", newline="")
    own = resolved("strip-rcnn-s", tmp_path / "a.toml", batch=6)
    assert (own.crop, own.learning_rate, own.batch, own.bands) == (1024, 3e-4, 6, (3, 2, 1))
    assert (own.epochs, own.seconds) == (None, 5400) and resolved(file=tmp_path / "a.toml", steps=9).seconds is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rat = 1", "learning_rate"), ('batch = "many"', "batch"), ("batch = 2.5", "batch"),
        ("[train]\nbatch = 2", "flat"), ("time = 2h", "line 1"), ('optimiser = "lion"', "optimiser"),
        ("epochs = 1\nsteps = 2", "only one"), ("val = 1", "share"), ('recipe = "coco"', "hrsc2016"),
        ("gsd_range = [1]", "gsd_range"), ("Crop = 64\ncrop = 96", "twice"), ("model = 5", "model"),
    ],
)  # fmt: skip
def test_a_wrong_setting_is_named(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(SettingsError, match=words):
        rsdet.train(tmp_path, tmp_path / "run", settings=tmp_path / "a.toml")


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_epoch_of_a_recipe_shows_each_tile_with_objects_once(tmp_path, recipe):
    data = write_dota(tmp_path, {"a": scattered(0), "b": scattered(1)[:3], "empty": []})
    settings = resolved("strip-rcnn-s", recipe=recipe, crop=192, overlap=40, batch=1)
    tiles = sampler(LabelSource().load([data], ["train"]), ["bright bar"], settings, TileSampler)
    crops = [crop for step in range(2 * round(tiles.epoch_steps)) for crop in tiles.plan(step)]
    seen = Counter((crop.scene.name, *crop.transform.centre, crop.transform.zoom) for crop in crops)
    assert set(seen.values()) == {2} and {name for name, *_ in seen} == {"a", "b"}
    zooms = sorted({zoom / (192 / 400 if settings.fit else 1) for *_, zoom in seen})
    assert zooms == pytest.approx(list(settings.scales)) and Batch.of(crops[:2]).pixels.shape == (2, 192, 192, 3)


def test_a_recipe_trains_and_its_settings_are_saved_resolved(cli, tmp_path):
    data, run = write_dota(tmp_path / "data", {"a": scattered(0)}), tmp_path / "run"
    flags = ["--recipe", "hrsc2016", "--model", "strip-rcnn-t", "--from", "scratch", "--crop", 64, "--batch", 2]
    assert_one_sentence(cli("train", data, "--out", run, *flags, "--set", "batch=3"), "--set")
    assert (
        cli("train", data, "--out", run, *flags, "--epochs", 4, "--set", "Overlap=10", "--set", "recolour=True")[0] == 0
    )
    saved = json.loads((run / "settings.json").read_text())["settings"]
    assert (saved["steps"], saved["optimiser"], saved["overlap"], saved["recolour"]) == (2, "adamw", 10, True)
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
