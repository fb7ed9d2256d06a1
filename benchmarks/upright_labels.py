"""What upright labels cost: AP50 on oriented test labels, after the same training on three kinds of label."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from measure import SHARED

import rsdet
from rsdet.datasets.loading import LabelSource


def write_upright(source, folder):
    """A copy of the `train` split whose labels are the oriented ones' hulls."""
    (dataset,) = LabelSource().load([source], ["train"])
    (folder / "labelTxt").mkdir(parents=True)
    (folder / "images").symlink_to(dataset.scenes[0].image.parent.resolve())
    for scene in dataset.scenes:
        quads = np.hstack([scene.quads.min(1), scene.quads.max(1)])[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        rows = zip(quads, scene.classes, scene.difficult, strict=True)
        lines = [f"{' '.join(map(str, quad))} {name} {int(difficult)}\n" for quad, name, difficult in rows]
        (folder / f"labelTxt/{scene.name}.txt").write_text("".join(lines))
    return folder


def compare(data, folder, **options):
    hulls = write_upright(data, folder / "hulls")
    for kind, labels in (("oriented", data / "train"), ("upright", hulls), ("naive", hulls)):
        began = time.process_time()
        model = rsdet.train(labels, folder / f"{kind}-run", val=0, learn_angles=kind != "naive", **options)
        took, scores = time.process_time() - began, rsdet.eval(data / "test", model=model)
        print(f"{data.name}, {kind} labels: AP50 {100 * scores['map']:.1f}, after {took:.0f} CPU-seconds", flush=True)


def upright_ssdd(folder):
    if "RSDET_CORPUS" not in os.environ:
        sys.exit("Set RSDET_CORPUS to the folder that holds ssdd; see docs/benchmarks.md.")
    compare(Path(os.environ["RSDET_CORPUS"], "ssdd"), folder, steps=300, radar=True)


def upright_hrsc2016(folder):
    """The bundled model has seen this set's oriented training labels, so this shows what each kind of label keeps."""
    compare(SHARED / "data/aerial/hrsc2016", folder, steps=200)
