import json
import zipfile
from html.parser import HTMLParser
from xml.etree import ElementTree

import geopandas
import numpy as np
import pyogrio
import pytest
import shapely
from helpers import EXAMPLES, UTM, BlobDetector, assert_one_sentence, iou, planted, quad, write_dota, write_raster

import rsdet
from rsdet.checkpoints.scene_record import SceneRecord
from rsdet.datasets import leakage as identity
from rsdet.datasets.labelled import LabelledScene
from rsdet.evaluation.matching import GroundTruth
from rsdet.evaluation.metrics import Scores
from rsdet.evaluation.results import Results


def write_task1(folder, rows):
    """`rows` are (class, scene, score, corners)."""
    folder.mkdir(exist_ok=True)
    for name, scene, score, corners in rows:
        with (folder / f"Task1_{name}.txt").open("a", encoding="utf-8") as file:
            print(scene, score, *np.ravel(corners), file=file)
    return folder


@pytest.mark.parametrize("metric", ["voc07", "voc12"])
def test_ap_equals_the_dota_devkit(shared, metric):
    folder = shared / "data/dota-val"
    expected, summary = (
        json.loads((folder / "expected.json").read_text()),
        rsdet.eval(folder, detections=folder / "detections", metric=metric),
    )
    assert {name: row["ap"] for name, row in summary["classes"].items()} == pytest.approx(expected[metric], abs=1e-4)
    assert summary["map"] == pytest.approx(expected["mean"][metric], abs=1e-4)


def plain_ap(truth, found, threshold):
    """VOC07 and VOC12, one detection at a time."""
    taken, hits = set(), []
    for scene, _, shape in sorted(found, key=lambda row: -row[1]):
        overlap, index = max(
            (iou(shape, other) * (scene == home), index) for index, (home, other, _) in enumerate(truth)
        )
        if overlap <= threshold or not truth[index][2]:
            hits.append(overlap > threshold and index not in taken)
            taken |= {index} if hits[-1] else set()
    recall = np.cumsum(hits) / sum(not difficult for *_, difficult in truth)
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    voc12 = sum(step * precision[index:].max() for index, step in enumerate(np.diff(recall, prepend=0)))
    return np.mean([precision[recall >= point * 0.1].max(initial=0) for point in range(11)]), voc12


@pytest.mark.parametrize("seed", range(3))
def test_ap_equals_the_plain_loop_with_difficult_objects_and_duplicates(tmp_path, seed):
    rng, truth, found = np.random.default_rng(seed), [], []
    for index in range(50):
        corners = quad(*rng.uniform((0, 0, 20, 10, 0), (150, 150, 60, 25, 3))) + rng.normal(0, 1, (4, 2))
        truth.append((scene := f"s.{index % 3}__x", shapely.Polygon(corners), index % 7 == 0))
        with (tmp_path / f"{scene}.txt").open("a") as file:
            print(*corners.ravel(), "ship", int(truth[-1][2]), file=file)
        found += [(scene, rng.random(), shapely.Polygon(corners + rng.normal(0, 3, 2))) for _ in range(rng.integers(4))]
    rows = [("ship", scene, score, shape.exterior.coords[:4]) for scene, score, shape in found]
    ours = rsdet.eval(tmp_path, detections=write_task1(tmp_path / "found", rows))["classes"]["ship"]
    assert (ours["ap50_voc07"], ours["ap50_voc12"]) == pytest.approx(plain_ap(truth, found, 0.5), abs=1e-9)
    assert ours["ap75"] == pytest.approx(plain_ap(truth, found, 0.75)[0], abs=1e-9)
    assert ours["ap50_95"] == pytest.approx(np.mean([plain_ap(truth, found, step / 20)[0] for step in range(10, 20)]))


SQUARE, BAR, OTHER, NOTHING = (60, 60, 40, 30, 0), (200, 60, 120, 12, 0.3), (80, 200, 50, 20, 0), (300, 220, 40, 30, 0)


@pytest.fixture
def case(tmp_path):
    """One hit, one miss, one false alarm, and one object taken for the wrong class."""
    data = write_dota(tmp_path / "val", {"a": [(SQUARE, "Storage_Tank"), (BAR, "Storage_Tank"), (OTHER, "ship")]})
    rows = [
        ("storage tank", "a.png", score, quad(*box)) for score, box in ((0.9, NOTHING), (0.85, OTHER), (0.8, SQUARE))
    ]
    return data, write_task1(tmp_path / "found", rows)


def test_figures_by_class_shape_and_size(cli, case, tmp_path):
    code, out, _ = cli("eval", case[0], "--detections", case[1], "--metric", "VOC12", "--json", tmp_path / "a.json")
    summary = json.loads((tmp_path / "a.json").read_text())
    tank = summary["classes"]["storage-tank"]
    assert code == 0 and "Protocol: dota, val split; whole scenes: 1;" in out and "AP50 VOC07" in out
    assert [tank[key] for key in ("ap", "objects", "precision", "recall", "best_score")] == pytest.approx(
        [1 / 6, 2, 1 / 3, 0.5, 0.8]
    )
    assert summary["map"] == pytest.approx(1 / 12) and summary["classes"]["ship"]["ap"] == 0
    assert [row["map"] for row in summary["by_aspect_ratio"].values()] == [0.5, 0, None, None, 0]
    assert [row["objects"] for row in summary["by_size_px"].values()] == [0, 1, 2, 0]


def test_protocols_differ_on_an_iou_of_one_half_and_on_difficult_objects(tmp_path):
    (tmp_path / "a.txt").write_text("0 0 40 0 40 10 0 10 ship 0\n0 50 40 50 40 60 0 60 ship 1\n")
    box = "<object><name>ship</name><difficult>{}</difficult><xmin>0</xmin><xmax>40</xmax>{}</object>"
    objects = [box.format(y // 50, f"<ymin>{y}</ymin><ymax>{y + 10}</ymax>") for y in (0, 50)]
    (tmp_path / "a.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    found = write_task1(tmp_path / "found", [("ship", "a", 0.9, [0, 0, 20, 0, 20, 10, 0, 10])])
    devkit, mmrotate = (
        rsdet.eval(tmp_path, dataset=name, detections=found)["classes"]["ship"] for name in ("dota", "dior-r")
    )
    assert (devkit["objects"], devkit["recall"], mmrotate["objects"], mmrotate["recall"]) == (1, 0, 2, 0.5)


def test_unlabelled_classes_are_listed_and_not_scored(case):
    (case[0] / "classes.txt").write_text("storage tank")
    summary = rsdet.eval(case[0], detections=case[1])
    assert list(summary["classes"]) == ["storage tank"] and list(summary["not_scored"].values()) == [["ship"]]


def test_classes_that_the_model_does_not_know_are_listed(tmp_path):
    data = write_dota(tmp_path / "val", {"a": [(SQUARE, "yurt"), (BAR, "ship")]})
    summary = rsdet.eval(data)
    assert list(summary["classes"]) == ["ship"] and summary["not_scored"]["the model does not know them"] == ["yurt"]


def test_the_errors_layer_and_the_confusion_matrix(case, tmp_path):
    rsdet.eval(case[0], detections=case[1], errors=tmp_path / "e.gpkg", report=tmp_path / "r.html")
    layer = pyogrio.read_dataframe(tmp_path / "e.gpkg")
    places = {
        (row.outcome, round(row.geometry.centroid.x), -round(row.geometry.centroid.y)) for row in layer.itertuples()
    }
    assert places == {
        ("hit", 60, 60),
        ("miss", 200, 60),
        ("miss", 80, 200),
        ("false alarm", 80, 200),
        ("false alarm", 300, 220),
    }
    page = (tmp_path / "r.html").read_text()
    table = ElementTree.fromstring(page[page.index('<table class="matrix">') :].partition("</table>")[0] + "</table>")
    matrix = {row[0].text: [int(cell.text or 0) for cell in row[1:]] for row in table.findall("tr")}
    assert matrix == {"ship": [0, 1, 0], "storage-tank": [0, 1, 1], "background": [0, 1, 0]}
    assert page.count("data:image/jpeg") == 4 and "http:" not in page and "https:" not in page


def test_class_names_stay_text_in_the_report_and_in_file_names(cli, tmp_path):
    names = ["<script>alert(1)</script>", "../x", 'x"><img/src=x>', "[red]"]
    boxes = dict(zip(names, (SQUARE, BAR, OTHER, NOTHING), strict=True))
    data = write_dota(tmp_path / "val", {"a": [(box, name) for name, box in boxes.items()]})
    shapes = shapely.polygons([quad(*box) * (1, -1) for box in boxes.values()])
    with pytest.warns(UserWarning, match="crs"):
        geopandas.GeoDataFrame({"class": names, "score": 0.9}, geometry=shapes).to_file(tmp_path / "found.gpkg")
    outputs = ("--report", tmp_path / "r.html", "--submission", tmp_path / "s.zip")
    code, out, _ = cli("eval", data, "--detections", tmp_path / "found.gpkg", *outputs)
    assert code == 0 and all(name in out for name in names)

    parser, elements, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: elements.add(tag), text.append
    parser.feed((tmp_path / "r.html").read_text())
    assert not {"script", "img"} & elements and set(names) <= set(text)
    assert not any(set(name) & set('/\\<>"') for name in zipfile.ZipFile(tmp_path / "s.zip").namelist())
    again = rsdet.eval(data, detections=tmp_path / "s.zip")
    assert again["map"] == 1 and set(again["classes"]) == set(names)


@pytest.mark.parametrize("ending", ["geojson", "shp", "parquet"])
@pytest.mark.parametrize("placing", [{}, UTM], ids=["pixels", "map"])
def test_a_layer_from_detect_is_scored(tmp_path, ending, placing):
    data = write_dota(tmp_path / "val", {"a": [(SQUARE, "target"), (BAR, "target")]}, images=False)
    scene = write_raster(data / "images/a.tif", planted(300, 400, [SQUARE, BAR]), **placing)
    rsdet.detect(scene, out := tmp_path / f"found.{ending}", model=BlobDetector())
    if not placing:
        scene.unlink()
    assert rsdet.eval(data, detections=out)["map75"] == 1


def test_only_the_labelled_area_counts(tmp_path):
    labels = geopandas.read_file(EXAMPLES / "harbour.geojson").to_crs(32631)
    labels.assign(score=0.9, scene="harbour.tif").to_file(tmp_path / "found.gpkg")
    west = shapely.box(500_000, 5_949_840, 500_040, 5_950_000)
    geopandas.GeoSeries([west], crs=32631).to_file(tmp_path / "aoi.gpkg")
    labels[labels.intersects(west)].to_file(tmp_path / "labels.gpkg")
    paths = {name: tmp_path / f"{name}.gpkg" for name in ("labels", "aoi")}
    ships = rsdet.eval(EXAMPLES / "harbour.tif", detections=tmp_path / "found.gpkg", **paths)["classes"]["ship"]
    assert (ships["objects"], ships["precision"], ships["recall"]) == (labels.centroid.within(west).sum(), 1, 1)


def test_dota_submission_from_unlabelled_images(tmp_path):
    (tmp_path / "dota/test/images").mkdir(parents=True)
    (tmp_path / "dota/test/images/P0006.tif").write_bytes((EXAMPLES / "harbour.tif").read_bytes())
    assert rsdet.eval(tmp_path / "dota", submission=tmp_path / "s.zip") == {}
    archive = zipfile.ZipFile(tmp_path / "s.zip")
    lines = [line.split() for line in archive.read("Task1_ship.txt").decode().splitlines()]
    assert len(archive.namelist()) == 15 and archive.read("Task1_helicopter.txt") == b""
    assert lines and all(len(line) == 10 and line[0] == "P0006" for line in lines)


def test_fair1m_submission_has_a_file_for_every_image(tmp_path):
    (tmp_path / "test/images").mkdir(parents=True)
    for name in ("7", "8"):
        write_raster(tmp_path / f"test/images/{name}.tif", planted(60, 80, []))
    found = write_task1(tmp_path / "found", [("Small_Car", "7", 0.9, [0, 0, 20, 0, 20, 10, 0, 10])])
    rsdet.eval(tmp_path / "test", dataset="fair1m", detections=found, submission=tmp_path / "s.zip")
    archive = zipfile.ZipFile(tmp_path / "s.zip")
    full, empty = (ElementTree.fromstring(archive.read(f"test/{name}.xml")) for name in ("7", "8"))
    assert full.findtext("objects/object/possibleresult/name") == "Small Car" and full.findtext("size/width") == "80"
    assert len(full.findall(".//point")) == 5 and len(empty.find("objects")) == 0


def test_a_dataset_is_found_by_name_or_the_error_says_where_to_put_it(cli, case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RSDET_DATA", str(tmp_path / "store"))
    assert_one_sentence(cli("eval", "--dataset", "dota", "--detections", case[1]), "data/dota", "$RSDET_DATA")
    (tmp_path / "store/dota").mkdir(parents=True)
    case[0].rename(tmp_path / "store/dota/val")
    assert cli("eval", "--dataset", "dota", "--detections", case[1])[0] == 0


@pytest.mark.parametrize(
    "line", ["a 0.9 1 2 3", "a 0.9 1 2 3 4 5 6 7 nan", "a 0.9 1 2 3 4 5 6 7 8 9", "a high 1 2 3 4 5 6 7 8"]
)
def test_a_wrong_result_line_is_named(cli, case, line):
    (case[1] / "Task1_ship.txt").write_text(f"a 0.9 1 2 3 4 5 6 7 8\n{line}\n")
    assert_one_sentence(cli("eval", case[0], "--detections", case[1]), "Task1_ship.txt:2")


def test_training_scenes_are_known_by_name_and_picture(tmp_path):
    def scene(name, seed, side=64):
        coarse = np.random.default_rng(seed).integers(0, 255, (3, 16, 16), np.uint8)
        image = write_raster(
            tmp_path / f"{name}-{seed}-{side}.jpg", coarse.repeat(side // 16, 1).repeat(side // 16, 2), "JPEG"
        )
        return LabelledScene.of(name, image, [])

    known = identity.TrainingScenes(
        [identity.record(scene("7", 0), "train"), SceneRecord("P1__1024__0___0", "train", None)]
    )

    def includes(scene, split):
        return known.unseen_parts([scene], split)[0] is None

    assert includes(scene("7", 0, side=128), "val") and not includes(scene("7", 1), "val")
    assert includes(scene("P1", 2), "val") and not includes(scene("P2", 4), "val")
    assert not includes(scene("7__1024__0___0", 3), "val")


@pytest.mark.parametrize("format", ["png", "tif"])
def test_a_layer_of_results_on_tiles_is_merged_into_its_scene(tmp_path, format):
    data = write_dota(tmp_path / "val", {"a": [(SQUARE, "target"), ((200, 150, 30, 10, 1), "target")]}, images=False)
    write_raster(data / "images/a.tif", planted(300, 400, [SQUARE, (200, 150, 30, 10, 1)]), **UTM)
    rsdet.split(data, tmp_path / "tiles", tile=256, overlap=100, format=format)
    rsdet.detect(tmp_path / "tiles", tmp_path / "found.gpkg", model=BlobDetector())
    target = rsdet.eval(data, detections=tmp_path / "found.gpkg")["classes"]["target"]
    assert (target["ap75"], target["detections"]) == (1, 2)


def test_two_dates_of_one_name_are_not_pooled(tmp_path):
    for year in ("2023", "2024"):
        write_dota(tmp_path / "dates" / year, {"a": [(SQUARE, "target")]})
    rsdet.detect(tmp_path / "dates", tmp_path / "found.gpkg", model=BlobDetector())
    summary = rsdet.eval(tmp_path / "dates/2024", detections=tmp_path / "found.gpkg")
    assert summary["classes"]["target"]["detections"] == 1
    assert summary["skipped"] == {"scenes with detections and no labels": ["2023/images/a.png (1)"]}


def test_min_score_applies_to_saved_results(case):
    assert rsdet.eval(case[0], detections=case[1], min_score=0.87)["classes"]["storage-tank"]["detections"] == 1


def test_a_submission_from_tiles_names_their_scenes_and_holds_each_object_once(tmp_path):
    boxes = [SQUARE, (200, 150, 30, 10, 1), NOTHING]
    data = write_dota(tmp_path / "val", {"a": [(box, "target") for box in boxes]})
    rsdet.split(data, tmp_path / "tiles", tile=256, overlap=112)
    rsdet.eval(tmp_path / "tiles", model=BlobDetector(), submission=tmp_path / "s.zip")
    lines = zipfile.ZipFile(tmp_path / "s.zip").read("Task1_target.txt").decode().splitlines()
    assert [line.split()[0] for line in lines] == ["a"] * 3
    assert rsdet.eval(data, detections=tmp_path / "s.zip")["classes"]["target"]["ap75"] == pytest.approx(1)


def test_a_submission_keeps_to_classes_and_survives_a_refusal(cli, case, tmp_path):
    write_task1(case[1], [("ship", "a", 0.7, quad(*OTHER))])
    command = ("eval", case[0], "--detections", case[1], "--submission", tmp_path / "s.zip", "--classes")
    assert cli(*command, "ship")[0] == 0
    written, archive = (tmp_path / "s.zip").read_bytes(), zipfile.ZipFile(tmp_path / "s.zip")
    assert [name for name in archive.namelist() if archive.read(name)] == ["Task1_ship.txt"]
    assert_one_sentence(cli(*command, "ship,whale"), "whale")
    assert (tmp_path / "s.zip").read_bytes() == written


def test_the_default_threshold_lies_between_false_alarms_and_the_commoner_objects():
    """Forty cars score 0.62, and false ones 0.38. One court scores 0.99, and a false one 0.8."""
    quads = np.array([quad(50 * at, 50, 20, 10, 0) for at in range(82)])
    label, score = np.repeat([0, 1, 0, 1], [40, 1, 40, 1]), np.repeat([0.62, 0.99, 0.38, 0.8], [40, 1, 40, 1])
    truth = GroundTruth(np.zeros(41, int), label[:41], quads[:41], np.zeros(41, bool))
    found = Results(["car", "court"], np.zeros(82, int), label, score, quads)
    assert Scores(found, truth, metric="voc07", strictly_above=True).shared_threshold() == 0.5
