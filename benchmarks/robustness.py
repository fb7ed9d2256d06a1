"""Whether the same ground gives the same objects. Usage: robustness.py [--model NAME] [--count N] FOLDER...

From each folder it takes a few 8-bit scenes, evenly spread among those with no gap and at least 20 detections. A
scene's pixel size is its own, or the `gsd:` of a DOTA label file. Each scene is then altered, and the detections are
compared with those in the unaltered scene. An object is the same if it has the same class and an IoU of 0.5.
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

SIDE, HARBOUR, SEA = 768, 384, 1400  # in pixels of up to FINE_M; coarser scenes are enlarged, so they are cut smaller
FINE_M, FEWEST_OBJECTS, SHIFT = 0.3, 20, 12
ORIGIN = 500_000, 5_000_000


def in_pixels(length, gsd):
    return round(length * min(FINE_M / gsd, 1))


def pixel_size(scene):
    labels = Path(scene.source).parents[1] / "labelTxt" / f"{Path(scene.source).stem}.txt"
    stated = re.search(r"gsd:\s*([\d.]+)", labels.read_text()) if labels.exists() else None
    return SceneView(scene).gsd_m or (stated and float(stated[1]))


def choose_scenes(model, folder, count):
    """The pixels, pixel size and detections of the first usable scene in each of `count` parts of the folder."""
    for sources in np.array_split(np.array(list(find_rasters(folder).values()), object), count):
        for source in sources:
            with Scene(source) as scene:
                gsd, shortest = pixel_size(scene), min(scene.width, scene.height)
                if not gsd or not 0.2 <= gsd < 0.65 or shortest < in_pixels(512, gsd):
                    continue
                side = min(shortest, in_pixels(SIDE, gsd))
                pixels = scene.raster.read((1, 2, 3), window=((0, side), (0, side)))
            if (pixels.max(0) == 0).mean() > 0.01:
                continue
            if len(expected := detect(model, [(pixels, 0, 0)], gsd)) >= FEWEST_OBJECTS:
                yield pixels, gsd, expected
                break


def deep(pixels):
    return pixels.astype(np.uint16) * 6 + 200


def beside_cloud(pixels, share, rng):
    height, width = pixels.shape[1], round(pixels.shape[2] * share / (1 - share))
    cloud = cv2.resize(rng.uniform(6000, 10_000, (12, 12)), (height, height), interpolation=cv2.INTER_CUBIC)
    return np.concatenate([deep(pixels), np.tile(cloud, (3, 1, 2))[..., :width].astype(np.uint16)], 2)


def busiest_clip(pixels, gsd, expected):
    """The values, left and top of the small part of a scene that holds the most objects."""
    side, centres = in_pixels(HARBOUR, gsd), (shapely.get_coordinates(expected.centroid) - ORIGIN) / (gsd, -gsd)
    corners = (centres - side / 2).clip(0, pixels.shape[1] - side).astype(int)
    left, top = max(corners.tolist(), key=lambda corner: (np.abs(centres - corner - side / 2) < side / 2).all(1).sum())
    return pixels[:, top : top + side, left : left + side], left, top


def in_sea(clip, gsd, rng):
    """The values, left and top of a larger raster that has the clip in its middle."""
    (pixels, left, top), extent = clip, in_pixels(SEA, gsd)
    sea = rng.normal(np.percentile(pixels, 5, (1, 2))[:, None, None] * 6 + 200, 10, (3, extent, extent))
    sea = sea.astype(np.uint16)
    start, side = (extent - pixels.shape[1]) // 2, pixels.shape[1]
    sea[:, start : start + side, start : start + side] = deep(pixels)
    return sea, left - start, top - start


def sheets(pixels, overlap):
    side = pixels.shape[1]
    spans = (0, (side + overlap) // 2), ((side - overlap) // 2, side)
    return [(pixels[:, top:bottom, left:right], left, top) for top, bottom in spans for left, right in spans]


def alterations(pixels, rng):
    """Each one's name, its rasters as (values, left, top), and any options for writing them."""
    shifted = np.pad(pixels, ((0, 0), (SHIFT, 0), (SHIFT, 0)))
    yield f"control: shifted by {SHIFT} pixels", [(shifted, -SHIFT, -SHIFT)], {}  # what the model itself varies by
    yield "16-bit, linear in light", [(((pixels / 255) ** 2.2 * 2500 + 300).astype(np.uint16), 0, 0)], {}
    for share in (0.01, 0.6):
        yield f"16-bit beside {share:.0%} cloud", [(beside_cloud(pixels, share, rng), 0, 0)], {}
    yield "an eighth of the brightness", [((pixels / 8).round().astype(np.uint8), 0, 0)], {}
    yield "haze", [((pixels / 4 + 110).round().astype(np.uint8), 0, 0)], {}
    for overlap in (0, 250):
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
    for pixels, gsd, expected in scenes:
        for name, rasters, options in alterations(pixels, rng):
            tallies[name].append(tally(expected, detect(model, rasters, gsd, **options)))
        clip = values, left, top = busiest_clip(pixels, gsd, expected)
        corners = np.add(ORIGIN, np.add((left, top), [[0], [values.shape[1]]]) * (gsd, -gsd))
        edge = shapely.box(*corners.ravel()).exterior
        layers = [detect(model, [raster], gsd) for raster in (clip, in_sea(clip, gsd, rng))]
        uncut = [layer[~layer.dwithin(edge, 2 * gsd)] for layer in layers]
        tallies["16-bit clip in open sea"].append(tally(*uncut))
    print(f"{'':32} objects   same   count  least same in one scene")
    for name, rows in tallies.items():
        expected, detected, same = np.sum(rows, 0)
        least = min(row[2] / row[0] for row in rows if row[0])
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
        chosen = list(choose_scenes(predictor, folder, arguments.count))
        print(f"== {folder}: {len(chosen)} scenes, {predictor.name}", flush=True)
        measure(predictor, chosen)
