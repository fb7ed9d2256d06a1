"""Every command, through the command line and the Python API, on a small input and a large one."""

import shutil
import sys
from functools import partial

from inputs import write_scene
from measure import RSDET, command, in_turns, seconds

import rsdet


def start_up(folder):
    scene = write_scene(folder / "scene.tif", 1024, 1024)
    lines = {
        "rsdet --help": (*RSDET, "--help"),
        "import torch, torchvision": (sys.executable, "-c", "import torch, torchvision"),
        "one-tile detect": (*RSDET, "detect", scene, "--out", folder / "boxes.geojson"),
    }
    times = in_turns({name: lambda line=line: command(*line)[0] for name, line in lines.items()}, rounds=3)
    print("; ".join(f"{name} {time:.2f} s" for name, time in times.items()))
    print(f"detect takes {times['one-tile detect'] / times['import torch, torchvision']:.2f} times the imports")


def commands(folder):
    def both(name, words, call, out=None):
        """`out` is a folder that must not exist."""
        time, peak = command(*RSDET, *words)
        if out:
            shutil.rmtree(out)
        print(f"{name}: command {time:.1f} s, {peak:.0f} MB; function {seconds(call):.2f} s", flush=True)

    rsdet.detect(write_scene(folder / "first.tif", 1024, 1024))  # the functions are timed with their imports done
    both("models list", ["models", "list"], rsdet.list_models)
    for case, side, crowded in (
        ("small, sparse", 1024, False),
        ("small, crowded", 1024, True),
        ("large, crowded", 4096, True),
    ):
        scene = write_scene(folder / f"{side}{crowded}.tif", side, side, crowded)
        found, merged, fitted = (scene.with_suffix(ending) for ending in (".gpkg", ".fgb", ".json"))
        both(f"{case}: detect", ["detect", scene, "--out", found], partial(rsdet.detect, scene, found))
        if not crowded:
            continue
        # What was found stands in for labels, since only time is measured.
        data, saved = [scene, "--labels", found], {"labels": found, "detections": found}
        both(f"{case}: eval", ["eval", *data, "--detections", found], partial(rsdet.eval, scene, **saved))
        words = ["calibrate", *data, "--detections", found, "--out", fitted]
        both(f"{case}: calibrate", words, partial(rsdet.calibrate, scene, fitted, **saved))
        other = shutil.copyfile(found, found.with_stem("other"))
        words = ["ensemble", found, other, "--out", merged, *["--calibration", fitted] * 2]
        both(f"{case}: ensemble", words, partial(rsdet.ensemble, [found, other], merged, calibration=[fitted] * 2))
        tiles, run = scene.with_suffix(".tiles"), scene.with_suffix(".run")
        both(
            f"{case}: split", ["split", *data, "--out", tiles], partial(rsdet.split, scene, tiles, labels=found), tiles
        )
        words = ["train", *data, "--out", run, "--steps", 4]
        both(f"{case}: train, 4 steps", words, partial(rsdet.train, scene, run, labels=found, steps=4), run)


def export(folder):
    time, peak = command(*RSDET, "models", "export", "--out", folder / "model.onnx")
    print(f"models export: {time:.0f} s, {peak:.0f} MB")
