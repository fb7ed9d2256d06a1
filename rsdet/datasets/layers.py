"""GIS layers over rasters: labels, and areas of interest."""

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS, Transformer

from rsdet.datasets.labelled import LabelledScene, Skipped, minimum_rectangles
from rsdet.errors import LabelError
from rsdet.imagery.ground import Georeference, on_earth
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import is_remote, scene_stem
from rsdet.support.files import LAYER_MARK, PathLike

log = logging.getLogger(__name__)

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category", "type", "class_id", "category_id", "name")
_ONE_CLASS = "none"


def read_layer(source: PathLike) -> geopandas.GeoDataFrame:
    layer = _read_file(source)
    return layer.set_crs(on_earth(layer.crs), allow_override=True)


def _read_file(source: PathLike) -> geopandas.GeoDataFrame:
    name, _, layer = str(source).partition(LAYER_MARK)
    path = Path(name)
    if not path.exists():
        raise LabelError(f"{path} does not exist; check the path.")
    if "|subset=" in layer:
        raise LabelError(f"{source} has a filter, which is not read; export the filtered features as a layer.")
    try:
        if path.suffix.lower() in (".parquet", ".geoparquet"):
            return geopandas.read_parquet(path)
        if ";" in path.name or "!" in str(path):
            raise LabelError(f"{path} has a ; or ! in its path, where the reader would cut it; rename it.")
        layers = [name for name, geometry in pyogrio.list_layers(path) if geometry]
        if layer not in layers if layer else len(layers) > 1:
            raise LabelError(f'{path} has the layers {", ".join(layers)}; choose one as "{path}{LAYER_MARK}NAME".')
        if not layers:
            raise ValueError("it has no geometry")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return pyogrio.read_dataframe(path, layer=layer or layers[0], on_invalid="fix")
    except (DataSourceError, DataLayerError, ValueError, OSError) as error:
        cause = " ".join(str(error).split()).partition(";")[0].rstrip(".")
        raise LabelError(f"{path} cannot be read as a map layer ({cause}); export it again as GeoPackage.") from error


def to_raster_pixels(shapes: np.ndarray, crs: CRS | None, ground: Georeference) -> np.ndarray:
    """A layer without a CRS, or over a raster without one, is taken to be in the raster's coordinates."""
    reproject = Transformer.from_crs(crs, ground.crs, always_xy=True) if crs and ground.crs else None

    def move(points: np.ndarray) -> np.ndarray:
        if reproject:
            points = np.column_stack(reproject.transform(points[:, 0], points[:, 1]))
        # What the raster's projection cannot reach is certainly not on the raster.
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(ground.to_pixels(points), nan=1e12, posinf=1e12, neginf=-1e12)

    return np.asarray(shapely.transform(shapes, move))


class Area:
    """The polygons of an area-of-interest layer."""

    def __init__(self, source: PathLike) -> None:
        self.source = source
        self.layer = read_layer(source)
        shapes = shapely.make_valid(self.layer.geometry.to_numpy())
        if not len(shapes) or not (shapely.area(shapes) > 0)[~shapely.is_missing(shapes)].all():
            raise LabelError(f"{source} must hold polygons only, and at least one; buffer its points and lines.")
        shapes = shapes[~shapely.is_missing(shapes)]
        # A long edge bends under reprojection.
        self.shapes = shapely.segmentize(shapes, shapely.length(shapes) / 256)

    def on(self, scene: Scene) -> shapely.Geometry:
        """The area in a scene's pixels; empty if it misses the scene."""
        shapes, crs = self.shapes, self.layer.crs
        if crs and scene.ground.crs:
            # Cut to the scene's neighbourhood first: a country may not fit the scene's projection.
            outline = Transformer.from_crs(scene.ground.crs, crs, always_xy=True).transform(*scene.ground.outline().T)
            near = shapely.MultiPoint(np.column_stack(outline)).envelope
            if np.isfinite(outline).all() and not (crs.is_geographic and np.abs(outline[0]).max() > 179):
                shapes = shapely.intersection(shapes, near.buffer(near.length / 8))
        inside = shapely.union_all(shapely.make_valid(to_raster_pixels(shapes, crs, scene.ground)))
        return inside.intersection(shapely.box(0, 0, scene.width, scene.height))


def missed_raster(source: PathLike, layer: geopandas.GeoDataFrame, scene: Scene) -> LabelError:
    def extent(bounds: Sequence[float], crs: CRS | None) -> str:
        left, bottom, right, top = bounds
        return f"x {left:.8g} to {right:.8g}, y {bottom:.8g} to {top:.8g} in {crs.name if crs else 'no CRS'}"

    raster = extent(shapely.MultiPoint(scene.ground.outline()).bounds, scene.ground.crs)
    return LabelError(
        f"{source} ({extent(layer.total_bounds.tolist(), layer.crs)}) does not overlap {scene.name} ({raster}); "
        "check that they belong together, and the CRS of each."
    )


def read(
    rasters: dict[str, str], labels: PathLike, class_field: str | None, aoi: PathLike | None, skipped: Skipped
) -> list[LabelledScene]:
    layer = read_layer(labels)
    area = Area(aoi) if aoi else None
    places = np.array([f"{labels} feature {number}" for number in range(1, len(layer) + 1)], object)
    names = _class_names(layer, class_field, labels)
    flags = column(layer, "difficult")
    difficult = (
        np.zeros(len(layer), int)
        if flags is None
        else _text(flags).str.lower().isin(["1", "2", "true", "yes", "y"]).to_numpy(int)
    )

    shapes = layer.geometry.to_numpy()
    polygonal = shapely.area(shapely.convex_hull(shapes)) * (shapely.get_dimensions(shapes) == 2) > 0
    skipped.add("features that are not polygons", *places[~polygonal])
    skipped.add("features without a class", *places[polygonal & (names == "")])
    owners = _owners(layer, rasters)
    repeated = pd.DataFrame({"shape": shapely.to_wkb(shapes), "class": names, "scene": owners}).duplicated().to_numpy()
    skipped.add("exact copies of other features", *places[polygonal & (names != "") & repeated])
    usable = np.flatnonzero(polygonal & (names != "") & ~repeated)
    if not len(usable):
        raise LabelError(f"{labels} has no polygon with a class; draw the objects as polygons, or set --class-field.")

    scenes, (under_a_raster, on_a_raster, in_the_area) = [], np.zeros((3, len(layer)), bool)
    stems = Counter(name.rpartition(".")[0] for name in rasters)
    for name, source in rasters.items():
        stem = name.rpartition(".")[0]
        with Scene(source) as scene:
            pixels, here = _over(scene, shapes[usable], layer.crs)
            under_a_raster[usable[here]] = True
            here &= (owners[usable] == "") | (owners[usable] == scene_stem(name).casefold())
            if scene.ground.method == "pixels" and len(rasters) > 1 and (owners[usable] == "").any():
                raise LabelError(
                    f"{name} is not on the map, so nothing says which of {labels}'s features are its own; add a "
                    "`scene` field that holds each feature's file name."
                )
            # Parts that lie apart are objects of their own, as in a dissolved layer.
            parts, owner = shapely.get_parts(_join_touching(pixels[here]), return_index=True)
            chosen = usable[here][owner]
            on_a_raster[chosen] = True
            quads = _ground_rectangles(parts, scene.ground)
            labelled = LabelledScene(
                stem if stems[stem] == 1 else name,
                source if is_remote(source) else Path(source),
                quads,
                names[chosen],
                difficult[chosen],
                places[chosen],
            )
            if area:
                labelled = labelled.within(area.on(scene))
                in_the_area[chosen[shapely.intersects_xy(labelled.area, *quads.mean(1).T)]] = True
            if labelled.area.is_empty if labelled.area is not None else not len(chosen):
                skipped.add("rasters outside the labelled area", source)
            else:
                scenes.append(labelled)
    if not on_a_raster.any():
        raise missed_raster(labels, layer, scene)
    if area and not scenes:
        raise missed_raster(area.source, area.layer, scene)
    skipped.add("features outside the rasters", *places[usable[~under_a_raster[usable]]])
    skipped.add("features whose `scene` field names another raster", *places[under_a_raster & ~on_a_raster])
    if area:
        skipped.add("features outside --aoi", *places[on_a_raster & ~in_the_area])
    return scenes


def _over(scene: Scene, shapes: np.ndarray, crs: CRS | None) -> tuple[np.ndarray, np.ndarray]:
    """The shapes in a scene's pixels, and which of them touch it."""
    pixels = to_raster_pixels(shapes, crs, scene.ground)
    return pixels, shapely.intersects(shapely.box(0, 0, scene.width, scene.height), shapely.convex_hull(pixels))


def _owners(layer: geopandas.GeoDataFrame, rasters: dict[str, str]) -> np.ndarray:
    """The raster that each feature's `scene` names, or "" where its place decides."""
    stated = column(layer, "scene")
    owners = np.array(
        [""] * len(layer) if stated is None else [scene_stem(text).casefold() for text in _text(stated)], object
    )
    named = {key: source for name, source in rasters.items() if (key := scene_stem(name).casefold()) in owners}
    if not named:  # the field is about something else
        owners[:] = ""
    for key, source in named.items():
        with Scene(source) as scene:
            own = np.flatnonzero(owners == key)
            if scene.ground.method != "pixels":  # a box that is copied onto the next sheet keeps its fields
                owners[own[~_over(scene, layer.geometry.to_numpy()[own], layer.crs)[1]]] = ""
    return owners


def column(layer: geopandas.GeoDataFrame, *names: str) -> pd.Series | None:
    """The first of these fields that the layer has, in any letter case."""
    present = {str(name).strip().lower(): name for name in layer.columns}
    return next((layer[present[name.lower()]] for name in names if name.lower() in present), None)


def _text(values: pd.Series) -> pd.Series:
    """Whole numbers come back from a field with gaps as floats, and must not end in .0."""
    return values.convert_dtypes().astype("string").fillna("").str.strip()


def _class_names(layer: geopandas.GeoDataFrame, class_field: str | None, source: PathLike) -> np.ndarray:
    filled = {
        str(name).strip().lower(): name
        for name in layer.columns
        if name != layer.geometry.name and (_text(layer[name]) != "").any()
    }
    chosen = next(
        (filled[name] for name in ([class_field.lower()] if class_field else _CLASS_FIELDS) if name in filled), None
    )
    doubtful = any(_may_hold_classes(layer[filled[key]]) for key in filled.keys() - {"id", "difficult"})
    if chosen is None and (class_field.lower() == _ONE_CLASS if class_field else not doubtful):
        name = Path(str(source).rpartition(LAYER_MARK)[2]).stem
        log.info("%s: all features are of one class, %r.", source, name)
        return np.full(len(layer), name, object)
    # A field that differs for nearly every feature names the objects, not their kinds.
    if chosen is None or (not class_field and layer[chosen].nunique() > max(10, 0.8 * len(layer))):
        fields = ", ".join(map(str, filled.values())) or "no field"
        raise LabelError(
            f"{source} has values in {fields}; name the field that holds the class with --class-field, or give "
            f"--class-field {_ONE_CLASS} if all are of one class."
        )
    log.info("%s: classes are from the field %r.", source, chosen)
    return np.asarray(_text(layer[chosen]).to_numpy(object))


def _may_hold_classes(values: pd.Series) -> bool:
    """Text, or a few whole numbers that repeat."""
    values = values.dropna()
    codes = pd.api.types.is_integer_dtype(values.convert_dtypes()) and 1 < values.nunique() <= len(values) / 3
    return bool(codes or pd.api.types.is_string_dtype(values))


def _join_touching(pixels: np.ndarray) -> np.ndarray:
    """GeoJSON cuts one object in two at the antimeridian."""
    several = shapely.get_num_geometries(pixels) > 1
    pixels[several] = shapely.buffer(pixels[several], 1e-3, join_style="mitre")
    return pixels


def _ground_rectangles(pixels: np.ndarray, ground: Georeference) -> np.ndarray:
    """Rectangles on the ground, which on pixels that are not square are parallelograms."""
    axes = np.eye(2) if ground.pixel_axes_m is None else ground.pixel_axes_m
    return np.asarray(
        minimum_rectangles(shapely.transform(pixels, lambda points: points @ axes.T)) @ np.linalg.inv(axes).T
    )
