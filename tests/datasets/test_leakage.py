"""Training ground is recognised in whatever form it comes back, and other ground is not."""

import operator

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from helpers import EXAMPLES, UTM, planted, quad, scattered, write_raster
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from rsdet.checkpoints.scene_record import SceneRecord
from rsdet.datasets import leakage
from rsdet.datasets.holdout import divide
from rsdet.datasets.labelled import LabelledObject, LabelledScene


@pytest.fixture(scope="module")
def harbour():
    with rasterio.open(EXAMPLES / "harbour.tif") as raster:
        return raster.read()


def labelled(path, values, area=None, **profile):
    """A scene with an object every 40 pixels."""
    _, height, width = values.shape
    centres = [(x, y) for x in range(20, width, 40) for y in range(20, height, 40)]
    objects = [LabelledObject(quad(x, y, 10, 4, 0).ravel(), "ship", 0, "") for x, y in centres]
    scene = LabelledScene.of(path.stem, write_raster(path, values, **profile), objects)
    return scene if area is None else scene.within(area)


def trained_on(*scenes):
    return leakage.TrainingScenes(leakage.record(scene, "train").concealed() for scene in scenes)


@pytest.mark.parametrize("seed", range(4))
def test_clips_recompressed_and_deepened_copies_are_known_under_any_name(tmp_path, harbour, seed):
    known = trained_on(labelled(tmp_path / "harbour.tif", harbour, **UTM))
    x, y = np.random.default_rng(seed).integers(0, 200, 2)
    clip = harbour[:, y : y + 300, x : x + 300]
    for copy in (
        labelled(tmp_path / "a.png", clip, driver="PNG"),
        labelled(tmp_path / "b.jpg", clip, driver="JPEG", quality=60),
        labelled(tmp_path / "c.tif", clip.astype(np.uint16) * 6 + 200, **UTM),
    ):
        assert known.unseen_parts([copy], "val")[0] is None
    other = labelled(tmp_path / "d.tif", clip[:, ::-1], **UTM)
    assert known.unseen_parts([other], "val")[0] is other


@pytest.mark.parametrize(("crs", "coarser"), [(32631, 2), (32631, 0.7), (32632, 1), (3857, 1.5), (4326, 1)])
def test_a_resampled_clip_is_known_under_any_name(tmp_path, harbour, crs, coarser):
    known = trained_on(labelled(tmp_path / "harbour.tif", harbour, **UTM))
    for clip, is_seen in ((harbour[:, 50:550, 80:580], True), (harbour[:, 550:50:-1, 80:580], False)):
        with rasterio.open(write_raster(tmp_path / "clip.tif", clip, **UTM)) as raster:
            with WarpedVRT(raster, crs=crs) as exact:
                size = {"width": round(exact.width / coarser), "height": round(exact.height / coarser)}
                grid = {"crs": crs, "transform": exact.transform @ Affine.scale(coarser)}
            with WarpedVRT(raster, resampling=Resampling.bilinear, **grid, **size) as warped:
                copy = labelled(tmp_path / "copy.tif", warped.read(), **grid)
        assert known.unseen_parts([copy], "val")[0] is (None if is_seen else copy)


@pytest.mark.parametrize("zoom", [0.5, 1.3])
def test_a_resized_picture_is_known_under_any_name(tmp_path, harbour, zoom):
    known = trained_on(labelled(tmp_path / "harbour.png", harbour, driver="PNG"))
    resized = cv2.resize(harbour.transpose(1, 2, 0), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    assert (
        known.unseen_parts([labelled(tmp_path / "a.jpg", resized.transpose(2, 0, 1), driver="JPEG")], "val")[0] is None
    )


def test_tiles_are_known_by_few_landmarks_and_by_each_other(tmp_path, harbour):
    scene = labelled(tmp_path / "a.tif", harbour[:, :512], **UTM)
    known = leakage.TrainingScenes([leakage.record(scene, "train", among=10_000).concealed()])
    corners = [(x, y) for y in (0, 256, 512) for x in (0, 256, 512)]
    for picture, seen in ((harbour, 6), (harbour[:, :, ::-1], 0)):
        tiles = [
            labelled(tmp_path / f"b__256__{x}___{y}.tif", picture[:, y : y + 256, x : x + 256]) for x, y in corners
        ]
        parts = known.unseen_parts(tiles, "val")
        assert parts[:seen] == [None] * seen and all(map(operator.is_, parts[seen:], tiles[seen:], strict=True))


def test_overlapping_crops_are_held_out_together(tmp_path, harbour):
    turned = [np.rot90(harbour, turns, (1, 2)) for turns in range(4)]
    scenes = [
        labelled(tmp_path / f"{number}-{start}.tif", picture[:, start : start + 256, 100:356])
        for number, picture in enumerate(turned)
        for start in (100, 160, 220)
    ]
    for seed in range(3):
        training, validation = ({scene.name[0] for scene in side} for side in divide(scenes, 0.25, seed))
        assert len(validation) == 1 and not training & validation


def test_of_a_mosaic_only_the_ground_that_was_trained_on_is_left_out(tmp_path, harbour):
    west = shapely.box(0, 0, 200, 400)
    known = trained_on(labelled(tmp_path / "sheet.tif", harbour[:, 120:520, 80:480], area=west))
    rest = known.unseen_parts([labelled(tmp_path / "mosaic.tif", harbour)], None)[0]
    left_out = shapely.box(0, 0, *harbour.shape[:0:-1]) - rest.area
    assert left_out.symmetric_difference(shapely.box(80, 120, 280, 520)).area < 1


def test_like_objects_in_like_rows_are_not_the_same_ground(tmp_path):
    scenes = [
        labelled(tmp_path / f"{name}.tif", planted(300, 400, [box for box, _ in scattered(seed)]))
        for seed, name in enumerate("abcdefgh")
    ]
    known = trained_on(*scenes[:4])
    assert [known.unseen_parts([scene], "val")[0] is scene for scene in scenes] == [False] * 4 + [True] * 4


def test_a_record_is_the_same_wherever_its_raster_lies(tmp_path, harbour):
    elsewhere = {"crs": "EPSG:32755", "transform": Affine(0.25, 0, 300_000, 0, -0.25, 6_000_000)}
    here, there = (leakage.record(labelled(tmp_path / "a.tif", harbour, **at), None) for at in (UTM, elsewhere))
    assert here == there


def test_a_record_of_format_2_still_finds_a_renamed_copy(tmp_path, harbour):
    stored = SceneRecord(
        "harbour", None, "bcdcfc90f491f437", None, "0861", "1269198244b0235e"
    )  # as rsdet 0.2.0 wrote it
    copy = labelled(tmp_path / "renamed.tif", harbour, **UTM)
    assert leakage.TrainingScenes([stored]).unseen_parts([copy], None)[0] is None
    other = labelled(tmp_path / "other.tif", harbour[:, ::-1], **UTM)
    assert leakage.TrainingScenes([stored]).unseen_parts([other], None)[0] is other
