"""What reviewing one half of a town does for the other half: false alarms and recall, before and after retraining.

Usage: review.py IMAGE [--time 10m] [--model FILE] [--draw] [--keep FOLDER]

IMAGE is a large scene of a dataset in DOTA's layout, whose labels state `gsd:`. The model must not have been trained
on it. The scene is put on the map, and cut into a northern and a southern half with as many objects in each. The
commands run with their default settings: detect in the north, review the GeoPackage, train on it, detect in the south.

The published labels stand in for the reviewer, who rejects each box that lies on no object of its class. Such boxes
are the false alarms, so a real object that the labels lack counts as one. With --draw, the reviewer also draws the
missed objects. Recall is the share of the objects, less the difficult ones, that have a box of their class at IoU 0.5.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import rasterio
import shapely
from measure import RSDET
from PIL import Image
from rasterio import Affine

from rsdet import read_provenance
from rsdet.datasets.loading import LabelSource

CRS, ON_THE_OBJECT, FOUND = "EPSG:32631", 0.1, 0.5


def cut_in_two(image, folder):
    """Writes north.tif and south.tif, and returns the labels of each. An object on the cut is difficult."""
    (dataset,) = LabelSource().load([image.parents[1]], [])
    (scene,) = (scene for scene in dataset.scenes if scene.name == image.stem)
    pixels, grid = np.asarray(Image.open(image).convert("RGB")), Affine(scene.gsd_m, 0, 5e5, 0, -scene.gsd_m, 5e6)
    labels = geopandas.GeoDataFrame({"class": scene.classes}, geometry=shapely.polygons(scene.quads), crs=CRS)
    labels.geometry = labels.affine_transform(grid.to_shapely()).make_valid()
    cut, halves = round(np.median(scene.quads[scene.difficult == 0, :, 1])), {}
    for name, top, half in (("north", 0, pixels[:cut]), ("south", cut, pixels[cut:])):
        place = CRS, grid @ Affine.translation(0, top)
        with rasterio.open(folder / f"{name}.tif", "w", "GTiff", *half.shape[1::-1], 3, *place, "uint8") as raster:
            raster.write(half.transpose(2, 0, 1))
            frame = shapely.box(*raster.bounds)
        difficult = (scene.difficult > 0) | ~labels.within(frame)
        halves[name] = labels.assign(difficult=difficult)[labels.intersects(frame)]
    return halves


def best_iou(layer, others):
    """Of each feature, with the others of its class."""
    ours, theirs = others.sindex.query(layer.geometry, "intersects")
    first, second = layer.geometry.to_numpy()[ours], others.geometry.to_numpy()[theirs]
    iou = shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))
    best = np.zeros(len(layer))
    np.maximum.at(best, ours, iou * (layer["class"].to_numpy()[ours] == others["class"].to_numpy()[theirs]))
    return best


def review(path, labels, draw):
    boxes = geopandas.read_file(path, layer=path.stem)
    boxes.loc[best_iou(boxes, labels) < ON_THE_OBJECT, "review"] = "rejected"
    missed = labels[draw & ~labels.difficult & (best_iou(labels, boxes) < ON_THE_OBJECT)]
    print(f"Rejected {(boxes.review == 'rejected').sum()} of {len(boxes)} boxes, and drew {len(missed)}.", flush=True)
    # An edit in QGIS keeps the layer's provenance too.
    provenance = pyogrio.read_info(path, layer=path.stem)["layer_metadata"]
    pyogrio.write_dataframe(
        pd.concat([boxes, missed[["class", "geometry"]]]), path, path.stem, layer_metadata=provenance
    )


def counts(path, labels):
    boxes, objects = geopandas.read_file(path, layer=path.stem), labels[~labels.difficult]
    chosen = {
        "objects": objects,
        "found": objects[best_iou(objects, boxes) >= FOUND],
        "false alarms": boxes[best_iou(boxes, labels) < ON_THE_OBJECT],
    }
    return pd.DataFrame({name: rows["class"].value_counts() for name, rows in chosen.items()})


def main(options, folder):
    def rsdet(*arguments):
        subprocess.run([*RSDET, *arguments], cwd=folder, stdout=2, check=True)

    labels = cut_in_two(options.image, folder)
    model, start = (["--model", options.model], ["--from", options.model]) if options.model else ([], [])
    rsdet("detect", "north.tif", *model, "--out", "north.gpkg")
    rsdet("detect", "south.tif", *model, "--out", "before.gpkg")
    review(folder / "north.gpkg", labels["north"], options.draw)
    rsdet("train", "north.tif", "--labels", "north.gpkg", *start, "--out", "reviewed", "--time", options.time)
    rsdet("detect", "south.tif", "--model", "reviewed", "--out", "after.gpkg")

    tables = {when: counts(folder / f"{when}.gpkg", labels["south"]) for when in ("before", "after")}
    table = pd.concat(tables, axis=1).fillna(0).astype(int)
    print(table.to_string())
    # A class that the new model lacks has no false alarms, but not because the model has learnt anything.
    kept = table.index.isin(read_provenance(folder / "after.gpkg").classes)
    for when in tables:
        objects, found, false_alarms = table[when].sum()
        print(
            f"{when}: {false_alarms} false alarms ({table[when]['false alarms'][kept].sum()} of classes that both "
            f"models have), and a recall of {found / objects:.1%} of {objects:,} objects"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("--time", default="10m")
    parser.add_argument("--model", type=lambda path: Path(path).resolve())
    parser.add_argument("--draw", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the layers and the run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch, "town")).mkdir()
        main(options, folder)
