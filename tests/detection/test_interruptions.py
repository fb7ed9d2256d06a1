"""Kills, full disks and dropped connections lose no finished work."""

import http.server
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import geopandas
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from helpers import UTM, BlobDetector, planted, write_raster

import rsdet
from rsdet.errors import OutputError, RasterError

BOXES = [(x, y, 50, 14, x + y) for x in range(60, 1000, 90) for y in range(60, 1000, 90)]
TILING = {"tile": 256, "overlap": 80}
TILES, IN_FLIGHT = 36, 3
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", planted(1024, 1024, BOXES), tiled=True, **UTM)


class Interrupted(BlobDetector):
    def __call__(self, pixels, min_score):
        if len(self.tiles) == 20:
            raise KeyboardInterrupt
        return super().__call__(pixels, min_score)


@pytest.mark.parametrize("change", ["nothing", "pixels", "model", "tiling", "bands"])
def test_a_second_run_reuses_exactly_the_work_that_still_holds(scene, tmp_path, change):
    out, detector, options = tmp_path / "boxes.gpkg", BlobDetector(), dict(TILING)
    with rasterio.open(scene, "r+") as raster:
        raster.write(raster.read(1) // 2, 1)
    with pytest.raises(KeyboardInterrupt):
        rsdet.detect(scene, out, model=Interrupted(), **options)
    assert not out.exists()
    if change == "pixels":  # with the size and time of the file as they were
        before = scene.stat()
        with rasterio.open(scene, "r+") as raster:
            raster.write(raster.read()[:, ::-1])
        os.utime(scene, ns=(before.st_atime_ns, before.st_mtime_ns))
    detector.fingerprint += "2" * (change == "model")
    options |= {"tiling": {"tile": 288, "overlap": 140}, "bands": {"bands": (3, 2, 1)}}.get(change, {})
    resumed, unbroken = rsdet.detect(scene, out, model=detector, **options), BlobDetector()
    assert resumed.equals(rsdet.detect(scene, model=unbroken, **options)) and len(resumed) == len(BOXES)
    assert len(unbroken.tiles) - len(detector.tiles) == (20 if change == "nothing" else 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["boxes.gpkg", "scene.tif"]


KILLED_RUNS = """
import os, random, signal, sys, time
import rsdet, rsdet.detection.run
from helpers import BlobDetector

class Doomed(BlobDetector):
    def __call__(self, pixels, min_score):
        if len(self.tiles) == last:  # an unhandled alarm kills outright, and within three tiles on any machine
            signal.setitimer(signal.ITIMER_REAL, delay)
        os.write(1, b".")
        time.sleep(0.01)
        return super().__call__(pixels, min_score)

random.seed(0)
for attempt in range(100):
    last, delay = random.randrange(6), random.uniform(0.001, 0.03)
    if not (child := os.fork()):
        rsdet.detect(sys.argv[1], sys.argv[2], model=Doomed(), tile=256, overlap=80)
        os._exit(0)
    os.waitpid(child, 0)
    if os.path.exists(sys.argv[2]):
        break
    os.write(1, b"K")
"""


@posix_only
def test_a_run_killed_at_random_points_gives_the_same_objects(scene, tmp_path):
    out = tmp_path / "boxes.gpkg"
    command = [sys.executable, "-c", KILLED_RUNS, scene, out]
    trace = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    assert trace.count(".K") >= 2 and trace.count(".") <= TILES + IN_FLIGHT * trace.count("K")
    written = pyogrio.read_dataframe(out).drop(columns="review")
    assert written.to_wkb().equals(rsdet.detect(scene, model=BlobDetector(), **TILING).to_wkb())


@posix_only
@pytest.mark.parametrize("ending", ["geojson", "shp", "gpkg", "fgb", "parquet"])
def test_a_full_disk_is_an_error_and_spares_the_earlier_output(tmp_path, ending):
    import resource

    from rsdet.outputs.layers import write_layer

    out = tmp_path / f"boxes.{ending}"
    shapes = shapely.buffer(shapely.points(np.random.default_rng(0).random((2000, 2))), 0.1, quad_segs=1)
    layer = geopandas.GeoDataFrame({"class": ["ship"] * 2000}, geometry=shapes, crs=4326)
    write_layer(layer, out)
    needed = max(path.stat().st_size for path in tmp_path.iterdir())
    for path in tmp_path.iterdir():
        path.unlink()
    write_layer(layer[:1], out)
    earlier, usual = {path: path.read_bytes() for path in tmp_path.iterdir()}, resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (needed // 2, needed - 10):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        try:
            with pytest.raises(OutputError, match="cannot be written"):
                write_layer(layer, out)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


@posix_only
def test_a_disk_that_fills_during_the_run_keeps_the_finished_tiles(scene, tmp_path):
    import resource

    out, usual = tmp_path / "boxes.geojson", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (17_000, usual[1]))
    try:
        with pytest.raises(OutputError, match="free some space"):
            rsdet.detect(scene, out, model=(first := BlobDetector()), **TILING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert len(rsdet.detect(scene, out, model=(second := BlobDetector()), **TILING)) == len(BOXES)
    assert len(second.tiles) < TILES - 2 and len(first.tiles) + len(second.tiles) <= TILES + IN_FLIGHT


def serve(content, port, sent, drop_from):
    class Ranges(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/scene.tif") or "." in self.path.partition("?")[0][len("/scene.tif") :]:
                return self.send_error(404)
            first, last = self.headers.get("Range", f"bytes=0-{len(content) - 1}")[6:].split("-")
            body = content[int(first) : int(last) + 1]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", len(body))
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(content)}")
            self.end_headers()
            if self.command == "GET":
                sent.value += self.wfile.write(body[:100] if int(last) > drop_from.value else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges)
    port.put(server.server_port)
    server.serve_forever()


@pytest.fixture
def server(scene, monkeypatch):
    """The scene on the loopback address, from another process, since GDAL can hold Python's lock."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("GDAL_HTTP_MAX_RETRY", "0")
    context = multiprocessing.get_context("spawn")
    port, sent, drop_from = context.Queue(), context.Value("q", 0), context.Value("q", 1 << 40)
    process = context.Process(target=serve, args=(scene.read_bytes(), port, sent, drop_from), daemon=True)
    process.start()
    yield f"http://127.0.0.1:{port.get(timeout=120)}/scene.tif", sent, drop_from
    process.kill()


def test_urls_are_read_by_ranges_and_survive_a_dropped_connection(server, scene, tmp_path):
    url, sent, drop_from = server
    corner = shapely.box(*UTM["transform"] @ (20, 100), *UTM["transform"] @ (100, 20))
    geopandas.GeoSeries([corner], crs=UTM["crs"]).to_file(tmp_path / "aoi.gpkg")
    assert len(rsdet.detect(url, model=BlobDetector(), aoi=tmp_path / "aoi.gpkg", **TILING)) == 1
    assert 0 < sent.value < scene.stat().st_size / 3

    out, signed = tmp_path / "boxes.geojson", f"{url}?signature=secret"
    drop_from.value = int(scene.stat().st_size * 0.7)
    with pytest.raises(RasterError, match="check the address and the connection") as failure:
        rsdet.detect(signed, out, model=(first := BlobDetector()), **TILING)
    drop_from.value = 1 << 40
    assert len(rsdet.detect(signed, out, model=(second := BlobDetector()), **TILING)) == len(BOXES)
    assert first.tiles and len(first.tiles) + len(second.tiles) == TILES
    assert "secret" not in str(failure.value) + out.read_text()
