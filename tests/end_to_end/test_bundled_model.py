"""The bundled weights, on real imagery and on the rendered example."""

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from helpers import EXAMPLES, assert_one_sentence, iou, planted, polygon, write_raster
from rasterio import Affine
from rasterio.warp import Resampling, calculate_default_transform, reproject

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.detection.predictor import Predictor

SCORED = ["plane", "ship", "small-vehicle", "large-vehicle", "storage-tank", "tennis-court", "harbor"]
CONFIDENT = 0.8


@pytest.fixture(scope="module")
def model():
    return Predictor(load_model())


def share_found(wanted, found):
    """Of the boxes in `wanted`, the share that `found` has in the same place and class."""
    a, b = wanted.geometry.to_numpy(), found.to_crs(wanted.crs).geometry.to_numpy()
    first, second = shapely.STRtree(b).query(a)
    same = (iou(a[first], b[second]) > 0.5) & (wanted["class"].to_numpy()[first] == found["class"].to_numpy()[second])
    return len(set(first[same])) / len(a)


def test_it_finds_the_rendered_objects(model):
    labels, found = (
        geopandas.read_file(EXAMPLES / "harbour.geojson").to_crs(32631),
        rsdet.detect(EXAMPLES / "harbour.tif", model=model),
    )
    assert share_found(labels, found) > 0.9 and share_found(found, labels) > 0.8


def test_accuracy_on_held_out_dota_scenes(shared):
    summary = rsdet.eval(shared / "data/aerial/dota", classes=SCORED)
    # Resampled by their gsd: lines, as detect would run them, these scenes score 88.8.
    assert summary["map"] >= 0.85 and summary["protocol"]["scenes"] == 16 and len(summary["classes"]) == 7


def save_again(source, kind, path):
    with rasterio.open(source) as raster:
        values, grid, crs = raster.read(), raster.transform, raster.crs
    _, height, width = values.shape
    if kind == "12-bit":
        values = values.astype(np.uint16) * 16
    elif kind == "reflectance":
        values = (values / 600 + 0.02).astype(np.float32)
    elif kind == "south-up":
        values, grid = values[:, ::-1], grid @ Affine(1, 0, 0, 0, -1, height)
    elif kind == "shifted":
        values, grid = np.pad(values, ((0, 0), (333, 0), (517, 0))), grid @ Affine.translation(-517, -333)
    else:
        target, transform, shape = crs, grid @ Affine.scale(0.25), (4 * height, 4 * width)
        if kind == "degrees at 60 north":
            target, bounds = "EPSG:4326", rasterio.transform.array_bounds(height, width, grid)
            transform, *size = calculate_default_transform(
                crs, target, width, height, *bounds, resolution=0.2 / 111_400
            )
            shape = size[::-1]
        warped = np.zeros((3, *shape), np.uint8)
        reproject(
            values, warped, grid, src_crs=crs, dst_transform=transform, dst_crs=target, resampling=Resampling.cubic
        )
        values, grid, crs = warped, transform, target
    return write_raster(path, values, crs=crs, transform=grid)


@pytest.fixture(scope="module", params=["patch_216", "patch_241"])
def marina(request, shared, tmp_path_factory, model):
    """A real marina, moved to 60 degrees north, and what is found in it."""
    with rasterio.open(shared / f"data/rasters/france-20cm/{request.param}.tif") as raster:
        placing = {"crs": "EPSG:32632", "transform": Affine(0.2, 0, 500_000, 0, -0.2, 6_651_500)}
        path = write_raster(tmp_path_factory.mktemp("marina") / "scene.tif", raster.read(), **placing)
    return path, rsdet.detect(path, model=model)


@pytest.mark.parametrize(
    "kind", ["12-bit", "reflectance", "degrees at 60 north", "south-up", "four times finer", "shifted"]
)
def test_a_scene_saved_another_way_gives_the_same_confident_boxes(marina, model, tmp_path, kind):
    path, original = marina
    again = rsdet.detect(save_again(path, kind, tmp_path / "again.tif"), model=model).to_crs(original.crs)
    kept, real = (share_found(a[a.score > CONFIDENT], b) for a, b in ((original, again), (again, original)))
    print(f"{kind}: {kept:.1%} of {(original.score > CONFIDENT).sum()} kept, {real:.1%} of the new ones known")
    assert (original.score > CONFIDENT).sum() > 100 and kept >= 0.9 and real >= 0.9


def test_cars_at_60_cm_are_enlarged_enough(shared, model):
    scene = shared / "data/rasters/naip/long_beach_2020_83.tif"
    default, less = (len(rsdet.detect(scene, model=model, classes=["small-vehicle"], gsd=gsd)) for gsd in (None, 0.4))
    assert default > max(1.3 * less, 30)


def test_seven_mask_encodings_give_the_same_cars(shared, model):
    paths = sorted((shared / "data/rasters/usgs-hro").glob("*.tif"))
    with rasterio.open(paths[0]) as raster:
        bays = shapely.box(*raster.transform @ (125, 130), *raster.transform @ (212, 80))
    # The files mask different pixels, so their weak false alarms elsewhere differ.
    layers = (rsdet.detect(path, model=model, classes=["small-vehicle"], min_score=0.3) for path in paths)
    scenes = [found[found.centroid.within(bays)] for found in layers]
    assert len(scenes) == 7 and all(len(cars) == 4 and share_found(scenes[0], cars) == 1 for cars in scenes)


@pytest.mark.parametrize("name", ["TCI.jp2", "alpha.tif", "cog_dateline.tif", "cog_nodata_nan.tif", "qb2_basic1b.tif"])
def test_coarse_rasters_get_one_sentence(cli, shared, tmp_path, name):
    assert_one_sentence(
        cli("detect", shared / "data/rasters/awkward" / name, "--out", tmp_path / "a.gpkg"), name, "too coarse", "--gsd"
    )


@pytest.mark.parametrize("form", ["8-bit", "16-bit", "decibels"])
def test_the_radar_model_finds_ships_in_speckle_in_any_encoding(tmp_path, form):
    boxes = [(70 + 110 * (number % 3), 80 + 130 * (number // 3), 44, 11, number / 2) for number in range(6)]
    rng = np.random.default_rng(0)
    looks = rng.gamma(3, 1 / 3, (1, 300, 380))
    amplitude = (0.9 * planted(300, 380, boxes, background=22)[:1] * np.sqrt(looks)).astype(np.float32)
    values = {
        "8-bit": amplitude.clip(1, 255).astype(np.uint8),
        "16-bit": (amplitude * 37).astype(np.uint16),
        "decibels": 20 * np.log10(amplitude / 255),
    }[form]
    grid = Affine(3, 0, 500_000, 0, -3, 5_000_000)
    found = rsdet.detect(write_raster(tmp_path / "a.tif", values, crs=32631, transform=grid), model="strip-rcnn-n-sar")
    shapes = [shapely.affinity.affine_transform(polygon(*box), grid.to_shapely()) for box in boxes]
    ships = geopandas.GeoDataFrame({"class": "ship", "geometry": shapes}, crs=32631)
    assert len(found) == 6 and share_found(ships, found) == 1
