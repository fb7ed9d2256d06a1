"""The examples, run from a built wheel, away from the checkout and its reference data."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import geopandas
import pytest
import shapely
from helpers import EXAMPLES

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the examples are shell scripts")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=EXAMPLES.parent, check=True)
    install = ["install", "--no-deps", "--no-index", "--target", folder / "site", *folder.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.copytree(EXAMPLES, folder / "examples")
    return folder


@pytest.fixture
def run(installed, tmp_path):
    programs = os.pathsep.join(map(str, [installed / "site/bin", Path(sys.executable).parent, os.environ["PATH"]]))
    environment = os.environ | {"PATH": programs, "PYTHONPATH": str(installed / "site"), "HF_HUB_OFFLINE": "1"}

    def output(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return output


def test_boats_are_counted_and_measured(run, installed):
    assert str(installed / "site/rsdet/weights") in run("rsdet", "models", "info", "strip-rcnn-n").replace("\n", "")
    labels = geopandas.read_file(EXAMPLES / "harbour.geojson").to_crs(32631)
    boats = labels[labels["class"] == "ship"]
    longest = max(max(side.length for side in _sides(boat)) for boat in boats.geometry)
    count, _, longest_found = map(float, run("sh", installed / "examples/count_boats.sh").split()[-3:])
    assert count == pytest.approx(len(boats), rel=0.1) and longest_found == pytest.approx(longest, rel=0.2)
    assert f"{count:.0f} boats" in run("python", installed / "examples/boat_lengths.py")


def _sides(polygon):
    return map(shapely.LineString, zip(polygon.exterior.coords, polygon.exterior.coords[1:], strict=False))


def test_fine_tuning_ends_with_scores_on_held_out_ground(run, installed, tmp_path):
    assert "Validation mAP50" in run("sh", installed / "examples/fine_tune.sh")
    scores, validation = (
        json.loads((tmp_path / name).read_text()) for name in ("scores.json", "tuned/validation.json")
    )
    counts = [{name: row["objects"] for name, row in each["classes"].items()} for each in (scores, validation)]
    assert counts[0] == counts[1] and 0 < sum(counts[0].values()) < 60 and scores["map"] > 0.5
    assert len(geopandas.read_file(tmp_path / "objects.gpkg")) > 50


def test_an_ensemble_writes_a_submission(run, installed, tmp_path):
    assert "calibrated" in run("sh", installed / "examples/ensemble_submission.sh")
    with zipfile.ZipFile(tmp_path / "task1.zip") as archive:
        lines = [line.split() for name in archive.namelist() for line in archive.read(name).decode().splitlines()]
        assert "Task1_ship.txt" in archive.namelist() and len(lines) > 20 and {len(line) for line in lines} == {10}
