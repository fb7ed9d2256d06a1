"""The one form that every label format is read into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.errors import LabelError
from rsdet.imagery.memory import source_name
from rsdet.support.files import PathLike
from rsdet.support.skipped import Skipped

if TYPE_CHECKING:
    from geopandas import GeoDataFrame, GeoSeries

type LayerLike = PathLike | GeoDataFrame | GeoSeries | shapely.Geometry

MAX_COORDINATE = 1e9
UNREVIEWED = 3  # the difficulty of a detection that nobody has judged: it is neither an object nor background
_TILE_NAME = re.compile(r"(.+)__(\d*\.?\d+)__(\d+)___(\d+)")
_LARGEST_RATE = 16


class LabelledObject(NamedTuple):
    corners: Sequence[float]  # x1 y1 ... x4 y4
    name: str
    difficult: int
    place: str  # the file, and the line or feature in it


@dataclass(frozen=True)
class LabelledScene:
    """Quadrilaterals in the raster's pixels, with (0, 0) at its top left corner."""

    name: str
    image: Path | str | None  # text is a URL or a mosaic
    quads: NDArray[np.float64]  # (N, 4, 2)
    classes: NDArray[np.object_]
    difficult: NDArray[np.int64]
    places: NDArray[np.object_]
    gsd_m: float | None = None
    area: shapely.Geometry | None = None  # where labelling is complete, if not everywhere
    negatives: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 4, 2)))  # rejected detections
    sheets: Mapping[str, shapely.Geometry] = field(default_factory=dict)  # of a mosaic: file names and outlines

    @classmethod
    def of(
        cls, name: str, image: Path | str | None, objects: Sequence[LabelledObject], gsd_m: float | None = None
    ) -> Self:
        corners, names, difficult, places = zip(*objects, strict=True) if objects else ((), (), (), ())
        quads = np.array(corners, float).reshape(-1, 4, 2)
        for index in np.flatnonzero(~(np.abs(quads) < MAX_COORDINATE).all((1, 2)))[:1]:
            raise LabelError(f"{places[index]} has a coordinate that is not a pixel position; correct or delete it.")
        return cls(
            name, image, quads, np.array(names, object), np.array(difficult, int), np.array(places, object), gsd_m
        )

    def keep(self, chosen: NDArray[np.bool_]) -> Self:
        columns = {name: getattr(self, name)[chosen] for name in ("quads", "classes", "difficult", "places")}
        return replace(self, **columns)

    def within(self, area: shapely.Geometry) -> Self:
        """Objects centred outside are not scored, but a detection of one is no false alarm either."""
        inside = shapely.intersects_xy(area, *self.quads.mean(1).T)
        return replace(self, area=area, difficult=np.maximum(self.difficult, ~inside))


@dataclass(frozen=True)
class Dataset:
    path: Path
    layout: str
    split: str | None
    scenes: list[LabelledScene]
    classes: list[str]  # those whose objects are all labelled
    has_labels: bool = True
    skipped: Skipped = field(default_factory=Skipped)
    upright: bool = False  # the labels enclose their objects, and say nothing of their angles
    reviewed: bool = False  # the labels are a model's boxes, which someone has judged
    files: Sequence[PathLike] = ()  # all that it was read from

    def with_images(self) -> list[LabelledScene]:
        self.skipped.add("labelled scenes without an image", *(scene.name for scene in self.scenes if not scene.image))
        scenes = [scene for scene in self.scenes if scene.image]
        if not scenes:
            raise LabelError(
                f"{self.path} has no image for any of its labels; put images of the same names beside them."
            )
        return scenes


class TilePlace(NamedTuple):
    scene: str
    scale: float
    origin: tuple[int, int]


def tile_place(name: str) -> TilePlace | None:
    """Reads SCENE__SIZE__X___Y, where the DOTA devkit puts the rate that it resized by for SIZE."""
    if not (match := _TILE_NAME.fullmatch(name)):
        return None
    size = float(match[2])
    return TilePlace(match[1], size if 0 < size <= _LARGEST_RATE else 1, (int(match[3]), int(match[4])))


def source_scene(name: str) -> str:
    """The scene that a tile was cut from; any other name is its own."""
    return source_scene(tile.scene) if (tile := tile_place(name)) else name


def outlines(quads: NDArray[np.float64]) -> NDArray[np.object_]:
    """Valid polygons, also where a quadrilateral's corners are listed crosswise."""
    polygons = shapely.polygons(quads)
    edges = np.roll(quads, -1, 1) - quads
    following = np.roll(edges, -1, 1)
    turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
    doubtful = np.flatnonzero(~((turns > 0).all(1) | (turns < 0).all(1)))
    broken = doubtful[~shapely.is_valid(polygons[doubtful])]
    polygons[broken] = shapely.convex_hull(polygons[broken])
    return np.asarray(polygons)


def axis_aligned(quads: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which quadrilaterals have every corner at a corner of their enclosing box, to within rounding."""
    low, high = quads.min(1, keepdims=True), quads.max(1, keepdims=True)
    return np.asarray((np.minimum(quads - low, high - quads) <= 0.01 * (high - low)).all((1, 2)))


def minimum_rectangles(shapes: NDArray[np.object_]) -> NDArray[np.float64]:
    """(N, 4, 2) corners; a shape without area gives a rectangle without area."""
    points, index = shapely.get_coordinates(shapely.oriented_envelope(shapes), return_index=True)
    counts = np.bincount(index, minlength=len(shapes))[:, None]
    return np.asarray(points[counts.cumsum(0) - counts + np.minimum(np.arange(4), counts - 1)])


def objects_on_image(scene: LabelledScene, width: int, height: int, skipped: Skipped) -> LabelledScene:
    """Without the objects that cannot be learnt or tiled."""
    shapes = outlines(scene.quads)
    flat = shapely.area(shapes) < 1e-6
    frame = shapely.box(0, 0, width, height)
    outside = ~flat & (~shapely.intersects(frame, shapes) | shapely.touches(frame, shapes))
    if outside.all() and len(outside) > 1:
        (left, top), (right, bottom) = scene.quads.min((0, 1)), scene.quads.max((0, 1))
        raise LabelError(
            f"The labels of {source_name(str(scene.image))} span x {left:.0f} to {right:.0f} and y {top:.0f} to "
            f"{bottom:.0f}, but the image spans x 0 to {width} and y 0 to {height}; check that they are this image's, "
            "and in pixels."
        )
    skipped.add("objects without area", *scene.places[flat])
    skipped.add("objects outside their image", *scene.places[outside])
    return scene.keep(~flat & ~outside)
