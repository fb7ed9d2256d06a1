"""Ten minutes of training on about 200 objects of a class that the starting model has never seen: planes."""

import random
from pathlib import Path

import cv2
import geopandas
import numpy as np
import rasterio
import shapely
from measure import RSDET, SHARED, command

import rsdet
from rsdet.datasets.loading import LabelSource

AERIAL = SHARED / "data/aerial"
GRID = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
MOSAIC_WIDTH = 6000


def write_mosaic(path, scenes, labelled):
    """Real pictures side by side as one GeoTIFF, and the planes of the first `labelled` as a GeoPackage."""
    pictures, shapes, x, y, bottom = [], [], 0, 0, 0
    for number, scene in enumerate(scenes):
        pixels = cv2.imread(str(scene.image), cv2.IMREAD_COLOR_RGB)
        if x + pixels.shape[1] > MOSAIC_WIDTH or number == labelled:
            x, y = 0, bottom
        pictures.append((x, y, pixels))
        if number < labelled:
            shapes += [shapely.Polygon([GRID * point for point in quad + np.array([x, y])]) for quad in planes(scene)]
        x, bottom = x + pixels.shape[1], max(bottom, y + len(pixels))
    layout = {"crs": "EPSG:32631", "transform": GRID, "dtype": "uint8", "tiled": True}
    with rasterio.open(path, "w", "GTiff", MOSAIC_WIDTH, bottom, 3, **layout) as out:
        for x, y, pixels in pictures:
            out.write(pixels.transpose(2, 0, 1), window=rasterio.windows.Window(x, y, *pixels.shape[1::-1]))
    layer = geopandas.GeoDataFrame({"class": ["plane"] * len(shapes)}, geometry=shapes, crs=32631)
    layer.to_file(path.with_suffix(".gpkg"))
    print(f"{path.name}: {sum(len(planes(scene)) for scene in scenes)} planes, {len(shapes)} labelled", flush=True)
    return path


def planes(scene):
    return scene.quads[scene.classes == "plane"]


def take(scenes, count):
    taken = []
    while sum(len(planes(scene)) for scene in taken) < count:
        taken.append(scenes.pop())
    return taken


def new_class(folder):
    names = ("nwpu", "ucas-planes", "fair1m", "dior-r", "dota", "hrsc2016")
    datasets = LabelSource().load([AERIAL / name for name in names], ["train"])
    for name, dataset in zip(names, datasets, strict=True):
        for kind in ("images", "labelTxt"):
            (folder / name / kind).mkdir(parents=True)
        for scene in (scene for scene in dataset.scenes if not len(planes(scene))):
            Path(folder, name, "images", scene.image.name).symlink_to(scene.image)
            labels = f"labelTxt/{scene.name}.txt"
            Path(folder, name, labels).symlink_to(AERIAL / name / "train" / labels)
    others = [folder / name for name in names if name != "ucas-planes"]
    rsdet.train(others, folder / "start", model="strip-rcnn-n", steps=350, val=0)

    scenes = [scene for dataset in datasets for scene in dataset.scenes if len(planes(scene))]
    random.Random(0).shuffle(scenes)
    labelled, elsewhere = take(scenes, 190), take(scenes, 200)
    test = write_mosaic(folder / "test.tif", elsewhere, len(elsewhere))
    for name, shown in (("labelled", labelled), ("partly-labelled", labelled + take(scenes, 600))):
        scene, run = write_mosaic(folder / f"{name}.tif", shown, len(labelled)), folder / f"{name}-run"
        options = ("--labels", scene.with_suffix(".gpkg"), "--from", folder / "start", "--time", "10m")
        time, _ = command(*RSDET, "train", scene, *options, "--out", run)
        scores = rsdet.eval(test, labels=test.with_suffix(".gpkg"), model=run)
        print(f"{name}: {time:.0f} s, AP50 {100 * scores['map']:.1f} on the other raster", flush=True)
