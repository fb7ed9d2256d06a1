"""Whole scenes, from file to boxes."""

import os
from functools import partial
from time import perf_counter

from inputs import seeded_model, tile_of, write_chips, write_scene
from measure import HERE, RSDET, command, commands_in_turns, in_turns, peer_python, seconds
from tiles import AUTHORS_TIME, mmrotate

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor
from rsdet.imagery.tiles import tile_starts


def papers_scene(folder):
    """The authors' code would run each of its tiles in the time of one, and its splitting and merging are left out."""
    side, (_, tile) = 4000, tile_of("P0706", folder)
    scene, tiles = write_scene(folder / "scene.tif", side, side), len(tile_starts(side, 1024, 200)) ** 2
    # With this and ONEDNN_MAX_CPU_ISA=AVX2, a CPU that has bf16 stands in for one that does not.
    precision = "fp32" if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else "auto"
    with mmrotate(folder, tile) as run:
        for name, multiple in AUTHORS_TIME.items():
            model = Predictor(seeded_model(name, folder), precision=precision)
            rsdet.detect(tile, model=model)
            before = in_turns({"peer": run}, rounds=2, warm_up=1)["peer"]
            ours = seconds(rsdet.detect, scene, model=model)
            theirs = multiple * tiles * (before + run()) / 2
            print(f"{name} in {model.precision}: {ours:.1f} s; the authors' {theirs:.0f} s; {theirs / ours:.2f}x")


def sahi(folder):
    scene = write_scene(folder / "scene.tif", 10_000, 10_000)
    peers = {
        f"sahi with YOLO26{size}-obb": (peer_python("YOLO_PYTHON"), HERE / "peer_sahi.py", size, scene) for size in "sn"
    }
    results = commands_in_turns({"rsdet": (*RSDET, "detect", scene, "--out", folder / "boxes.geojson")} | peers)
    for name, (time, peak) in results.items():
        print(f"{name}: {time:.1f} s, {peak:.0f} MB; rsdet is {time / results['rsdet'][0]:.2f}x", flush=True)


def against_release(folder):
    """Whole commands, against rsdet 0.2.0 in an environment of its own."""
    jobs = {
        "200 chips of 128 pixels": write_chips(folder / "chips", 200, 128),
        "a crowded scene of 6,000 pixels": write_scene(folder / "scene.tif", 6000, 6000, crowded=True),
    }
    release = [peer_python("RSDET_020_PYTHON"), "-I", "-m", "rsdet"]
    for name, scenes in jobs.items():
        arguments = ("detect", scenes, "--out", folder / "boxes.geojson")
        (ours, peak), (theirs, _) = commands_in_turns(
            {"ours": (*RSDET, *arguments), "theirs": (*release, *arguments)}
        ).values()
        print(f"{name}: {ours:.1f} s, {peak:.0f} MB; 0.2.0 {theirs:.1f} s; {theirs / ours:.2f}x", flush=True)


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

    jobs = {
        "strip-rcnn-n": (Predictor(load_model()), write_scene(folder / "large.tif", 10_000, 10_000)),
        "strip-rcnn-s": (Predictor(seeded_model("strip-rcnn-s", folder)), write_scene(folder / "mid.tif", 5000, 5000)),
    }
    small, times, counts = write_scene(folder / "small.tif", 1800, 1800), {}, {}
    for workers in (1, 2):
        layout = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(**layout) as running, Client(running, set_as_default=False) as client:
            client.run(exec, "import rsdet.detection.execution.dask")  # a standing cluster has done this long ago
            for name, (model, scene) in jobs.items():
                detect = partial(rsdet.detect, model=model, scheduler=running.scheduler_address)
                detect(small)
                started = perf_counter()
                counts[name, workers] = len(detect(scene))
                times[name, workers] = perf_counter() - started
    for name, (model, scene) in jobs.items():
        runs = (f"{count} worker(s) {times[name, count]:.1f} s, {counts[name, count]:,} objects" for count in (1, 2))
        print(f"{name}: {'; '.join(runs)}; {times[name, 1] / times[name, 2]:.2f}x")
        print(f"without a cluster, {len(rsdet.detect(scene, model=model)):,} objects")
