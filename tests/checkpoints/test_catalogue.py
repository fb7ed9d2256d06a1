"""Published models, fetched from a stand-in on the loopback address and from nowhere else."""

import http.server
import io
import re
import threading
from dataclasses import replace

import pytest
import torch
from helpers import EXAMPLES, assert_one_sentence
from reference_data import seeded_state

import rsdet
from rsdet.checkpoints.catalogue import catalogue
from rsdet.models.architectures import build_detector

NAME = "rtmdet-r-tiny-dota"


@pytest.fixture(scope="module")
def checkpoint(shared):
    torch.save({"state_dict": seeded_state(shared / "reference/rtmdet-r-tiny/keys.json")}, content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Set its `answer` to a status, a body and the length that it claims."""

    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = server.answer
            server.requests += 1
            self.send_response(status)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Answer)
    server.requests = 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, entry in catalogue().items():
        monkeypatch.setitem(catalogue(), name, replace(entry, url=f"http://127.0.0.1:{server.server_port}/model.pth"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("RSDET_CACHE", str(tmp_path / "cache"))
    yield server
    server.shutdown()
    server.server_close()


def test_a_model_is_pulled_on_first_use_and_only_then(cli, host, checkpoint, tmp_path):
    host.answer = 200, checkpoint, len(checkpoint)
    for _ in range(2):
        code, _, err = cli("detect", EXAMPLES / "harbour.tif", "--out", tmp_path / "a.gpkg", "--model", NAME)
        assert code == 0 and "academic use" in err
    assert host.requests == 1 and [path.name for path in (tmp_path / "cache").iterdir()] == [f"{NAME}.safetensors"]
    assert rsdet.model_info(NAME)["gsd_range_m"] == (0.11, 1.07) and f"{NAME} *" in cli("models")[1]


@pytest.mark.parametrize("failure", ["404", "html", "dropped", "short", "another model"])
def test_a_failed_download_leaves_nothing_and_says_how_to_fetch_by_hand(cli, host, checkpoint, tmp_path, failure):
    page, half = b"<!DOCTYPE html><title>Quota exceeded</title>", checkpoint[: len(checkpoint) // 2]
    host.answer = {
        "404": (404, page, len(page)),
        "html": (200, page, len(page)),
        "dropped": (200, half, len(checkpoint)),
        "short": (200, half, len(half)),
        "another model": (200, checkpoint, len(checkpoint)),
    }[failure]
    name = "strip-rcnn-s-dota" if failure == "another model" else NAME
    assert_one_sentence(cli("models", "pull", name), "/model.pth", f"rsdet models import FILE --name {name}")
    assert not list((tmp_path / "cache").iterdir())


def test_a_file_fetched_by_hand_is_imported(cli, host, checkpoint, tmp_path):
    (tmp_path / "by-hand.pth").write_bytes(checkpoint)
    assert cli("models", "import", tmp_path / "by-hand.pth", "--name", NAME)[0] == 0
    assert cli("models", "import", tmp_path / "by-hand.pth", "--out", tmp_path / "m.safetensors")[0] == 0
    assert rsdet.pull_model(NAME).exists() and host.requests == 0
    assert "bands: blue, green, red" in cli("models", "info", tmp_path / "m.safetensors")[1]


def test_listing_downloads_nothing_and_says_who_measured(cli, host):
    code, out, _ = cli("models", "list")
    assert code == 0 and "82.28 on DOTA-v1.0 test, multi-scale (Strip R-CNN's authors)" in out
    assert (
        "strip-rcnn-n *" in out and "CC BY-NC" in cli("models", "info", "strip-rcnn-s-dota")[1] and host.requests == 0
    )


def test_stated_sizes_are_those_of_our_architectures():
    for architecture, classes, stated in {
        (e.architecture, len(e.classes), e.megaparameters) for e in catalogue().values() if e.dataset
    }:
        with torch.device("meta"):
            counted = sum(value.numel() for value in build_detector(architecture, classes).parameters()) / 1e6
        # RTMDet's levels share their kernels, which we hold once for each.
        assert counted == pytest.approx(stated, rel=0.15 if architecture.startswith("rtmdet") else 0.005), architecture


def test_the_catalogue_holds_every_file_in_the_specifications(shared):
    text = "".join(path.read_text() for path in (shared / "reference").glob("*.md"))
    files = (
        re.findall(r"\| (1[\w-]{32}) \|", text)
        + re.findall(r"`(v\d\S+\.pth)`", text)
        + re.findall(r"\| ([0-9a-f]{8}) \|", text)
    )
    addresses = [entry.download_url for entry in catalogue().values()]
    assert len(files) == len(addresses) and all(any(file in address for address in addresses) for file in files)
