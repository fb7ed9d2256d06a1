"""One or several models, at one or several scales, over whole scenes."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import shapely
import torch

import rsdet
from rsdet.checkpoints.store import load_model
from rsdet.classes import ClassList
from rsdet.detection.execution.dask import cluster_executor
from rsdet.detection.execution.local import local_executor
from rsdet.detection.execution.prefetch import Scales, TileResult, predict_tiles
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.fusion import UNCALIBRATED_WARNING, as_member, fuse_members, fuse_views, member_calibrations
from rsdet.detection.predictor import BasePredictor, CustomPredictor, Predictor, TileDetector
from rsdet.detection.settings import InferenceSettings, ModelSource
from rsdet.detection.tiling import TiledScene
from rsdet.detection.tta import TileDetections, TTAEnsemble
from rsdet.errors import SettingsError
from rsdet.geometry.boxes import corners, from_corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import MAX_TILE, Tile
from rsdet.imagery.view import MAX_ENLARGEMENT, SceneView
from rsdet.support.files import as_list
from rsdet.support.image_ops import channels_for

log = logging.getLogger(__name__)

_USUAL_MIN_SCORE = 0.3
_FUSED_FROM_SCORE = 0.05  # weak boxes count too, where several opinions are fused or calibrated
_PIECE_SCORE = 0.1  # tiles report down to this whatever is asked, since a weak piece may complete a strong one


@dataclass(frozen=True)
class SceneResult:
    view: SceneView
    objects: Detections  # best first, in the view's pixels; fused scores may lie under `min_score`


class InferencePipeline:
    def __init__(self, settings: InferenceSettings) -> None:
        self.settings = settings
        self.scales = sorted(set(settings.scales or (1,)), key=lambda scale: (abs(math.log(scale)), scale))
        self.members = members = [_predictor(source, settings) for source in settings.models]
        self.ensemble = TTAEnsemble(members, settings.flip)
        self.classes = ClassList(name for member in members for name in member.classes)
        trained_bands = {member.info.band_numbers for member in members}
        if settings.bands is None and len(trained_bands) > 1:
            raise SettingsError("The models were trained on different bands, and each tile is read once; set --bands.")
        self.bands = settings.bands or trained_bands.pop()
        for member in members:
            if (taken := len(member.info.mean)) != channels_for(self.bands):
                wanted = "one band, or three as red,green,blue" if taken == 3 else f"{taken} bands"
                raise SettingsError(
                    f"{member.name} cannot take {len(self.bands or ())} bands; set --bands to {wanted}."
                )
        self.calibrations = member_calibrations(
            [member.name for member in members],
            as_list(settings.calibration or []),
            [member.info.calibration for member in members],
            settings.uncalibrated,
        )
        # A model's own threshold holds only for its own scores.
        raw_scores = len(members) == 1 and not any(self.calibrations)
        default_score = (raw_scores and members[0].info.min_score) or _USUAL_MIN_SCORE
        self.min_score = default_score if settings.min_score is None else settings.min_score
        fused = not raw_scores or settings.flip or len(self.scales) > 1
        self._variant_score = min(self.min_score, _FUSED_FROM_SCORE) if fused else self.min_score
        self._tile_score = min(self._variant_score, _PIECE_SCORE)
        self._gsd_range_m = None if settings.gsd else self._shared_gsd_range()
        # A missing device is refused here, before any work. A cluster's workers each choose for their own hardware.
        self._precisions = [member.asked_precision if settings.scheduler else member.precision for member in members]

    @property
    def fingerprint(self) -> str:
        """Differs whenever a tile's boxes might."""
        members = [member.fingerprint for member in self.members]
        return f"{rsdet.__version__} {members} {self.settings.flip} {self._tile_score}"

    def tile(self, scene: Scene, area: shapely.Geometry | None = None) -> Scales:
        settings = self.settings
        views = (SceneView(scene, gsd_m=settings.gsd, gsd_range_m=self._gsd_range_m, scale=at) for at in self.scales)
        sizes = (MAX_TILE, MAX_TILE // 5) if settings.fit_px else (settings.tile, settings.overlap_px)
        return [TiledScene(view, *sizes, area) for view in views]

    def predict(
        self, scenes: Iterable[Scales], tiles: int, cache: TileCache | None = None
    ) -> Generator[TileResult | SceneResult]:
        """For each scene in order, its tiles as they finish and then its objects. `tiles` is a rough total."""
        if self.settings.scheduler:
            running = cluster_executor(self.ensemble, self.settings.scheduler)
        else:
            running = local_executor(self.ensemble, tiles, self.settings.fit_px or self.settings.tile)
        finished: dict[TiledScene, dict[Tile, TileDetections]] = defaultdict(dict)
        with running as executor, closing(predict_tiles(scenes, executor, self._tile_score, cache)) as results:
            for result in results:
                if isinstance(result, TileResult):
                    if result.detections:
                        finished[result.tiling][result.tile] = result.detections
                    yield result
                else:
                    view = result[0].view
                    yield SceneResult(view, self._fuse([self._merge(at, finished.pop(at, {}), view) for at in result]))

    def _merge(self, tiling: TiledScene, by_tile: Mapping[Tile, TileDetections], view: SceneView) -> list[Detections]:
        """Each variant's objects at one scale, in the pixels of `view`."""
        by_variant = []
        for variant in range(len(self.ensemble.variants)):
            objects = tiling.merge({tile: boxes[variant] for tile, boxes in by_tile.items()}, self._variant_score)
            if tiling.view is not view:
                quads = view.from_raster(tiling.view.to_raster(corners(objects.boxes).numpy()))
                objects = replace(objects, boxes=from_corners(torch.from_numpy(quads)))
            by_variant.append(objects)
        return by_variant

    def _fuse(self, by_scale: list[list[Detections]]) -> Detections:
        by_member, flips = [], 1 + self.settings.flip
        for index, (member, calibration) in enumerate(zip(self.members, self.calibrations, strict=True)):
            views = list(itertools.chain(*(variants[index * flips :][:flips] for variants in by_scale)))
            objects = fuse_views(views, vote=self.settings.merge != "nms")
            by_member.append(as_member(objects, member.classes, self.classes, calibration))
        if len(by_member) == 1:
            return by_member[0]
        kept, boxes = fuse_members(pooled := Detections.join(by_member), vote=self.settings.merge == "vote")
        return replace(pooled[kept], boxes=boxes)

    def announce(self) -> None:
        for member, precision in zip(self.members, self._precisions, strict=True):
            if precision:
                where = "Dask's workers" if self.settings.scheduler else member.device
                log.info("Model: %s, on %s in %s. Terms: %s.", member.name, where, precision, member.info.terms)
        ranges, gsd_m = [member.gsd_range_m for member in self.members if member.gsd_range_m], self.settings.gsd
        if gsd_m and ranges and gsd_m > max(map(max, ranges)) * MAX_ENLARGEMENT:
            log.warning("--gsd %g is in metres, and the model is made for %g to %g m.", gsd_m, *ranges[0])
        if len(self.members) > 1 and not all(self.calibrations):
            log.warning(UNCALIBRATED_WARNING)

    def __str__(self) -> str:
        settings = self.settings
        members = " + ".join(
            f"{member.name} in {precision}" if precision else member.name
            for member, precision in zip(self.members, self._precisions, strict=True)
        )
        if len(self.members) > 1:
            members += ", calibrated" if all(self.calibrations) else ", pooled WITHOUT calibration"
        sizing = f"tiles of up to {settings.tile} with overlap {settings.overlap_px}"
        if settings.fit_px:
            sizing = f"images resized to fit {settings.fit_px} pixels"
        scales = f"scale{'s' * (len(self.scales) > 1)} {', '.join(f'{scale:g}' for scale in sorted(self.scales))}"
        merge = f", merged by {settings.merge}" * (settings.merge != "auto")
        return f"{members}; {scales}{' and mirrored' * settings.flip}{merge}; {sizing}; scores from {self.min_score:g}"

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


def _predictor(source: ModelSource, settings: InferenceSettings) -> BasePredictor:
    if isinstance(source, Predictor):  # it is used as it is, unless the settings ask for something else
        usual = (source.asked_device, source.asked_precision, source.fit_px)
        device = usual[0] if settings.device == "auto" else settings.device
        asked = (device, usual[1] if settings.precision == "auto" else settings.precision, settings.fit_px or usual[2])
        return source if asked == usual else Predictor(source.model, *asked)
    if isinstance(source, TileDetector):
        return CustomPredictor(source, settings.fit_px)
    return Predictor(load_model(source), settings.device, settings.precision, settings.fit_px)
