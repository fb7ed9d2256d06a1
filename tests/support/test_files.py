import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from rsdet.errors import OutputError, RasterError
from rsdet.support.files import PREVIEW_MARK, check_outputs, exists, sole_writer, staged, staged_folder

VRT = """<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>
<SourceFilename relativeToVRT="1">{}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("a.png", "a.pgw", "a.png.aux.xml", "b.shp", "b.dbf", "c.dbf", "d.gpkg", "e.zip", "data/labels.json"):
        Path(name).write_text("the user's")
    Path("inner.vrt").write_text(VRT.format("a.png"))
    Path("data/outer.vrt").write_text(VRT.format("../inner.vrt"))
    Path("data/preview.png").write_text(PREVIEW_MARK)
    Path("link.png").symlink_to("a.png")


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("a.png", "data/../a.png"),
        ("link.png", "a.png"),
        ("a.pgw", "a.png"),
        ("a.png.aux.xml", "a.png"),
        ("b.dbf", "b.shp"),
        ("b.shp", "b.dbf"),
        ("a.png", "data/outer.vrt"),
        ("a.png", "data"),
        ("data/labels.json", "data"),
        ("d.gpkg", "d.gpkg|layername=D"),
        ("d.gpkg", "d.gpkg|subset=kind = 'a'"),
        ("d.gpkg", "d.gpkg|layerid=1"),
        ("d.gpkg", "d.gpkg|layername=d|subset=kind = 'a'"),
        ("d.gpkg", "d.gpkg|layername=zones|subset=SELECT * FROM d"),
        ("e.zip", "/vsizip/e.zip/scene.tif"),
        ("a.png", 'NETCDF:"a.png":Band1'),
    ],
)
def test_an_output_may_not_replace_any_part_of_an_input(output, source):
    check_outputs([output], ["c.dbf", None])
    with pytest.raises(OutputError, match="input"):
        check_outputs([None, output], [source])


def test_outputs_that_lose_nothing_are_allowed():
    before = set(Path().rglob("*"))
    check_outputs(["data/preview.png", "data/new.json", "b.shp", "d.gpkg"], ["data", "d.gpkg|layername=zones"])
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["c.shp"], "c.dbf, which is another file's"),
        (["new.json", "data/../new.json"], "one file"),
        (["new.shp", "new.dbf"], "one file"),
        (["data"], "is a folder"),
        (["x" * 300], "too long"),
        (["https://host/a.json?sig=SECRET"], r"a\.json is an address"),
    ],
)
def test_outputs_that_cannot_be_written_safely_are_refused(outputs, message):
    with pytest.raises(OutputError, match=message):
        check_outputs(outputs)


def test_a_file_that_cannot_be_reached_is_not_called_missing():
    Path("loop").symlink_to("loop")
    assert exists("a.png", RasterError) and not exists("z.png", RasterError)
    with pytest.raises(RasterError, match="loop cannot be read"):
        exists("loop", RasterError)


def test_a_replaced_file_keeps_its_mode_and_its_links():
    os.chmod("a.png", 0o600)
    with staged(Path("link.png")) as draft:
        draft.write_text("new")
    assert Path("link.png").is_symlink() and Path("a.png").read_text() == "new"
    assert stat.S_IMODE(os.stat("a.png").st_mode) == 0o600


def test_a_new_file_has_the_permissions_of_any_other():
    with staged(Path("new.txt")) as draft:
        draft.write_text("new")
    assert os.stat("new.txt").st_mode == os.stat("a.png").st_mode


@pytest.mark.parametrize("refused", ["rename", "mkdir"], ids=["shown in another program", "an unwritable folder"])
def test_what_windows_refuses_is_found_before_the_work_and_not_retried(monkeypatch, refused):
    def refuse(path, *_, **__):
        if path != Path():
            attempts.append(path)
            raise PermissionError(13, "Access is denied")

    attempts = []
    monkeypatch.setattr(Path, refused, refuse)
    with pytest.raises(OutputError, match=r"Access is denied.*close any program"):
        check_outputs(["d.gpkg"])
    assert len(attempts) == 1


def test_a_failure_leaves_nothing_behind():
    before = set(Path().rglob("*"))
    with pytest.raises(KeyError), sole_writer(Path("run"), is_folder=True), staged_folder(Path("run")) as drafts:
        (drafts / "half").touch()
        raise KeyError
    assert set(Path().rglob("*")) == before


WRITER = """
import os, time
from pathlib import Path
from rsdet.support.files import sole_writer, staged_folder
with sole_writer(Path("run"), is_folder=True), staged_folder(Path("run")):
    {}
    print(flush=True)
    input()
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork")


@pytest.mark.parametrize(
    "helper",
    [
        "pass",
        # A loader's worker, which outlives its parent.
        pytest.param("os.fork() or (os.read(0, 1), os._exit(0))", marks=posix_only),
        # A program that is being started, whose fork runs none of Python's handlers.
        pytest.param("__import__('ctypes').PyDLL(None).fork() or (time.sleep(0.5), os._exit(0))", marks=posix_only),
    ],
)
def test_a_folder_has_one_writer_until_that_one_is_killed(helper, monkeypatch):
    command = [sys.executable, "-c", WRITER.format(helper)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with monkeypatch.context() as impatient, pytest.raises(OutputError, match="another rsdet command"):
            impatient.setattr("rsdet.support.files._LOCK_WAIT_S", 0)
            with sole_writer(Path("run"), is_folder=True):
                pass
        first.kill()
        first.wait()
        assert os.listdir("run")
        with sole_writer(Path("run"), is_folder=True):
            pass
    assert not os.listdir("run")
