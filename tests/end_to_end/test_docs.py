"""The manual's examples run, and the code is laid out as it says."""

import ast
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import create_autospec

import geopandas
import pyogrio
import pytest
import rasterio
import shapely
import typer
from helpers import EXAMPLES, write_raster

import rsdet
from rsdet.checkpoints.store import model_path
from rsdet.cli import app
from rsdet.detection import pipeline as engine
from rsdet.training import run
from rsdet.training import trainer as loop
from rsdet.training.config.settings import FIELDS
from rsdet.training.init_weights import InitialWeights

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each rsdet command in a page's shell blocks."""
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [shlex.split(found) for found in re.findall(r"(?:^|bin/|-m )rsdet (.*)", text, re.MULTILINE)]


@pytest.fixture(scope="module")
def analysts_folder(tmp_path_factory):
    """Small stand-ins for the files that the manual names."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(EXAMPLES, folder / "examples")
    with rasterio.open(EXAMPLES / "harbour.tif") as raster:
        values = raster.read(window=((0, 448), (0, 448)))
        scene = write_raster(
            folder / "scene.tif",
            values[[0, 1, 2, 0]],
            crs=raster.crs,
            transform=raster.transform,
            photometric="RGB",
            alpha="UNSPECIFIED",
        )
        area = geopandas.GeoSeries(
            [shapely.box(*raster.transform @ (0, 448), *raster.transform @ (448, 0))], crs=raster.crs
        )
    (folder / "scenes").mkdir()
    for name in ("other.tif", "scenes/a.tif"):
        shutil.copyfile(scene, folder / name)
    labels = geopandas.read_file(EXAMPLES / "harbour.geojson").to_crs(area.crs)
    labels = labels[labels.within(area[0])]
    labels.assign(type=labels["class"]).to_file(folder / "boats.gpkg")
    for name in ("port", "checked", "labelled"):
        area.to_file(folder / f"{name}.gpkg")
    rsdet.split(scene, folder / "tiles", labels=folder / "boats.gpkg", tile=448)
    (tiles,) = {path.parents[1] for path in (folder / "tiles").rglob("*.tif")}
    names = ("dota/train", "dota/val", "dota/test", "hrsc2016/train", "hrsc2016/test", "held-out", "ships", "cars")
    for number, name in enumerate(names):
        for kind, ending in (("images", "tif"), ("annfiles", "txt")):
            (folder / "data" / name / kind).mkdir(parents=True)
            shutil.copyfile(next((tiles / kind).iterdir()), folder / "data" / name / kind / f"scene{number}.{ending}")
        with rasterio.open(folder / "data" / name / f"images/scene{number}.tif", "r+") as raster:
            raster.transform @= rasterio.Affine.translation(5000 * (number + 1), 0)  # or they would be known as one
            if name.endswith("test"):  # and so they would by their pixels
                raster.write(raster.read()[:, ::-1])
    shutil.rmtree(folder / "tiles")
    rsdet.eval(folder / "data/dota", split="val", submission=folder / "results.zip")
    for name, ending in (("ours", "gpkg"), ("theirs", "geojson")):
        found = folder / f"{name}.{ending}"
        rsdet.detect(scene, found, min_score=0.05)
        rsdet.calibrate(scene, folder / f"{name}.json", labels=folder / "boats.gpkg", detections=found)
    (folder / "settings.toml").write_text(blocks("docs/training.md", "toml")[0])
    for name in ("cache/strip-rcnn-s-dota", "cache/rtmdet-r-l-coco-dota-ms", "trained/model"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(model_path(None), folder / f"{name}.safetensors")
    return folder


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_the_manuals_commands_run_as_written(cli, analysts_folder, tmp_path, monkeypatch, page):
    shutil.copytree(analysts_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RSDET_CACHE", "cache")
    # Hours of training become none, from the bundled weights, as nothing may be downloaded.
    monkeypatch.setattr(loop.Trainer, "fit", lambda trainer, *_: trainer.save())
    monkeypatch.setattr(run, "InitialWeights", lambda *_, **__: InitialWeights(None, None))
    monkeypatch.setattr(engine, "cluster_executor", lambda ensemble, _: engine.local_executor(ensemble, 1, 1024))
    for slow in ("export_model", "import_model"):  # each has tests of its own
        monkeypatch.setattr(rsdet, slow, create_autospec(getattr(rsdet, slow)))
    for arguments in commands(page):
        if arguments[0] in ("train", "split"):
            shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
        elif "run" in arguments and not Path("run").exists():
            shutil.copytree("trained", "run")
        code, _, err = cli(*arguments)
        assert code == 0, f"{shlex.join(arguments)}\n{err}"
    for code in blocks(page, "python"):
        if "onnxruntime" not in code:
            exec(code, {})
    assert page != "README.md" or len(pyogrio.read_dataframe("boxes.geojson")) > 100


def test_every_setting_is_in_the_manual():
    page = (ROOT / "docs/training.md").read_text("utf-8")
    assert [name for name in FIELDS if f"`{name}`" not in page] == []


def test_every_help_has_an_example_that_parses():
    root = typer.main.get_command(app)
    for command in (*root.commands.values(), *root.commands["models"].commands.values()):
        words = shlex.split(command.help.partition("Example:")[2].strip().splitlines()[0])[1:]
        named = root.commands[words.pop(0)]
        named = named.commands[words.pop(0)] if hasattr(named, "commands") else named
        assert any(named.make_context("rsdet", words).params.values()) or not named.params


def test_no_help_shows_a_python_type(cli):
    root = typer.main.get_command(app)
    for words in (
        *([name] for name in root.commands),
        *(["models", name] for name in root.commands["models"].commands),
    ):
        code, out, _ = cli(*words, "--help")
        assert code == 0 and "Options:" in out and not re.search(r"<(str|int|float|path|list)", out), out


def test_imports_point_one_way():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)
    assert set(order) == {path.parent.name for path in ROOT.glob("rsdet/*/__init__.py")}
    for path in ROOT.glob("rsdet/*/**/*.py"):
        modules = [
            node.module for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        imported = {module.split(".")[1] for module in modules if module.startswith("rsdet.")}
        assert not imported & set(order[order.index(path.relative_to(ROOT).parts[1]) + 1 :]), path
