"""Renders harbour.tif, its labels in harbour.geojson, and a second date, harbour-later.tif. Nothing in them is real.

Objects have their true sizes. The scene is for trying rsdet out: it is in no training data, and
says nothing about accuracy on real imagery.
"""

from contextlib import contextmanager
from pathlib import Path

import cv2
import geopandas
import numpy as np
import rasterio
import shapely

SIDE_M, GSD_M, SUPERSAMPLING = 160, 0.2, 4
WEST, NORTH, CRS = 500_000, 5_950_000, "EPSG:32631"  # open sea, so that no real place is mistaken for it
PIXELS_PER_M = SUPERSAMPLING / GSD_M
SHADOW = np.array([0.55, 0.4])  # metres on the ground for each metre of height
PAINTS = [
    (235, 235, 232),
    (190, 194, 198),
    (40, 42, 48),
    (150, 35, 32),
    (40, 70, 130),
    (120, 124, 128),
    (225, 225, 220),
]

rng = np.random.default_rng(7)
size = round(SIDE_M * PIXELS_PER_M)
canvas = np.zeros((size, size, 3), np.uint8)
labels = []


def texture(colour, grains):
    """A colour with noise of the given strengths at the given sizes in metres."""
    shade = np.zeros((size, size), np.float32)
    for grain_m, strength in grains.items():
        cells = round(SIDE_M / grain_m)
        shade += cv2.resize(
            rng.normal(0, strength, (cells, cells)).astype("f"), (size, size), interpolation=cv2.INTER_CUBIC
        )
    return (shade[..., None] + np.float32(colour)).clip(0, 255).astype(np.uint8)


def rectangle(length, width, ahead=0.0):
    return np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (length / 2, width / 2) + (ahead, 0)


def circle(radius):
    turn = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return radius * np.column_stack([np.cos(turn), np.sin(turn)])


def place(outline, centre, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return outline @ np.array([[cos, sin], [-sin, cos]]) + centre


def paint(outline, colour, line_m=None):
    points = [(outline * PIXELS_PER_M).round().astype(np.int32)]
    if line_m:
        cv2.polylines(canvas, points, True, colour, round(line_m * PIXELS_PER_M))
    else:
        cv2.fillPoly(canvas, points, colour)


def cast_shadow(outline, height_m):
    hull = cv2.convexHull((np.vstack([outline, outline + SHADOW * height_m]) * PIXELS_PER_M).astype(np.int32))
    x, y, width, height = cv2.boundingRect(hull)
    ground = canvas[y : y + height, x : x + width]
    ground[cv2.fillPoly(np.zeros(ground.shape[:2], np.uint8), [hull - (x, y)], 1) > 0] //= 2


def car(centre, degrees):
    length, colour = rng.uniform(4.2, 4.8), PAINTS[rng.integers(len(PAINTS))]
    body = np.array(shapely.Polygon(rectangle(length - 0.9, 0.9)).buffer(0.45).exterior.coords)
    cast_shadow(place(body, centre, degrees), 0.9)
    paint(place(body, centre, degrees), colour)
    paint(place(rectangle(2.7, 1.5, -0.3), centre, degrees), (28, 34, 42))
    paint(place(rectangle(1.5, 1.35, -0.45), centre, degrees), colour)
    labels.append(("small-vehicle", place(rectangle(length, 1.8), centre, degrees)))


def boat(centre, degrees, length):
    beam, along = length * 0.32, np.linspace(-0.5, 0.5, 24)
    half = beam / 2 * (1 - np.clip((along + 0.1) / 0.6, 0, 1) ** 2.2) * (1 - 0.15 * np.clip(-0.1 - along, 0, 1) / 0.4)
    hull = np.vstack([np.column_stack([along * length, half]), np.column_stack([along * length, -half])[::-1]])
    cast_shadow(place(hull, centre, degrees), 1.0)
    for outline, colour in (
        (hull, (238, 238, 234)),
        (hull * (0.9, 0.78), (214, 212, 204)),
        (rectangle(length * 0.22, beam * 0.62, -length * 0.33), [(165, 135, 100), (150, 152, 156)][rng.integers(2)]),
        (hull * (0.42, 0.62) + (length * 0.04, 0), (50, 60, 72)),
        (rectangle(length * 0.28, beam * 0.58, -length * 0.06), [(246, 246, 244), (45, 70, 125)][rng.integers(4) // 3]),
        (rectangle(0.5, 0.5, length * 0.32), (110, 118, 126)),
    ):
        paint(place(outline, centre, degrees), colour)
    labels.append(("ship", place(rectangle(length, beam), centre, degrees)))


def tank(centre, radius):
    cast_shadow(circle(radius) + centre, 5)
    paint(circle(radius) + centre, (200, 200, 196))
    roof = circle(radius - 0.3)
    for start, end in zip(roof, np.roll(roof, -1, 0), strict=True):  # a shallow cone, lit from one side
        paint(np.array([(0, 0), start, end]) + centre, (int(226 - 22 * start @ SHADOW / radius),) * 3)
    paint(circle(0.5) + centre, (150, 150, 150))
    labels.append(("storage-tank", rectangle(2 * radius, 2 * radius) + centre))


def tennis_court(centre, degrees):
    paint(place(rectangle(34, 17), centre, degrees), (84, 122, 92))
    paint(place(rectangle(23.77, 10.97), centre, degrees), (66, 98, 142))
    for length, width in ((23.77, 10.97), (23.77, 8.23), (12.8, 8.23), (12.8, 0)):
        paint(place(rectangle(length, width), centre, degrees), (235, 235, 235), line_m=0.12)
    paint(place(rectangle(0, 12.8), centre, degrees), (45, 50, 55), line_m=0.15)
    labels.append(("tennis-court", place(rectangle(23.77, 10.97), centre, degrees)))


def cover(left, top, right, bottom, surface):
    part = np.s_[
        round(top * PIXELS_PER_M) : round(bottom * PIXELS_PER_M),
        round(left * PIXELS_PER_M) : round(right * PIXELS_PER_M),
    ]
    canvas[part] = surface[part]


@contextmanager
def visitor(later):
    """On the later date, every tenth boat or car is gone. It is still drawn and then undone, as drawing uses `rng`."""
    untouched = canvas.copy() if later and len(labels) % 10 == 3 else None
    yield
    if untouched is not None:
        canvas[:] = untouched


def render(later):
    global rng
    rng, empty_berths = np.random.default_rng(7), []
    labels.clear()
    cover(0, 0, 160, 160, texture((92, 112, 72), {12: 6, 2: 5, 0.4: 5}))
    cover(0, 0, 72, 160, texture((34, 62, 72), {25: 3, 0.8: 1.5}))
    concrete = texture((168, 162, 150), {10: 5, 1: 3})
    cover(72, 0, 77, 160, concrete)
    cover(92, 4, 156, 48, concrete)
    asphalt = texture((104, 104, 106), {8: 4, 0.5: 2})
    cover(77, 0, 86, 160, asphalt)
    cover(86, 56, 154, 104, asphalt)
    for root in (38, 84, 130):
        paint(place(rectangle(62, 2, -30), (72, root), 15), (160, 148, 130))
        for berth in range(11):
            for side in (-1, 1):
                length = rng.uniform(7.5, 11.5)
                centre = place(np.array([-8 - 4.9 * berth, side * (1.6 + length / 2)]), (72, root), 15)
                if rng.random() < 0.8:
                    with visitor(later):
                        boat(centre, 15 + side * 90 + rng.normal(0, 2), length)
                else:
                    empty_berths.append((centre, 15 + side * 90, length))
    for row in (61, 74, 79.5, 92.5, 98):
        for bay in range(22):
            paint(rectangle(0, 5) + np.array([92.6 + 2.7 * bay, row]), (200, 200, 198), line_m=0.1)
            if rng.random() < 0.6:
                with visitor(later):
                    car((94 + 2.7 * bay, row + rng.normal(0, 0.15)), rng.choice([90, 270]) + rng.normal(0, 2))
    for centre, degrees in (((79.5, 30), 90), ((83.5, 70), 270), ((79.5, 125), 90)):
        car(centre, degrees)
    for x in (104, 123, 142):
        for y in (15, 35):
            tank((x, y), 6.5)
    for court in (-1, 0, 1):
        tennis_court(place(np.array([0, 17 * court]), (123, 132), 100), 100)
    for berth in empty_berths[::4] if later else ():
        boat(*berth)


def save_raster(path, gsd_m=GSD_M, exposure=1.0, shift_m=(0, 0)):
    side = round(SIDE_M / gsd_m)
    pixels = cv2.resize(cv2.GaussianBlur(canvas, (0, 0), 1.8), (side, side), interpolation=cv2.INTER_AREA)
    pixels = (pixels * exposure + rng.normal(0, 1.5, pixels.shape)).clip(0, 255).astype(np.uint8)
    transform = rasterio.Affine(gsd_m, 0, WEST + shift_m[0], 0, -gsd_m, NORTH + shift_m[1])
    options = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 92, "tiled": True}
    with rasterio.open(path, "w", "GTiff", side, side, 3, CRS, transform, "uint8", **options) as out:
        out.write(pixels.transpose(2, 0, 1))


def save_labels(path):
    names, outlines = zip(*labels, strict=True)
    shapes = shapely.polygons(np.array(outlines) * (1, -1) + (WEST, NORTH))
    geopandas.GeoDataFrame({"class": names}, geometry=shapes, crs=CRS).to_file(path, RFC7946="YES")


if __name__ == "__main__":
    folder = Path(__file__).parent
    render(later=False)
    save_raster(folder / "harbour.tif")
    save_labels(folder / "harbour.geojson")
    render(later=True)
    save_raster(folder / "harbour-later.tif", gsd_m=0.25, exposure=0.85, shift_m=(2.5, -1.5))
