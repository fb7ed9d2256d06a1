"""Whole scenes, from file to boxes."""

from functools import partial
from time import perf_counter

from inputs import write_scene
from measure import HERE, RSDET, command, peer_python

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor


def sahi(folder):
    scene = write_scene(folder / "scene.tif", 10_000, 10_000)
    ours, peak = command(*RSDET, "detect", scene, "--out", folder / "boxes.geojson")
    print(f"rsdet detect: {ours:.1f} s, {peak:.0f} MB")
    time, peak = command(*RSDET, "detect", scene, "--out", folder / "boxes.geojson", "--precision", "int8")
    print(f"in int8: {time:.1f} s, {peak:.0f} MB")
    for size in "sn":
        time, peak = command(peer_python("YOLO_PYTHON"), HERE / "peer_sahi.py", size, scene)
        print(f"sahi with YOLO26{size}-obb: {time:.1f} s, {peak:.0f} MB; rsdet is {time / ours:.2f}x", flush=True)


def memory(folder):
    for name, side, filled_side in (
        ("one tile", 1024, 1024),
        ("mostly empty", 100_000, 3000),
        ("filled", 20_000, 20_000),
    ):
        scene = write_scene(folder / "scene.tif", side, filled_side)
        time, peak = command(*RSDET, "detect", scene, "--out", folder / "boxes.geojson")
        print(f"{name}, {side:,} pixels a side: {time:.1f} s, {peak:.0f} MB")


def cluster(folder):
    from distributed import Client, LocalCluster

    scene, model = write_scene(folder / "scene.tif", 7000, 7000), Predictor(load_model())
    small, times = write_scene(folder / "small.tif", 2000, 2000), {}
    for workers in (1, 2):
        layout = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(**layout) as running, Client(running, set_as_default=False) as client:
            client.run(exec, "import rsdet.detection.cluster")  # a standing cluster has done this long ago
            detect = partial(rsdet.detect, model=model, scheduler=running.scheduler_address)
            detect(small)
            started = perf_counter()
            found = detect(scene)
            times[workers] = perf_counter() - started
        print(f"{workers} worker(s): {times[workers]:.1f} s, {len(found):,} objects", flush=True)
    print(f"two are {times[1] / times[2]:.2f}x one; here alone, {len(rsdet.detect(scene, model=model)):,} objects")
