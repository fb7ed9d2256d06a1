"""Speed and memory beside peers, in one run. Usage: run.py [NAME]...; docs/benchmarks.md has the method."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import rasterio
import torch
from measure import HERE, RSDET, SHARED, command, in_turns, peer, peer_python, seconds

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor
from rsdet.detection.sweep import Sweep, SweepSettings
from rsdet.imagery.scene import Scene

sys.path.append(str(HERE.parent / "tests"))
from reference import seeded_state

DOTA = SHARED / "data/aerial/dota/train"
# The papers' code is on no registry. These are its times, as multiples of mmrotate's Oriented R-CNN R50.
AUTHORS_TIME = {"strip-rcnn-s": 1.55, "ha-rdet-r50": 2.1}


def tile_of(name, folder):
    pixels = cv2.imread(str(DOTA / f"images/{name}.webp"))[:1024, :1024]
    assert pixels.shape == (1024, 1024, 3)
    cv2.imwrite(str(folder / f"{name}.png"), pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), folder / f"{name}.png"


def papers(folder):
    pixels, path = tile_of("P0706", folder)
    np.savez(folder / "peer.npz", **seeded_state(SHARED / "reference/oriented-rcnn-r50/keys.json"))
    runs = {}
    for name in AUTHORS_TIME:
        torch.save(seeded_state(SHARED / "reference" / name / "keys.json"), folder / "seeded.pth")
        runs[name] = partial(seconds, Predictor(load_model(folder / "seeded.pth"), "cpu"), pixels, 0.05)
    with peer("MMROTATE_PYTHON", "peer_mmrotate.py", folder / "peer.npz", path) as theirs:
        times = in_turns({"peer": theirs, **runs}, rounds=5, warm_up=1)
    print(f"Oriented R-CNN R50 in mmrotate: {times['peer']:.2f} s a tile")
    for name, factor in AUTHORS_TIME.items():
        print(f"{name}: {times[name]:.2f} s, {factor * times['peer'] / times[name]:.2f}x the authors' code")


def bundled(folder):
    predictor = Predictor(load_model(), "cpu")
    tiles = {"marina": tile_of("P0706", folder), "suburb": tile_of("P0018", folder)}
    for size in "sn":
        with peer("YOLO_PYTHON", "peer_yolo.py", size, tiles["marina"][1]) as theirs:
            runs = {name: partial(seconds, predictor, pixels, 0.1) for name, (pixels, _) in tiles.items()}
            times = in_turns({"peer": theirs, **runs}, rounds=9, warm_up=2)
        ours = ", ".join(f"{name} {times[name]:.3f} s ({times['peer'] / times[name]:.2f}x)" for name in tiles)
        print(f"YOLO26{size}-obb {times['peer']:.3f} s; strip-rcnn-n: {ours}")


def scoring(folder):
    data, many = SHARED / "data/dota-val", folder / "many"
    (folder / "names.txt").write_text("\n".join(path.stem for path in (data / "labelTxt").iterdir()))
    devkit = Path(peer_python("DOTADEVKIT_PYTHON")).with_name("dotadevkit")
    patterns = (data / "detections/Task1_{:s}.txt", data / "labelTxt/{:s}.txt", folder / "names.txt", "1.0")
    runs = {
        "dotadevkit": lambda: command(devkit, "evaluate", *patterns)[0],
        "rsdet eval": lambda: command(*RSDET, "eval", data, "--detections", data / "detections")[0],
        "rsdet.eval()": partial(seconds, rsdet.eval, data, detections=data / "detections"),
    }
    times = in_turns(runs, rounds=3)
    print("; ".join(f"{name} {time:.2f} s ({times['dotadevkit'] / time:.1f}x)" for name, time in times.items()))

    for kind in ("labelTxt", "detections"):
        (many / kind).mkdir(parents=True)
    for copy in range(10):
        for path in (data / "labelTxt").iterdir():
            shutil.copyfile(path, many / "labelTxt" / f"{copy}{path.name}")
        for path in (data / "detections").iterdir():
            with (many / "detections" / path.name).open("a") as file:
                file.writelines(f"{copy}{line}\n" for line in path.read_text().splitlines())
    time, peak = command(*RSDET, "eval", many, "--detections", many / "detections")
    print(f"ten times the scenes and detections: {time:.1f} s ({time / times['rsdet eval']:.1f} times), {peak:.0f} MB")


def patchwork(side):
    """Real 1024-pixel tiles, side by side: (row, column, pixels) of each."""
    paths = [path for path in sorted((DOTA / "images").iterdir()) if "__" in path.name]
    tiles = [tile for path in paths if (tile := cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)).shape[:2] == (1024, 1024)]
    places = [(row, column) for row in range(0, side, 1024) for column in range(0, side, 1024)]
    for number, (row, column) in enumerate(places):
        yield row, column, tiles[number % len(tiles)][: side - row, : side - column]


def splitting(folder):
    python = peer_python("MMROTATE_PYTHON")
    site = subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True).strip()
    script = Path(site, "mmrotate/.mim/tools/data/dota/split/img_split.py")
    devkit, out = Path(peer_python("DOTADEVKIT_PYTHON")).with_name("dotadevkit"), folder / "tiles"
    for case in ("small", "large"):
        data = folder / case
        for kind in ("images", "labelTxt"):
            (data / kind).mkdir(parents=True)
        for number, path in enumerate(path for path in sorted((DOTA / "images").iterdir()) if "__" not in path.name):
            pixels = cv2.imread(str(path))
            if case == "large":  # the size of a usual DOTA scene
                if number == 12:
                    break
                pixels = pixels[np.ix_(*(np.arange(4000) % side for side in pixels.shape[:2]))]
            cv2.imwrite(str(data / f"images/{path.stem}.png"), pixels)
            shutil.copyfile(DOTA / f"labelTxt/{path.stem}.txt", data / f"labelTxt/{path.stem}.txt")
        sizes = {}

        def run(name, *arguments, sizes=sizes):
            if name == "dotadevkit":
                out.mkdir()
            time = command(*arguments)[0]
            sizes[name] = [path.stat().st_size for path in out.rglob("*.png")]
            shutil.rmtree(out)
            return time

        sources = ("--img-dirs", data / "images", "--ann-dirs", data / "labelTxt", "--save-dir", out)
        commands = {
            "dotadevkit": (devkit, "split", data, out, 2, 1024, 200),
            "mmrotate": (python, script, *sources, "--nproc", 2, "--sizes", 1024, "--gaps", 200),
            "rsdet": (*RSDET, "split", data, "--out", out),
        }
        times = in_turns({name: partial(run, name, *arguments) for name, arguments in commands.items()}, rounds=3)
        rows = [
            f"{name} {times[name]:.2f} s, {len(sizes[name])} tiles, {sum(sizes[name]) / 1e6:.0f} MB" for name in times
        ]
        print(f"{case}: {'; '.join(rows)}; {min(times['dotadevkit'], times['mmrotate']) / times['rsdet']:.2f}x")


def write_scene(path, side, filled_side, **layout):
    placing = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.25, 0, 500_000, 0, -0.25, 5_000_000)}
    layout = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "yes"} | layout
    offset = (side - filled_side) // 2048 * 1024
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **placing, **layout) as out:
        for row, column, pixels in patchwork(filled_side):
            window = rasterio.windows.Window(offset + column, offset + row, *pixels.shape[1::-1])
            out.write(pixels.transpose(2, 0, 1), window=window)
    return path


def memory(folder):
    for name, side, filled_side in (
        ("one tile", 1024, 1024),
        ("mostly empty", 100_000, 3000),
        ("filled", 20_000, 20_000),
    ):
        scene = write_scene(folder / "scene.tif", side, filled_side)
        time, peak = command(*RSDET, "detect", scene, "--out", folder / "boxes.geojson")
        print(f"{name}, {side:,} pixels a side: {time:.1f} s, {peak:.0f} MB")


def overhead(folder):
    path, predictor = write_scene(folder / "scene.tif", 5968, 5968), Predictor(load_model(), "cpu")
    with Scene(str(path)) as scene:
        sweep = Sweep(scene, predictor, SweepSettings(0.3))
        tiles = [sweep.view.read(*tile) for tile in sweep.tiles]
    runs = {
        "model": lambda: sum(seconds(predictor, tile, 0.1) for tile in tiles),
        "all": partial(seconds, rsdet.detect, path, folder / "boxes.geojson", model=predictor),
    }
    times = in_turns(runs, rounds=3)
    extra = times["all"] / times["model"] - 1
    print(f"{len(tiles)} tiles: the model {times['model']:.1f} s, file to file {times['all']:.1f} s ({extra:+.0%})")


BENCHMARKS = {run.__name__: run for run in (papers, bundled, scoring, splitting, memory, overhead)}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](Path(scratch))
