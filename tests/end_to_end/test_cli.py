import subprocess
import sys

import numpy as np
import pyogrio
import pytest
from helpers import EXAMPLES, UTM, assert_one_sentence, write_raster

SCENE = EXAMPLES / "harbour.tif"


def modules_after(code):
    listing = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    return set(listing.stdout.split())


def test_help_imports_nothing_heavy():
    code = "from rsdet.cli import app\nfor c in ([], ['detect'], ['train']): app([*c, '--help'], standalone_mode=False)"
    loaded = modules_after(code)
    assert "Example:" in loaded and not {"torch", "numpy", "rasterio"} & loaded


def test_models_and_the_training_loop_import_no_geospatial_library():
    loaded = modules_after("import rsdet.training.trainer, rsdet.checkpoints.model_file, rsdet.models.optimize.fold")
    assert "torch" in loaded and not {"rasterio", "shapely", "pyproj", "geopandas"} & loaded


def test_scoring_and_splitting_import_no_torch():
    assert "torch" not in modules_after("import rsdet; rsdet.eval, rsdet.split")


def test_detect_names_its_model_and_counts_by_class(cli, tmp_path):
    code, out, err = cli("detect", SCENE, "--out", tmp_path / "new/a.geojson", "--classes", "Ship, small vehicle")
    counts = pyogrio.read_dataframe(tmp_path / "new/a.geojson")["class"].value_counts()
    assert code == 0 and "strip-rcnn-n" in err and "research use" in err and "bands 1,2,3" in err
    assert set(counts.index) == {"ship", "small-vehicle"}
    assert all([name, str(count)] in [line.split() for line in out.splitlines()] for name, count in counts.items())


@pytest.mark.parametrize("kind", ["missing", "empty", "text", "folder", "GTiff", "GTiff header", "PNG", "JPEG"])
def test_a_bad_input_gives_one_sentence_and_spares_the_output(cli, tmp_path, kind):
    scene, out = tmp_path / "scene.tif", tmp_path / "boxes.geojson"
    if kind == "folder":
        scene.mkdir()
    elif kind in ("empty", "text"):
        scene.write_text("not a raster" * (kind == "text"))
    elif kind != "missing":
        write_raster(scene, np.random.default_rng(0).integers(0, 255, (3, 300, 300), np.uint8), kind.split()[0], **UTM)
        scene.write_bytes(scene.read_bytes()[: 100 if "header" in kind else scene.stat().st_size // 2])
    out.write_text("earlier")
    before = set(tmp_path.iterdir())
    assert_one_sentence(cli("detect", scene, "--out", out), scene)
    assert out.read_text() == "earlier" and set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("out", ["file/boxes.geojson", "folder.geojson", "boxes.docx", "x" * 300 + ".shp"])
def test_an_unwritable_output_is_refused_before_the_work(cli, tmp_path, out):
    (tmp_path / "file").touch()
    (tmp_path / "folder.geojson").mkdir()
    result = cli("detect", SCENE, "--out", tmp_path / out)
    assert_one_sentence(result, tmp_path / out)
    assert "pixels of" not in result[2]


@pytest.mark.parametrize(
    "options",
    [
        "--tile 10", "--overlap 2000", "--min-score 30", "--gsd 0", "--gsd 0.000001", "--bands 9", "--bands red",
        "--classes unicorn", "--device tpu9", "--precision fp4", "--aoi nowhere.gpkg", "--preview a.gif",
        "--model strip-rcnn-s",
    ],
)  # fmt: skip
def test_a_bad_option_gives_one_sentence(cli, tmp_path, options):
    assert_one_sentence(cli("detect", SCENE, "--out", tmp_path / "a.geojson", *options.split()))
