"""A model's accuracy, by default the bundled one's. Usage: accuracy.py CORPUS [--model FILE] [NAME]..."""

import argparse
import re
import tempfile
from pathlib import Path

import cv2
import numpy as np
import rasterio
from measure import SHARED

import rsdet
from rsdet.support.hardware import prepare_cpu

COARSE_M = 0.6


def show(data, model, **options):
    scores = rsdet.eval(data, model=model, **options)
    classes = ", ".join(f"{name} {100 * row['ap']:.1f} ({row['objects']})" for name, row in scores["classes"].items())
    small = scores["by_size_px"]["0-16"]["map"] or np.nan
    print(f"{data}: mAP50 {100 * scores['map']:.1f}, under 16 pixels {100 * small:.1f}; {classes}", flush=True)


def isaid(corpus, model):
    show(corpus / "isaid/val", model)


def aerial(_, model):
    show(SHARED / "data/aerial/nwpu/val", model)
    show(SHARED / "data/aerial/hrsc2016/test", model)


def town(corpus, model):
    """An inland town, where every ship, harbour and plane is a false alarm."""
    area_km2 = 0
    for path in (corpus / "naip/check").iterdir():
        with rasterio.open(path) as raster:
            area_km2 += raster.width * raster.height * abs(raster.transform.determinant) / 1e6
    counts = rsdet.detect(corpus / "naip/check", model=model)["class"].value_counts()
    wrong = counts.reindex(["ship", "harbor", "plane"], fill_value=0).sum()
    print(f"{wrong / area_km2:.1f} ships, harbours and planes a km² in {area_km2:.2f} km²; {counts.to_dict()}")


def coarse_cars(corpus, model):
    """Scenes of 0.3 m or finer, reduced to 0.6 m. Cars marked difficult may or may not be counted."""
    cars = []
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted((corpus / "isaid/val/labelTxt").iterdir()):
            gsd = re.search(r"gsd:([\d.]+)", labels := path.read_text())
            if gsd and (zoom := float(gsd[1]) / COARSE_M) <= 0.5:
                pixels = cv2.imread(corpus / f"isaid/val/images/{path.stem}.jpg")
                reduced = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
                cv2.imwrite(Path(folder, f"{path.stem}.png"), reduced)
                cars += re.findall(r"small-vehicle (\d)", labels)
        counted = len(rsdet.detect(folder, model=model, pixel_size=COARSE_M, classes=["small-vehicle"]))
    print(f"{counted} cars counted, of {cars.count('0')} labelled, or {len(cars)} with the difficult ones")


def radar(corpus, model):
    """SSDD's test images overlap its training images, so the whole split is scored beside its unseen ground."""
    model, test = model or "strip-rcnn-n-sar", corpus / "ssdd/test"
    show(test, model)
    show(test, model, include_trained=True)
    forms = {"16-bit": lambda grey: grey.astype(np.uint16) * 37, "decibels": lambda grey: 20 * np.log10(grey / 255)}
    for name, encode in forms.items():
        with tempfile.TemporaryDirectory(name) as folder:
            (test / "labelTxt").copy_into(folder)
            Path(folder, "images").mkdir()
            for path in (test / "images").iterdir():
                grey = cv2.imread(path, cv2.IMREAD_GRAYSCALE).clip(1).astype(np.float32)
                cv2.imwrite(Path(folder, f"images/{path.stem}.tif"), encode(grey))
            show(folder, model, include_trained=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (isaid, aerial, town, coarse_cars, radar)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("names", nargs="*", choices=parts)
    parser.add_argument("--model")
    arguments = parser.parse_intermixed_args()
    prepare_cpu()
    for name in arguments.names or parts:
        parts[name](arguments.corpus, arguments.model)
