"""Published models, fetched from a stand-in on the loopback address and from nowhere else."""

import hashlib
import http.server
import io
import re
import ssl
import threading
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import requests
import torch
from helpers import EXAMPLES, assert_one_sentence
from reference_data import seeded_state

import rsdet
from rsdet.checkpoints import store
from rsdet.checkpoints.catalogue import catalogue
from rsdet.models.architectures import build_detector

NAME = "rtmdet-r-tiny-dota"
HTML = {"Content-Type": "text/html; charset=utf-8"}
CONFIRMATION = (
    b'<html><title>Google Drive - Virus scan warning</title><form id="download-form" '
    b'action="https://drive.usercontent.google.com/download" method="get"><input type="hidden" name="id" value="ID">'
    b'<input type="hidden" name="confirm" value="t"><input type="hidden" name="uuid" value="once"></form></html>'
)
QUOTA = b'<html><p class="uc-error-subcaption">Too many users have viewed or downloaded this file recently.</p></html>'


def as_published(state):
    """As mmrotate's publish_model.py saves it."""
    torch.save({"state_dict": state}, content := io.BytesIO(), _use_new_zipfile_serialization=False)
    return content.getvalue()


@pytest.fixture(scope="module")
def state(shared):
    return seeded_state(shared / "reference/rtmdet-r-tiny/keys.json")


@pytest.fixture(scope="module")
def checkpoint(state):
    return as_published(state)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Stands in for every publisher. It gives its `answers` in turn: each a status, a body and headers."""

    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = server.answers.pop(0)
            server.requests.append(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def send_here(adapter, request, send=requests.adapters.HTTPAdapter.send, **options):
        request.url = urlsplit(request.url)._replace(scheme="http", netloc=f"127.0.0.1:{server.server_port}").geturl()
        return send(adapter, request, **options | {"proxies": {}})

    server = http.server.HTTPServer(("127.0.0.1", 0), Answer)
    server.requests, server.answers = [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_here)
    monkeypatch.setenv("RSDET_CACHE", str(tmp_path / "cache"))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def publish(monkeypatch):
    """Lists NAME as this content on OpenMMLab's server, or else as a file on Drive."""

    def list_as(content=None):
        url = content and f"https://publisher.test/model-{hashlib.sha256(content).hexdigest()[:8]}.pth"
        monkeypatch.setitem(catalogue(), NAME, replace(catalogue()[NAME], url=url, drive="ID"))

    return list_as


def test_a_model_is_pulled_on_first_use_and_only_then(cli, host, publish, checkpoint, tmp_path):
    publish(checkpoint)
    host.answers = [(200, checkpoint, {})]
    for _ in range(2):
        code, _, err = cli("detect", EXAMPLES / "harbour.tif", "--out", tmp_path / "a.gpkg", "--model", NAME)
        assert code == 0 and "academic use" in err
    assert len(host.requests) == 1 and [path.name for path in (tmp_path / "cache").iterdir()] == [f"{NAME}.safetensors"]
    assert rsdet.model_info(NAME)["gsd_range_m"] == (0.11, 1.07) and f"{NAME} *" in cli("models")[1]


def test_drives_confirmation_form_is_followed(host, publish, checkpoint):
    publish()
    host.answers = [(200, CONFIRMATION, HTML), (200, checkpoint, {"Content-Disposition": 'attachment; filename="m"'})]
    assert rsdet.pull_model(NAME).exists()
    assert host.requests == ["/uc?id=ID", "/download?id=ID&confirm=t&uuid=once"]


@pytest.mark.parametrize(
    "cause",
    [
        "404 Not Found",
        "Too many users",
        "domain is for sale",
        "incomplete",
        "no whole checkpoint",
        "refused",
    ],
)
def test_a_failed_download_names_its_cause_and_leaves_nothing(cli, host, publish, checkpoint, tmp_path, cause):
    publish(None if cause == "Too many users" else checkpoint)
    half = checkpoint[: len(checkpoint) // 2]
    answers = {
        "404 Not Found": (404, b"", HTML),
        "Too many users": (200, QUOTA, HTML),
        "domain is for sale": (200, b"<!DOCTYPE html><title>This domain is for sale</title>", HTML),
        "incomplete": (200, half, {"Content-Length": len(checkpoint)}),
        "no whole checkpoint": (200, half, {}),
    }
    host.answers = [answers.get(cause)]
    if cause == "refused":
        host.shutdown()
        host.server_close()
    assert_one_sentence(cli("models", "pull", NAME), cause, f"rsdet models import FILE --name {NAME}")
    assert not list((tmp_path / "cache").iterdir())


def test_an_expired_certificate_is_named(cli, host, publish, checkpoint, monkeypatch):
    def handshake(connection):
        raise ssl.SSLCertVerificationError(1, "certificate verify failed: certificate has expired")

    publish(checkpoint)
    monkeypatch.setattr("urllib3.connection.HTTPConnection.connect", handshake)
    assert_one_sentence(cli("models", "pull", NAME), "(certificate verify failed: certificate has expired)")


def test_a_file_with_another_checksum_is_kept_but_not_used(cli, host, publish, state, checkpoint):
    publish(checkpoint)
    host.answers = [(200, as_published(state | {"ema_steps": torch.ones(1)}), {}), (200, checkpoint, {})]
    assert_one_sentence(cli("models", "pull", NAME), "SHA-256", catalogue()[NAME].download_path)
    assert catalogue()[NAME].download_path.exists() and not catalogue()[NAME].path.exists()
    assert cli("models", "pull", NAME)[0] == 0 and len(host.requests) == 2


def test_a_whole_download_that_does_not_fit_is_kept_and_its_tensor_named(cli, host, publish, state):
    publish(content := as_published(state | {"bbox_head.rtm_obj.0.weight": torch.ones(1, 96)}))
    host.answers = [(200, content, {})]
    for _ in range(2):
        assert_one_sentence(cli("models", "pull", NAME), "downloaded whole", "bbox_head.rtm_obj.0.weight [1, 96]")
    assert catalogue()[NAME].download_path.read_bytes() == content and len(host.requests) == 1


def test_every_file_on_openmmlabs_server_has_a_checksum():
    assert [len(entry.sha256_prefix) for entry in catalogue().values() if entry.url] == [8] * 10


def test_every_model_in_the_weights_folder_is_listed_and_loads():
    names = [path.stem for path in EXAMPLES.parent.glob("weights/*.safetensors")]
    listed = {model["name"]: model for model in rsdet.list_models()}
    for name in names:
        assert list(store.load_model(name).info.classes) == listed[name]["classes"] and listed[name]["accuracy"]
    assert next(iter(listed)) == "strip-rcnn-n" in names


def test_a_file_fetched_by_hand_is_imported(cli, host, checkpoint, tmp_path):
    (tmp_path / "by-hand.pth").write_bytes(checkpoint)
    assert cli("models", "import", tmp_path / "by-hand.pth", "--name", NAME)[0] == 0
    assert_one_sentence(cli("models", "import", tmp_path / "by-hand.pth", "--name", "lsknet-t-dota"), "holds rtmdet")
    assert cli("models", "import", tmp_path / "by-hand.pth", "--out", tmp_path / "m.safetensors")[0] == 0
    assert rsdet.pull_model(NAME).exists() and not host.requests
    assert "bands: blue, green, red" in cli("models", "info", tmp_path / "m.safetensors")[1]


def test_listing_downloads_nothing_and_says_who_measured(cli, host):
    code, out, _ = cli("models", "list")
    assert code == 0 and "82.28 on DOTA-v1.0 test, multi-scale (Strip R-CNN's authors)" in out
    assert "strip-rcnn-n *" in out and "CC BY-NC" in cli("models", "info", "strip-rcnn-s-dota")[1] and not host.requests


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
    addresses = [entry.browser_url for entry in catalogue().values()]
    assert len(files) == len(addresses) and all(any(file in address for address in addresses) for file in files)
