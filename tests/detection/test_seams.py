"""With an ideal detector, one object gives one box wherever the tiles fall."""

import numpy as np
import pytest
import shapely
import torch
from helpers import BlobDetector, detections, iou, planted, polygon, write_raster

import rsdet
from rsdet.detection.seams import merge_tiles
from rsdet.imagery.tiles import even_spans

SIDE = 4096


@pytest.fixture(scope="module")
def graph_paper(tmp_path_factory):
    """A raster whose every pixel states its own position."""
    y, x = np.mgrid[:SIDE, :SIDE].astype(np.uint16)
    values = np.array([x % 256, y % 256, x // 256 * 16 + y // 256], np.uint8)
    return write_raster(tmp_path_factory.mktemp("seams") / "paper.tif", values, tiled=True)


class IdealDetector:
    """Sees exactly the part of each object that is in the tile, and boxes it."""

    gsd_range_m = None
    fingerprint = "ideal"

    def __init__(self, boxes, labels, keeps_angle=True):
        self.boxes, self.labels, self.keeps_angle = np.array(boxes), np.array(labels), keeps_angle
        self.classes = tuple(map(str, range(max(labels) + 1)))
        turn = np.exp(1j * self.boxes[:, 4:])
        points = (self.boxes[:, 2:3] * [-1, 1, 1, -1] + 1j * self.boxes[:, 3:4] * [-1, -1, 1, 1]) / 2 * turn
        self.shapes = shapely.polygons(np.stack([points.real, points.imag], -1) + self.boxes[:, None, :2])
        self.tree = shapely.STRtree(self.shapes)
        self.rng = np.random.default_rng(0)

    def __call__(self, pixels, min_score):
        low_x, low_y, high = pixels[0, 0].tolist()
        x, y = low_x + high // 16 * 256, low_y + high % 16 * 256
        frame = shapely.box(x, y, x + pixels.shape[1], y + pixels.shape[0])
        seen = self.tree.query(frame, "intersects")
        boxes = self.boxes[seen]
        for row in np.flatnonzero(~shapely.contains(frame, self.shapes[seen])):
            part, angle = self.shapes[seen[row]].intersection(frame), boxes[row, 4]
            if not self.keeps_angle and part.area:
                angle = np.angle(np.diff(shapely.get_coordinates(part.oriented_envelope)[:2] @ [1, 1j]))[0]
            points = shapely.get_coordinates(part) @ [1, 1j] * np.exp(-1j * angle)
            low, high = (complex(bound(points.real), bound(points.imag)) for bound in (min, max))
            centre = (low + high) / 2 * np.exp(1j * angle)
            boxes[row] = centre.real, centre.imag, (high - low).real, (high - low).imag, angle
        scores = self.rng.uniform(0.5, 1, len(seen))  # a piece may well outscore the whole
        return detections(np.column_stack([boxes - (x, y, 0, 0, 0), scores, self.labels[seen]]))


def assert_each_found_once(raster, detector, least_iou=0.9, **options):
    layer = rsdet.detect(raster, model=detector, min_score=0.2, **options)
    found = shapely.transform(layer.geometry.to_numpy(), lambda points: points * (1, -1))
    assert len(found) == len(detector.shapes)
    mine, theirs = detector.tree.query(found, "intersects")
    same_class = layer["class"].to_numpy(int)[mine] == detector.labels[theirs]
    mine, theirs = mine[same_class], theirs[same_class]
    assert len(set(theirs[iou(found[mine], detector.shapes[theirs]) >= least_iou])) == len(found)


@pytest.mark.parametrize("keeps_angle", [True, False])
@pytest.mark.parametrize(("seed", "tile", "overlap"), [(0, 1024, 200), (1, 1024, 200), (2, 512, 100), (3, 800, 500)])
def test_objects_of_any_length_and_angle_across_seams_and_corners(graph_paper, seed, tile, overlap, keeps_angle):
    rng, boxes = np.random.default_rng(seed), []
    edges = [edge for start, size in even_spans(SIDE, tile, overlap) for edge in (start, start + size)]
    while len(boxes) < 500:
        length = np.exp(rng.uniform(np.log(10), np.log(2500)))
        width = min(length / rng.uniform(1, 20) + 2, length, 4000 if keeps_angle else overlap)
        centre = rng.choice(edges, 2) + rng.uniform(-0.6, 0.6, 2) * length
        centre = np.where(rng.random(2) < 0.25, rng.uniform(0, SIDE, 2), centre)
        box = (
            *centre,
            length,
            width,
            rng.choice([rng.uniform(-2, 2), rng.normal(0, 0.01), 0, np.pi / 2], p=[0.7, 0.1, 0.1, 0.1]),
        )
        if shapely.box(0, 0, SIDE, SIDE).contains(polygon(*box)):
            boxes.append(box)
    # Each has a class of its own, so that one run tries them all without their meeting.
    assert_each_found_once(graph_paper, IdealDetector(boxes, range(500), keeps_angle), tile=tile, overlap=overlap)


@pytest.mark.parametrize("length", [10, 60, 195, 260])
def test_sliding_over_a_seam_pixel_by_pixel(graph_paper, length):
    boxes = [(x, 1000, length, 8, 0.2) for x in range(600, 1250)]
    assert_each_found_once(graph_paper, IdealDetector(boxes, range(len(boxes))))


@pytest.mark.parametrize("length", [80, 600, 1500])
def test_touching_diagonal_neighbours_stay_apart(graph_paper, length):
    boxes = [(1580 + 15 * step, 1870 - 15 * step, length, 15 * np.sqrt(2), np.pi / 4) for step in range(20)]
    assert_each_found_once(graph_paper, IdealDetector(boxes, [0] * 20))


def test_200_000_objects_give_200_000_features(graph_paper):
    y, x = np.mgrid[:400, :500].reshape(2, -1)
    angles = np.random.default_rng(0).uniform(-1.5, 1.5, x.size)
    boxes = np.column_stack([10 + 8.1 * x, 10 + 10.1 * y, np.full(x.size, 7), np.full(x.size, 3), angles])
    assert len(rsdet.detect(graph_paper, model=IdealDetector(boxes, [0] * x.size))) == 200_000


def test_a_bridge_found_from_its_pixels_comes_out_whole(tmp_path):
    bridge = (1300, 500, 2500, 30, 0.3)
    layer = rsdet.detect(write_raster(tmp_path / "bridge.tif", planted(1100, 2600, [bridge])), model=BlobDetector())
    assert len(layer) == 1
    assert iou(shapely.affinity.scale(layer.geometry[0], 1, -1, origin=(0, 0)), polygon(*bridge)) > 0.9


def test_a_cut_object_mistaken_for_another_class_gives_way_to_the_whole_view():
    frames = torch.tensor([[0.0, 0, 1024, 500], [824, 0, 1848, 500]], dtype=torch.float64)
    found = detections([[1011, 200, 24, 12, 0, 0.95, 0], [1030, 200, 62, 12, 0, 0.6, 1]])
    merged = merge_tiles(found, torch.tensor([0, 1]), frames, 200, (1848, 500))
    assert merged.rows().tolist() == found.rows()[1:].tolist()


@pytest.mark.parametrize("length", [1, 100, 1024, 1025, 1848, 1849, 5000, 20_000])
def test_tiles_cover_everything_with_the_overlap(length):
    spans = even_spans(length, 1024, 200)
    ends = [start + size for start, size in spans]
    assert spans[0][0] == 0 and ends[-1] == length and max(size for _, size in spans) <= 1024
    assert all(end - start >= 200 for end, (start, _) in zip(ends, spans[1:], strict=False))
