import json
import subprocess
import sys

import cv2
import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
from helpers import EXAMPLES, UTM, assert_one_sentence, planted, write_dota, write_raster
from rasterio.control import GroundControlPoint
from rasterio.windows import Window

import rsdet
from rsdet.datasets.holdout import hold_out
from rsdet.datasets.labelled import tile_place
from rsdet.datasets.loading import LabelSource
from rsdet.datasets.split.run import PRESETS
from rsdet.datasets.split.windows import ObjectIndex
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import Tile


def load(folder):
    return LabelSource().load([folder], ["train"])[0]


def test_windows_and_their_objects_match_mmrotate(shared):
    (marina,) = (scene for scene in load(shared / "data/aerial/dota").scenes if scene.name == "P0706")
    for case in json.loads((shared / "reference/split.json").read_text()):
        windows, _ = PRESETS[case["mode"]].windows(Tile(0, 0, case["width"], case["height"]))
        assert [[part.x, part.y, size] for size, part in windows] == case["windows_x_y_size"]
        if "P0706_objects" in case:
            held = [ObjectIndex(marina.quads).within((x, y, x + size, y + size)) for size, (x, y, _, _) in windows]
            assert [len(objects) for objects, _ in held] == case["P0706_objects"]
            assert [cut.sum() for _, cut in held] == case["P0706_marked_truncated"]


def labels_as_detections(tiles, folder):
    folder.mkdir()
    for scene in load(tiles).scenes:
        for corners, name in zip(scene.quads, scene.classes, strict=True):
            with (folder / f"Task1_{name}.txt").open("a") as file:
                print(scene.name, 0.9, *corners.ravel(), file=file)
    return folder


def assert_each_object_comes_back_once(data, tmp_path, **options):
    counts = rsdet.split(data, tmp_path / "tiles", **options)
    summary = rsdet.eval(data, detections=labels_as_detections(tmp_path / "tiles", tmp_path / "found"))
    assert sum(row["detections"] for row in summary["classes"].values()) == counts["objects_in_tiles"]
    assert all(row["precision"] == 1 or not row["detections"] for row in summary["classes"].values())
    return counts


@pytest.mark.parametrize("scales", [(1,), (0.5, 1, 1.5)])
def test_splitting_and_merging_back_recovers_each_object_once(tmp_path, scales):
    rng = np.random.default_rng(0)
    boxes = [((x, y, 50, 12, rng.uniform(-2, 2)), "ship") for x in range(30, 880, 37) for y in range(30, 580, 41)]
    data = write_dota(tmp_path / "train", {"a.b__c": [*boxes, ((450, 300, 890, 9, 0), "bridge")]}, (600, 900))
    counts = assert_each_object_comes_back_once(data, tmp_path, tile=256, overlap=60, scales=scales)
    assert (counts["objects_in_tiles"], counts["objects_in_no_tile"]) == (len(boxes), 1)
    assert f"a.b__c.txt:{len(boxes) + 1}: objects that fit no tile" in (tmp_path / "tiles/skipped.txt").read_text()


def test_a_real_marina_comes_back_once(shared, tmp_path):
    for kind, name in (("images", "P0706.webp"), ("labelTxt", "P0706.txt")):
        (tmp_path / "train" / kind).mkdir(parents=True)
        (tmp_path / "train" / kind / name).write_bytes((shared / "data/aerial/dota/train" / kind / name).read_bytes())
    assert assert_each_object_comes_back_once(tmp_path / "train", tmp_path, tile=512)["objects_in_tiles"] > 500


def test_tiles_are_what_mmrotate_expects_and_the_counts_add_up(cli, tmp_path):
    objects = [((100, 100, 60, 20, 0), "fishing boat"), ((245, 200, 60, 20, 0), "ship"), ((999, 0, 9, 9, 0), "ship")]
    data = write_dota(tmp_path / "data/train", {"a": objects}, (240, 700))
    counts = rsdet.split(data.parent, tmp_path / "tiles", tile=256, overlap=50)
    assert counts == {
        "scenes": 1, "tiles": 4, "tiles_with_objects": 2, "empty_tiles": 2, "windows_skipped": 0,
        "objects": 3, "objects_in_tiles": 2, "objects_in_no_tile": 0, "objects_skipped": 1,
    }  # fmt: skip
    tiles = tmp_path / "tiles/train"
    assert (tiles / "annfiles/a__256__0___0.txt").read_text() == "130 90 130 110 70 110 70 90 fishing-boat 0\n"
    tile, scene = (
        cv2.imread(str(path))[..., ::-1] for path in (tiles / "images/a__256__206___0.png", data / "images/a.png")
    )
    assert np.array_equal(tile[:240], scene[:, 206:462]) and (tile[240:] == (124, 116, 104)).all()
    assert_one_sentence(cli("split", data, "--out", tmp_path / "tiles"), "not empty")


def test_train_and_eval_accept_the_tiles(tmp_path):
    labels = {"labels": EXAMPLES / "harbour.geojson"}
    rsdet.split(EXAMPLES / "harbour.tif", tmp_path / "tiles", tile=256, scales=(1, 1.5), val=0.3, **labels)
    model = rsdet.train(tmp_path / "tiles", tmp_path / "run", steps=1, crop=64, batch=2)
    summary = rsdet.eval(tmp_path / "tiles", model=model)
    assert summary["protocol"]["unit"] == "tiles, unmerged" and not summary["trained_on"] and not summary["skipped"]


@pytest.mark.parametrize(("dtype", "bands", "nodata"), [("uint16", 5, 0), ("float32", 1, np.nan), ("uint8", 4, None)])
@pytest.mark.parametrize("placed_by", ["transform", "gcps"])
def test_geotiff_tiles_keep_values_bands_and_place(tmp_path, dtype, bands, nodata, placed_by):
    values = (np.random.default_rng(0).random((bands, 200, 500)) * 250 + 1).astype(dtype)
    values[:, :, 350:] = nodata or 0
    gcps = [GroundControlPoint(y, x, *UTM["transform"] @ (x, y)) for x in (0, 500) for y in (0, 200)]
    placing = UTM if placed_by == "transform" else {"gcps": gcps, "crs": UTM["crs"]}
    source = write_raster(tmp_path / "a.tif", values, nodata=nodata, photometric="MINISBLACK", **placing)
    counts = rsdet.split(source, tmp_path / "tiles", tile=128, overlap=0)
    assert (counts["tiles"], counts["windows_skipped"]) == (6, 2)
    for path in (tmp_path / "tiles/images").iterdir():
        x, y = tile_place(path.stem).origin
        with rasterio.open(path) as tile, rasterio.open(source) as scene:
            np.testing.assert_array_equal(tile.read(), values[:, y : y + 128, x : x + 128], strict=True)
            transform = tile.transform if placed_by == "transform" else rasterio.transform.from_gcps(tile.gcps[0])
            assert transform @ (0, 0) == pytest.approx(UTM["transform"] @ (x, y), abs=1e-6)
            assert (tile.crs or tile.gcps[1]) == UTM["crs"] and tile.colorinterp == scene.colorinterp


def test_images_alone_split_at_several_scales(cli, tmp_path):
    (tmp_path / "test/images").mkdir(parents=True)
    write_raster(tmp_path / "test/images/a.png", planted(300, 300, [])[:1], "PNG")
    code, out, _ = cli("split", tmp_path / "test", "--out", tmp_path / "tiles", "--tile", 128, "--scales", "0.5,1")
    assert code == 0 and "tiles written" in out
    assert {path.name.split("__")[1] for path in (tmp_path / "tiles/test/images").iterdir()} == {"128", "256"}


def test_a_split_without_tiles_says_why_and_leaves_nothing(cli, tmp_path):
    scene = write_raster(tmp_path / "a.tif", np.zeros((3, 200, 200), np.uint8))
    assert_one_sentence(cli("split", scene, "--out", tmp_path / "tiles"), "blank")
    assert list(tmp_path.iterdir()) == [scene]


def footprints(folder):
    shapes = []
    for path in (folder / "images").iterdir():
        with rasterio.open(path) as tile:
            shown = tile.read(1) > 0
            parts = rasterio.features.shapes(shown.view(np.uint8), shown, transform=tile.transform)
            shapes += [shapely.geometry.shape(part) for part, _ in parts]
    return shapely.union_all(shapes)


@pytest.mark.parametrize("rasters", [1, 4, 8])
def test_train_and_val_share_no_ground(tmp_path, rasters):
    """The rasters overlap in pairs, though never on an object."""
    paths, shapes = [], []
    for index in range(rasters):
        transform = UTM["transform"] @ rasterio.Affine.translation(index // 2 * 2000 + index % 2 * 300, 0)
        paths.append(
            write_raster(tmp_path / f"{index}.tif", planted(400, 400, []), crs=UTM["crs"], transform=transform)
        )
        shapes += [
            shapely.box(*transform @ (150, y), *transform @ (180, y + 10)) for y in range(20, 380, 40 + 9 * index)
        ]
    geopandas.GeoSeries(shapes, crs=UTM["crs"]).to_file(tmp_path / "boats.gpkg")
    rsdet.split(paths, tmp_path / "tiles", labels=tmp_path / "boats.gpkg", tile=128, overlap=60, val=0.25)
    train, val = footprints(tmp_path / "tiles/train"), footprints(tmp_path / "tiles/val")
    assert train.intersection(val).area == 0 and 0.1 < val.area / (train.area + val.area) < 0.55


def test_tiles_of_one_scene_stay_on_one_side(tmp_path):
    scenes = {f"P{scene}__1__{x}___0": [((50, 50, 30, 10, 0), "ship")] for scene in range(6) for x in (0, 60)}
    rsdet.split(write_dota(tmp_path / "data", scenes, (100, 100)), tmp_path / "tiles", tile=128, val=0.3)
    train, val = (
        {path.name[:2] for path in (tmp_path / "tiles" / side / "images").iterdir()} for side in ("train", "val")
    )
    assert len(val) == 2 and len(train) == 4 and not train & val


def test_objects_outside_the_aoi_are_in_no_tile_and_the_working_directory_can_be_the_output(tmp_path, monkeypatch):
    west = shapely.box(500_000, 5_949_840, 500_072, 5_950_000)
    geopandas.GeoSeries([west], crs=32631).to_file(tmp_path / "west.gpkg")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    counts = rsdet.split(
        EXAMPLES / "harbour.tif", ".", labels=EXAMPLES / "harbour.geojson", aoi=tmp_path / "west.gpkg", tile=512
    )
    assert {name for scene in load(".").scenes for name in scene.classes} == {"ship"}
    assert counts["objects"] == counts["objects_in_tiles"] + counts["objects_skipped"] > counts["objects_in_tiles"]


def test_rasters_that_share_a_stem_keep_their_own_tiles(tmp_path):
    for name in ("s.tif", "s.tiff"):
        (tmp_path / name).write_bytes((EXAMPLES / "harbour.tif").read_bytes())
    with rasterio.open(tmp_path / "s.tiff", "r+") as other_date:
        other_date.write(other_date.read()[:, ::-1])
    counts = rsdet.split(
        [tmp_path / "s.tif", tmp_path / "s.tiff"], tmp_path / "tiles", labels=EXAMPLES / "harbour.geojson"
    )
    assert counts["tiles"] == len(list((tmp_path / "tiles/images").iterdir())) == 2


@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_tiles_keep_their_scenes_gsd_where_mmrotate_does_not_look(tmp_path, newline):
    data = write_dota(tmp_path / "data", {"a": [((50, 50, 30, 10, 0.2), "ship")]}, (100, 300))
    labels = data / "labelTxt/a.txt"
    labels.write_text(f"imagesource:GoogleEarth\ngsd:0.146\n{labels.read_text()}", newline=newline)
    rsdet.split(data, tmp_path / "tiles", tile=100, scales=(1, 2))
    assert {scene.gsd_m for scene in load(tmp_path / "tiles").scenes} == {0.146}
    assert not any("gsd" in path.read_text() for path in (tmp_path / "tiles/annfiles").iterdir())


def test_a_split_that_was_killed_can_be_run_again(tmp_path):
    data = write_dota(tmp_path / "data", {"a": [((50, 50, 30, 10, 0.2), "ship")]}, (100, 100))
    dying = "import os, sys, rsdet.datasets.split.run as run\n"
    dying += "run.write_png = lambda *_: os._exit(9); run.split(*sys.argv[1:])"
    assert subprocess.run([sys.executable, "-c", dying, data, tmp_path / "tiles"]).returncode == 9
    assert any((tmp_path / "tiles").iterdir()) and rsdet.split(data, tmp_path / "tiles")["tiles"] == 1
    assert {path.name for path in (tmp_path / "tiles").iterdir()} == {"images", "annfiles", "classes.txt"}


def test_split_and_train_hold_out_the_same_ground(tmp_path):
    objects = [((x, y, 30, 10, 0.2), "ship") for x in range(40, 400, 80) for y in (50, 150, 250)]
    data = write_dota(tmp_path / "data", {"a": objects})
    rsdet.split(data, tmp_path / "tiles", val=0.2)
    (tile,) = LabelSource().load([tmp_path / "tiles"], ["val"])[0].scenes
    (held_out,) = hold_out(load(data), 0.2, 0)[1].scenes
    assert tile.quads + tile_place(tile.name).origin == pytest.approx(held_out.quads[held_out.difficult == 0])


@pytest.mark.parametrize("coding", [{"nbits": 4}, {"photometric": "MINISWHITE"}])
def test_tiles_look_like_a_scene_of_few_bits_or_whose_zero_is_white(tmp_path, coding):
    scene = write_raster(tmp_path / "a.tif", np.random.default_rng(0).integers(1, 16, (1, 64, 64), np.uint8), **coding)
    rsdet.split(scene, tmp_path / "tiles", tile=64)
    with Scene(str(scene)) as whole, Scene(str(*(tmp_path / "tiles/images").iterdir())) as tile:
        assert np.array_equal(*(raster.read_rgb(Window(0, 0, 64, 64), 64, 64) for raster in (whole, tile)))
