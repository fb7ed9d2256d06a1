"""Detections to be scored, and reading them from Task1 files or map layers."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.classes import ClassList
from rsdet.datasets.formats.folders import files
from rsdet.datasets.labelled import MAX_COORDINATE, Skipped, minimum_rectangles
from rsdet.errors import LabelError
from rsdet.imagery.ground import PIXELS_AS_MAP
from rsdet.support.files import PathLike
from rsdet.support.text import decode, is_number, read_bytes, records

if TYPE_CHECKING:
    from pyproj import CRS

MAX_UNPACKED_BYTES = 4 << 30
_TASK1 = re.compile(r"task1_(.+)\.txt", re.IGNORECASE)
_LINE = "image score x1 y1 x2 y2 x3 y3 x4 y4"


@dataclass(frozen=True)
class Results:
    """Quadrilaterals in their scenes' pixels."""

    classes: list[str]
    scene: NDArray[np.intp]  # into the list of labelled scenes
    label: NDArray[np.intp]  # into `classes`
    score: NDArray[np.float64]
    quads: NDArray[np.float64]

    def keep(self, chosen: NDArray[Any]) -> Self:
        return replace(self, **{name: getattr(self, name)[chosen] for name in ("scene", "label", "score", "quads")})


class SavedResults(NamedTuple):
    """Results as a file has them: `found.scene` counts through `names`, and quads are map coordinates."""

    source: PathLike
    names: list[str]
    found: Results
    crs: CRS | None
    is_layer: bool
    pixel_size: float = 1  # in map units, for a layer that was placed by a world file alone


def read_saved(source: PathLike, skipped: Skipped) -> SavedResults:
    """From a folder or zip of Task1 files, one such file, or a layer with `class` and `score`."""
    path = Path(source)
    if not path.is_dir() and path.suffix.lower() not in (".zip", ".txt"):
        return _read_layer(source)
    names, found = _read_task1(path, skipped)
    return SavedResults(source, names, replace(found, quads=found.quads * PIXELS_AS_MAP), None, is_layer=False)


def _task1_texts(path: Path) -> Iterator[tuple[str, str, str]]:
    """The class, name and text of each file."""
    if path.suffix.lower() != ".zip":
        for file in files(path, ".txt", deep=True) if path.is_dir() else [path]:
            if match := _TASK1.fullmatch(file.name):
                yield unquote(match[1]), str(file), decode(read_bytes(file), file)
        return
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise LabelError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GB; score it class by class.")
            for member in archive.namelist():
                if match := _TASK1.fullmatch(PurePosixPath(member).name):
                    yield unquote(match[1]), f"{path}/{member}", decode(archive.read(member), f"{path}/{member}")
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise LabelError(f"{path} cannot be read as a zip file ({error}); check the path, or unpack it.") from error


def _read_task1(path: Path, skipped: Skipped) -> tuple[list[str], Results]:
    """Image names, and results whose `scene` counts through those."""
    classes, images = ClassList(), dict[str, int]()
    sources: dict[int, str] = {}
    scene, label, values = [], [], []
    for name, source, text in _task1_texts(path):
        if (earlier := sources.setdefault(classes.add(name), source)) != source:
            raise LabelError(f"{earlier} and {source} both hold {name}; keep one run's files in the folder.")
        names, numbers = _parse_task1(text, source, skipped)
        scene += [images.setdefault(image, len(images)) for image in names]
        label += [classes.add(name)] * len(names)
        values.append(numbers)
    if not values:
        raise LabelError(f"{path} holds no file named Task1_CLASS.txt; check the path.")
    table = np.concatenate(values)
    quads = table[:, 1:].reshape(-1, 4, 2)
    return list(images), Results(classes.names, np.array(scene, int), np.array(label, int), table[:, 0], quads)


def _parse_task1(text: str, source: str, skipped: Skipped) -> tuple[list[str], NDArray[np.float64]]:
    if text.strip() and not any(mark in text for mark in '#,;"'):
        try:  # nearly every file is plain, and NumPy reads those ten times faster
            table = np.loadtxt(text.splitlines(), [("image", object), ("numbers", float, 9)], comments=None, ndmin=1)
            if (np.abs(table["numbers"]) < MAX_COORDINATE).all():
                return table["image"].tolist(), table["numbers"]
        except ValueError:
            pass
    names, numbers = [], []
    for place, parts in records(text, source, skipped):
        values = [float(part) for part in parts[-9:] if is_number(part) and "," not in part]
        extra = len(parts) > 10 and is_number(parts[-10])
        if len(parts) < 10 or extra or len(values) < 9 or not all(abs(value) < MAX_COORDINATE for value in values):
            raise LabelError(f"{place} is not of the form `{_LINE}`; correct or delete the line.")
        names.append(unquote(" ".join(parts[:-9])))
        numbers.append(values)
    return names, np.array(numbers, float).reshape(-1, 9)


def _read_layer(source: PathLike) -> SavedResults:
    from rsdet.datasets.layers import column, read_layer  # GeoPandas is slow to import

    layer = read_layer(source)
    length_px = column(layer, "length_px")
    crs = layer.crs if length_px is None else None  # GDAL takes any GeoJSON to be in degrees
    if layer.empty:
        return SavedResults(
            source, [], Results([], np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros((0, 4, 2))), crs, True
        )
    names, score = column(layer, "class", "class_name", "label", "name"), column(layer, "score", "confidence", "conf")
    if names is None or score is None or score.dtype.kind not in "fi":
        raise LabelError(f"{source} needs the fields `class` and `score`, a number; rename or add them.")
    for number in np.flatnonzero(names.isna() | score.isna() | layer.geometry.isna() | layer.geometry.is_empty)[:1]:
        raise LabelError(f"{source} feature {number + 1} lacks its class, score or shape; correct or delete it.")
    scene = column(layer, "scene")
    images, image_of = np.unique(np.full(len(layer), "") if scene is None else scene.to_numpy(str), return_inverse=True)
    shapes = layer.geometry.to_numpy().copy()
    if crs and crs.is_geographic:  # GeoJSON cuts a box at the antimeridian
        cut = np.ptp(shapely.bounds(shapes)[:, ::2], axis=1) > 180
        shapes[cut] = shapely.transform(shapes[cut], lambda points: points + (points < 0) * (360, 0))
    quads = minimum_rectangles(shapes)
    four_sided = shapely.get_num_coordinates(shapes) == 5
    quads[four_sided] = shapely.get_coordinates(shapes[four_sided]).reshape(-1, 5, 2)[:, :4]
    classes = ClassList()
    label = np.array([classes.add(str(name)) for name in names], int)
    found = Results(classes.names, image_of, label, score.to_numpy(float), quads)
    if length_px is None or not length_px.sum():
        return SavedResults(source, images.tolist(), found, crs, True)
    lengths = np.linalg.norm(np.diff(quads[:, :3], axis=1), axis=2).max(1)
    return SavedResults(source, images.tolist(), found, crs, True, float(lengths.sum() / length_px.sum()))
