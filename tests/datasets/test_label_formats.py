"""Labels as each tool exports them give the boxes that were drawn, or a message that says what is in doubt."""

import io
import json
import logging
import math
import os
import random
import re

import cv2
import label_writers as tools
import numpy as np
import pytest
import shapely
from helpers import assert_one_sentence, iou, planted, polygon
from label_writers import RASTERISED, UPRIGHT, WRITERS, save
from PIL import Image, ImageOps

import rsdet
from rsdet.classes import ClassAliases, ClassList, class_key
from rsdet.datasets.formats.shapes import mask_corners
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError, RsdetError, SettingsError
from rsdet.support.files import is_preview
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.rasters import RasterScenes

SIZE = (320, 200)
BOXES = [(120, 80, 60, 20, 30, "fishing boat"), (170, 110, 70, 18, -50, "bac à voile")]
ONE = {"a": BOXES}


def load(path, split="val", **options):
    return LabelSource(**options).load([path], [split])[0]


def assert_boxes(scene, boxes, least=0.995, upright=False):
    drawn = [shapely.box(*tools.enclosing(box)) if upright else shapely.Polygon(tools.corners(box)) for box in boxes]
    assert scene.classes.tolist() == [box[5] for box in boxes] and not scene.difficult.any()
    assert (iou(shapely.polygons(scene.quads), np.array(drawn, object)) > least).all()


@pytest.mark.parametrize("dialect", WRITERS)
def test_random_boxes_come_back_from_each_dialect(tmp_path, dialect):
    rng = np.random.default_rng(list(dialect.encode()))
    scenes = {name: tools.random_boxes(rng, count, SIZE) for name, count in (("port.1", 9), ("train_2", 6), ("c", 0))}
    dataset = load(save(tmp_path, WRITERS[dialect](scenes, SIZE), SIZE))
    assert sorted(scene.name for scene in dataset.with_images()) == sorted(scenes) and not dataset.skipped.places
    assert dataset.upright == (dialect in UPRIGHT)
    for scene in dataset.scenes:
        assert_boxes(scene, scenes[scene.name], 0.93 if dialect in RASTERISED else 0.995, dataset.upright)


@pytest.mark.parametrize("dialect", WRITERS)
def test_damaged_exports_give_only_clear_errors(tmp_path, dialect):
    texts, rng = WRITERS[dialect](ONE, SIZE), random.Random(dialect)
    save(tmp_path, texts, SIZE)
    junk = ["", "nan", "1e999", "-", "-5", ",", "[]", "{}", "null", '"', "9" * 30, "<a/>", "0", '"x"', "[[]]"]
    for _ in range(int(os.environ.get("RSDET_FUZZ_ROUNDS", "12"))):
        name = rng.choice([name for name, text in texts.items() if text])
        tokens = re.findall(r'"[^"<]*"|[\w.]+|\s+|.', texts[name])
        tokens[rng.choice([at for at, token in enumerate(tokens) if token.strip(" \n,:<>/=")])] = rng.choice(junk)
        (tmp_path / name).write_text("".join(tokens), "utf-8")
        try:
            assert all(np.isfinite(scene.quads).all() for scene in load(tmp_path).scenes)
        except RsdetError as error:
            assert str(tmp_path) in str(error) and "\n" not in str(error)
        (tmp_path / name).write_text(texts[name], "utf-8")


REQUIRED = (
    "cvat-coco-rotation coco-rle cvat-coco-rle-iscrowd exif-90 exif-90-coco coco-detectron2-ccw yolo-split-lists "
    "two-yamls/data/ships.yaml split-yaml-crash/data/data.yaml label-studio-yolo-obb label-studio-json "
    "xanylabeling-json cvat-xml yolo-5-columns yolo-polygon ssdd-rbox shiprsimagenet"
)


def truth_of(case):
    return shapely.polygons(np.loadtxt(case / "truth.txt", usecols=range(8)).reshape(-1, 4, 2))


def taught_boxes(datasets):
    scenes = RasterScenes(datasets, ClassList(datasets[0].classes), TrainingSettings(architecture="")).scenes
    return [polygon(*box) for scene in scenes for box in scene.targets.boxes.tolist()]


@pytest.mark.parametrize(
    ("name", "rasters", "labels", "objects"),
    [
        ("kml-folders", "scene.tif", "folders.kml", [("scene", "ship")] * 2 + [("scene", "barge")] * 2),
        ("xview-image-id", "xview", "xview.geojson", [("1", "40")] * 2 + [("2", "40")] * 2),
    ],
)
def test_reported_layers_give_their_boxes_to_eval_split_and_train(shared, tmp_path, name, rasters, labels, objects):
    case = shared / "cases" / name
    data, labels, truth = case / rasters, case / labels, truth_of(case)
    for (scene, kind), box in zip(objects, truth, strict=True):
        with (tmp_path / f"Task1_{kind}.txt").open("a") as file:
            print(scene, 0.9, *shapely.get_coordinates(box)[:4].ravel(), file=file)
    summary = rsdet.eval(data, labels=labels, detections=tmp_path)
    assert summary["map"] == pytest.approx(1) and sum(row["objects"] for row in summary["classes"].values()) == 4
    rsdet.split(data, tmp_path / "tiles", labels=labels)
    for datasets in (LabelSource().load_every_split(tmp_path / "tiles"), LabelSource(labels=labels).load([data], [])):
        assert (iou(taught_boxes(datasets), truth) > 0.98).all()


@pytest.mark.parametrize("name", REQUIRED.split())
def test_reported_exports_give_their_boxes_to_eval_split_and_train(shared, tmp_path, name):
    case, _, file = name.partition("/")
    case = shared / "cases" / case
    data, truth = case / (file or "data"), truth_of(case)
    rows = (["a", 0.9, *shapely.get_coordinates(box)[:4].ravel()] for box in truth)
    (tmp_path / "Task1_ship.txt").write_text(tools.lines(rows))
    summary = rsdet.eval(data, detections=tmp_path)
    assert summary["map"] == pytest.approx(1) and summary["classes"]["ship"]["objects"] == 4
    rsdet.split(data, tmp_path / "tiles")
    tiles = LabelSource().load_every_split(tmp_path / "tiles")
    for scene in (scene for dataset in tiles for scene in dataset.with_images()):
        assert (iou(shapely.polygons(scene.quads), truth) > 0.9).all() and not scene.difficult.any()
    assert (iou(taught_boxes(LabelSource().load([data], ("train", "trainval")))[:4], truth) > 0.9).all()
    for scene in tiles[0].scenes:
        x, y = scene.quads.mean(1).astype(int).T
        assert cv2.imread(str(scene.image))[y, x].min() > 180


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("coco-odtk-corner", "coco,corner"),
        ("robndbox-degrees", "degrees"),
        ("soda-a", None),
        ("vedai", None),
        ("arcgis-kitti", None),
    ],
)
def test_reported_doubtful_exports_are_refused_until_their_convention_is_stated(shared, name, stated):
    case = shared / "cases" / name
    with pytest.raises(
        LabelError, match=rf"{name}/data/.*\.(json|xml|txt).*{stated or ''}".replace("/data/", ".data.")
    ):
        load(case / "data")
    if stated:
        assert (iou(shapely.polygons(load(case / "data", dataset=stated).scenes[0].quads), truth_of(case)) > 0.99).all()


def exif_picture(orientation):
    """A JPEG that shows `BOXES` once it is turned as its EXIF says."""
    shown = Image.fromarray(
        planted(*SIZE[::-1], [(*box[:4], math.radians(box[4])) for box in BOXES]).transpose(1, 2, 0)
    )
    shown.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = ImageOps.exif_transpose(shown)
    (exif := Image.Exif())[274] = orientation
    stored.save(buffer := io.BytesIO(), "JPEG", exif=exif, quality=95)
    return buffer.getvalue(), np.asarray(stored)[..., 0]


def bright_share(scene):
    """The IoU of the labels with the bright pixels of a tile."""
    bright = cv2.imread(str(scene.image), cv2.IMREAD_GRAYSCALE) > 160
    y, x = np.indices(bright.shape) + 0.5
    labelled = shapely.contains_xy(shapely.union_all(shapely.polygons(scene.quads)), x, y)
    return (bright & labelled).sum() / (bright | labelled).sum()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_land_on_the_picture_as_viewers_show_it(tmp_path, orientation):
    picture, stored = exif_picture(orientation)
    save(tmp_path / "shown", WRITERS["yolo label studio"](ONE, SIZE), SIZE, picture)
    contours, _ = cv2.findContours((stored > 160).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    boxes = [(x + 0.5, y + 0.5, w, h, angle, "R&D 1") for (x, y), (w, h), angle in map(cv2.minAreaRect, contours)]
    save(tmp_path / "stored", WRITERS["yolo label studio"]({"a": boxes}, stored.shape[::-1]), SIZE, picture)
    for name, stated in (("shown", None), ("stored", "as-stored")):
        rsdet.split(tmp_path / name, tmp_path / f"{name} tiles", tile=320, dataset=stated)
        assert bright_share(load(tmp_path / f"{name} tiles").scenes[0]) > 0.88


def test_a_stated_size_that_is_not_the_images_is_asked_about(tmp_path):
    save(tmp_path / "exif", WRITERS["cvat boxes"](ONE, SIZE[::-1]), SIZE, exif_picture(6)[0])
    with pytest.raises(LabelError, match=r"200 x 320.*EXIF.*cvat,as-shown.*cvat,as-stored"):
        load(tmp_path / "exif")
    assert_boxes(load(tmp_path / "exif", dataset="cvat,as-shown").scenes[0], BOXES)
    save(tmp_path / "half", WRITERS["labelme outlines"](ONE, SIZE), (160, 100))
    with pytest.raises(LabelError, match=r"a\.json is for 320 x 200.*160 x 100.*labelme,resized"):
        load(tmp_path / "half")
    halved = [(*np.divide(box[:4], 2), *box[4:]) for box in BOXES]
    assert_boxes(load(tmp_path / "half", dataset="resized").scenes[0], halved)


def test_five_numbers_follow_the_convention_that_is_stated_or_that_the_images_edges_show(tmp_path):
    odtk = tools.coco(lambda box, _: {"bbox": [*tools.xywh(tools.unturned(box)), -math.radians(box[4])]})
    with pytest.raises(LabelError, match="coco,centre or --dataset coco,corner"):
        load(save(tmp_path / "odtk", odtk(ONE, SIZE), SIZE))
    assert_boxes(load(tmp_path / "odtk", dataset="COCO, corner, ccw").scenes[0], BOXES)
    near_the_edge = [*BOXES, (280, 170, 60, 20, 10, "R&D 1")]
    centred = tools.coco(lambda box, _: {"bbox": [*box[:4], math.radians(box[4])]})
    assert_boxes(load(save(tmp_path / "centred", centred({"a": near_the_edge}, SIZE), SIZE)).scenes[0], near_the_edge)
    with pytest.raises(SettingsError, match="both centre and corner"):
        load(tmp_path / "odtk", dataset="corner,center")


def test_a_crowd_is_difficult_and_a_flag_written_as_text_is_read(tmp_path):
    crowd = tools.coco_mask(list, iscrowd=1)
    write = tools.coco(
        lambda box, size: crowd(box, size) if box[4] < 0 else {"bbox": box[:4], "iscrowd": "0"}, "a.json"
    )
    assert load(save(tmp_path, write(ONE, SIZE), SIZE)).scenes[0].difficult.tolist() == [0, 1]


LINE = "0 0.5 0.5 0.2 0.1\n"


def yolo_files(*names):
    return {f"images/{name}.jpg": None for name in names} | {f"labels/{name}.txt": LINE for name in names}


@pytest.mark.parametrize(
    "texts",
    [
        yolo_files("train/a", "train/b", "valid/c"),
        yolo_files("x/a", "y/b", "z/c")
        | {"d.yaml": "train: [images/x, images/y]\nval: C:\\set\\images\\z\nnames: [0]"},
        yolo_files("a", "b", "c") | {"train.txt": "./images/a.jpg\r\n/old/images/b.jpg", "valid.txt": "images\\c.jpg"},
        {f"{site}/{name}": text for site, stem in ("xa", "xb", "yc") for name, text in yolo_files(stem).items()}
        | {"d.yaml": "train: x/images\nval: y/images\nnames: [0]"},
        yolo_files("a", "b", "c") | {"splits/train_list.txt": "a\nb", "val2017.txt": "images/c.jpg"},
    ],
    ids=["subfolders", "folders in the YAML", "lists", "sites", "lists of other names"],
)
def test_yolo_splits_keep_their_own_images(tmp_path, texts):
    datasets = LabelSource().load_every_split(save(tmp_path, texts, SIZE))
    assert {dataset.split: [scene.name for scene in dataset.scenes] for dataset in datasets} == {
        "train": ["a", "b"],
        "val": ["c"],
    }
    assert all(scene.classes.tolist() == ["0"] for dataset in datasets for scene in dataset.scenes)


@pytest.mark.parametrize("dialect", ["cvat boxes", "yolo label studio", "coco cvat rotation"])
def test_exports_side_by_side_are_one_dataset(tmp_path, dialect):
    for name in "ab":
        save(tmp_path / f"job {name}", WRITERS[dialect]({name: BOXES}, SIZE), SIZE)
    first, second = load(tmp_path).scenes
    assert_boxes(first, BOXES)
    assert_boxes(second, BOXES)


@pytest.mark.parametrize("names", [{"labels.txt": "ship"}, {"classes.txt": "0: ship\n1: barge"}])
def test_labels_in_a_folder_of_any_name_and_their_class_names(tmp_path, names):
    (scene,) = load(save(tmp_path, {"images/a.jpg": None, "gt/a.txt": LINE} | names, SIZE)).scenes
    assert scene.classes.tolist() == ["ship"]


def test_labels_that_no_split_lists_are_reported(tmp_path):
    texts = yolo_files("train/a", "valid/b") | {"d.yaml": "train: images/train\nval: images/val\nnames: [a]"}
    skipped = load(save(tmp_path, texts, SIZE), "train").skipped.places
    assert skipped == {"label files in no split": [str(tmp_path / "labels/valid/b.txt")]}


def test_roboflows_project_is_no_class(tmp_path):
    texts, name = WRITERS["coco roboflow outlines"](ONE, SIZE), "valid/_annotations.coco.json"
    content = json.loads(texts[name].replace('"supercategory": ""', '"supercategory": "port"'))
    content["categories"].insert(0, {"id": 0, "name": "port", "supercategory": "none"})
    assert load(save(tmp_path, texts | {name: json.dumps(content)}, SIZE)).classes == tools.NAMES


@pytest.mark.parametrize("by_column", [False, True])
def test_a_masks_rectangle_is_that_of_its_pixels_also_where_its_runs_wrap(by_column):
    rng = np.random.default_rng(0)
    for _ in range(100):
        runs = np.diff([0, *np.sort(rng.integers(0, 12 * 9, rng.integers(2, 6))), 12 * 9])
        pixels = np.repeat(np.arange(len(runs)) % 2, runs).reshape((9, 12), order="F" if by_column else "C")
        centres = shapely.multipoints(np.argwhere(pixels)[:, ::-1] + 0.5)
        found = shapely.Polygon(np.reshape(mask_corners(runs, 12, 9, by_column=by_column), (4, 2)))
        if centres.convex_hull.area:
            smallest = centres.oriented_envelope
            assert found.buffer(1e-3).contains(centres) and found.area < smallest.area + smallest.length / 2 + 1.5


def test_yolo_images_that_share_a_name_or_have_no_labels(tmp_path):
    save(tmp_path, yolo_files("val/north/a", "val/south/a", "train/a") | {"images/val/empty.jpg": None}, SIZE)
    for path in (tmp_path, tmp_path / "images/val", tmp_path / "labels/val"):
        assert {scene.name: len(scene.quads) for scene in load(path).scenes} == {"north/a": 1, "south/a": 1, "empty": 0}


def test_folders_that_only_sound_like_splits_hide_no_labels(tmp_path):
    texts = {
        f"{site}/{site[0]}.{kind}": text
        for site in ("port", "train station")
        for kind, text in (("jpg", None), ("txt", LINE))
    }
    assert [scene.name for scene in load(save(tmp_path, texts | {"test/x.jpg": None}, SIZE)).scenes] == ["p", "t"]


def test_training_images_named_again_as_val_are_no_val_split(tmp_path):
    save(tmp_path, yolo_files("all/a") | {"d.yaml": "train: images/all\nval: images/all\nnames: [a]"}, SIZE)
    assert LabelSource().splits(tmp_path) == ["train"]


def test_another_datasets_class_names_are_not_borrowed(tmp_path):
    save(tmp_path / "boats", yolo_files("a"), SIZE)
    save(tmp_path, {"classes.txt": "plane", "planes.yaml": "path: planes\nnames: [plane]"}, SIZE)
    assert load(tmp_path / "boats").classes == ["0"]
    (tmp_path / "boats.yaml").write_text("path: ../datasets/boats\nnames: [ship]")
    assert load(tmp_path / "boats").classes == ["ship"]


def test_cvat_subsets_are_splits(tmp_path):
    texts = WRITERS["cvat boxes"]({"a": BOXES, "b": BOXES[:1]}, SIZE)
    texts["annotations.xml"] = re.sub(
        'id="0"', 'subset="Train"', re.sub('id="1"', 'subset="Validation"', texts["annotations.xml"])
    )
    save(tmp_path, texts, SIZE)
    assert [[scene.name for scene in load(tmp_path, split).scenes] for split in ("train", "val")] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (yolo_files("a") | {"labels/a.txt": ""}, "give no box"),
        (yolo_files("a") | {"labels/a.txt": "0 0.5 0.5 0.2 0.1 30"}, r"a\.txt:1 .*score or an angle"),
        (yolo_files("a") | {"labels/a.txt": "0 50 50 20 10"}, r"a\.txt:1 .*from 0 to 1"),
        (yolo_files("a") | {"labels/a.txt": "1" + LINE[1:], "classes.txt": "ship"}, r"a\.txt:1 has class 1"),
        (yolo_files("a") | {"a.yaml": "names: [a]", "b.yml": "names: [b]"}, r"a\.yaml and b\.yml"),
        ({"labels/a.txt": LINE}, "no image"),
        ({"images/a.jpg": None, "labelTxt/a.txt": ".1 .1 .3 .1 .3 .2 .1 .2 ship"}, "in pixels"),
        ({"images/a.jpg": None, "annotations/default.json": '{"items": []}'}, r"default\.json holds no labels"),
        (
            {
                f"{site}/{name}": text
                for site in "xy"
                for name, text in (yolo_files(site) | {"classes.txt": site}).items()
            },
            "list different classes",
        ),
        (tools.voc(tools.around(lambda box: tools.tags(rbox=box[:5])))(ONE, SIZE), "5 numbers in <rbox>"),
        (
            {"a.jpg": None, "_annotations.csv": "filename,class,xmin,ymin,xmax,ymax"},
            r"\.csv holds no labels in a known",
        ),
        ({"images/a.jpg": None, "annotations.xml": ""}, r"annotations\.xml holds no labels in a known"),
        ({"a.jpg": None, "a.json": '{"shapes": [{"label": "a", "points": [], "shape_type": "star"}]}'}, "'star'"),
        ({"images/a.jpg": None, "annotations/a.json": '{"boxes": []}'}, r"a\.json holds no labels in a known format"),
        (
            {"a.jpg": None, "a.json": '{"shapes": [{"label": "a", "points": [[1, 2]], "shape_type": "point"}]}'},
            "no box",
        ),
        (
            WRITERS["voc upright"](ONE, SIZE) | {"JPEGImages/b.jpg": None, "Annotations/b.xml": ""},
            r"b\.xml is not well",
        ),
        (tools.voc(tools.turned("obb", "x y w h angle", float))(ONE, SIZE), "centre or its corner"),
        (tools.voc(tools.turned("obb", "cx cy w h angle", lambda _: 3))(ONE, SIZE), "voc,degrees or"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused_by_name(tmp_path, texts, message):
    with pytest.raises(LabelError, match=message):
        load(save(tmp_path, texts, SIZE))


def test_label_studio_uses_one_annotation_of_each_labelled_task(tmp_path):
    texts = WRITERS["label studio rectangles"]({"a": BOXES, "b": BOXES}, SIZE)
    name = next(iter(texts))
    first, second = json.loads(texts[name])
    first["annotations"][0]["ground_truth"], second["annotations"] = True, []
    first["annotations"].append({"result": first["annotations"][0]["result"][:1]})
    dataset = load(save(tmp_path, texts | {name: json.dumps([first, second])}, SIZE))
    assert_boxes(*dataset.scenes, BOXES)
    assert dataset.skipped.places["tasks that nobody has labelled"] == [f"{tmp_path / name} 8a3f2c1d-b.jpg"]


def test_label_studios_storage_file_of_a_task_with_two_images(tmp_path):
    (task,) = json.loads(next(iter(WRITERS["label studio rectangles"](ONE, SIZE).values())))
    stored = task["annotations"][0] | {"task": {"data": {"before": "s3://x/b.jpg", "image": "s3://x/a #1.jpg"}}}
    (scene,) = load(save(tmp_path, {"1.json": json.dumps(stored), "a #1.jpg": None, "b.jpg": None}, SIZE)).scenes
    assert scene.name == "a #1"
    assert_boxes(scene, BOXES)


def test_a_folder_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    save(tmp_path, yolo_files("train/a", "val/b"), SIZE)
    scandir = os.scandir

    def refusing(path):
        if os.path.basename(path) == "val":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)  # the tests may run as root, whom no mode stops
    with pytest.raises(LabelError, match=r"val cannot be read \(Permission denied\)"):
        load(tmp_path)


def test_loading_says_the_format_and_the_objects_of_each_class(tmp_path, caplog):
    save(tmp_path, WRITERS["coco upright"]({"a": BOXES, "b": BOXES[:1]}, SIZE), SIZE)
    with caplog.at_level(logging.INFO, "rsdet"):
        dataset = load(tmp_path, aliases="Fishing_Boat=ship")
    assert "COCO labels, with 3 objects in 2 images: ship 2, bac à voile 1. The boxes are upright." in caplog.text
    assert dataset.classes == ["ship", "bac à voile", "R&D 1"] and tmp_path / "result.json" in dataset.files


def test_aliases_and_class_names():
    rename = ClassAliases(["boat = ship, ship=boat", "Car=small-vehicle"])
    assert list(map(rename, ["BOAT", "ship", "car", "plane"])) == ["ship", "boat", "small-vehicle", "plane"]
    for wrong in ("boat", "a=b=c", "=ship", "a=b,A=c"):
        with pytest.raises(SettingsError):
            ClassAliases(wrong)
    assert len(set(map(class_key, ["1-11", "11-1", "111", "-111"]))) == 4 and class_key("1 11") == class_key("1_11")


def test_a_class_that_starts_with_a_hash_survives_splitting(tmp_path):
    save(tmp_path / "data", yolo_files("a") | {"classes.txt": "# by number\n#1\nboat, small\n"}, SIZE)
    rsdet.split(tmp_path / "data", tmp_path / "tiles")
    assert load(tmp_path / "tiles").classes == ["#1", "boat-small"]


def test_the_preview_draws_the_labels_on_the_image_and_replaces_no_input(cli, tmp_path):
    data = save(tmp_path / "data", WRITERS["cvat boxes"]({"a": BOXES[:1]}, SIZE), SIZE, exif_picture(6)[0])
    assert_one_sentence(cli("split", data, "--out", tmp_path / "tiles", "--preview", data / "images/a.jpg"), "input")
    path = tmp_path / "labels.png"
    assert cli("split", data, "--out", tmp_path / "tiles", "--preview", path)[0] == 0
    red, green, blue = np.asarray(Image.open(path)).astype(int).transpose(2, 0, 1)
    bright = (abs(red - 240) < 8) & (abs(green - 240) < 8)
    outlines, _ = cv2.findContours(
        ((red < 120) & (blue > 200)).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
    )
    enclosed = cv2.drawContours(np.zeros(red.shape, np.uint8), [max(outlines, key=len)], 0, 1, cv2.FILLED) > 0
    assert enclosed.sum() > 5000 and bright[enclosed].mean() > 0.85 and is_preview(path)
