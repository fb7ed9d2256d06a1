"""`rsdet.ensemble`: fuses results that were saved earlier, by rsdet or by other tools."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from geopandas import GeoDataFrame
from pyproj import CRS

from rsdet.classes import ClassList
from rsdet.datasets.labelled import LabelledScene
from rsdet.datasets.layouts import LAYOUTS
from rsdet.detection.calibrations import UNCALIBRATED_WARNING, Member, member_calibrations
from rsdet.detection.fusion import as_member, fuse_members
from rsdet.detection.quads import boxes_around
from rsdet.detection.settings import check_merge
from rsdet.errors import LabelError, OutputError, SettingsError
from rsdet.evaluation.results import Results, SavedResults, indices_by_group, read_saved
from rsdet.evaluation.submission import write_submission
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.ground import PIXELS_AS_MAP, Geodesy, Points
from rsdet.imagery.sources import scene_stem
from rsdet.outputs.features import as_layer, features
from rsdet.outputs.layers import check_layer_path, write_layer
from rsdet.outputs.provenance import merge_provenance
from rsdet.outputs.reprojection import reproject_points
from rsdet.support.files import PathLike, as_list, check_outputs
from rsdet.support.redaction import display_name
from rsdet.support.skipped import Skipped

log = logging.getLogger(__name__)


def ensemble(
    results: Sequence[PathLike],
    out: PathLike | None = None,
    *,
    calibration: Sequence[PathLike] | None = None,
    uncalibrated: bool = False,
    merge: str = "auto",
    min_score: float = 0,
) -> GeoDataFrame:
    """Calibrates each of `results` (layers, or folders or zips of Task1 files), pools them and applies NMS.

    The layer is in the first member's CRS. `out` may also be a .zip of Task1 files, for results in pixels.
    """
    sources = as_list(results)
    if len(sources) < 2:
        raise SettingsError("An ensemble needs at least two results; name them all.")
    check_merge(merge)
    if not 0 <= min_score <= 1:
        raise SettingsError(f"--min-score is {min_score}; give a number from 0 to 1.")
    skipped, files = Skipped(), as_list(calibration or [])
    members = [read_saved(source, skipped) for source in sources]
    skipped.report()
    known_as = [Member(member.source, member.weights, scores=member.found.score) for member in members]
    calibrations = member_calibrations(known_as, files, uncalibrated)
    crs = _shared_crs(members)
    as_task1 = out is not None and Path(out).suffix.lower() == ".zip"
    if as_task1:
        if crs:
            raise OutputError(
                f"{out} would hold pixels, and these results are on the map; write a layer such as .gpkg."
            )
        check_outputs([out], [*sources, *files])
    elif out is not None:
        check_layer_path(Path(out), [*sources, *files])
    if uncalibrated:
        log.warning(UNCALIBRATED_WARNING)

    classes = ClassList(name for member in members for name in member.found.classes)
    scenes, scene_of = _scenes(members, on_map=crs is not None)
    quads = np.concatenate([reproject_points(member.found.quads, member.crs, crs) for member in members])
    pool = Detections.join(
        [
            as_member(_unplaced(member.found), member.found.classes, classes, member_calibration)
            for member, member_calibration in zip(members, calibrations, strict=True)
        ]
    )
    kept = [np.zeros(0, int)]
    for in_scene in filter(len, indices_by_group(scene_of, len(scenes))):
        chosen, fused_quads = _fuse_scene(pool[torch.from_numpy(in_scene)], quads[in_scene], crs, merge == "vote")
        quads[in_scene[chosen]] = fused_quads
        kept.append(in_scene[chosen][pool.scores.numpy()[in_scene[chosen]] >= min_score])
    chosen = np.concatenate(kept)
    fused = Results(classes.names, scene_of, pool.labels.numpy(), pool.scores.numpy(), quads).keep(chosen)

    fields = {"class": np.array(classes.names, object)[fused.label], "score": fused.score.round(6)}
    layer = as_layer([features(fused.quads, fields, np.array(scenes, object)[fused.scene], crs)])
    if crs is None:
        unit, scale = next((member.size_unit for member in members if member.names), ("px", 1))
        layer[["length_px", "width_px"]] = (layer[["length_px", "width_px"]] * scale).round(2)
        layer = layer.rename(columns={f"{side}_px": f"{side}_{unit}" for side in ("length", "width")})
    if len(flags := [member.at_edge for member in members if member.at_edge is not None]) == len(members):
        layer.insert(layer.shape[1] - 1, "at_edge", np.concatenate(flags)[chosen])
    settings = {"calibration": list(map(display_name, files)), "merge": merge, "min_score": min_score}
    provenances = [member.provenance for member in members]
    merge_provenance(provenances, "ensemble", settings, classes.names, scenes).attach(layer)
    if out is not None and as_task1:
        named = [LabelledScene.of(scene_stem(name), None, []) for name in scenes]
        write_submission(Path(out), replace(fused, quads=fused.quads * PIXELS_AS_MAP), named, LAYOUTS["layer"])
    elif out is not None:
        write_layer(layer, Path(out))
    return layer


def _unplaced(results: Results) -> Detections:
    """Boxes come later, scene by scene, in a plane that suits each."""
    return Detections(torch.zeros(len(results.score), 0), torch.tensor(results.score), torch.tensor(results.label))


def _fuse_scene(pool: Detections, quads: Points, crs: CRS | None, vote: bool) -> tuple[np.ndarray, Points]:
    plane = None
    if crs:  # a conformal one, in which a box on the ground is a rectangle
        longitude, latitude = Geodesy(crs).degrees(quads[0, 0])
        plane = CRS(proj="stere", lon_0=longitude, lat_0=latitude, datum="WGS84")
    kept, voted = fuse_members(replace(pool, boxes=boxes_around(reproject_points(quads, crs, plane))), vote=vote)
    return kept.numpy(), reproject_points(corners(voted).numpy(), plane, crs) if vote else quads[kept.numpy()]


def _shared_crs(members: Sequence[SavedResults]) -> CRS | None:
    filled = [member for member in members if len(member.found.score)] or members
    placed, unplaced = ([member for member in filled if bool(member.crs) == on_map] for on_map in (True, False))
    if placed and unplaced:
        raise LabelError(
            f"{placed[0].source} is on the map and {unplaced[0].source} is in pixels; fuse results of one kind."
        )
    return filled[0].crs


def _scenes(members: Sequence[SavedResults], on_map: bool) -> tuple[list[str], np.ndarray]:
    """Scenes are fused apart, as they may be different dates. Their names, and each detection's."""
    filled = [member for member in members if member.names]
    if all(len(member.names) == 1 for member in filled) and (on_map or not all(member.names[0] for member in filled)):
        name = next((member.names[0] for member in filled if member.names[0]), "")
        return [name], np.zeros(sum(len(member.found.score) for member in members), int)
    keys = [[scene_stem(name).casefold() for name in member.names] for member in filled]
    for member, stems in zip(filled, keys, strict=True):
        if len(filled) > 1 and not any(set(stems) & set(other) for other in keys if other is not stems):
            raise LabelError(
                f"{member.source} has scenes such as {member.names[0]}, and shares none with the other results; "
                "run the members on the same images, or give a layer a matching `scene` field."
            )
    index: dict[str, tuple[int, str]] = {}
    numbers = [
        np.array([index.setdefault(key, (len(index), name))[0] for key, name in zip(stems, member.names, strict=True)])[
            member.found.scene
        ]
        for member, stems in zip(filled, keys, strict=True)
    ]
    return [name for _, name in index.values()], np.concatenate(numbers)
