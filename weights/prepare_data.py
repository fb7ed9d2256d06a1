"""Lays out the bundled model's training data as one folder for each source. Usage: prepare_data.py CORPUS AERIAL OUT

Images are linked, not copied. No `val` or `test` split of any source is used: `isaid/val` in OUT is a part of
iSAID's train split, set aside for choices and thresholds.
"""

import re
import sys
import zlib
from pathlib import Path

import numpy as np

from rsdet.datasets.labelled import source_scene

CAR_LENGTH_M = 5.2  # the median of iSAID's labels
INLAND_TOWNS = ("bishop", "palm_springs", "riverside")
TANK_SCENE_PX, TANK_GSD_M = 2560, 1.5


def add(folder: Path, image: Path, labels: str) -> None:
    for name in ("images", "labelTxt"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "images" / image.name).symlink_to(image.resolve())
    (folder / "labelTxt" / f"{image.stem}.txt").write_text(labels)


def with_checked_gsd(labels: str) -> str:
    """Some of DOTA's stated resolutions are several times off, which the lengths of the cars give away."""
    if not (stated := re.search(r"gsd:([\d.]+)", labels)):
        return labels
    cars = [line.split()[:8] for line in labels.splitlines() if line.endswith("small-vehicle 0")]
    lengths = np.linalg.norm(np.diff(np.array(cars, float).reshape(-1, 4, 2), axis=1), axis=2).max(1)
    if len(cars) >= 3 and not 0.6 < float(stated[1]) * np.median(lengths) / CAR_LENGTH_M < 1.7:
        return labels.replace(stated[0], f"gsd:{CAR_LENGTH_M / np.median(lengths):.3f}")
    return labels.replace(stated[0], "gsd:null") if float(stated[1]) > 1.5 else labels


def main(corpus: Path, aerial: Path, out: Path) -> None:
    seen_before = {source_scene(image.stem) for image in (aerial / "dota/train/images").iterdir()}
    for image in sorted((corpus / "isaid/train/images").iterdir()):
        scene = source_scene(image.stem)
        is_set_aside = scene.startswith("P") and scene not in seen_before and zlib.crc32(scene.encode()) % 11 == 0
        labels = (corpus / "isaid/train/labelTxt" / f"{image.stem}.txt").read_text()
        add(out / "isaid" / ("val" if is_set_aside else "train"), image, with_checked_gsd(labels))
    (corpus / "isaid/classes.txt").copy_into(out / "isaid")

    for source in sorted(aerial.glob("*/")):
        for image in sorted((source / "train/images").iterdir()):
            labels = (source / "train/labelTxt" / f"{image.stem}.txt").read_text()
            add(out / source.name / "train", image, with_checked_gsd(labels))
        (source / "classes.txt").copy_into(out / source.name)
    # DOTA-v1.0 leaves many small cars unlabelled, so its scenes are no evidence against a car.
    (out / "dota/classes.txt").write_text((aerial / "dota/classes.txt").read_text().replace("small-vehicle\n", ""))

    for image in sorted((corpus / "airbus-tanks/images/train").iterdir())[::4]:
        rows = np.loadtxt(corpus / "airbus-tanks/labels/train" / f"{image.stem}.txt", ndmin=2) * TANK_SCENE_PX
        quads = rows[:, None, 1:3] + rows[:, None, 3:] * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
        lines = [" ".join(f"{value:.1f}" for value in quad.flat) + " storage-tank 0\n" for quad in quads]
        add(out / "airbus-tanks/train", image, "".join([f"gsd:{TANK_GSD_M}\n", *lines]))
    (out / "airbus-tanks/classes.txt").write_text("storage-tank\n")

    # Nobody labelled these towns. They serve only as ground on which there is no ship, harbour or aircraft.
    for image in sorted((corpus / "naip/train").iterdir()):
        if image.name.startswith(INLAND_TOWNS):
            add(out / "naip/train", image, "")
    (out / "naip/classes.txt").write_text("ship\nharbor\nplane\nhelicopter\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
