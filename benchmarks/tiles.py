"""One 1024-pixel tile, from pixels to boxes, and one training step."""

import itertools
import json
import os
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
from inputs import DOTA, seeded_model, seeded_weights, tile_of
from measure import RSDET, command, in_turns, peer, peer_python, seconds

from rsdet.checkpoints.store import load_model
from rsdet.detection.execution.local import local_executor
from rsdet.detection.pipeline import PIECE_SCORE
from rsdet.detection.predictor import Predictor
from rsdet.detection.tta import TTAEnsemble

# The papers' code is on no registry. These are its times, as multiples of mmrotate's Oriented R-CNN R50.
AUTHORS_TIME = {"strip-rcnn-s": 1.55, "ha-rdet-r50": 2.1}
AUTHORS_STEP_CPU_TIME, AUTHORS_STEP_MB = 16.6 / 3.2, 5600
YOLO_FORMS = ("pytorch", "onnx", "openvino")


def in_a_scene(predictor, pixels, min_score, tiles):
    """Seconds a tile where there are many, which then share the cores."""
    with local_executor(TTAEnsemble([predictor]), 1 << 30, len(pixels)) as pool:
        started = time.perf_counter()
        for call in [pool.submit([pixels], min_score) for _ in range(tiles)]:
            call.result()
        return (time.perf_counter() - started) / tiles


def mmrotate(folder, tile):
    np.savez(folder / "peer.npz", **seeded_weights("oriented-rcnn-r50"))
    return peer("MMROTATE_PYTHON", "peer_mmrotate.py", folder / "peer.npz", tile)


def papers(folder):
    (pixels, path), runs = tile_of("P0706", folder), {}
    for name in AUTHORS_TIME:
        model = seeded_model(name, folder)
        predictors = [Predictor(model, "cpu", each) for each in ("auto", "fp32", "int8")]
        for predictor in {predictor.precision: predictor for predictor in predictors}.values():
            predictor(pixels[:256, :256], 0.05)
            runs[name, predictor.precision, "alone"] = partial(seconds, predictor, pixels, 0.05)
            runs[name, predictor.precision, "in a scene"] = partial(in_a_scene, predictor, pixels, 0.05, 2)
    with ExitStack() as stack:
        peers = {"mmrotate": stack.enter_context(mmrotate(folder, path))}
        for form in YOLO_FORMS:
            peers[form] = stack.enter_context(peer("YOLO_PYTHON", "peer_yolo.py", "x", path, form))
        for run in peers.values():
            run()
        times = in_turns(peers | runs, rounds=3)
    print(f"Oriented R-CNN R50 in mmrotate: {times['mmrotate']:.2f} s")
    print("YOLO26x-obb:", ", ".join(f"{form} {times[form]:.2f} s" for form in list(peers)[1:]))
    for key in runs:
        ratios = f"{AUTHORS_TIME[key[0]] * times['mmrotate'] / times[key]:.2f}x the authors' code"
        print(f"{', '.join(key)}: {times[key]:.2f} s, {ratios}, {times['pytorch'] / times[key]:.2f}x YOLO26x")


def bundled(folder):
    predictor = Predictor(load_model(), "cpu")
    tiles = {
        "marina": tile_of("P0706", folder),
        "crowded, unseen": tile_of("P0262__1__0___0", folder, "val"),
        "suburb": tile_of("P0018", folder),
    }
    runs = {f"{name}, alone": partial(seconds, predictor, pixels, PIECE_SCORE) for name, (pixels, _) in tiles.items()}
    runs |= {
        f"{name}, in a scene": partial(in_a_scene, predictor, pixels, PIECE_SCORE, 4)
        for name, (pixels, _) in tiles.items()
    }
    with ExitStack() as stack:
        yolo = partial(peer, "YOLO_PYTHON", "peer_yolo.py")
        peers = {}
        for size, form in itertools.product("sn", YOLO_FORMS):
            peers[size, form] = stack.enter_context(yolo(size, tiles["marina"][1], form))
            peers[size, form]()  # one export at a time, as they share their files
        times = in_turns(peers | runs, rounds=7, warm_up=1)
    print("; ".join(f"YOLO26{size}-obb in {form} {times[size, form]:.3f} s" for size, form in peers))
    small, nano = (min(times[size, form] for form in YOLO_FORMS) for size in "sn")
    for name in runs:
        print(f"{name}: {times[name]:.3f} s, {small / times[name]:.2f}x and {nano / times[name]:.2f}x their fastest")


def training_step(folder):
    _, path = tile_of("P0706", folder)
    (folder / "P0706.txt").write_bytes((DOTA / "labelTxt/P0706.txt").read_bytes())
    flags = ("--recipe", "dota", "--from", "scratch", "--batch", 1, "--steps", 4, "--device", "cpu")
    # On one thread, as the authors' step was timed, seconds are CPU seconds.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    _, peak = command(*RSDET, "train", folder, "--out", folder / "run", *flags, environment=environment)
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    ours = np.median(np.diff([row["seconds"] for row in rows]))
    with mmrotate(folder, path) as run:
        theirs = AUTHORS_STEP_CPU_TIME * in_turns({"peer": run}, rounds=3, warm_up=1)["peer"]
    print(f"Strip R-CNN-S: {ours:.1f} CPU s and {peak:.0f} MB; the authors' {theirs:.1f} s and {AUTHORS_STEP_MB} MB")
    print(f"{theirs / ours:.2f}x; waiting for data {max(row['data_wait_share'] for row in rows):.1%} at most")


def training_rate(folder):
    """rsdet 0.2.0's trainer and this one, on 0.2.0's architecture and on this release's, with one thread each."""
    environment, steps = os.environ | {"OMP_NUM_THREADS": "1"}, 60
    release = [peer_python("RSDET_020_PYTHON"), "-I", "-m", "rsdet"]
    rates = {}
    for name, program, model in (
        ("0.2.0", release, "strip-rcnn-n"),
        ("the same model", RSDET, "strip-rcnn-n-v1"),
        ("today's model", RSDET, "strip-rcnn-n"),
    ):
        run = folder / str(len(rates))
        flags = ("--model", model, "--from", "scratch", "--steps", steps, "--val", 0, "--out", run)
        command(*program, "train", DOTA, *flags, environment=environment)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        first, last = rows[len(rows) // 3], rows[-1]
        rates[name] = 8 * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])
        print(f"{name}: {rates[name]:.1f} crops a second, {rates[name] / rates['0.2.0']:.2f}x", flush=True)


def crowded_training(folder):
    _, path = tile_of("P0706", folder)
    rng, peaks = np.random.default_rng(0), {}
    for count in (50, 10_000):
        quads = rng.uniform(20, 1000, (count, 1, 2)) + np.array([[0, 0], [16, 0], [16, 7], [0, 7]])
        path.with_suffix(".txt").write_text("".join(f"{' '.join(map(str, quad.ravel()))} car 0\n" for quad in quads))
        flags = ("--recipe", "dota", "--from", "strip-rcnn-n", "--batch", 1, "--steps", 2)
        _, peaks[count] = command(*RSDET, "train", folder, "--out", folder / f"run{count}", *flags)
    ordinary, crowded = peaks.values()
    print(f"a tile of 50 objects {ordinary:.0f} MB, of 10,000 {crowded:.0f} MB: {crowded / ordinary:.2f} times")
