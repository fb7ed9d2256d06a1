"""Every layout gives the same scene, however its files were saved."""

import json
import math
import random
import re

import cv2
import geopandas
import numpy as np
import pytest
import shapely
from helpers import UTM, iou, planted, polygon, quad, write_dota, write_raster

from rsdet.classes import class_key
from rsdet.datasets.labelled import objects_on_image
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError, RsdetError

BOX = (120.5, 80.25, 60, 20, 0.5)
POINTS = quad(*BOX).round(3)
FLAT = POINTS.ravel().tolist()
CLEAN = "10.5 20 50 20 50 40.25 10.5 40.25 storage-tank 0\n100 120 150 120 150 140 100 140 bateau-à-voile 1\n"


def load(path, split="val", **options):
    return LabelSource(**options).load([path], [split])[0]


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def coco(**annotation):
    return json.dumps(
        {
            "images": [{"id": 7, "file_name": "sub\\7.png"}],
            "categories": [{"id": 3, "name": "ship"}],
            "annotations": [{"image_id": 7, "category_id": 3, **annotation}],
        }
    )


DIOR_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
HRSC = tags(Class_ID=100000013, **dict(zip(("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"), BOX, strict=True)))
FAIR1M = tags(possibleresult=tags(name="ship"), points="".join(tags(point=f"{x},{y}") for x, y in [*POINTS, POINTS[0]]))
DIOR = tags(name="Ship", robndbox=tags(**dict(zip(DIOR_CORNERS, FLAT, strict=True))))
ROLABELIMG = tags(name="ship", robndbox=tags(**dict(zip(("cx", "cy", "w", "h", "angle"), BOX, strict=True))))
YOLO = "1 " + " ".join(map(str, (POINTS / (300, 200)).ravel()))
DOTA = " ".join(map(str, FLAT)) + " ship 0"
# Each layout's name, its image, and its other files with the labels first.
LAYOUTS = {
    "dota": ("dota", "val/images/7.png", {"val/labelTxt/7.txt": DOTA}),
    "dota as downloaded": (
        "dota",
        "Val/images/part1/images/7.PNG",
        {
            "Val/labelTxt-v1.0/labelTxt/7.TXT": DOTA,
            "Val/labelTxt-v1.0/Val_Task2_gt/7.txt": "",
            "Val/labelTxt-v1.5/DOTA-v1.5_val/7.txt": f"{DOTA}\n{DOTA}",
        },
    ),
    "yolo": ("yolo", "images/val/7.png", {"labels/val/7.txt": YOLO, "data.yaml": "names:\n  0: no\n  1: ship"}),
    "yolo by split": ("yolo", "valid/images/7.png", {"valid/labels/7.txt": YOLO, "data.yaml": "names: [car, ship]"}),
    "hrsc2016": (
        "hrsc2016",
        "FullDataSet/AllImages/7.png",
        {
            "FullDataSet/Annotations/7.xml": tags(HRSC_Image=tags(HRSC_Objects=tags(HRSC_Object=HRSC))),
            "FullDataSet/Annotations/8.xml": tags(HRSC_Image=""),
            "ImageSets/val.txt": "7\r\n",
            "ImageSets/train.txt": "8",
        },
    ),
    "fair1m": (
        "fair1m",
        "validation/images/v_7.png",
        {"validation/labelXml/7.xml": tags(annotation=tags(objects=tags(object=FAIR1M)))},
    ),
    "dior-r": (
        "dior-r",
        "JPEGImages-trainval/7.png",
        {
            "Annotations/Oriented Bounding Boxes/7.xml": tags(annotation=tags(object=DIOR)),
            "Annotations/Horizontal Bounding Boxes/7.xml": tags(annotation=""),
            "ImageSets/Main/val.txt": "7",
        },
    ),
    "rolabelimg": ("rolabelimg", "7.png", {"7.xml": tags(annotation=tags(object=ROLABELIMG))}),
    "coco polygons": (
        "coco",
        "val2017/7.png",
        {"annotations/instances_val2017.json": coco(segmentation=[[*FLAT, *BOX[:2]]])},
    ),
    "coco degrees": (
        "coco",
        "images/7.png",
        {"labels.json": coco(bbox=[*BOX[:4], math.degrees(BOX[4])], segmentation=[[0]])},
    ),
}


def write_layout(root, case):
    _, image, texts = LAYOUTS[case]
    for name in (image, *texts):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    write_raster(root / image, planted(200, 300, [BOX]), "PNG")
    for name, text in texts.items():
        (root / name).write_text(text, "utf-8-sig")
    return root / next(iter(texts))


@pytest.mark.parametrize("case", LAYOUTS)
def test_each_layout_is_recognised_and_gives_the_same_box(tmp_path, case):
    write_layout(tmp_path, case)
    dataset = load(tmp_path)
    (scene,) = dataset.scenes
    assert dataset.layout == LAYOUTS[case][0] and scene.image == tmp_path / LAYOUTS[case][1]
    assert scene.classes.tolist() == ["ship"] and not dataset.skipped.places
    assert iou(shapely.Polygon(scene.quads[0]), polygon(*BOX)) > 0.999


@pytest.mark.parametrize("case", LAYOUTS)
def test_fuzzed_labels_give_only_clear_errors(tmp_path, case):
    path, rng, refused = write_layout(tmp_path, case), random.Random(0), 0
    whole = path.read_bytes()
    junk = [
        b"",
        b"nan",
        b"1e999",
        b"-",
        b",",
        b";",
        b"\0",
        b"\xff",
        b"\n",
        b"[]",
        b"{}",
        b"null",
        b'"',
        b"9" * 400,
        b"<a/>",
        b"0",
        "²".encode(),
    ]
    for _ in range(60):
        tokens = re.findall(rb"[\w.]+|.", whole, re.DOTALL)
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice([rng.choice(junk), rng.choice(tokens)])
        path.write_bytes(b"".join(tokens))
        try:
            dataset = load(tmp_path)
            assert all(
                np.isfinite(objects_on_image(scene, 300, 200, dataset.skipped).quads).all() for scene in dataset.scenes
            )
        except RsdetError as error:
            refused += 1
            assert str(tmp_path) in str(error) and "\n" not in str(error)
    assert refused


VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ","),
    "commas and spaces": lambda text: text.replace(" ", ", "),
    "semicolons": lambda text: text.replace(" ", ";"),
    "semicolons and decimal commas": lambda text: text.replace(" ", ";").replace(".", ","),
    "decimal commas": lambda text: text.replace(".", ","),
    "quoted": lambda text: re.sub(r"(\S+) ?", r'"\1",', text),
    "blank lines": lambda text: "\n \n,,,\n" + text.replace("\n", "  \n\n"),
    "no last newline": str.rstrip,
    "upper case": str.upper,
    "spaces in names": lambda text: text.replace("-", " "),
    "underscores": lambda text: text.replace("-", "_"),
    "decomposed accents": lambda text: text.replace("à", "a\u0300"),
    "headers": lambda text: "imagesource:GoogleEarth\ngsd:null\n" + text,
    "a title": lambda text: "Survey of 2024, part 2\nx1 y1 x2 y2 x3 y3 x4 y4 class difficult\n" + text,
    "no difficulty": lambda text: text.replace("tank 0", "tank"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_label_files_as_people_save_them(tmp_path, variant):
    (tmp_path / "港 1.txt").write_bytes(VARIANTS[variant](CLEAN).encode())
    (scene,) = load(tmp_path).scenes
    assert scene.name == "港 1" and scene.difficult.tolist() == [0, 1]
    assert scene.quads.reshape(2, 8).tolist() == [
        [10.5, 20, 50, 20, 50, 40.25, 10.5, 40.25],
        [100, 120, 150, 120, 150, 140, 100, 140],
    ]
    assert scene.classes[0] == "storage-tank" and class_key(scene.classes[1]) == "bateauàvoile"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2", r"a\.txt:3 .*YOLO"),
        ("1 2 3 4 5 6 7 ship 0", r"a\.txt:3 .*x1 y1"),
        ("1 2 3 4 5 6 7 8 9 10 ship 0", r"a\.txt:3 .*more numbers"),
        ("1 2 3 4 5 6 7 nan ship 0", r"a\.txt:3 .*not a pixel position"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, message):
    (tmp_path / "a.txt").write_text(CLEAN + line, "utf-8")
    with pytest.raises(LabelError, match=message):
        load(tmp_path)


def test_other_encodings_are_refused_by_name(tmp_path):
    (tmp_path / "a.txt").write_text(CLEAN, "utf-16")
    with pytest.raises(LabelError, match="UTF-8"):
        load(tmp_path)


def test_whatever_is_skipped_is_reported_by_file_and_line(tmp_path):
    boxes = [(BOX, "ship"), ((900, 80, 60, 20, 0), "ship"), ((50, 50, 30, 0.001, 0), "ship")]
    folder = write_dota(tmp_path / "val", {"a": boxes, "no-image": []}, images=False)
    for name in ("a", "no-labels"):
        write_raster(folder / f"images/{name}.png", planted(200, 300, []), "PNG")
    dataset = load(tmp_path)
    (scene,) = dataset.with_images()
    assert len(objects_on_image(scene, 300, 200, dataset.skipped).quads) == 1
    assert dataset.skipped.places == {
        "images without a label file": [str(folder / "images/no-labels.png")],
        "labelled scenes without an image": ["no-image"],
        "objects outside their image": [f"{folder / 'labelTxt/a.txt'}:2"],
        "objects without area": [f"{folder / 'labelTxt/a.txt'}:3"],
    }


def test_dota_versions_and_hrsc_class_codes(tmp_path):
    write_layout(tmp_path / "dota", "dota as downloaded")
    assert len(load(tmp_path / "dota", dataset="DOTA-v1.5").scenes[0].quads) == 2
    write_layout(tmp_path / "hrsc", "hrsc2016")
    assert load(tmp_path / "hrsc", dataset="hrsc2016-fine").classes == ["Kuznetsov"]


def on_map(shape):
    return shapely.affinity.affine_transform(shape, UTM["transform"].to_shapely())


@pytest.fixture
def raster(tmp_path):
    return write_raster(tmp_path / "scene.tif", planted(200, 300, [BOX]), **UTM)


@pytest.mark.parametrize(("ending", "crs"), [("geojson", 4326), ("geojson", 3857), ("shp", 2154), ("gpkg", 3035)])
def test_any_polygon_in_any_crs_becomes_its_rectangle(raster, tmp_path, ending, crs):
    rounded = polygon(*BOX).buffer(-4).buffer(4)
    shapes = [on_map(rounded), on_map(shapely.box(900, 0, 950, 20)), on_map(rounded), None]
    layer = geopandas.GeoDataFrame({"Label": ["fishing boat 船", "x", None, "x"]}, geometry=shapes, crs=UTM["crs"])
    layer.to_crs(crs).to_file(path := tmp_path / f"labels.{ending}")
    dataset = load(raster, labels=path)
    (scene,) = dataset.scenes
    assert scene.classes.tolist() == ["fishing boat 船"] and iou(shapely.Polygon(scene.quads[0]), polygon(*BOX)) > 0.99
    assert sorted(places for places in dataset.skipped.places.values()) == [[f"{path} feature {n}"] for n in (2, 3, 4)]


def test_the_class_comes_from_a_field_or_from_the_files_name(raster, tmp_path):
    shapes, path = [on_map(polygon(*BOX))], tmp_path / "boats.gpkg"
    geopandas.GeoDataFrame({"id": [1]}, geometry=shapes, crs=UTM["crs"]).to_file(path)
    assert load(raster, labels=path).classes == ["boats"]
    geopandas.GeoDataFrame({"espèce": ["voilier"]}, geometry=shapes, crs=UTM["crs"]).to_file(path)
    assert load(raster, labels=path, class_field="ESPÈCE").classes == ["voilier"]
    with pytest.raises(LabelError, match=r"espèce.*--class-field"):
        load(raster, labels=path)


def test_labels_that_miss_their_raster_give_both_extents(raster, tmp_path):
    geopandas.GeoSeries([shapely.box(120, 30, 120.5, 30.5)], crs=4326).to_file(tmp_path / "far.geojson")
    with pytest.raises(LabelError, match=r"x 120 to 120.5, y 30 to 30.5 in WGS 84.*x 500000 to 500075, y 4999950"):
        load(raster, labels=tmp_path / "far.geojson")


NATIVE = {
    "dota": ("dota", 2), "roboflow-labeltxt": ("dota", 3), "yolo-obb/dota8": ("yolo", 4), "yolo-obb": ("yolo", 4),
    "hrsc2016": ("hrsc2016", 1), "dior-r": ("dior-r", 1), "fair1m": ("fair1m", 5), "rolabelimg": ("rolabelimg", 5),
    "coco-polygon": ("coco", 3), "coco-rotated": ("coco", 3),
}  # fmt: skip


@pytest.mark.parametrize("folder", NATIVE)
def test_publishers_samples_load(shared, folder):
    dataset = LabelSource().load([shared / "data/native" / folder], ["val", "train"])[0]
    assert (dataset.layout, len(dataset.with_images())) == NATIVE[folder]
    for scene in dataset.with_images():
        height, width, _ = cv2.imread(str(scene.image)).shape
        assert len(objects_on_image(scene, width, height, dataset.skipped).quads) == len(scene.quads) > 0


def test_two_tools_labels_of_the_same_planes_agree(shared):
    rotated = load(shared / "data/native/coco-rotated", "train").with_images()
    for ours, theirs in zip(rotated, load(shared / "data/native/rolabelimg").scenes, strict=False):
        assert iou(shapely.polygons(ours.quads)[:, None], shapely.polygons(theirs.quads)).max(1).min() > 0.999


def test_a_dissolved_layer_on_an_undefined_grid_gives_each_part(raster, tmp_path):
    shape = on_map(shapely.MultiPolygon([polygon(*BOX), polygon(220, 150, 30, 10, 0)]))
    fields = {"class": [None], "class_id": [4], "difficult": ["Yes"]}
    undefined = 'LOCAL_CS["Undefined Cartesian SRS",UNIT["metre",1]]'
    geopandas.GeoDataFrame(fields, geometry=[shape], crs=undefined).to_file(tmp_path / "a.gpkg")
    (scene,) = load(raster, labels=tmp_path / "a.gpkg").scenes
    assert scene.classes.tolist() == ["4", "4"] and scene.difficult.tolist() == [1, 1]
    assert sorted(shapely.area(shapely.polygons(scene.quads))) == pytest.approx([300, 1200], abs=0.5)


def test_a_field_that_names_each_object_is_not_taken_for_its_class(raster, tmp_path):
    names = {"Name": [f"Boat {number}" for number in range(20)]}
    geopandas.GeoDataFrame(names, geometry=[on_map(polygon(*BOX))] * 20, crs=UTM["crs"]).to_file(tmp_path / "a.gpkg")
    with pytest.raises(LabelError, match="--class-field"):
        load(raster, labels=tmp_path / "a.gpkg")


def test_a_dataset_is_found_from_inside_its_images(tmp_path, monkeypatch):
    write_layout(tmp_path, "dota")
    monkeypatch.chdir(tmp_path / "val/images")
    assert len(load(".").scenes[0].quads) == 1


def test_codes_that_may_be_classes_are_asked_about(raster, tmp_path):
    shapes, path = [on_map(polygon(20 + 30 * at, 80, 20, 8, 0)) for at in range(8)], tmp_path / "boats.gpkg"
    geopandas.GeoDataFrame({"code": [1, 2] * 4, "berth": range(8)}, geometry=shapes, crs=UTM["crs"]).to_file(path)
    with pytest.raises(LabelError, match=r"code.*--class-field none"):
        load(raster, labels=path)
    assert load(raster, labels=path, class_field="code").classes == ["1", "2"]
    assert load(raster, labels=path, class_field="None").classes == ["boats"]


def test_a_feature_pasted_twice_counts_once_and_the_commonest_spelling_wins(raster, tmp_path):
    shapes = [on_map(polygon(x, 80, 20, 8, 0)) for x in (30, 60, 90, 90)]
    table = {"class": ["Ship ", "ship", "ship", "ship"], "geometry": shapes}
    geopandas.GeoDataFrame(table, crs=UTM["crs"]).to_file(tmp_path / "a.gpkg")
    dataset = load(raster, labels=tmp_path / "a.gpkg")
    assert dataset.scenes[0].classes.tolist() == ["ship"] * 3
    assert dataset.skipped.places == {"exact copies of other features": [f"{tmp_path / 'a.gpkg'} feature 4"]}


def test_a_box_copied_onto_the_next_sheet_goes_by_its_place(tmp_path):
    east = UTM | {"transform": UTM["transform"] @ UTM["transform"].translation(120, 0)}
    rasters = [
        write_raster(tmp_path / f"{n}.tif", planted(100, 100, []), **own) for n, own in (("a", UTM), ("b", east))
    ]
    shapes = [on_map(polygon(x, 50, 20, 8, 0)) for x in (50, 150, 170)]
    table = {"class": "ship", "scene": ["a.tif", "a.tif", "last year.tif"], "geometry": shapes}
    geopandas.GeoDataFrame(table, crs=UTM["crs"]).to_file(tmp_path / "a.gpkg")
    (dataset,) = LabelSource(labels=tmp_path / "a.gpkg").load(rasters, [])
    assert [len(scene.quads) for scene in dataset.scenes] == [1, 1]
    assert list(dataset.skipped.places) == ["features whose `scene` field names another raster"]
