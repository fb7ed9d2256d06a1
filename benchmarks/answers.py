"""Times `count` and `change`, through the command line and the Python API, at a usual size and at ten times that.

Usage: answers.py [count] [change]. Times are CPU seconds. The peer of `count` is a GeoPandas spatial join, and that of
`change` is `detect` on both dates.
"""

import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import shapely
from inputs import write_scene
from measure import RSDET, command

import rsdet
import rsdet.analysis.count  # before any timing
from rsdet.outputs.layers import write_layer
from rsdet.outputs.provenance import Provenance, SceneEntry


def cpu_seconds(call):
    """With those of the processes that it starts."""
    started = sum(os.times()[:4])
    result = call()
    return sum(os.times()[:4]) - started, result


def report(case, words, call, peer_name, peer):
    command_s, (_, peak) = cpu_seconds(partial(command, *RSDET, *words))
    (call_s, result), (peer_s, peer_result) = cpu_seconds(call), cpu_seconds(peer)
    print(
        f"{case}: command {command_s:.1f} s, {peak:.0f} MB; function {call_s:.1f} s, "
        f"{call_s / peer_s:.2f} times {peer_name}",
        flush=True,
    )
    return result, peer_result


def count(folder):
    for objects, zone_count in ((100_000, 2_000), (1_000_000, 20_000)):
        rng, side = np.random.default_rng(0), 30 * math.sqrt(objects)
        x, y = rng.uniform(0, side, (2, objects)) + np.array([[5e5], [5e6]])
        fields = {"class": rng.choice(["ship", "plane", "small-vehicle"], objects), "score": 0.9, "scene": "a.tif"}
        layer = geopandas.GeoDataFrame(fields, geometry=shapely.box(x - 2, y - 1, x + 2, y + 1), crs=32631)
        ground = shapely.box(5e5, 5e6, 5e5 + side, 5e6 + side).wkt
        scene = SceneEntry("a.tif", crs="EPSG:32631", extent=ground, seen=ground)
        write_layer(Provenance(command="detect", scenes=[scene]).attach(layer), boxes := folder / "boxes.gpkg")
        # They overlap, some lie off the imagery, and they are in another CRS.
        centres = shapely.points(rng.uniform(-0.05, 1.05, (zone_count, 2)) * side + (5e5, 5e6))
        discs = geopandas.GeoSeries(shapely.buffer(centres, 130), crs=32631)
        discs.to_crs(4326).to_file(zones := folder / "zones.gpkg")
        out = folder / "counts.csv"
        table, joined = report(
            f"count, {objects:,} boxes in {zone_count:,} zones",
            ["count", boxes, "--zones", zones, "--out", out],
            partial(rsdet.count, boxes, out, zones=zones),
            "a spatial join",
            partial(spatial_join, boxes, zones),
        )
        counted = table[table["count"] > 0].set_index(["zone", "class"])["count"].to_dict()
        assert counted == {(zone + 1, name): number for (zone, name), number in joined.items()}


def spatial_join(boxes, zones):
    objects = geopandas.read_file(boxes, layer="boxes", use_arrow=True)
    centres = objects.set_geometry(objects.centroid.to_crs(4326))
    return centres.sjoin(geopandas.read_file(zones), predicate="within").value_counts(["index_right", "class"])


def change(folder):
    rsdet.detect(write_scene(folder / "first.tif", 256, 256))  # the functions are timed with their imports done
    for side in (1024, 3240):
        dates = [write_scene(folder / f"{name}.tif", side, side) for name in ("before", "after")]
        with rasterio.open(dates[1], "r+") as raster:
            raster.transform @= rasterio.Affine.translation(11, -7)
            values = raster.read() * 0.8 + np.random.default_rng(0).normal(10, 5, raster.shape)
            raster.write(values.clip(1, 255).astype(np.uint8))
        out = folder / "change.gpkg"
        report(
            f"change, {side:,} pixels a side",
            ["change", *dates, "--out", out],
            partial(rsdet.change, *dates, out),
            "detect on both dates",
            lambda dates=dates: [rsdet.detect(date, folder / "boxes.gpkg") for date in dates],
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("count", "change"):
        with tempfile.TemporaryDirectory() as scratch:
            {"count": count, "change": change}[name](Path(scratch))
