"""However tiles are spread, over threads, batches or a cluster, the objects are the same."""

import os
import signal
import subprocess
import sys

import geopandas.testing
import numpy as np
import pytest
import rasterio
import torch
from helpers import EXAMPLES, UTM, BlobDetector, assert_one_sentence, planted, write_raster
from rasterio import Affine

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection import pipeline
from rsdet.detection.execution import local
from rsdet.detection.predictor import Predictor
from rsdet.errors import SettingsError
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.detector import Detector
from rsdet.support import hardware, threads

SCENE, TILING = EXAMPLES / "harbour.tif", {"tile": 320, "overlap": 100, "precision": "fp32"}


@pytest.fixture(scope="module")
def pixels():
    with rasterio.open(SCENE) as raster:
        return np.ascontiguousarray(raster.read().transpose(1, 2, 0))


@pytest.fixture
def cores():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def assert_same_objects(found, expected):
    assert len(found) == len(expected) > 100
    pairs = found.set_geometry(found.centroid).sjoin_nearest(expected.set_geometry(expected.centroid))
    pairs = pairs[(pairs.score_left - pairs.score_right).abs() < 1e-3]
    assert pairs.index.nunique() == len(found) and (pairs.length_m_left - pairs.length_m_right).abs().max() < 0.02


def test_workers_give_the_objects_of_one_thread(cores, monkeypatch):
    cores(1)
    expected = rsdet.detect(SCENE, **TILING)
    monkeypatch.setattr(local, "usable_cores", lambda: 2)
    monkeypatch.setattr(local, "_CPU_BATCH_PIXELS", 1)
    cores(2)
    workers, executor = [], local.TileExecutor
    monkeypatch.setattr(local, "TileExecutor", lambda *given: workers.append(given[1]()) or executor(*given))
    assert_same_objects(rsdet.detect(SCENE, **TILING), expected)
    assert workers == [2] and torch.get_num_threads() == 2


@pytest.mark.parametrize("batch", [2, 5, 64])
def test_batches_span_scenes_and_skip_blank_tiles(tmp_path, monkeypatch, batch):
    for number, width in enumerate((200, 900, 300, 500)):
        values = planted(260, width, [(x, 100, 50, 14, x) for x in range(60, width - 40, 90)]) * (number != 2)
        values[..., 330:640] = 0
        apart = UTM["transform"] @ Affine.translation(0, 1000 * number)
        write_raster(tmp_path / f"{number}.tif", values, **UTM | {"transform": apart})
    expected = rsdet.detect(tmp_path, model=BlobDetector(), tile=128, overlap=60)
    executor = local.TileExecutor
    monkeypatch.setattr(local, "TileExecutor", lambda *given: executor(*given[:2], batch * 128**2))
    geopandas.testing.assert_geodataframe_equal(
        rsdet.detect(tmp_path, model=BlobDetector(), tile=128, overlap=60), expected
    )
    assert expected.scene.nunique() == 3


def test_a_batch_is_halved_until_it_fits(pixels, monkeypatch):
    tiles = [pixels[top : top + 192, :192] for top in (0, 100, 200, 300)] + [pixels[:128, :256]]
    predictor, features, sizes = Predictor(load_model(), "cpu", "fp32"), Detector.features, []
    expected = [predictor(tile, 0.3) for tile in tiles]

    def cramped(detector, images):
        sizes.append(len(images))
        if len(images) > room:
            raise torch.OutOfMemoryError
        return features(detector, images)

    monkeypatch.setattr(Detector, "features", cramped)
    room = 2
    for found, alone in zip(predictor.predict_batch(tiles, 0.3), expected, strict=True):
        torch.testing.assert_close(found.rows(), alone.rows(), atol=0.02, rtol=0)
    assert sizes[:2] == [4, 2] and sizes.count(4) == 1 and sum(map(len, expected)) > 10
    room = 0
    with pytest.raises(SettingsError, match="smaller --tile"):
        predictor.predict_batch(tiles, 0.3)


def test_a_containers_limit_is_respected(cores, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # read where a cgroup's quota is
    monkeypatch.setattr(hardware, "usable_cores", threads.usable_cores.__wrapped__)
    cores(8)
    hardware.prepare_cpu()
    assert torch.get_num_threads() == 1


def test_int8_keeps_the_boxes(pixels):
    exact, rough = (Predictor(load_model(), "cpu", precision)(pixels, 0.3) for precision in ("fp32", "int8"))
    confident = exact[exact.scores > 0.6]
    own, _, iou = sparse_iou(confident.boxes, rough.boxes)
    assert len(own[iou > 0.75].unique()) > 0.97 * len(confident) > 80 and not torch.equal(exact.scores, rough.scores)


def test_the_gpu_script_runs_without_geospatial_libraries():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['rasterio', 'geopandas', 'shapely', 'pyproj', 'pyogrio']))"
    code = f"{blocked}; import gpu; gpu.main('{'cuda' if torch.cuda.is_available() else 'cpu'}', 'strip-rcnn-n', 128)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=EXAMPLES.parent / "benchmarks", capture_output=True, text=True
    )
    assert "tiles a second" in done.stdout, done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_cluster_gives_the_local_objects_though_a_worker_is_killed(cli, tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    expected, predict_tiles, done = rsdet.detect(SCENE, **TILING), pipeline.predict_tiles, []
    layout = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**layout, local_directory=tmp_path) as cluster, Client(cluster, set_as_default=False) as client:
        processes = client.run(os.getpid)

        def kill_one_then_stop(*given):
            for result in predict_tiles(*given):
                done.append(result)
                if len(done) == 2:  # the one that holds the model, or the most work
                    held = client.has_what()
                    os.kill(processes[max(held, key=lambda worker: len(held[worker]))], signal.SIGKILL)
                if len(done) == 9:
                    raise KeyboardInterrupt
                yield result

        monkeypatch.setattr(pipeline, "predict_tiles", kill_one_then_stop)
        with pytest.raises(KeyboardInterrupt):
            rsdet.detect(SCENE, tmp_path / "a.gpkg", scheduler=cluster.scheduler_address, **TILING)
        flags = [part for name, value in TILING.items() for part in (f"--{name}", value)]
        code, _, err = cli(
            "detect", SCENE, "--out", tmp_path / "a.gpkg", "--scheduler", cluster.scheduler_address, *flags
        )
        address = cluster.scheduler_address
    assert code == 0 and "Reused 9 tiles" in err and "Dask workers" in err
    assert_same_objects(geopandas.read_file(tmp_path / "a.gpkg"), expected)
    monkeypatch.setattr("rsdet.detection.execution.dask._CONNECT_S", 0.5)
    assert_one_sentence(cli("detect", SCENE, "--out", tmp_path / "b.gpkg", "--scheduler", address), address)
