"""One or several models, at one or several scales, over whole scenes."""

import hashlib
import itertools
import logging
import math
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import shapely
import torch
from numpy.typing import NDArray

import rsdet
from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.store import load_model, model_path
from rsdet.classes import ClassAliases, ClassList
from rsdet.detection.calibrations import UNCALIBRATED_WARNING, Member, member_calibrations
from rsdet.detection.execution.dask import cluster_executor
from rsdet.detection.execution.local import local_executor
from rsdet.detection.execution.prefetch import Scales, TileResult, predict_tiles
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.fusion import as_member, fuse_members, fuse_views
from rsdet.detection.predictor import BasePredictor, CustomPredictor, Predictor, TileDetector
from rsdet.detection.settings import (
    LARGE_MODELS_TILING,
    PAPERS_TILING,
    SMALL_MODELS_TILING,
    InferenceSettings,
    ModelSource,
)
from rsdet.detection.thresholds import OTHER_CLASSES, class_thresholds, parse_min_score
from rsdet.detection.tiling import TiledScene
from rsdet.detection.tta import TTAEnsemble
from rsdet.errors import SettingsError
from rsdet.geometry.boxes import corners, from_corners, hulls
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import suppress
from rsdet.geometry.overlap import paired_iou, touching_pairs
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import MAX_TILE, check_tiling
from rsdet.imagery.view import MAX_ENLARGEMENT, SceneView
from rsdet.models.detector import Detector
from rsdet.support.files import PathLike, as_list
from rsdet.support.image_ops import channels_for
from rsdet.support.redaction import display_name

log = logging.getLogger(__name__)

_USUAL_MIN_SCORE = 0.3
_FUSED_FROM_SCORE = 0.05  # weak boxes count too, where several opinions are fused or calibrated
# Tiles report down to this whatever is asked, since a weak piece may complete a strong one. Weaker boxes would be
# a third of those that a crowded tile refines, and change about one object in 3,000.
PIECE_SCORE = 0.25
# Boxes are for counting, so an object gets only its likeliest class. A user who asks for all scores down to
# less than this wants them for scoring, where a model's second guesses earn their place.
_COUNTING_SCORE, _SAME_OBJECT_IOU = 0.25, 0.7


@dataclass(frozen=True)
class SceneResult:
    view: SceneView
    objects: Detections  # best first, in the view's pixels
    reported: NDArray[np.bool_]  # those that `detect` writes
    weak: NDArray[np.bool_]  # those between `score_floor` and their class's threshold


class InferencePipeline:
    def __init__(self, settings: InferenceSettings) -> None:
        self.settings = settings
        self.scales = sorted(set(settings.scales or (1,)), key=lambda scale: (abs(math.log(scale)), scale))
        self.members = [_predictor(source, settings) for source in settings.models]
        self.ensemble = TTAEnsemble(self.members, settings.flip)
        self.bands, self.radar = self._shared_input()
        self.gsd_range_m = None if settings.gsd or settings.fit_px else self._shared_gsd_range()
        self.tile_px, self.overlap_px = settings.tiling(min(map(self._usual_tiling, self.members)))
        check_tiling(self.tile_px, self.overlap_px)
        self.aliases = ClassAliases(settings.aliases)
        self.classes = ClassList(self.aliases(name) for member in self.members for name in member.classes)
        self.calibrations = member_calibrations(
            [Member(member.name, member.weights, member.info.calibration) for member in self.members],
            as_list(settings.calibration or []),
            settings.uncalibrated,
        )
        raw_scores = len(self.members) == 1 and not any(self.calibrations)
        stated = parse_min_score(settings.min_score)
        thresholds = class_thresholds(stated, self.classes, self.aliases, self._default_thresholds(raw_scores))
        self.min_scores = dict(zip(self.classes.names, thresholds, strict=True))
        self._keeps_second_guesses = stated.get(OTHER_CLASSES, 1) < _COUNTING_SCORE
        self._floor = 1 if settings.score_floor is None else settings.score_floor
        fused = not raw_scores or settings.flip or len(self.scales) > 1
        self._variant_score = min(*thresholds, self._floor, _FUSED_FROM_SCORE if fused else 1)
        self._tile_score = min(self._variant_score, PIECE_SCORE)
        self._precisions()  # refuses a device that is not here, before any work

    @property
    def fingerprint(self) -> str:
        """Differs whenever a tile's boxes might."""
        members = [member.fingerprint for member in self.members]
        return f"{rsdet.__version__} {members} {self.settings.flip} {self._tile_score}"

    def tile(self, scene: Scene, area: shapely.Geometry | None = None) -> Scales:
        settings = self.settings
        views = (
            SceneView(scene, gsd_m=settings.gsd, gsd_range_m=self.gsd_range_m, scale=scale, area=area)
            for scale in self.scales
        )
        sizes = (MAX_TILE, MAX_TILE // 5) if settings.fit_px else (self.tile_px, self.overlap_px)
        return [TiledScene(view, *sizes, area) for view in views]

    def predict(
        self, scenes: Iterable[Scales], pixels: int, cache: TileCache | None = None
    ) -> Generator[TileResult | SceneResult]:
        """For each scene in order, its tiles as they finish and then its objects. `pixels` is a rough total."""
        if self.settings.scheduler:
            running = cluster_executor(self.ensemble, self.settings.scheduler)
        else:
            running = local_executor(self.ensemble, pixels, self.settings.fit_px or self.tile_px)
        with running as executor, closing(predict_tiles(scenes, executor, self._tile_score, cache)) as results:
            for result in results:
                if isinstance(result, TileResult):
                    yield result
                else:
                    view = result[0].view
                    yield self._select(view, self._fuse([self._merge(tiling, view) for tiling in result], view.gsd_m))

    def _merge(self, tiling: TiledScene, view: SceneView) -> list[Detections]:
        """Each variant's objects at one scale, in the pixels of `view`."""
        by_variant = []
        for variant in range(len(self.ensemble.variants)):
            objects = tiling.merge(variant, self._variant_score)
            if tiling.view is not view:
                quads = view.from_raster(tiling.view.to_raster(corners(objects.boxes).numpy()))
                objects = replace(objects, boxes=from_corners(torch.from_numpy(quads)))
            by_variant.append(objects)
        return by_variant

    def _fuse(self, by_scale: list[list[Detections]], gsd_m: float | None) -> Detections:
        by_member, flips = [], 1 + self.settings.flip
        for index, (member, calibration) in enumerate(zip(self.members, self.calibrations, strict=True)):
            views = list(itertools.chain(*(variants[index * flips :][:flips] for variants in by_scale)))
            objects = fuse_views(views, vote=self.settings.merge != "nms")
            objects = objects[_plausible(objects, member.info, gsd_m)]
            names = list(map(self.aliases, member.classes))
            objects = as_member(objects, names, self.classes, calibration)
            # Two guesses at one object are one box, once an alias has made their classes one.
            by_member.append(objects.suppress(NMS_IOU) if len(ClassList(names).names) < len(names) else objects)
        if len(by_member) == 1:
            return by_member[0]
        kept, boxes = fuse_members(pooled := Detections.join(by_member), vote=self.settings.merge == "vote")
        return replace(pooled[kept], boxes=boxes)

    def _select(self, view: SceneView, objects: Detections) -> SceneResult:
        scores, thresholds = objects.scores.numpy(), np.array(list(self.min_scores.values()))
        passing = reported = scores >= thresholds[objects.labels.numpy()]
        if not self._keeps_second_guesses and len(thresholds) > 1 and len(objects) > 1:
            rivals = torch.from_numpy(np.flatnonzero(scores >= thresholds.min()))
            likeliest = rivals[_first_guesses(objects[rivals])]
            reported = passing & np.isin(np.arange(len(scores)), likeliest.numpy())
        return SceneResult(view, objects, reported, ~passing & (scores >= self._floor))

    def announce(self) -> None:
        for member, precision in zip(self.members, self._precisions(), strict=True):
            if precision:
                where = "Dask's workers" if self.settings.scheduler else member.device
                log.info("Model: %s, on %s in %s. Terms: %s.", member.name, where, precision, member.info.terms)
        ranges, gsd_m = [member.gsd_range_m for member in self.members if member.gsd_range_m], self.settings.gsd
        if gsd_m and ranges and gsd_m > max(map(max, ranges)) * MAX_ENLARGEMENT:
            log.warning("--gsd %g is in metres, and the model is made for %g to %g m.", gsd_m, *ranges[0])
        if len(self.members) > 1 and not all(self.calibrations):
            log.warning(UNCALIBRATED_WARNING)

    def describe_thresholds(self, classes: Iterable[str]) -> str:
        scores = {name: self.min_scores[name] for name in classes}
        if len(set(scores.values())) == 1:
            return f"{min(scores.values()):g}"
        return ", ".join(f"{score:g} for {name}" for name, score in scores.items())

    @cached_property
    def _model_files(self) -> list[Path | None]:
        return [None if isinstance(source, TileDetector) else model_path(source) for source in self.settings.models]

    @property
    def files(self) -> list[PathLike]:
        """The models and calibrations, which no output may replace."""
        return [*filter(None, self._model_files), *as_list(self.settings.calibration or [])]

    @property
    def model_records(self) -> list[dict[str, str]]:
        """For provenance. The hash is the file's, or the weights' where the model did not come from one."""
        return [
            {"name": member.name, "sha256": _sha256(file) if file else member.weights, "terms": member.info.terms}
            for member, file in zip(self.members, self._model_files, strict=True)
        ]

    @property
    def settings_record(self) -> dict[str, Any]:
        """For provenance: all that decides the boxes, as JSON values."""
        settings = self.settings
        return {
            "min_score": self.min_scores if len(set(self.min_scores.values())) > 1 else min(self.min_scores.values()),
            "aliases": self.aliases.renames,
            "weights": [member.weights for member in self.members],
            "calibration": [display_name(file) for file in as_list(settings.calibration or [])],
            "calibrated": all(self.calibrations),
            "precision": self._precisions(),
            "scales": sorted(map(float, self.scales)),
            "bands": self.bands and list(map(int, self.bands)),
            "tile": self.tile_px,
            "overlap": self.overlap_px,
            **{name: getattr(settings, name) for name in ("flip", "merge", "gsd", "pixel_size", "fit_px")},
        }

    def __str__(self) -> str:
        settings = self.settings
        members = " + ".join(
            f"{member.name} in {precision}" if precision else member.name
            for member, precision in zip(self.members, self._precisions(), strict=True)
        )
        if len(self.members) > 1:
            members += ", calibrated" if all(self.calibrations) else ", pooled WITHOUT calibration"
        sizing = f"tiles of up to {self.tile_px} with overlap {self.overlap_px}"
        if settings.fit_px:
            sizing = f"images resized to fit {settings.fit_px} pixels"
        scales = f"scale{'s' * (len(self.scales) > 1)} {', '.join(f'{scale:g}' for scale in sorted(self.scales))}"
        merge = f", merged by {settings.merge}" * (settings.merge != "auto")
        lowest = min(*self.min_scores.values(), self._floor)
        return f"{members}; {scales}{' and mirrored' * settings.flip}{merge}; {sizing}; scores from {lowest:g}"

    def _precisions(self) -> list[str | None]:
        """A cluster's workers each choose for their own hardware."""
        return [member.asked_precision if self.settings.scheduler else member.precision for member in self.members]

    def _default_thresholds(self, raw_scores: bool) -> list[float]:
        """A model's own thresholds hold only for its own scores. Classes that an alias joins take their mean."""
        if not raw_scores:
            return [_USUAL_MIN_SCORE] * len(self.classes.names)
        info, by_class = self.members[0].info, [list[float]() for _ in self.classes.names]
        for name in info.classes:
            threshold = info.class_min_scores.get(name, info.min_score or _USUAL_MIN_SCORE)
            by_class[self.classes.find(self.aliases(name))].append(threshold)
        return list(map(fmean, by_class))

    def _usual_tiling(self, member: BasePredictor) -> tuple[int, int]:
        if member.info.crop_px or member.info.taught_by_fit:
            return SMALL_MODELS_TILING
        # RTMDet averages over its whole tile, and a custom detector may take only one size.
        takes_any_tile = isinstance(member, Predictor) and isinstance(member.model.detector, Detector)
        return LARGE_MODELS_TILING if takes_any_tile and not self.settings.as_published else PAPERS_TILING

    def _shared_input(self) -> tuple[Sequence[int] | None, bool]:
        """The bands, and whether they are radar. Each tile is read once for all the members."""
        infos = [member.info for member in self.members]
        if len({info.radar for info in infos}) > 1:
            raise SettingsError("Some of the models are for radar and some are not; give models of one kind.")
        if self.settings.bands is None and len({info.band_numbers for info in infos}) > 1:
            raise SettingsError("The models were trained on different bands, and each tile is read once; set --bands.")
        bands = self.settings.bands or infos[0].band_numbers
        for member in self.members:
            if (taken := len(member.info.mean)) != channels_for(bands):
                wanted = "one band, or three as red,green,blue" if taken == 3 else f"{taken} bands"
                raise SettingsError(f"{member.name} cannot take {len(bands or ())} bands; set --bands to {wanted}.")
        return bands, infos[0].radar

    def _shared_gsd_range(self) -> tuple[float, float] | None:
        ranges = [member.gsd_range_m for member in self.members if member.gsd_range_m]
        if not ranges:
            return None
        finest, coarsest = max(low for low, _ in ranges), min(high for _, high in ranges)
        if finest > coarsest:
            raise SettingsError(
                f"One model needs pixels of {coarsest:g} m or finer and another {finest:g} m or coarser; set --gsd."
            )
        return finest, coarsest


def _first_guesses(objects: Detections) -> torch.Tensor:
    """The indices of the boxes that no likelier box of another class covers."""
    first, second = touching_pairs(outlines := hulls(objects.boxes), outlines)
    first, second = torch.stack([first, second])[:, objects.labels[first] != objects.labels[second]]
    same = paired_iou(objects.boxes[first], objects.boxes[second]) > _SAME_OBJECT_IOU
    return suppress(objects.scores, first[same], second[same])


def _plausible(objects: Detections, info: ModelInfo, gsd_m: float | None) -> torch.Tensor:
    """Whether each box has an area, and a length that its class can have."""
    has_area = objects.boxes[:, 2:4].amin(1) > 0
    if not gsd_m or not info.class_lengths_m:
        return has_area
    limits = torch.tensor([info.class_lengths_m.get(name, (0, math.inf)) for name in info.classes])[objects.labels]
    lengths_m = objects.boxes[:, 2:4].amax(1) * gsd_m
    return has_area & (limits[:, 0] <= lengths_m) & (lengths_m <= limits[:, 1])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _predictor(source: ModelSource, settings: InferenceSettings) -> BasePredictor:
    if isinstance(source, Predictor):  # it is used as it is, unless the settings ask for something else
        usual = (source.asked_device, source.asked_precision, source.fit_px)
        device = usual[0] if settings.device == "auto" else settings.device
        asked = (device, usual[1] if settings.precision == "auto" else settings.precision, settings.fit_px or usual[2])
        return source if asked == usual else Predictor(source.model, *asked)
    if isinstance(source, TileDetector):
        return CustomPredictor(source, settings.fit_px)
    return Predictor(load_model(source), settings.device, settings.precision, settings.fit_px)
