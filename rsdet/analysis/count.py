"""`rsdet.count`: objects and their density, by zone, scene and class."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from numpy.typing import ArrayLike, NDArray
from pyproj import CRS

from rsdet.analysis.results import CHANGES, Result, read_result
from rsdet.analysis.zones import Zones, ground_areas
from rsdet.classes import ClassList, class_key
from rsdet.datasets.labelled import LayerLike
from rsdet.datasets.layers import layer_title
from rsdet.errors import LabelError, SettingsError
from rsdet.outputs.layers import check_layer_path, format_of, write_layer
from rsdet.outputs.provenance import as_crs, derived_provenance, outlines_in
from rsdet.outputs.reprojection import WGS84
from rsdet.support.files import PathLike

log = logging.getLogger(__name__)

type Indices = NDArray[np.intp]
type Areas = NDArray[np.float64]

MAX_ROWS = 50_000_000
_SLIVER = 1e-4  # of a zone and of a scene; rounding leaves this much between areas that only touch


def count(
    results: PathLike | GeoDataFrame | Sequence[PathLike | GeoDataFrame],
    out: PathLike | None = None,
    *,
    zones: LayerLike | None = None,
    zone_field: str | None = None,
    classes: Sequence[str] | None = None,
) -> GeoDataFrame:
    """Counts the boxes of `detect`, `ensemble` or `change`, and writes the table to `out` if it is given.

    The result has a row for each zone, scene and class, with `zone`, `scene`, `class`, `count`, `per_km2`,
    `covered` and the zone's shape. An object belongs to each zone that holds its centre. `covered` is the share
    of the zone that the scene saw, and `per_km2` is the density on that share. A zone that no scene saw has one
    row, with no count. Without `zones`, each scene is a zone. Boxes that were rejected in review are not counted.
    """
    sources = [results] if isinstance(results, str | os.PathLike | pd.DataFrame) else list(results)
    if not sources:
        raise SettingsError("No result was named; give at least one layer that rsdet detect wrote.")
    if zone_field and zones is None:
        raise SettingsError("--zone-field names a field of --zones; give that layer too.")
    if out is not None:
        check_layer_path(Path(out), [*sources, zones])
    read = [read_result(source, f"result {number}") for number, source in enumerate(sources, 1)]
    _check_alike(read)
    crs = as_crs(read[0].scenes[0].crs) or read[0].crs
    wanted = _wanted_classes(classes, read)
    zone_layer = None if zones is None else Zones.read(zones, zone_field, crs)

    tables = [
        _count_result(result, scene_names, zone_layer, crs, wanted)
        for result, scene_names in zip(read, _distinct_scene_names(read), strict=True)
    ]
    table = pd.concat(tables, ignore_index=True)
    scenes = [scene for result in read for scene in result.scenes]
    if zone_layer:
        ground_is_known = all(scene.seen for scene in scenes)
        table, crs = _by_zone(table, zone_layer, ground_is_known), zone_layer.crs
    fields = ["zone", "scene", "class", "change", "count", "per_km2", "covered", "date"]
    fields = [field for field in fields if field in table and (field != "date" or table[field].notna().any())]
    table = GeoDataFrame(table[fields], geometry=table["shape"].to_numpy(), crs=crs)

    settings = {
        "results": [result.name for result in read],
        "zones": None if zones is None else layer_title(zones),
        "zone_field": zone_field,
    }
    derived_provenance([result.provenance for result in read], "count", settings, wanted.names, scenes).attach(table)
    if out is not None:
        write_layer(table.drop(columns="geometry") if format_of(Path(out)).is_spreadsheet else table, Path(out))
    return table


def _check_alike(results: Sequence[Result]) -> None:
    first = results[0]
    for index, result in enumerate(results[1:], 1):
        if (result.crs is None) != (first.crs is None):
            raise LabelError(f"Only one of {first.name} and {result.name} is on the map; count them apart.")
        if ("change" in result.objects) != ("change" in first.objects):
            raise LabelError(f"Only one of {first.name} and {result.name} is a layer of changes; count them apart.")
        if any(result.name == earlier.name for earlier in results[:index]):
            raise LabelError(f"{result.name} is named twice, and would be counted twice; name it once.")


def _wanted_classes(classes: Sequence[str] | None, results: Sequence[Result]) -> ClassList:
    known = ClassList(name for result in results for name in result.classes)
    classes = [classes] if isinstance(classes, str) else classes or known.names
    for name in classes:
        if name not in known:
            raise SettingsError(f"The results have no class {name!r}; choose from {', '.join(known.names)}.")
    return ClassList(known.names[known.find(name)] for name in classes)


def _distinct_scene_names(results: Sequence[Result]) -> list[list[str]]:
    """Two dates often have files of one name. Those get their result's name in front."""
    keys = [[(scene.name, class_key(name)) for scene in result.scenes for name in result.classes] for result in results]
    shared = {scene for (scene, _), uses in Counter(key for result in keys for key in result).items() if uses > 1}
    return [
        [f"{result.name}: {scene.name}" if scene.name in shared else scene.name for scene in result.scenes]
        for result in results
    ]


def _count_result(
    result: Result, scene_names: list[str], zones: Zones | None, crs: CRS | None, wanted: ClassList
) -> pd.DataFrame:
    """The rows of one result. `zone` is an index into `zones`, or without them the scene's name."""
    objects = result.objects
    if zones:
        zone, held = zones.holding(objects[["x", "y"]].to_numpy(), result.crs)
        objects, searched = objects.iloc[held].assign(zone=zone), _seen_parts_of_zones(result, zones)
    else:
        objects, searched = objects.assign(zone=objects["scene"]), _seen_parts_of_scenes(result)
    # An object shows that some of its zone was searched, even where nothing recorded that.
    rows = searched.merge(objects[["zone", "scene"]].drop_duplicates(), "outer")

    looked_for = ClassList(result.classes)
    kinds = pd.DataFrame({"class": [name for name in wanted.names if name in looked_for]}, dtype=str)
    if "change" in objects:
        kinds = kinds.merge(pd.Series(CHANGES, name="change"), "cross")
    if len(rows) * len(kinds) > MAX_ROWS:
        raise SettingsError(f"The table would have over {MAX_ROWS:,} rows; use fewer zones, or --classes.")
    spelling = {name: wanted.names[wanted.find(name)] for name in objects["class"].unique() if name in wanted}
    keys = ["zone", "scene", *kinds.columns]
    counts = objects.assign(**{"class": objects["class"].map(spelling).astype(str)}).value_counts(keys).reset_index()
    rows = rows.merge(kinds, "cross").merge(counts, "left", keys)
    rows["count"] = rows["count"].fillna(0).astype("Int64")
    rows["per_km2"] = _rounded(rows["count"].astype(float) / rows["seen_km2"])

    if not zones:
        unseen = np.setdiff1d(range(len(result.scenes)), rows["scene"])
        covered = [np.nan if result.scenes[scene].seen is None else 0.0 for scene in unseen]
        rows = pd.concat([rows, pd.DataFrame({"scene": unseen, "covered": covered})]).sort_values(
            "scene", kind="stable"
        )
        rows["shape"] = outlines_in(result.scenes, crs, "extent")[rows["scene"]]
    rows["date"] = pd.array([scene.date for scene in result.scenes], str)[rows["scene"].to_numpy(int)]
    rows["scene"] = pd.array(scene_names, str)[rows["scene"].to_numpy(int)]
    if not zones:
        rows["zone"] = rows["scene"]
    return rows


def _seen_parts_of_zones(result: Result, zones: Zones) -> pd.DataFrame:
    seen = outlines_in(result.scenes, zones.crs)
    zone, scene, common = zones.overlaps(seen)
    touched, zone_of_pair = np.unique(zone, return_inverse=True)
    zone_areas = ground_areas(zones.shapes[touched], zones.crs)[zone_of_pair]
    common_areas, cut = zone_areas.copy(), ~shapely.equals_identical(common, zones.shapes[zone])
    common_areas[cut] = ground_areas(common[cut], zones.crs)
    real = shapely.area(common) > _SLIVER * np.minimum(shapely.area(zones.shapes)[zone], shapely.area(seen)[scene])
    return _coverage(result, zone[real], scene[real], common_areas[real], zone_areas[real])


def _seen_parts_of_scenes(result: Result) -> pd.DataFrame:
    crs = result.crs and WGS84  # which, unlike the layer's own, can hold every scene
    seen, whole = (ground_areas(outlines_in(result.scenes, crs, outline), crs) for outline in ("seen", "extent"))
    scene = np.flatnonzero(seen > 0)
    return _coverage(result, scene, scene, seen[scene], whole[scene])


def _coverage(result: Result, zone: Indices, scene: Indices, seen: Areas, whole: Areas) -> pd.DataFrame:
    units_m = np.array([1 if entry.crs else entry.metres_per_unit or np.nan for entry in result.scenes])
    covered = _rounded(np.minimum(seen / whole, 1))
    return pd.DataFrame(
        {"zone": zone, "scene": scene, "covered": covered, "seen_km2": seen * units_m[scene] ** 2 / 1e6}
    )


def _by_zone(rows: pd.DataFrame, zones: Zones, ground_is_known: bool) -> pd.DataFrame:
    """In the zones' order, with their names and shapes, and with one row for each zone that was not seen."""
    unseen = np.setdiff1d(range(len(zones.names)), rows["zone"])
    if ground_is_known and len(unseen) == len(zones.names):
        log.warning("No zone lies on the ground that was searched; check that the layers belong together.")
    rows = pd.concat([rows, pd.DataFrame({"zone": unseen, "covered": 0.0 if ground_is_known else np.nan})])
    rows = rows.sort_values("zone", kind="stable", ignore_index=True)
    zone = rows["zone"].to_numpy(int)
    return rows.assign(zone=zones.names.array[zone], shape=zones.shapes[zone])


def _rounded(values: ArrayLike) -> Areas:
    """To six significant digits, as a small scene covers a tiny share of a country."""
    values = np.asarray(values, float)
    scale = 10 ** (5 - np.floor(np.log10(np.where(values > 0, values, 1))))
    return np.asarray((values * scale).round() / scale)
