"""A GIS layer of polygons, drawn over rasters."""

from dataclasses import replace
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import shapely

from rsdet.datasets.formats.layer_fields import class_names, review_states
from rsdet.datasets.labelled import UNREVIEWED, Dataset, LabelledScene, LayerLike, minimum_rectangles
from rsdet.datasets.layers import (
    Area,
    as_text,
    column,
    layer_file,
    layer_title,
    missed_raster,
    neighbourhood,
    read_layer,
    to_raster_pixels,
    verdicts,
)
from rsdet.datasets.rasters import raster_files_of, unlabelled_scenes
from rsdet.errors import LabelError
from rsdet.imagery.ground import Georeference
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import scene_stem
from rsdet.support.skipped import Skipped

_BY_PLACE, _ELSEWHERE = -1, -2  # for a feature that names no raster, and one that names a raster which was not given


def read(rasters: dict[str, str], labels: LayerLike, class_field: str | None, aoi: LayerLike | None) -> Dataset:
    layer, title, skipped = read_layer(labels), layer_title(labels), Skipped()
    area = None if aoi is None else Area(aoi)
    places = np.array([f"{title} feature {number}" for number in range(1, len(layer) + 1)], object)
    names, shapes = class_names(layer, class_field, labels), shapely.force_2d(layer.geometry.to_numpy())
    difficult, rejected = review_states(layer, title)
    field, stated = _stated_rasters(layer, rasters)

    polygonal = shapely.area(shapely.convex_hull(shapes)) * (shapely.get_dimensions(shapes) == 2) > 0
    named = polygonal & ((names != "") | rejected)
    identity = {"shape": shapely.to_wkb(shapes), "class": names, "scene": stated, "rejected": rejected}
    usable = (
        named & ~pd.DataFrame(identity).iloc[np.argsort(difficult, kind="stable")].duplicated().sort_index().to_numpy()
    )
    skipped.add("features that are not polygons", *places[~polygonal])
    skipped.add("features without a class", *places[polygonal & ~named])
    skipped.add("exact copies of other features", *places[named & ~usable])
    if not (usable & ~rejected).any():
        advice = "accept or draw some objects too" if rejected.any() else "draw them as polygons, or set --class-field"
        raise LabelError(f"{title} has no objects with a class; {advice}.")

    # xView labels each image on its own, even where two overlap.
    blank_scenes = unlabelled_scenes(rasters, join=field != "image_id")
    owners = _owners(stated, rasters, blank_scenes)
    opened = [_described(scene) for scene in blank_scenes]
    placer = _Placer(shapes, layer, np.where(usable, owners, _ELSEWHERE), opened)

    scenes, (on_a_raster, in_the_area) = [], np.zeros((2, len(layer)), bool)
    for number, (blank, raster) in enumerate(zip(blank_scenes, opened, strict=True)):
        if raster.ground.method == "pixels" and len(opened) > 1 and placer.has_unowned:
            raise LabelError(
                f"{raster.name} is not on the map, so nothing says which of {title}'s features are its own; add a "
                "`scene` field that holds each feature's file name."
            )
        features, pixels = placer.over(number)
        # Parts that lie apart are objects of their own, as in a dissolved layer.
        parts, part_of = shapely.get_parts(_join_touching(pixels), return_index=True)
        is_area = shapely.area(parts) > 1e-3  # and not the pin that a KML keeps with a polygon
        parts, part_of = parts[is_area], part_of[is_area]
        quads, features = _ground_rectangles(parts, raster.ground), features[part_of]
        on_a_raster[features] = True
        scene = replace(
            blank,
            quads=quads,
            classes=names[features],
            difficult=difficult[features],
            places=places[features],
            negatives=quads[rejected[features]],
        ).keep(~rejected[features])
        if area:
            scene = scene.within(area.on(raster))
            in_the_area[features[shapely.intersects_xy(scene.area, *quads.mean(1).T)]] = True
        if scene.area.is_empty if scene.area is not None else (difficult[features] == UNREVIEWED).all():
            skipped.add("rasters outside the labelled area", *scene.sheets or [raster.name])
        else:
            scenes.append(scene if area else _without_unlabelled_sheets(scene, parts, skipped))
    if not scenes:
        raise missed_raster(*(area.source, area.layer) if area and on_a_raster.any() else (labels, layer), opened[-1])
    if not on_a_raster.any():
        raise missed_raster(labels, layer, opened[-1])
    skipped.add("features outside the rasters", *places[usable & ~on_a_raster & (owners != _ELSEWHERE)])
    skipped.add(f"features whose `{field}` field names another raster", *places[usable & (owners == _ELSEWHERE)])
    if area:
        skipped.add("features outside --aoi", *places[on_a_raster & ~in_the_area])
    return Dataset(
        Path(title),
        "layer",
        None,
        scenes,
        # A class whose every box was rejected is labelled too: it is known to be absent.
        sorted(set(names[on_a_raster]) - {""}, key=str.casefold) if rejected.any() else [],
        skipped=skipped,
        reviewed=column(layer, "score") is not None and bool((verdicts(layer) != "").any()),
        # Boxes along the layer's own axes are upright, though a reprojection turns them a little.
        upright=bool((shapely.area(shapes[usable]) > 0.995 * shapely.area(shapely.envelope(shapes[usable]))).all()),
        files=[*filter(None, map(layer_file, (labels, aoi))), *raster_files_of(rasters)],
    )


class _Placer:
    """Finds each raster's features, in time that follows their number and not that of all features."""

    def __init__(
        self, shapes: np.ndarray, layer: geopandas.GeoDataFrame, owners: np.ndarray, rasters: list[Scene]
    ) -> None:
        self._shapes, self._crs, self._rasters = shapes, layer.crs, rasters
        self._owned, by_place = {}, owners == _BY_PLACE
        for number, features in pd.Series(owners).groupby(owners).indices.items():
            if number >= 0:
                self._owned[number] = self._touching(features, rasters[number])
                if rasters[number].ground.method != "pixels":  # a box that is copied to another place keeps its fields
                    by_place[np.setdiff1d(features, self._owned[number][0])] = True
        self._unowned = np.flatnonzero(by_place)
        self._tree = shapely.STRtree(shapes[self._unowned])
        self.has_unowned = bool(by_place.any())

    def over(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The features that touch a raster, in order, and their shapes in its pixels."""
        near = neighbourhood(self._rasters[number], self._crs)
        unowned = self._touching(
            self._unowned[self._tree.query(near)] if near else self._unowned, self._rasters[number]
        )
        features, pixels = map(np.concatenate, zip(unowned, *filter(None, [self._owned.get(number)]), strict=True))
        order = np.argsort(features)
        return features[order], pixels[order]

    def _touching(self, features: np.ndarray, raster: Scene) -> tuple[np.ndarray, np.ndarray]:
        pixels = to_raster_pixels(self._shapes[features], self._crs, raster.ground)
        touches = shapely.intersects(shapely.box(0, 0, raster.width, raster.height), shapely.convex_hull(pixels))
        return features[touches], pixels[touches]


def _described(scene: LabelledScene) -> Scene:
    """Closed again, but it keeps its size and its place."""
    with Scene(str(scene.image)) as raster:
        return raster


def _key(name: str) -> str:
    return scene_stem(name.replace("\\", "/")).casefold()


def _stated_rasters(layer: geopandas.GeoDataFrame, rasters: dict[str, str]) -> tuple[str, np.ndarray]:
    """The field that names the rasters, and its value for each feature, which is empty where its place decides."""
    known = set(map(_key, rasters))
    for field in ("scene", "image_id"):
        if (values := column(layer, field)) is not None:
            codes, distinct = pd.factorize(as_text(values))
            keys = np.array([_key(name) for name in distinct], object)
            if any(key in known or key.rpartition("/")[2] in known for key in keys):  # or it is about something else
                return field, keys[codes]
    return "scene", np.full(len(layer), "", object)


def _owners(stated: np.ndarray, rasters: dict[str, str], scenes: list[LabelledScene]) -> np.ndarray:
    """The number of the scene that each feature names. A raster that only repeats another is in no scene."""
    numbers = dict.fromkeys(["", *map(_key, rasters)], _BY_PLACE)
    numbers |= {_key(name): number for number, scene in enumerate(scenes) for name in scene.sheets or [scene.name]}
    return np.array([numbers.get(key, numbers.get(key.rpartition("/")[2], _ELSEWHERE)) for key in stated])


def _without_unlabelled_sheets(scene: LabelledScene, shapes: np.ndarray, skipped: Skipped) -> LabelledScene:
    """A sheet without a label has not been looked at, whether or not it adjoins one that has."""
    names, frames = np.array(list(scene.sheets), object), np.array(list(scene.sheets.values()), object)
    labelled = np.isin(np.arange(len(names)), shapely.STRtree(frames).query(shapes)[1])
    skipped.add("rasters outside the labelled area", *names[~labelled])
    return scene if labelled.all() else replace(scene, area=shapely.union_all(frames[labelled]))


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
