"""For every command: no output replaces an input, and no secret in an address is printed or written."""

import contextlib
import functools
import hashlib
import http.server
import io
import multiprocessing
import os
import re
import shutil
import traceback
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import geopandas
import pytest
import rasterio.shutil
import shapely
import typer
from helpers import UTM, BlobDetector, assert_one_sentence, planted, polygon, write_dota, write_raster

import rsdet
from rsdet.checkpoints import store
from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import save_model
from rsdet.cli import app
from rsdet.models.architectures import build_detector
from rsdet.support.files import sole_writer
from rsdet.training.trainer import Trainer

SECRET = "s3cr3t"
MODEL = "model.safetensors"
LABELLED = "scene.vrt --labels labels.shp --aoi area.gpkg"
LABELLED_FILES = "scene.vrt scene.tif labels.shp labels.dbf area.gpkg"
DATASET_FILES = "dota/labelTxt/a.txt dota/images/a.png"
SCORES = "--json o.json --report o.html --errors o.geojson --submission o.zip"
RUN_FILES = (
    "model.safetensors checkpoint.pt settings.json metrics.jsonl curves.png validation.json skipped.txt areas.gpkg"
)
TRAINING = f"--from {MODEL} --settings settings.toml --out o"


class Job(NamedTuple):
    command: str  # its outputs are named o or o.*
    inputs: str  # every file that it reads

    def outputs(self):
        if self.command.startswith("train"):
            return [f"o/{name}" for name in RUN_FILES.split()]
        return [word for word in self.command.split() if Path(word).stem == "o"]


JOBS = {
    "detect": Job(
        f"detect scene.vrt --aoi area.gpkg --model {MODEL} --calibration model.json --out o.geojson --preview o.png",
        f"scene.vrt scene.tif area.gpkg {MODEL} model.json",
    ),
    "detect a folder": Job(f"detect dota/images --model {MODEL} --out o.csv --preview o.png", "dota/images/a.png"),
    "count": Job("count a.gpkg --zones area.gpkg --out o.xlsx", "a.gpkg area.gpkg"),
    "change": Job(
        f"change scene.vrt later.tif --aoi area.gpkg --model {MODEL} --out o.geojson --preview o.png",
        f"scene.vrt scene.tif later.tif area.gpkg {MODEL}",
    ),
    "eval": Job(
        f"eval {LABELLED} --model {MODEL} --calibration model.json {SCORES}", f"{LABELLED_FILES} {MODEL} model.json"
    ),
    "eval detections": Job(f"eval {LABELLED} --detections a.gpkg {SCORES}", "a.gpkg"),
    "eval a dataset": Job(f"eval dota --model {MODEL} {SCORES}", DATASET_FILES),
    "calibrate": Job(f"calibrate {LABELLED} --detections a.gpkg --out o.json", f"{LABELLED_FILES} a.gpkg"),
    "calibrate a dataset": Job(f"calibrate dota --model {MODEL} --out o.json", f"{DATASET_FILES} {MODEL}"),
    "ensemble": Job(
        "ensemble a.gpkg b.geojson --calibration a.json --calibration b.json --out o.geojson",
        "a.gpkg b.geojson a.json b.json",
    ),
    "split": Job(f"split {LABELLED} --workers 1 --out o", f"{LABELLED_FILES} ."),
    "split a dataset": Job("split dota --workers 1 --out o", "dota dota/images dota/labelTxt"),
    "train": Job(f"train {LABELLED} {TRAINING}", f"{LABELLED_FILES} {MODEL} settings.toml"),
    "train on a dataset": Job(f"train dota {TRAINING}", DATASET_FILES),
    "models import": Job(f"models import {MODEL} --out o.safetensors", MODEL),
    "models export": Job(f"models export {MODEL} --check-on scene.vrt --out o.onnx", f"{MODEL} scene.vrt scene.tif"),
}
WRITE_NOTHING = {
    "models list": "models list",
    "models info": f"models info {MODEL}",
    "models pull": f"models pull {MODEL}",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    boxes = [(x, y, 24, 10, x + y) for x in range(24, 180, 36) for y in range(24, 180, 36)]
    with contextlib.chdir(folder):
        write_raster("scene.tif", planted(192, 192, boxes), **UTM)
        write_raster("later.tif", planted(192, 192, boxes[1:]), **UTM)
        rasterio.shutil.copy("scene.tif", "scene.vrt", driver="VRT")
        write_dota(Path("dota"), {"a": [(box, "target") for box in boxes]}, (192, 192))
        shapes = [*(polygon(*box) for box in boxes), shapely.box(0, 0, 192, 192)]
        on_map = geopandas.GeoSeries(shapes, crs=UTM["crs"]).affine_transform(UTM["transform"].to_shapely())
        on_map[-1:].to_file("area.gpkg")
        for name in ("labels.shp", "labels.gpkg"):
            on_map[:-1].to_frame("geometry").assign(**{"class": "target"}).to_file(name)
        for name, ending in (("a", "gpkg"), ("b", "geojson")):
            rsdet.detect("scene.tif", f"{name}.{ending}", model=BlobDetector())
            rsdet.calibrate("scene.tif", f"{name}.json", labels="labels.shp", detections=f"{name}.{ending}")
        save_model(Path(MODEL), build_detector("strip-rcnn-n", 1), ModelInfo("strip-rcnn-n", ("target",)))
        Calibration((0, 1), (0, 1)).save(Path("model.json"))
        Path("settings.toml").write_text("steps = 1\ncrop = 64\nbatch = 2\n")
    return folder


@pytest.fixture
def workspace(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(store, "open_model", functools.cache(store.open_model))
    monkeypatch.setattr(Trainer, "fit", lambda trainer, *_, **__: trainer.save())


def digests(names):
    files = [file for name in names for file in (Path(name), *Path(name).rglob("*")) if file.is_file()]
    return {file: hashlib.sha1(file.read_bytes()).digest() for file in files}


def remove_outputs():
    for path in (Path("o"), Path("http:"), *Path().glob("o.*")):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def test_the_table_has_every_command():
    commands = typer.main.get_command(app).commands
    names = {*commands, *(f"models {name}" for name in commands["models"].commands)} - {"models"}
    assert names <= {*JOBS, *WRITE_NOTHING}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_no_output_replaces_an_input(cli, workspace, originals, job):
    """Each output is a link to the input, so that it keeps the ending which its flag wants."""
    faults = []
    for source in job.inputs.split():
        before = digests([source])
        for output in map(Path, job.outputs()):
            output.parent.mkdir(exist_ok=True)
            output.symlink_to(Path(source).absolute())
            code, _, err = cli(*job.command.split())
            remove_outputs()
            if (after := digests([source])) != before or code != 1 or not re.search(r"Error: .*\bo\b", err):
                faults.append(f"{output} at {source}: {'LOST' if after != before else err[-200:]}")
                shutil.copytree(originals, ".", dirs_exist_ok=True)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", ["detect", "change", "split", "train"])
def test_a_long_job_refuses_an_output_that_another_is_writing(cli, workspace, monkeypatch, name):
    monkeypatch.setattr("rsdet.support.files._LOCK_WAIT_S", 0)
    out = Path("o.geojson" if name in ("detect", "change") else "o")
    with sole_writer(out, is_folder=not out.suffix):
        assert_one_sentence(cli(*JOBS[name].command.split()), "is being written by another rsdet command")


class SignedFiles(http.server.BaseHTTPRequestHandler):
    """Serves the working folder, in ranges, to those who give the signature. Under /expired/ it refuses all."""

    def do_GET(self):
        name, _, query = self.path.partition("?")
        path = Path(name.removeprefix("/"))
        status = 403 if SECRET not in query or "expired" in name else 200 if path.is_file() else 404
        content = path.read_bytes() if status == 200 else b""
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if content else None
        self.send_response(206 if span else status)
        if span:
            size, content = len(content), content[int(span[1]) : int(span[2]) + 1]
            self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(content) - 1}/{size}")
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address(originals):
    """In a process of its own, since GDAL may hold the GIL while it waits for an answer."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SignedFiles) as server, contextlib.chdir(originals):
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield f"127.0.0.1:{server.server_port}"
    process.kill()


def written():
    """The name and content of every output, and of what is packed in one."""
    for path in Path().rglob("*"):
        yield os.fsencode(path)
        if path.is_file() and path.parts[0].strip(".").partition(".")[0] == "o":
            yield path.read_bytes()
            if path.suffix in (".zip", ".xlsx"):
                with zipfile.ZipFile(path) as archive:
                    yield from map(archive.read, archive.namelist())


SIGNED = {name: job.command for name, job in JOBS.items() if "folder" not in name and "dataset" not in name}
SIGNED |= WRITE_NOTHING | {"eval a dataset": "eval a.gpkg", "split a dataset": "split a.gpkg --out o"}
del SIGNED["models list"]


@pytest.mark.skipif(os.name != "posix", reason="the server is forked")
@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.parametrize("command", SIGNED.values(), ids=SIGNED)
def test_no_secret_is_printed_or_written(workspace, address, capfd, caplog, recwarn, monkeypatch, command):
    """Past the command line's filter on stderr, which a notebook does not have."""
    monkeypatch.setattr("torch.onnx.export", Mock(side_effect=rsdet.RsdetError("Tracing is too slow to run here.")))
    caplog.set_level("INFO", "rsdet")
    words = command.replace("scene.vrt", "scene.tif").replace("labels.shp", "labels.gpkg").split()
    places = [index for index, word in enumerate(words) if Path(word).suffix]
    served = [index for index in places if words[index].endswith(".tif")]
    cases = [(served, ""), *(([index], "expired/") for index in places)]
    cases += [([index], "") for index in places if Path(words[index]).suffix in (".gpkg", ".geojson")][:1]
    leaks = []
    for indexes, folder in cases:
        if not indexes:
            continue
        arguments = [
            f"http://me:{SECRET}@{address}/{folder}{word}?sv=1&sig={SECRET}" if index in indexes else word
            for index, word in enumerate(words)
        ]
        error = io.StringIO()
        try:
            app(arguments, standalone_mode=False)
        except rsdet.RsdetError as refusal:
            assert folder or indexes != served or words[1] == "export", refusal
            traceback.print_exception(refusal, limit=0, file=error)
        texts = {"error": error.getvalue(), "log": caplog.text, "terminal": "".join(capfd.readouterr())}
        texts["warning"] = "\n".join(str(warning.message) for warning in recwarn)
        texts["file"] = b"\n".join(written()).decode(errors="replace")
        for kind, text in texts.items():
            if SECRET in text:
                start = text.index(SECRET)
                leaks.append(f"{folder}{words[indexes[0]]}, in the {kind}: {text[max(start - 80, 0) : start + 120]!r}")
        caplog.clear()
        recwarn.clear()
        remove_outputs()
    assert not leaks, "\n".join(leaks)
