"""Jobs whose cost could grow faster than their size, each at one size and at ten times that."""

import geopandas
import numpy as np
import rasterio
import shapely
from inputs import write_scene
from measure import seconds

import rsdet
from rsdet.datasets.loading import LabelSource
from rsdet.geometry.detections import Detections


class NoModel:
    """Finds nothing, at no cost."""

    classes, gsd_range_m, fingerprint = ("nothing",), None, "nothing"

    def __call__(self, pixels, min_score):
        return Detections.join([])


def write_rasters(folder, count, side):
    """In a row, too far apart to be joined."""
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (3, side, side), np.uint8)
    for number in range(count):
        grid = rasterio.Affine(0.25, 0, 500_000 + side * number, 0, -0.25, 5_000_000)
        with rasterio.open(folder / f"{number}.tif", "w", "GTiff", side, side, 3, 32631, grid, "uint8") as out:
            out.write(pixels)
    return folder


def write_squares(path, x, y):
    geopandas.GeoDataFrame(geometry=shapely.box(x, y, x + 2, y + 2), crs=32631).to_file(path)
    return path


def labels_over_rasters(folder, count):
    rng, rasters = np.random.default_rng(0), write_rasters(folder / "rasters", count // 400, 512)
    x = 500_000 + 512 * (np.arange(count) // 400) + rng.uniform(0, 120, count)
    labels = write_squares(folder / "labels.gpkg", x, 5_000_000 - rng.uniform(5, 120, count))
    return seconds(LabelSource(labels=labels).load, [rasters], [])


def small_scenes(folder, count):
    return seconds(rsdet.detect, write_rasters(folder / "rasters", count, 64), model=NoModel())


def polygons_of_interest(folder, count):
    x, y = np.random.default_rng(0).uniform(5, 1000, (2, count))
    aoi = write_squares(folder / "aoi.gpkg", 500_000 + x, 5_000_000 - y)
    return seconds(rsdet.detect, write_scene(folder / "scene.tif", 4096, 4096), aoi=aoi, model=NoModel())


def growth(folder):
    for job, count in ((labels_over_rasters, 4000), (small_scenes, 200), (polygons_of_interest, 2000)):
        times = []
        for size in (count // 10, count, count * 10):  # the first pays for the imports
            (place := folder / f"{job.__name__}{size}").mkdir()
            times.append(job(place, size))
        _, small, large = times
        print(f"{job.__name__}: {count:,} in {small:.2f} s, ten times that in {large:.2f} s: {large / small:.1f}x")
