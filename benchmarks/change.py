"""How many true changes `rsdet change` finds, and how many it makes up.

Usage: change.py SPLIT [--model FILE] [--scenes 60]

SPLIT is a folder of rasters, or one split of a dataset in DOTA's layout whose labels state `gsd:`. Each scene is
compared with a copy that is shifted by 2 to 5 m, up to 1.5 times coarser, recoloured and noisy. A tenth of the
objects that the model detects are painted out of the copy. Every second pair runs with its dates swapped.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.features import geometry_mask

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor

LARGEST_PX, COARSEST_M, PAINTED_SHARE = 1536, 0.6, 0.1


def scenes_of(folder):
    """Each scene's name, pixels, transform and CRS, in a fixed random order."""
    paths = sorted(folder.glob("images/*")) or sorted(folder.glob("*.tif"))
    for path in np.random.default_rng(0).permutation(paths):
        labels = folder / "labelTxt" / f"{path.stem}.txt"
        stated = labels.exists() and re.search(r"gsd:([\d.]+)", labels.read_text())
        with rasterio.open(path) as raster:
            if not raster.crs and not stated:
                continue
            transform = raster.transform if raster.crs else Affine(float(stated[1]), 0, 5e5, 0, -float(stated[1]), 5e6)
            if max(raster.shape) <= LARGEST_PX and transform.a <= COARSEST_M:
                yield path.stem, np.dstack(raster.read((1, 2, 3))), transform, raster.crs or "EPSG:32631"


def write(path, pixels, transform, crs):
    with rasterio.open(path, "w", "GTiff", *pixels.shape[1::-1], 3, crs, transform, "uint8") as raster:
        raster.write(pixels.transpose(2, 0, 1))
    return path


def painted_out(pixels, transform, boxes, rng):
    """Each box is filled either from its surroundings inwards, or with their median colour."""
    pixels, inpainted = pixels.copy(), np.zeros(pixels.shape[:2], np.uint8)
    for box in boxes:
        mask = geometry_mask([box], inpainted.shape, transform, invert=True)
        if rng.random() < 0.5:
            inpainted[mask] = 1
        else:
            around = cv2.dilate(mask.view(np.uint8), np.ones((7, 7))).view(bool) & ~mask
            pixels[mask] = np.median(pixels[around], 0) if around.any() else 128
    return cv2.inpaint(pixels, inpainted, 3, cv2.INPAINT_TELEA)


def another_date(pixels, transform, rng):
    """The copy's pixels and transform, and its shift on the map."""
    height, width, _ = pixels.shape
    size = (np.array([width, height]) / rng.uniform(1, 1.5)).astype(int)
    copy = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA) / 255
    has_data = copy.any(2, keepdims=True)
    copy = 255 * copy ** rng.uniform(0.75, 1.3) * rng.uniform(0.75, 1.1) * rng.uniform(0.9, 1.1, 3) + rng.uniform(0, 20)
    copy = (copy + rng.normal(0, 5, copy.shape)).clip(1, 255) * has_data
    angle = rng.uniform(0, 2 * np.pi)
    shift = rng.uniform(2, 5) * np.array([np.cos(angle), np.sin(angle)])
    return copy.astype(np.uint8), Affine.translation(*shift) @ transform @ Affine.scale(*(width, height) / size), shift


def make_pair(scene, model, folder, rng):
    """The scene's path and its copy's, the shift, the objects that were painted out, and the paint's outline."""
    name, pixels, transform, crs = scene
    original = write(folder / f"{name}.tif", pixels, transform, crs)
    boxes = rsdet.detect(original, model=model).geometry.to_numpy()
    gone = boxes[rng.random(len(boxes)) < PAINTED_SHARE]
    paint = shapely.buffer(gone, 2 * transform.a, join_style="mitre")
    copy, moved, shift = another_date(painted_out(pixels, transform, paint, rng), transform, rng)
    return original, write(folder / f"{name}-copy.tif", copy, moved, crs), shift, gone, shapely.union_all(paint)


def tally(changes, vanished, copy_name, shift, gone, paint):
    """`vanished` is what a painted object should be called: left, or arrived if the dates were swapped."""
    in_copy = (changes["scene"] == copy_name).to_numpy()
    boxes = changes.geometry.mask(in_copy, changes.translate(*-shift)).to_numpy()
    right = (changes["change"] == vanished).to_numpy() & (shapely.area(boxes & paint) > shapely.area(boxes) / 2)
    reported = shapely.union_all(boxes[right])
    return Counter(
        objects=len(changes),
        painted=len(gone),
        found=int((shapely.area(shapely.intersection(gone, reported)) > shapely.area(gone) / 2).sum()),
        false=int((changes["change"].isin(["arrived", "left"]) & ~right).sum()),
        unseen=int((changes["change"] == "unseen").sum()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", type=Path)
    parser.add_argument("--model", help="default: the bundled model")
    parser.add_argument("--scenes", type=int, default=60)
    arguments = parser.parse_args()
    model, total = Predictor(load_model(arguments.model)), Counter()
    for number, scene in zip(range(arguments.scenes), scenes_of(arguments.split), strict=False):
        with tempfile.TemporaryDirectory() as folder:
            original, copy, *truth = make_pair(scene, model, Path(folder), np.random.default_rng(number))
            dates, vanished = ((copy, original), "arrived") if number % 2 else ((original, copy), "left")
            counts = tally(rsdet.change(*dates, model=model), vanished, copy.name, *truth)
        print(scene[0], dict(counts), flush=True)
        total += counts
    print(
        f"Found {total['found']} of {total['painted']} painted objects ({total['found'] / total['painted']:.1%}). "
        f"False changes: {total['false']} of {total['objects']:,} objects ({total['false'] / total['objects']:.2%}). "
        f"Unseen: {total['unseen']}. CPU time: {time.process_time():.0f} s."
    )


if __name__ == "__main__":
    main()
