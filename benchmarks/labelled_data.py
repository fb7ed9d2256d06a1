"""`eval` and `split`, beside the DOTA devkit and mmrotate."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from inputs import DOTA
from measure import RSDET, SHARED, command, in_turns, peer_python, seconds

import rsdet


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
