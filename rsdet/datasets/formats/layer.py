"""A GIS layer of polygons, drawn over rasters."""

import logging
from collections import Counter
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import shapely
from pyproj import CRS

from rsdet.datasets.labelled import LabelledScene, Skipped, minimum_rectangles
from rsdet.datasets.layers import Area, column, missed_raster, read_layer, to_raster_pixels
from rsdet.errors import LabelError
from rsdet.imagery.ground import Georeference
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import is_remote, scene_stem
from rsdet.support.files import LAYER_MARK, PathLike

log = logging.getLogger(__name__)

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category", "type", "class_id", "category_id", "name")
_ONE_CLASS = "none"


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
