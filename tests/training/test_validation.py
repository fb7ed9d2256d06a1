"""What `train` holds out, and what it makes of it."""

import json
import shutil

import geopandas
import numpy as np
import pytest
import shapely
from helpers import EXAMPLES, UTM, BlobDetector, planted, polygon, scattered, write_dota, write_raster
from rasterio import Affine

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.datasets import leakage as identity
from rsdet.datasets.holdout import hold_out
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError, SettingsError, TrainingError
from rsdet.imagery.discovery import find_rasters
from rsdet.imagery.scene import Scene
from rsdet.training import trainer as loop
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.data.pack import open_pack

QUICK = {"crop": 64, "batch": 2, "steps": 1}


def write_labels(path, boxes, names="bar", grid=UTM["transform"]):
    shapes = [shapely.affinity.affine_transform(polygon(*box), grid.to_shapely()) for box in boxes]
    geopandas.GeoDataFrame({"class": names, "geometry": shapes}, crs=UTM["crs"]).to_file(path)
    return path


def ground(scene):
    with Scene(str(scene.image)) as raster:
        return shapely.transform(scene.area, raster.ground.to_map)


@pytest.mark.parametrize("seed", range(6))
def test_each_object_is_on_one_side_and_each_class_is_mostly_trained_on(tmp_path, seed):
    rng = np.random.default_rng(seed)
    boxes = np.column_stack([rng.uniform(20, 480, (60, 2)), np.tile([30, 10], (60, 1)), rng.uniform(-2, 2, 60)])
    # One class lies in a corner, which a blind cut would take whole.
    names = np.where(np.argsort(np.argsort(boxes[:, 0] * (-1) ** seed + boxes[:, 1])) >= 54, "rare", "usual")
    rasters = [write_raster(tmp_path / "a.tif", planted(500, 500, []), **UTM)]
    if seed > 2:  # another date of the same ground, on another grid
        grid = UTM["transform"] @ Affine.translation(-30, 8) @ Affine.scale(2)
        rasters.append(write_raster(tmp_path / "b.tif", planted(260, 280, []), crs=UTM["crs"], transform=grid))
    (dataset,) = LabelSource(labels=write_labels(tmp_path / "a.gpkg", boxes, names)).load(rasters, [])
    training, validation = hold_out(dataset, 0.2, seed)
    trained, held = (shapely.union_all([ground(scene) for scene in side.scenes]) for side in (training, validation))
    assert (trained & held).area < 0.002 * held.area
    scene, counted = training.scenes[0], validation.scenes[0].difficult == 0
    taught = shapely.intersects_xy(scene.area, *scene.quads.mean(1).T)
    assert (taught ^ counted).all() and 8 <= counted.sum() <= 16 and taught[scene.classes == "rare"].sum() >= 3


def test_whole_scenes_are_held_out_but_never_the_only_one_of_a_class(tmp_path):
    scenes = {f"s{number}": scattered(number) for number in range(8)} | {"only": scattered(9, "rare"), "empty": []}
    (dataset,) = LabelSource().load([write_dota(tmp_path, scenes)], ["train"])
    for seed in range(8):
        training, validation = ({scene.name for scene in side.scenes} for side in hold_out(dataset, 0.2, seed))
        assert len(validation) == 2 and training == set(scenes) - validation and "only" in training


def test_a_test_split_is_never_validated_on(tmp_path):
    write_dota(tmp_path / "data/train", {"a": scattered(0)})
    write_dota(tmp_path / "data/test", {"t": scattered(1)})
    rsdet.train(tmp_path / "data", tmp_path / "run", **QUICK)
    assert json.loads((tmp_path / "run/validation.json").read_text())["scenes"] == ["a"]


def test_ground_that_the_start_was_trained_on_is_never_scored(tmp_path, caplog):
    boxes = [box for box, _ in scattered(0)]
    scene, labels = (
        write_raster(tmp_path / "a.tif", planted(300, 400, boxes), **UTM),
        write_labels(tmp_path / "a.gpkg", boxes),
    )
    rsdet.train(scene, tmp_path / "part", labels=labels, **QUICK)
    assert rsdet.eval(scene, labels=labels, model=tmp_path / "part")["classes"]["bar"]["objects"] == 3
    assert list(find_rasters([tmp_path])) == ["a.tif"]  # and not the run's curves
    areas = geopandas.read_file(tmp_path / "part/areas.gpkg").dissolve("use").geometry
    assert geopandas.read_file(labels).within(areas["validation"].buffer(0.01)).sum() == 3
    rsdet.train(scene, tmp_path / "all", labels=labels, val=0, **QUICK)
    with pytest.raises(LabelError, match="trained on all"):
        rsdet.eval(scene, labels=labels, model=tmp_path / "all")
    rsdet.train(scene, tmp_path / "again", labels=labels, start_from=tmp_path / "all", **QUICK)
    assert "the starting model has seen them" in caplog.text and not (tmp_path / "again/validation.json").exists()


@pytest.mark.parametrize("bands", [(2, 1), (1, 2, 3, 4), tuple(range(1, 10))])
def test_any_number_of_bands_is_learnt_from_and_detected_in(cli, tmp_path, bands):
    boxes = [box for box, _ in scattered(0)]
    values = np.random.default_rng(0).integers(900, 1100, (9, 300, 400)).astype(np.uint16)
    values[bands[-1] - 1] += 10 * planted(300, 400, boxes)[0].astype(np.uint16)
    scene, labels = write_raster(tmp_path / "a.tif", values, **UTM), write_labels(tmp_path / "a.gpkg", boxes)
    model = load_model(rsdet.train(scene, tmp_path / "run", labels=labels, bands=bands, **QUICK))
    first = model.detector.backbone.stem[0].weight
    assert first.shape[1] == len(bands) and first[:, -1].abs().max() > 0
    outputs = ["--out", tmp_path / "b.gpkg", "--preview", tmp_path / "b.png"]
    assert f"bands {','.join(map(str, bands))}" in cli("detect", scene, "--model", tmp_path / "run", *outputs)[2]
    with pytest.raises(SettingsError, match=f"to {len(bands)} bands"):
        rsdet.detect(scene, model=tmp_path / "run", bands=(1, 2, 3))


@pytest.mark.parametrize(("length", "gsd_m"), [(8, 0.1), (60, 0.25), (600, 0.75)])
def test_the_pixel_size_is_chosen_to_suit_the_objects(tmp_path, monkeypatch, length, gsd_m):
    monkeypatch.setattr(loop.Trainer, "fit", lambda trainer, *_: trainer.save())
    scene = write_raster(tmp_path / "a.tif", planted(700, 700, []), **UTM)
    labels = write_labels(tmp_path / "a.gpkg", [(350, 350, length, length / 2, 0)])
    assert np.mean(load_model(rsdet.train(scene, tmp_path / "run", labels=labels)).info.gsd_range_m) == pytest.approx(
        gsd_m, rel=0.02
    )


def bars(folder, name, east=0, gsd_m=0.25):
    """A raster with 15 objects, and their outlines on the map."""
    boxes, grid = [box for box, _ in scattered(east)], Affine(gsd_m, 0, 500_000 + 1000 * east, 0, -gsd_m, 5_000_000)
    (folder / name).parent.mkdir(exist_ok=True)
    write_raster(folder / name, planted(300, 400, boxes), crs=UTM["crs"], transform=grid)
    return [shapely.affinity.affine_transform(polygon(*box), grid.to_shapely()) for box in boxes]


def test_a_raster_is_known_by_its_place_and_pixels_and_not_by_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_LARGEST_SKETCHED_PIXELS", 0)
    shapes = [shape for site in range(5) for shape in bars(tmp_path, f"site{site}/ortho.tif", site)]
    geopandas.GeoSeries(shapes, crs=UTM["crs"]).to_file(labels := tmp_path / "bar.gpkg")
    rsdet.train(sorted(tmp_path.glob("site*/ortho.tif")), tmp_path / "run", labels=labels, **QUICK)
    (held_out,) = json.loads((tmp_path / "run/validation.json").read_text())["scenes"]
    trained = next(path for path in tmp_path.glob("site*/ortho.tif") if path.parent.name not in held_out)
    with pytest.raises(LabelError, match="trained on all"):
        rsdet.eval(shutil.copyfile(trained, tmp_path / "copy.tif"), labels=labels, model=tmp_path / "run")


@pytest.mark.parametrize("labelled", range(5))
def test_the_one_raster_with_objects_is_cut_and_not_held_out(tmp_path, labelled):
    scenes = {f"s{number}": scattered(0) * (number == labelled) for number in range(5)}
    training, validation = hold_out(LabelSource().load([write_dota(tmp_path, scenes)], ["train"])[0], 0.2, 0)
    assert len(training.scenes) == 5 and (validation.scenes[0].difficult == 0).sum() == 3


def test_a_coarse_raster_among_fine_ones_is_not_refused(tmp_path):
    shapes = [shape for site in range(3) for shape in bars(tmp_path, f"{site}.tif", site, 0.02 if site else 0.6)]
    geopandas.GeoSeries(shapes, crs=UTM["crs"]).scale(0.1, 0.3).to_file(labels := tmp_path / "bar.gpkg")
    path = rsdet.train(sorted(tmp_path.glob("*.tif")), tmp_path / "run", labels=labels, val=0, **QUICK)
    assert load_model(path).info.gsd_range_m[1] >= 0.15


def test_a_run_replaces_no_file_of_the_users_and_resumes_only_as_it_began(tmp_path):
    labels = geopandas.GeoSeries(bars(tmp_path, "a.tif"), crs=UTM["crs"])
    labels.to_file(tmp_path / "bar.gpkg")
    labels[:12].buffer(15).to_file(tmp_path / "areas.gpkg")
    scene, run, given = (
        tmp_path / "a.tif",
        tmp_path / "run",
        {"labels": tmp_path / "bar.gpkg", "aoi": tmp_path / "areas.gpkg"},
    )
    with pytest.raises(TrainingError, match=r"would replace .*areas\.gpkg"):
        rsdet.train(scene, tmp_path, **given)
    rsdet.train(scene, run, **given, **QUICK)
    with pytest.raises(TrainingError, match="other scenes or areas"):
        rsdet.train(scene, run, labels=given["labels"], resume=True)
    (run / "checkpoint.pt").unlink()
    with pytest.raises(TrainingError, match="is missing"):
        rsdet.train(scene, run, **given, resume=True)
    (run / "model.safetensors").unlink()
    with pytest.raises(TrainingError, match="repeat the original"):
        rsdet.train(scene, run, **given, resume=True)
    assert rsdet.train(scene, run, **given, **QUICK, resume=True).exists()


def test_labels_in_pixels_go_to_the_picture_that_they_name(tmp_path):
    pictures = [write_raster(tmp_path / f"{name}.tif", planted(99, 99, [])) for name in "ab"]
    layer = geopandas.GeoDataFrame(
        {"class": "bar", "scene": ["A.TIF", "a", "b.tif"], "geometry": shapely.box([9, 19, 9], -40, 50, -20)}
    )
    layer.to_file(tmp_path / "named.geojson")
    layer.drop(columns="scene").to_file(tmp_path / "plain.geojson")
    (dataset,) = LabelSource(labels=tmp_path / "named.geojson").load(pictures, [])
    assert [len(scene.quads) for scene in dataset.scenes] == [2, 1]
    with pytest.raises(LabelError, match="`scene` field"):
        LabelSource(labels=tmp_path / "plain.geojson").load(pictures, [])


def test_eval_scores_a_partly_labelled_training_raster_as_validation_did(tmp_path):
    boxes = [box for box, _ in scattered(0)]
    unlabelled = [(x + 900, *rest) for (x, *rest), _ in scattered(1)]
    scene = write_raster(tmp_path / "a.tif", planted(300, 1400, boxes + unlabelled), **UTM)
    labels = write_labels(tmp_path / "a.gpkg", boxes, "target")
    detector = BlobDetector()
    detector.info = load_model(rsdet.train(scene, tmp_path / "run", labels=labels, **QUICK)).info
    scores = rsdet.eval(scene, labels=labels, model=detector)["classes"]["target"]
    assert (scores["objects"], scores["detections"]) == (3, 3)


def test_a_review_refines_the_model_and_leaves_unjudged_boxes_alone(tmp_path):
    scene, start = EXAMPLES / "harbour.tif", load_model().info
    boxes = rsdet.detect(scene, classes=["ship"])
    boxes["review"] = np.where(np.arange(len(boxes)) < 3, "rejected", None)
    rsdet.train(scene, tmp_path / "run", labels=boxes, pack_only=True, val=0, **QUICK)

    settings, info = RunFolder(tmp_path / "run").read_settings()
    assert settings.learning_rate < 1e-3 and info.classes == start.classes
    assert (info.gsd_range_m, info.class_min_scores) == (start.gsd_range_m, start.class_min_scores)
    (packed,) = open_pack(tmp_path / "run/pack")
    assert len(packed.targets.boxes) == len(boxes) - 3 and len(packed.negatives) == 3
    # The reviewer saw only ships, so the cars are no background. The rejected boxes are.
    doubtful = shapely.union_all([polygon(*box) for box in packed.targets.ignore_boxes.tolist()])
    with Scene(str(scene)) as raster:
        cars = geopandas.read_file(EXAMPLES / "harbour.geojson").query("`class` == 'small-vehicle'").to_crs(boxes.crs)
        centres = raster.ground.to_pixels(shapely.get_coordinates(cars.centroid))
    near = centres[packed.read(0, 0, packed.width, packed.height).any(2)[*centres.astype(int).T[::-1]]]
    assert len(near) > 10 and shapely.contains_xy(doubtful, *near.T).mean() > 0.9
    same_place = np.linalg.norm(packed.negatives[:, None] - packed.targets.ignore_boxes[:, :3].numpy(), axis=2) < 3
    assert not same_place.any()

    rsdet.train(scene, tmp_path / "run", labels=boxes, resume=True, val=0, **QUICK)
    assert load_model(tmp_path / "run").info.classes == start.classes
