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
from rsdet.datasets.labelled import MAX_COORDINATE, minimum_rectangles
from rsdet.errors import LabelError
from rsdet.imagery.ground import PIXELS_AS_MAP
from rsdet.support.files import PathLike
from rsdet.support.redaction import display_name, is_remote
from rsdet.support.skipped import Skipped
from rsdet.support.text import decode, is_number, read_bytes, records

if TYPE_CHECKING:
    from pyproj import CRS

    from rsdet.outputs.provenance import Provenance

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
    reported: NDArray[np.bool_] | None = None  # those that `detect` would write, if not all

    def keep(self, chosen: NDArray[Any]) -> Self:
        columns = {name: getattr(self, name) for name in ("scene", "label", "score", "quads", "reported")}
        return replace(self, **{name: values[chosen] for name, values in columns.items() if values is not None})

    def by_scene(self, scenes: int) -> list[NDArray[np.intp]]:
        """The indices of each scene's detections."""
        return indices_by_group(self.scene, scenes)


def indices_by_group(group: NDArray[np.intp], groups: int) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(group, kind="stable"), np.bincount(group, minlength=groups).cumsum())[:groups]


class SavedResults(NamedTuple):
    """Results as a file has them: `found.scene` counts through `names`, and quads are map coordinates."""

    source: str  # as messages name it
    names: list[str]
    found: Results
    crs: CRS | None
    is_layer: bool
    provenance: Provenance | None = None
    at_edge: NDArray[np.bool_] | None = None
    # For a layer without a CRS: the unit of its sizes, and how many of those one map unit is.
    size_unit: tuple[str, float] = ("px", 1)

    @property
    def weights(self) -> str:
        """The digest of the weights that gave these scores, if they are one model's raw scores and that is recorded."""
        settings = self.provenance.settings if self.provenance else {}
        return "" if settings.get("calibrated") else " ".join(settings.get("weights", ()))


def read_saved(source: PathLike, skipped: Skipped) -> SavedResults:
    """From a folder or zip of Task1 files, one such file, or a layer with `class` and `score`."""
    path = Path(source)
    if not path.is_dir() and path.suffix.lower() not in (".zip", ".txt"):
        return _read_layer(source, skipped)
    if is_remote(source):
        raise LabelError(f"{display_name(source)} is an address; download the results, and give the file.")
    names, results = _read_task1(path, skipped)
    return SavedResults(str(source), names, replace(results, quads=results.quads * PIXELS_AS_MAP), None, is_layer=False)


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
                names = table["image"].tolist()
                return list(map(unquote, names)) if "%" in text else names, table["numbers"]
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


def _read_layer(source: PathLike, skipped: Skipped) -> SavedResults:
    from rsdet.datasets.layers import column, read_layer  # GeoPandas is slow to import
    from rsdet.outputs.layers import read_provenance

    layer, name = read_layer(source), display_name(source)
    provenance = None if is_remote(source) else read_provenance(source)
    off_the_map = provenance and provenance.scenes and not any(scene.crs for scene in provenance.scenes)
    # GDAL takes any GeoJSON to be in degrees.
    crs = None if off_the_map or column(layer, "length_px") is not None else layer.crs
    numbers = np.arange(1, len(layer) + 1)
    if (review := column(layer, "review")) is not None:
        rejected = review.astype("string").fillna("").str.strip().str.lower().eq("rejected").to_numpy(bool)
        skipped.add("boxes that were rejected in review", *(f"{name} feature {at}" for at in numbers[rejected]))
        layer, numbers = layer[~rejected], numbers[~rejected]
    if layer.empty:
        nothing = Results([], np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros((0, 4, 2)))
        return SavedResults(name, [], nothing, crs, True, provenance, np.zeros(0, bool))
    names, score = column(layer, "class", "class_name", "label", "name"), column(layer, "score", "confidence", "conf")
    if names is None or score is None or score.dtype.kind not in "fi":
        raise LabelError(f"{name} needs the fields `class` and `score`, a number; rename or add them.")
    incomplete = names.isna() | ~np.isfinite(score) | layer.geometry.isna() | layer.geometry.is_empty
    for number in numbers[incomplete][:1]:
        raise LabelError(f"{name} feature {number} lacks its class, score or shape; correct or delete it.")
    scene = column(layer, "scene")
    scene_names = np.full(len(layer), "") if scene is None else scene.astype("string").fillna("").to_numpy(object)
    images, image_of = np.unique(scene_names, return_inverse=True)
    quads = _layer_quads(layer.geometry.to_numpy().copy(), crs)
    classes = ClassList()
    label = np.array([classes.add(str(class_name)) for class_name in names], int)
    results = Results(classes.names, image_of, label, score.to_numpy(float), quads)
    at_edge = column(layer, "at_edge")
    flags = at_edge.fillna(False).to_numpy(bool) if at_edge is not None and at_edge.dtype.kind in "bi" else None
    saved = SavedResults(name, images.tolist(), results, crs, True, provenance, flags)
    for unit in ("px", "m") if crs is None else ():
        lengths = column(layer, f"length_{unit}")
        if lengths is not None and lengths.dtype.kind in "fi" and lengths.sum():
            in_map_units = np.linalg.norm(np.diff(quads[:, :3], axis=1), axis=2).max(1)
            return saved._replace(size_unit=(unit, float(lengths.sum() / in_map_units.sum())))
    return saved


def _layer_quads(shapes: NDArray[np.object_], crs: CRS | None) -> NDArray[np.float64]:
    if crs and crs.is_geographic:  # GeoJSON cuts a box at the antimeridian
        cut = np.ptp(shapely.bounds(shapes)[:, ::2], axis=1) > 180
        shapes[cut] = shapely.transform(shapes[cut], lambda points: points + (points < 0) * (360, 0))
    quads = minimum_rectangles(shapes)
    four_sided = shapely.get_num_coordinates(shapes) == 5
    quads[four_sided] = shapely.get_coordinates(shapes[four_sided]).reshape(-1, 5, 2)[:, :4]
    return quads
