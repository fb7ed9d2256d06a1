"""What upright labels cost: AP50 on oriented test labels, after the same training on three kinds of label.

Usage: upright_labels.py CORPUS [ssdd] [hrsc2016] [--steps N]
"""

import argparse
import tempfile
import time
from functools import partial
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("sets", nargs="*", choices=("ssdd", "hrsc2016"))
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    runs = {
        "ssdd": partial(compare, options.corpus / "ssdd", steps=options.steps or 300, radar=True),
        # The bundled model has seen this set's oriented training labels, so this shows what each kind of label keeps.
        "hrsc2016": partial(compare, SHARED / "data/aerial/hrsc2016", steps=options.steps or 200),
    }
    for name in options.sets or runs:
        with tempfile.TemporaryDirectory() as scratch:
            runs[name](Path(scratch))
