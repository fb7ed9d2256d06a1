"""Small rasters, labels and stand-in detectors, all made here."""

from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
import torch
from rasterio import Affine

from rsdet.classes import ClassList
from rsdet.geometry.detections import Detections
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.object_sampler import ObjectSampler
from rsdet.training.data.rasters import RasterScenes

EXAMPLES = Path(__file__).parents[1] / "examples"
UTM = {"crs": "EPSG:32631", "transform": Affine(0.25, 0, 500_000, 0, -0.25, 5_000_000)}


def write_raster(path, values, driver="GTiff", **profile):
    """`values` is (bands, height, width)."""
    colours = profile.pop("colorinterp", None)
    count, height, width = values.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=values.dtype, **profile) as out:
        if colours:
            out.colorinterp = [rasterio.enums.ColorInterp[name] for name in colours]
        out.write(values)
    return path


def polygon(cx, cy, w, h, angle):
    """A box, by Shapely alone."""
    turned = shapely.affinity.rotate(shapely.box(-w / 2, -h / 2, w / 2, h / 2), angle, (0, 0), use_radians=True)
    return shapely.affinity.translate(turned, cx, cy)


def quad(*box):
    return shapely.get_coordinates(polygon(*box))[:4]


def iou(a, b):
    return shapely.area(shapely.intersection(a, b)) / shapely.area(shapely.union(a, b))


def planted(height, width, boxes, background=40):
    """(3, height, width): bright boxes, whose edge pixels are as bright as they are covered."""
    values = np.full((height, width), float(background))
    for box in boxes:
        shape = polygon(*box)
        left, top, right, bottom = np.add(shape.bounds, (-1, -1, 2, 2)).astype(int).clip(0, (width, height) * 2)
        y, x = np.mgrid[top:bottom:0.25, left:right:0.25] + 0.125
        cover = shapely.contains_xy(shape, x, y).reshape(bottom - top, 4, right - left, 4).mean((1, 3))
        values[top:bottom, left:right] += cover * (240 - background)
    return np.repeat(values.round().astype(np.uint8)[None], 3, 0)


def detections(rows):
    return Detections.from_rows(torch.tensor(np.array(rows, float).reshape(-1, 7)))


class BlobDetector:
    """Reports each bright patch as the rectangle with the same moments, and keeps the tiles it saw."""

    classes = ("target",)
    fingerprint = "blobs"

    def __init__(self, gsd_range_m=None):
        self.gsd_range_m = gsd_range_m
        self.tiles = []

    def __call__(self, pixels, min_score):
        self.tiles.append(pixels)
        count, patches, stats, _ = cv2.connectedComponentsWithStats((pixels[..., 1] > 140).astype(np.uint8))
        rows = []
        for patch, (left, top, width, height, _) in zip(range(1, count), stats[1:], strict=True):
            y, x = np.nonzero(patches[top : top + height, left : left + width] == patch)
            spread, axes = np.linalg.eigh(np.cov([x, y], bias=True) + np.eye(2) / 12)
            short, long = np.sqrt(12 * spread)
            rows.append([left + x.mean() + 0.5, top + y.mean() + 0.5, long, short, np.arctan2(*axes[::-1, 1]), 0.9, 0])
        return detections(rows)


def write_dota(folder, scenes, size=(300, 400), images=True):
    """`scenes` maps a name to its (box, class) pairs; each box is drawn on the image."""
    (folder / "labelTxt").mkdir(parents=True)
    (folder / "images").mkdir()
    for name, objects in scenes.items():
        lines = [" ".join(f"{value:.2f}" for value in quad(*box).ravel()) + f" {kind} 0\n" for box, kind in objects]
        (folder / "labelTxt" / f"{name}.txt").write_text("".join(lines), "utf-8")
        if images:
            write_raster(folder / "images" / f"{name}.png", planted(*size, [box for box, _ in objects]), "PNG")
    return folder


def assert_one_sentence(result, *words):
    """For what the `cli` fixture returns."""
    code, out, err = result
    last = err.strip().splitlines()[-1]
    assert code == 1 and not out and "Traceback" not in err
    assert last.startswith("Error: ") and last.endswith(".") and err.count("Error: ") == 1
    for word in words:
        assert str(word) in last


def scattered(seed, name="bright bar"):
    rng = np.random.default_rng(seed)
    return [
        ((x, y, rng.uniform(30, 44), 12, rng.uniform(-2, 2)), name) for x in range(40, 400, 80) for y in (50, 150, 250)
    ]


def sampler(datasets, names, settings=None, kind=ObjectSampler):
    settings = settings or TrainingSettings("strip-rcnn-n")
    return kind(RasterScenes(datasets, ClassList(names), settings).scenes, settings)
