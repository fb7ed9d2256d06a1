"""Whether the same ground gives the same objects. Usage: robustness.py [--model NAME] [--count N] FOLDER...

From each folder it takes a few 8-bit scenes, evenly spread among those with no gap. A scene's pixel size is its own,
or the `gsd:` of a DOTA label file. Each scene is then altered, and the detections are compared with those in the
unaltered scene. An object is the same if its class is, and its box overlaps by an IoU of 0.5.
"""

import argparse
import logging
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import Affine
from scipy.optimize import linear_sum_assignment

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.scene import Scene
from rsdet.imagery.view import SceneView

SIDE, HARBOUR, SEA = 1024, 400, 1800
ORIGIN = 500_000, 5_000_000


def pixel_size(scene):
    labels = Path(scene.source).parents[1] / "labelTxt" / f"{Path(scene.source).stem}.txt"
    stated = re.search(r"gsd:\s*([\d.]+)", labels.read_text()) if labels.exists() else None
    return SceneView(scene).gsd_m or (stated and float(stated[1]))


def choose_scenes(folder, count):
    """(pixels, pixel size) of the largest scenes that are whole, cut to SIDE."""
    usable = []
    for source in find_rasters(folder).values():
        with Scene(source) as scene:
            if (gsd := pixel_size(scene)) and 0.1 < gsd < 0.65:
                usable.append((min(scene.width, scene.height, SIDE), source, gsd))
    largest, whole = max(usable)[0], []
    for side, source, gsd in usable:
        if side == largest:
            with rasterio.open(source) as raster:
                pixels = raster.read((1, 2, 3), window=((0, side), (0, side)))
            if (pixels.max(0) == 0).mean() < 0.01:
                whole.append((pixels, gsd))
    return [whole[index] for index in np.unique(np.linspace(0, len(whole) - 1, count).astype(int))]


def deep(pixels):
    return pixels.astype(np.uint16) * 6 + 200


def beside_cloud(pixels, share, rng):
    height, width = pixels.shape[1], round(pixels.shape[2] * share / (1 - share))
    cloud = cv2.resize(rng.uniform(6000, 10_000, (12, 12)), (height, height), interpolation=cv2.INTER_CUBIC)
    return np.concatenate([deep(pixels), np.tile(cloud, (3, 1, 2))[..., :width].astype(np.uint16)], 2)


def in_sea(pixels, gsd, rng):
    """The values, left and top of a larger raster that has the scene in its middle."""
    extent = min(SEA, round(SEA * 0.3 / gsd))  # coarse scenes are enlarged for the model
    sea = rng.normal(np.percentile(pixels, 5, (1, 2))[:, None, None] * 6 + 200, 10, (3, extent, extent))
    sea = sea.astype(np.uint16)
    start, side = (extent - pixels.shape[1]) // 2, pixels.shape[1]
    sea[:, start : start + side, start : start + side] = deep(pixels)
    return sea, -start, -start


def sheets(pixels, overlap):
    side = pixels.shape[1]
    spans = (0, (side + overlap) // 2), ((side - overlap) // 2, side)
    return [(pixels[:, top:bottom, left:right], left, top) for top, bottom in spans for left, right in spans]


def alterations(pixels, rng):
    """Each one's name, its rasters as (values, left, top), and any options for writing them."""
    yield "16-bit", [(deep(pixels), 0, 0)], {}
    yield "16-bit, linear in light", [(((pixels / 255) ** 2.2 * 2500 + 300).astype(np.uint16), 0, 0)], {}
    for share in (0.01, 0.2, 0.6):
        yield f"16-bit beside {share:.0%} cloud", [(beside_cloud(pixels, share, rng), 0, 0)], {}
    yield "an eighth of the brightness", [((pixels / 8).round().astype(np.uint8), 0, 0)], {}
    yield "haze", [((pixels / 4 + 110).round().astype(np.uint8), 0, 0)], {}
    for overlap in (0, 100, 250):
        yield f"sheets overlapping by {overlap}", sheets(pixels, overlap), {}
    yield "JPEG sheets overlapping by 100", sheets(pixels, 100), {"compress": "jpeg", "jpeg_quality": 90}


def detect(model, rasters, gsd, **options):
    with tempfile.TemporaryDirectory() as folder:
        for number, (values, left, top) in enumerate(rasters):
            grid = Affine(gsd, 0, ORIGIN[0], 0, -gsd, ORIGIN[1]) @ Affine.translation(left, top)
            shape = values.shape[::-1]
            with rasterio.open(
                f"{folder}/{number}.tif", "w", "GTiff", *shape, 32631, grid, values.dtype, **options
            ) as out:
                out.write(values)
        return rsdet.detect(folder, model=model)


def tally(expected, layer):
    """The number of objects expected, detected, and in both."""
    ours, theirs = expected.geometry.to_numpy(), layer.geometry.to_numpy()
    first, second = shapely.STRtree(theirs).query(ours, "intersects")
    iou = shapely.area(ours[first] & theirs[second]) / shapely.area(ours[first] | theirs[second])
    same = np.zeros((len(ours), len(theirs)))
    same[first, second] = (iou >= 0.5) & (expected["class"].to_numpy()[first] == layer["class"].to_numpy()[second])
    return len(ours), len(theirs), same[linear_sum_assignment(same, maximize=True)].sum()


def measure(model, scenes):
    tallies, rng = defaultdict(list), np.random.default_rng(0)
    for pixels, gsd in scenes:
        expected = detect(model, [(pixels, 0, 0)], gsd)
        for name, rasters, options in alterations(pixels, rng):
            tallies[name].append(tally(expected, detect(model, rasters, gsd, **options)))
        clip = pixels[:, :HARBOUR, :HARBOUR]
        edge = shapely.box(*ORIGIN, ORIGIN[0] + clip.shape[2] * gsd, ORIGIN[1] - clip.shape[1] * gsd).exterior
        sea, *corner = in_sea(clip, gsd, rng)
        unstretched = ((sea.clip(206, 1730) - 200) // 6).astype(np.uint8)  # shows what the model itself varies by
        layers = [detect(model, [raster], gsd) for raster in ((clip, 0, 0), (sea, *corner), (unstretched, *corner))]
        alone, *surrounded = (layer[~layer.dwithin(edge, 2 * gsd)] for layer in layers)  # less objects that it cuts
        for name, layer in zip(("16-bit clip in open sea", "8-bit clip in open sea"), surrounded, strict=True):
            tallies[name].append(tally(alone, layer))
    print(f"{'':32} objects   same   count  least same in a scene of 20 or more")
    for name, rows in tallies.items():
        expected, detected, same = np.sum(rows, 0)
        least = min((row[2] / row[0] for row in rows if row[0] >= 20), default=np.nan)
        print(f"{name:32} {expected:7.0f} {same / expected:6.1%} {detected / expected - 1:+7.1%}  {least:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--model")
    parser.add_argument("--count", type=int, default=6, help="scenes from each folder")
    arguments = parser.parse_args()
    logging.getLogger("rsdet").setLevel(logging.ERROR)
    predictor = Predictor(load_model(arguments.model))
    for folder in arguments.folders:
        chosen = choose_scenes(folder, arguments.count)
        print(f"== {folder}: {len(chosen)} scenes, {predictor.name}", flush=True)
        measure(predictor, chosen)
