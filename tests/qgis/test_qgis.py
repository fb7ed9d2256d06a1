"""The Processing script and the GeoPackage's style, in a real QGIS without a display.

On Debian: apt-get install python3-qgis qgis-providers; RSDET_QGIS_PYTHON=/usr/bin/python3 pytest tests/qgis
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
from helpers import EXAMPLES
from PIL import Image

import rsdet
from rsdet.outputs.colours import class_colours

QGIS_PYTHON = os.environ.get("RSDET_QGIS_PYTHON")


@pytest.mark.skipif(not QGIS_PYTHON, reason="set RSDET_QGIS_PYTHON to a Python that has QGIS")
def test_qgis_detects_styles_and_reviews(tmp_path):
    program = tmp_path / "rsdet"
    checkout, python = shlex.quote(str(EXAMPLES.parent)), shlex.quote(sys.executable)
    program.write_text(f'#!/bin/sh\nPYTHONPATH={checkout} exec {python} -m rsdet "$@"\n')
    program.chmod(0o755)
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen", "HOME": str(tmp_path), "PYTHONPATH": ""}
    command = [QGIS_PYTHON, "-B", Path(__file__).with_name("in_qgis.py"), EXAMPLES, program, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "GeoPackage" not in done.stderr, done.stderr

    report, out = json.loads((tmp_path / "report.json").read_text()), tmp_path / "objects.gpkg"
    boxes = pyogrio.read_dataframe(out, layer="objects")
    assert [set(legend) for legend in report["legends"]] == [{*boxes["class"], "other"}] * 2
    assert report["choices"] == ["not reviewed", "accepted", "rejected"] and "'dragon'" in report["failure"]
    assert boxes["review"].value_counts().to_dict() == {"accepted": 5, "rejected": 5}

    counts = rsdet.count(out)  # QGIS's edits keep the provenance
    assert counts["count"].sum() == len(boxes) - 5 and counts["covered"][0] == pytest.approx(0.5)
    picture = np.array(Image.open(tmp_path / "map.png").convert("RGB")).astype(int)
    colours = class_colours(rsdet.read_provenance(out).classes)
    assert (np.abs(picture - colours["ship"]).max(2) < 30).sum() > 500
