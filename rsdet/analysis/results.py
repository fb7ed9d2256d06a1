"""A saved result as things to count: the objects' centres, and the scenes that were searched."""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from pyproj import CRS

from rsdet.classes import ClassList
from rsdet.datasets.layers import as_text, column, layer_file, layer_title, read_layer, verdicts
from rsdet.errors import LabelError
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.outputs.formats.spreadsheets import from_csv
from rsdet.outputs.layers import read_provenance
from rsdet.outputs.provenance import BOX_COMMANDS, Provenance, SceneEntry, as_crs, outlines_in
from rsdet.outputs.reprojection import centres, reproject_points
from rsdet.support.files import PathLike

log = logging.getLogger(__name__)

NO_CLASS, NO_SCENE = "(no class)", "(no scene)"
CHANGES = ["arrived", "left", "stayed"]  # on the ground that both dates saw


@dataclass(frozen=True)
class Result:
    name: str
    objects: pd.DataFrame  # `x` and `y` in `crs`, `scene` as an index into `scenes`, `class`, and perhaps `change`
    crs: CRS | None
    scenes: list[SceneEntry]  # `seen` is None where it was not recorded
    classes: list[str]  # those that were looked for
    provenance: Provenance | None


def read_result(source: PathLike | GeoDataFrame, name_in_memory: str) -> Result:
    file = layer_file(source)
    name, ending = layer_title(source) if file else name_in_memory, Path(file or "").suffix.lower()
    if ending in RASTER_ENDINGS:
        raise LabelError(f"{name} is a raster; run rsdet detect on it, and count the layer that it writes.")
    layer, provenance = read_layer(source), read_provenance(source)
    if provenance and provenance.command not in BOX_COMMANDS:
        raise LabelError(f"{name} was written by rsdet {provenance.command}; give a layer that rsdet detect wrote.")
    if ending == ".csv":
        layer = from_csv(layer)
    scenes = list(provenance.scenes) if provenance else []
    # GDAL takes any GeoJSON to be in degrees.
    on_map = any(scene.crs for scene in scenes) if scenes else column(layer, "length_px") is None
    crs = layer.crs if on_map else None
    if on_map and scenes and crs is None:
        raise LabelError(f"{name} has lost its CRS; set it again, or restore its .prj file.")
    if len(layer) and column(layer, "class") is None:
        raise LabelError(f"{name} has no field `class`; give a layer that rsdet detect wrote, or rename the field.")

    objects = pd.DataFrame(centres(layer.geometry.to_numpy(), crs), columns=["x", "y"])
    objects["class"], objects["scene"] = _text(layer, "class").replace("", NO_CLASS), _text(layer, "scene")
    objects = _leave_out(objects, pd.Series(verdicts(layer) == "rejected"), name, "rejected in review")
    objects = _leave_out(objects, objects["x"].isna(), name, "without a shape")
    if column(layer, "change") is not None and any(scene.role for scene in scenes):
        scenes = [_common_ground(scenes)]
        objects = objects.assign(scene=scenes[0].name, change=_text(layer, "change").str.lower())
        objects = _leave_out(objects, ~objects["change"].isin(CHANGES), name, "that were not seen on both dates")

    objects["scene"] = _with_missing_scenes(objects, crs, scenes, name)
    recorded = {scene.name for scene in scenes}
    scenes += [SceneEntry(scene) for scene in objects["scene"].unique() if scene not in recorded]
    if not scenes or any(scene.seen is None for scene in scenes):
        log.warning(
            "%s does not record all the ground that was searched, so a zone without objects may get no count, and "
            "`covered` and `per_km2` may be empty. A new run of rsdet detect records it.",
            name,
        )
    objects["scene"] = pd.Index([scene.name for scene in scenes]).get_indexer(objects["scene"])
    classes = ClassList([*(provenance.classes if provenance else ()), *sorted(objects["class"].unique())])
    return Result(name, objects, crs, scenes or [SceneEntry(Path(name).name)], classes.names, provenance)


def _text(layer: GeoDataFrame, field: str) -> pd.Series:
    values = column(layer, field)
    text = "" if values is None else as_text(values).array
    return pd.Series(text, range(len(layer)), dtype=str)


def _leave_out(objects: pd.DataFrame, unwanted: pd.Series, name: str, reason: str) -> pd.DataFrame:
    unwanted = unwanted.loc[objects.index]
    if unwanted.any():
        log.info("%s: boxes %s are not counted (%s).", name, reason, f"{unwanted.sum():,}")
    return objects[~unwanted]


def _with_missing_scenes(objects: pd.DataFrame, crs: CRS | None, scenes: list[SceneEntry], name: str) -> pd.Series:
    """A box that was drawn by hand names no scene. It belongs to the only one there is, or the only one under it."""
    stated, missing = objects["scene"], objects["scene"] == ""
    names = list(dict.fromkeys([*(scene.name for scene in scenes), *stated[~missing].unique()]))
    if len(names) <= 1 or not missing.any():
        return stated.mask(missing, names[0] if names else Path(name).name)
    inferred = np.full(missing.sum(), NO_SCENE, object)
    if scenes:
        scene_crs = as_crs(scenes[0].crs)
        points = shapely.points(reproject_points(objects.loc[missing, ["x", "y"]].to_numpy(), crs, scene_crs))
        box, scene = shapely.STRtree(outlines_in(scenes, scene_crs)).query(points, "intersects")
        alone = np.bincount(box, minlength=len(points))[box] == 1
        inferred[box[alone]] = np.array(names, object)[scene[alone]]
    if unclear := (inferred == NO_SCENE).sum():
        log.warning("%s: boxes that name no scene are counted as %s (%d); fill in `scene`.", name, NO_SCENE, unclear)
    stated = stated.copy()
    stated[missing] = inferred
    return stated


def _common_ground(scenes: list[SceneEntry]) -> SceneEntry:
    """The two dates of a change as one scene: the ground that both of them saw."""
    dates = [[scene for scene in scenes if scene.role == role] for role in ("before", "after")]
    crs = as_crs(scenes[0].crs)
    seen, extents = (
        [shapely.union_all(outlines_in(date, crs, outline)) for date in dates] for outline in ("seen", "extent")
    )
    name = " to ".join(date[0].name + f" and {len(date) - 1} more" * (len(date) > 1) for date in dates)
    common, extent = shapely.intersection(*seen), shapely.union(*extents)
    return msgspec.structs.replace(scenes[0], name=name, date=None, role=None, seen=common.wkt, extent=extent.wkt)
