"""The examples that end in an answer. They use the bundled model, so their figures are compared with the labels."""

import os
import subprocess
import sys
from pathlib import Path

import geopandas
import pandas as pd
import pytest
from helpers import EXAMPLES

import rsdet

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the examples are shell scripts")


@pytest.fixture
def run(tmp_path):
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def messages(script):
        environment = os.environ | {"PATH": programs, "PYTHONPATH": str(EXAMPLES.parent)}
        done = subprocess.run(["sh", EXAMPLES / script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return messages


def test_boats_per_marina(run, tmp_path):
    run("boats_per_marina.sh")
    counts = pd.read_csv(tmp_path / "boats-per-marina.csv", index_col="zone")["count"]
    boats = geopandas.read_file(EXAMPLES / "harbour.geojson").query("`class` == 'ship'")
    truth = boats.sjoin(geopandas.read_file(EXAMPLES / "marinas.geojson"))["name"].value_counts()
    assert counts.dropna().to_dict() == pytest.approx(truth.to_dict(), abs=3) and pd.isna(counts["Outer anchorage"])


def test_change_between_dates(run, tmp_path):
    run("change_between_dates.sh")
    totals = pd.read_csv(tmp_path / "change-per-marina.csv").groupby("change")["count"].sum()
    assert (totals["arrived"], totals["left"]) == pytest.approx((4, 5), abs=1)
    shift = rsdet.read_provenance(tmp_path / "change.gpkg").settings["shift"]
    assert (shift["east"], shift["north"]) == pytest.approx((2.5, -1.5), abs=0.1)


def test_review_and_retrain(run, tmp_path):
    messages = run("review_and_retrain.sh")
    review = geopandas.read_file(tmp_path / "reviewed.gpkg")["review"]
    assert (
        f"{(review == 'accepted').sum()} accepted" in messages
        and f"{(review == 'rejected').sum()} rejected" in messages
    )
    first, second = (rsdet.read_provenance(tmp_path / name).models[0] for name in ("boxes.gpkg", "better.gpkg"))
    assert first.sha256 != second.sha256 and rsdet.count(tmp_path / "better.gpkg")["count"].sum() > 50
