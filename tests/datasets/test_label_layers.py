"""Labels and areas in GIS layers, from files and from memory."""

import json
import zipfile

import geopandas
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from helpers import UTM, iou, planted, polygon, write_raster
from rasterio import Affine

import rsdet
from rsdet.datasets.holdout import hold_out, near_its_labels
from rsdet.datasets.labelled import UNREVIEWED
from rsdet.datasets.layers import Area, read_layer
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError
from rsdet.imagery.scene import Scene

SHAPES = [polygon(40 + 70 * at, 60 + 20 * at, 40, 12, 0.3 + at) for at in range(4)]
KINDS = ["ship", "ship", "barge", "barge"]


def table(shapes=SHAPES, **fields):
    on_map = [shapely.affinity.affine_transform(shape, UTM["transform"].to_shapely()) for shape in shapes]
    return geopandas.GeoDataFrame(fields, geometry=on_map, crs=UTM["crs"])


def load(rasters, labels, **options):
    return LabelSource(labels=labels, **options).load(rasters if isinstance(rasters, list) else [rasters], [])[0]


@pytest.fixture
def raster(tmp_path):
    return write_raster(tmp_path / "scene.tif", planted(200, 300, []), **UTM)


def test_tables_and_geometries_serve_as_labels_and_areas(raster, tmp_path):
    labels, west = table(label=KINDS).to_crs(4326).set_axis([7, 7, 3, 1]), table([shapely.box(0, 0, 150, 200)])
    for aoi in (west.to_crs(3857), west.geometry, west.geometry[0]):
        (scene,) = load(raster, labels, aoi=aoi).scenes
        assert scene.classes.tolist() == KINDS and scene.difficult.tolist() == [0, 0, 1, 1]
        assert (iou(shapely.polygons(scene.quads), SHAPES) > 0.999).all()
    assert load(raster, table().union_all()).classes == ["object"]
    assert rsdet.split(raster, tmp_path / "tiles", labels=labels, aoi=west)["objects_in_tiles"] == 2
    with pytest.raises(LabelError, match="DataFrame is no layer"):
        load(raster, labels.drop(columns="geometry"))


def test_a_layer_and_a_subset_are_named_as_qgis_names_them(raster, tmp_path):
    path = tmp_path / "project.gpkg"
    table(label=KINDS, size=range(4)).to_file(path, layer="boats")
    table(SHAPES[:1]).to_file(path, layer="quays")
    assert load(raster, f"{path}|layername=quays").classes == ["quays"]
    assert len(read_layer(f"{path}|layerid=1")) == 1
    subset = f"""{path}|layername=boats|subset="label" || 's' = 'barges' OR "size" = 0"""
    assert load(raster, subset).scenes[0].classes.tolist() == ["ship", "barge", "barge"]
    for wrong in ("size > 9", "weight >"):
        with pytest.raises(LabelError, match=r"project\.gpkg.*filter"):
            read_layer(f"{path}|layername=boats|subset={wrong}")


def placemarks(shapes, names):
    rings = (shapely.get_coordinates(shape) for shape in table(shapes).to_crs(4326).geometry)
    return "".join(
        f"<Placemark><name>{name}</name><Polygon><outerBoundaryIs><LinearRing><coordinates>"
        f"{' '.join(f'{x},{y},0' for x, y in ring)}</coordinates></LinearRing></outerBoundaryIs></Polygon></Placemark>"
        for name, ring in zip(names, rings, strict=True)
    )


def folder(name, content):
    return f"<Folder><name>{name}</name>{content}</Folder>"


SHIPS, BARGES = (placemarks(part, ["Untitled Polygon"] * 2) for part in (SHAPES[:2], SHAPES[2:]))
PIN = "<Placemark><Point><coordinates>3,45</coordinates></Point></Placemark>"
OVERLAY = (
    "<GroundOverlay><Icon><href>a.png</href></Icon><LatLonBox><north>45.2</north><south>45.1</south>"
    "<east>3.1</east><west>2.9</west></LatLonBox></GroundOverlay>"
)
SITES = "".join(
    folder(f"site {at}", folder(kind, placemarks([SHAPES[at]], ["Polygone sans titre"])))
    for at, kind in enumerate(KINDS)
)


@pytest.mark.parametrize("ending", ["kml", "kmz"])
@pytest.mark.parametrize(
    ("content", "classes"),
    [
        (folder("My Places", folder("ship", SHIPS) + folder("barge", BARGES)), KINDS),
        (SITES, KINDS),
        (folder("My Places", placemarks(SHAPES, KINDS)), KINDS),
        (folder("ship", SHIPS + BARGES), ["ship"] * 4),
        (folder("ship.kml", OVERLAY + SHIPS) + folder("barge.KMZ", BARGES), KINDS),
        (folder("mine", placemarks(SHAPES, KINDS)) + folder("notes", PIN), KINDS),
    ],
    ids=["folders", "repeated folders", "names", "one folder", "files and a picture", "names and a pin"],
)
def test_google_earths_folders_are_classes(raster, tmp_path, ending, content, classes):
    text = f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document><name>a.kmz</name>{content}</Document></kml>'
    (tmp_path / "a.kml").write_text(text)
    with zipfile.ZipFile(tmp_path / "a.kmz", "w") as archive:
        archive.writestr("doc.kml", text)
    (scene,) = load(raster, tmp_path / f"a.{ending}").scenes
    order = np.argsort(scene.quads[:, :, 0].mean(1))
    assert scene.classes[order].tolist() == classes and (iou(shapely.polygons(scene.quads[order]), SHAPES) > 0.99).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "".join(
                folder(site, placemarks(SHAPES[at::2], KINDS[at::2])) for at, site in enumerate(("north", "south"))
            ),
            "--class-field folder or --class-field name",
        ),
        (SHIPS + "<NetworkLink><Link><href>barges.kml</href></Link></NetworkLink>", "network links"),
    ],
    ids=["names across folders", "link"],
)
def test_a_kml_that_could_be_misread_is_refused(raster, tmp_path, content, message):
    (tmp_path / "a.kml").write_text(f"<kml><Document>{content}</Document></kml>")
    with pytest.raises(LabelError, match=message):
        load(raster, tmp_path / "a.kml")


def test_boxes_along_the_meridians_are_upright_on_a_turned_grid(tmp_path):
    turned = UTM["transform"] @ Affine.rotation(3)
    raster = write_raster(tmp_path / "a.tif", planted(200, 300, []), crs=UTM["crs"], transform=turned)
    assert load(raster, table().to_crs(4326).envelope).upright and not load(raster, table()).upright


def test_a_review_gives_labels_negatives_and_boxes_to_ignore(raster, tmp_path):
    fields = {"class": ["ship", "ship", "plane", "ship"], "score": [0.9, None, 0.8, 0.7], "at_edge": False}
    table(**fields, review=["Accepted", None, "rejected", ""]).to_file(tmp_path / "a.gpkg")
    dataset = load(raster, tmp_path / "a.gpkg")
    (scene,) = dataset.scenes
    assert scene.difficult.tolist() == [0, 0, UNREVIEWED] and dataset.classes == ["plane", "ship"]
    assert iou(shapely.Polygon(*scene.negatives), SHAPES[2]) > 0.999
    only_rejections = load(raster, table(**fields, review=[None, None, "rejected", None])).scenes[0]
    assert only_rejections.difficult.tolist() == [0, 0, 0] and len(only_rejections.negatives) == 1
    with pytest.raises(LabelError, match="'maybe'"):
        load(raster, table(**fields, review=["maybe", None, "rejected", None]))


def test_rejected_boxes_are_labelled_ground_and_unreviewed_ones_are_not(tmp_path):
    raster = write_raster(tmp_path / "a.tif", np.ones((1, 200, 3000), np.uint8), **UTM)
    shapes = [polygon(x, 100, 20, 8, 0.5) for x in (*range(50, 650, 50), 1500, 2800)]
    labels = table(shapes, label="car", score=0.5, review=["accepted"] * 12 + ["rejected", None])
    dataset = load(raster, labels)
    dataset.scenes[:] = map(near_its_labels, dataset.scenes)
    assert shapely.contains_xy(dataset.scenes[0].area, [300, 1500, 2800], 100).tolist() == [True, True, False]
    sides = [side.scenes[0] for side in hold_out(dataset, 0.2, 0)]
    assert sum(side.area.contains(shapely.Polygon(*side.negatives)) for side in sides) == 1


@pytest.mark.parametrize("ending", ["shp", "shx", "dbf"])
def test_a_shapefile_that_is_cut_short_is_refused(tmp_path, ending):
    table(label=KINDS).to_file(tmp_path / "a.shp")
    part = tmp_path / f"a.{ending}"
    part.write_bytes(part.read_bytes()[:-16])
    with pytest.raises(LabelError, match=rf"a\.{ending} is cut short"):
        Area(tmp_path / "a.shp")


@pytest.mark.parametrize("encoding", ["utf-8", "ISO-8859-1"])
def test_a_shapefile_that_states_no_encoding(raster, tmp_path, encoding):
    table(label=["bac à voile"] * 4).to_file(tmp_path / "a.shp", encoding=encoding)
    (tmp_path / "a.cpg").unlink()
    dbf = bytearray((tmp_path / "a.dbf").read_bytes())
    dbf[29] = 0x57  # the code page that many writers put there, whatever they write
    (tmp_path / "a.dbf").write_bytes(dbf)
    assert load(raster, tmp_path / "a.shp").classes == ["bac à voile"]


@pytest.mark.parametrize(
    ("right", "wrong"), [('"Feature"', '"Featur"'), ('"Polygon"', '"Polgon"'), ("[[[3.", "[[[Infinity, 45], [3.")]
)
def test_a_damaged_geojson_feature_is_refused(tmp_path, right, wrong):
    text = json.dumps(table(label=KINDS).to_crs(4326).to_geo_dict())
    (tmp_path / "a.geojson").write_text(text.replace(right, wrong, 1))
    with pytest.raises(LabelError, match=r"a\.geojson (has 1 of 4 features|feature 1)"):
        read_layer(tmp_path / "a.geojson")


def test_a_field_of_bytes_is_passed_over(raster, tmp_path):
    pyogrio.write_dataframe(table(photo=[b"\xff\xd8"] * 4), tmp_path / "boats.gpkg", use_arrow=True)
    assert load(raster, tmp_path / "boats.gpkg").classes == ["boats"]


def test_an_area_of_many_polygons_equals_their_union(raster):
    rng = np.random.default_rng(0)
    shapes = [polygon(*row) for row in rng.uniform((-200, -200, 5, 5, 0), (500, 400, 40, 40, 3), (400, 5))]
    with Scene(str(raster)) as scene:
        area = Area(table(shapes).to_crs(4326)).on(scene)
    assert iou(area, shapely.union_all(shapes) & shapely.box(0, 0, 300, 200)) > 0.9999


@pytest.mark.parametrize("overlap", [0, 60])
def test_a_label_across_two_sheets_is_one_object_and_a_sheet_without_labels_is_left_out(tmp_path, overlap):
    boxes = [(200, 80, 70, 20, 0.4), (60, 120, 40, 12, 1), (300, 60, 40, 12, 2)]
    texture = np.random.default_rng(0).integers(0, 15, (200, 700), np.uint8)
    whole, sheets = planted(200, 700, boxes) + texture, tmp_path / "sheets"
    sheets.mkdir()
    for at in range(3):
        grid = UTM["transform"] @ Affine.translation(200 * at, 0)
        values = whole[:, :, 200 * at : 200 * at + 200 + overlap]
        write_raster(sheets / f"{at}.tif", values, crs=UTM["crs"], transform=grid)
    shapes = [polygon(*box) for box in boxes]
    labels = table(shapes, label="ship", score=[0.9] * 3, scene=["1.tif", "0.tif", "1.tif"])
    dataset = load(sheets, labels)
    (scene,) = dataset.scenes
    assert (iou(shapely.polygons(scene.quads), shapes) > 0.999).all() and scene.area.bounds[2] == 400 + overlap
    assert dataset.skipped.places == {"rasters outside the labelled area": ["2.tif"]}
    assert {str(sheet) for sheet in sheets.iterdir()} <= set(map(str, dataset.files))
    labels.to_file(tmp_path / "found.gpkg")
    assert rsdet.eval(sheets, labels=labels, detections=tmp_path / "found.gpkg")["map"] == pytest.approx(1)
    assert rsdet.split(sheets, tmp_path / "tiles", labels=labels)["objects_in_tiles"] == 3
    with rasterio.open(*(tmp_path / "tiles/images").iterdir()) as tile:
        assert np.array_equal(tile.read()[:, :200, :400], whole[:, :, :400])
    assert rsdet.split(sheets, tmp_path / "bare")["scenes"] == 1
