"""One or several models, at one or several scales, over whole scenes."""

import logging
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import shapely
import torch

import rsdet
from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.store import load_model
from rsdet.classes import ClassList
from rsdet.detection.execution.dask import cluster_pool
from rsdet.detection.execution.local import local_pool
from rsdet.detection.execution.prefetch import Job, Tag, run_jobs
from rsdet.detection.execution.tile_cache import Journal
from rsdet.detection.fusion import (
    UNCALIBRATED_WARNING,
    as_member,
    check_merge,
    fuse_members,
    fuse_views,
    member_calibrations,
)
from rsdet.detection.options import listed_models
from rsdet.detection.panel import Panel
from rsdet.detection.predictor import Predictor, TileDetector
from rsdet.detection.tiling import Sweep, SweepSettings
from rsdet.errors import SettingsError
from rsdet.geometry.boxes import corners, from_corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import MAX_TILE, check_scales
from rsdet.imagery.view import MAX_ENLARGEMENT
from rsdet.support.files import PathLike, as_list
from rsdet.support.image_ops import channels_for

log = logging.getLogger(__name__)

_USUAL_MIN_SCORE, _FUSED_FROM_SCORE = 0.3, 0.05


class Engine:
    def __init__(
        self,
        min_score: float | None,
        fit_px: int | None = None,
        *,
        model: PathLike | TileDetector | Sequence[PathLike | TileDetector] | None = None,
        calibration: PathLike | Sequence[PathLike] | None = None,
        uncalibrated: bool = False,
        scales: Sequence[float] | None = None,
        flip: bool = False,
        merge: str = "auto",
        gsd: float | None = None,
        bands: Sequence[int] | None = None,
        tile: int = 1024,
        overlap: int | None = None,
        device: str = "auto",
        precision: str = "auto",
        scheduler: str | None = None,
    ) -> None:
        """Without `min_score`, a model that reports its own scores has the threshold that its file states."""
        self.settings = SweepSettings(min_score or 0, MAX_TILE if fit_px else tile, overlap, gsd)
        check_merge(merge)
        check_scales(scales or (1,))
        if fit_px and scales:
            raise SettingsError(f"This benchmark resizes every image to fit {fit_px} pixels; leave --scales out.")
        self.scales = sorted(set(scales or (1,)), key=lambda scale: (abs(np.log(scale)), scale))
        self.fit_px, self.flip, self.merge = fit_px, flip, merge

        self.members = [
            source if isinstance(source, TileDetector) else Predictor(load_model(source), device, precision, fit_px)
            for source in listed_models(model)
        ]
        self.names = [getattr(member, "name", type(member).__name__) for member in self.members]
        self.infos: list[ModelInfo | None] = [getattr(member, "info", None) for member in self.members]
        trained_bands = {info.band_numbers if info else None for info in self.infos}
        if bands is None and len(trained_bands) > 1:
            raise SettingsError("The models were trained on different bands, and each tile is read once; set --bands.")
        self.bands = bands or trained_bands.pop()
        for name, info in zip(self.names, self.infos, strict=True):
            if (taken := len(info.mean) if info else 3) != channels_for(self.bands):
                wanted = "one band, or three as red,green,blue" if taken == 3 else f"{taken} bands"
                raise SettingsError(f"{name} cannot take {len(self.bands or ())} bands; set --bands to {wanted}.")
        own = [info.calibration if info else None for info in self.infos]
        self.calibrations = member_calibrations(self.names, as_list(calibration or []), own, uncalibrated)
        stated = self.infos[0] and self.infos[0].min_score
        own_scores = len(self.members) == 1 and not any(self.calibrations)
        self.min_score = min_score if min_score is not None else stated if stated and own_scores else _USUAL_MIN_SCORE
        self.settings = replace(self.settings, min_score=self.min_score)
        self.classes = ClassList(name for member in self.members for name in member.classes)
        self._panel, self.scheduler = Panel(self.members, flip), scheduler
        self._gsd_range_m = None if gsd else self._shared_gsd_range()
        for member in self.members:
            if isinstance(member, Predictor):
                self._precision(member)  # refuses a device or a precision that is not here, before any work

    def listen_below_min_score(self) -> None:
        """For a threshold on fused scores: weak opinions count too, where several are fused or calibrated."""
        if len(self._panel.showings) * len(self.scales) > 1 or any(self.calibrations):
            self.settings = replace(self.settings, min_score=min(self.min_score, _FUSED_FROM_SCORE))

    def sweeps(self, scene: Scene, area: shapely.Geometry | None = None) -> list[Sweep]:
        """One for each scale, the nearest to 1 first."""
        return [Sweep(scene, self._gsd_range_m, self.settings, area, scale) for scale in self.scales]

    @property
    def fingerprint(self) -> str:
        """Differs whenever a tile's boxes might."""
        return f"{rsdet.__version__} {self._panel.fingerprint} {self.settings.tile_score}"

    def find(
        self, jobs: Iterable[Job[Tag]], tiles: int, journal: Journal | None = None
    ) -> Generator[tuple[Job[Tag], Detections], None, None]:
        """Each scene's objects, best first, in the pixels of its first sweep's view. `tiles` is a rough total."""
        tile_px = self.fit_px or self.settings.tile
        where = cluster_pool(self._panel, self.scheduler) if self.scheduler else local_pool(self._panel, tiles, tile_px)
        with where as pool, closing(run_jobs(jobs, pool, self.settings.tile_score, journal)) as results:
            for job, by_sweep in results:
                yield job, self._fuse(job.sweeps, by_sweep)

    def _fuse(self, sweeps: Sequence[Sweep], by_sweep: Sequence[Detections]) -> Detections:
        by_scale = []
        for sweep, found in zip(sweeps, by_sweep, strict=True):
            if sweep is not sweeps[0]:
                quads = sweeps[0].view.from_raster(sweep.view.to_raster(corners(found.boxes).numpy()))
                found = replace(found, boxes=from_corners(torch.from_numpy(quads)))
            by_scale.append(self._panel.by_showing(found))
        parts, each = [], 1 + self.flip
        for index, (member, calibration) in enumerate(zip(self.members, self.calibrations, strict=True)):
            views = [view for showings in by_scale for view in showings[index * each : (index + 1) * each]]
            parts.append(
                as_member(fuse_views(views, vote=self.merge != "nms"), member.classes, self.classes, calibration)
            )
        found = Detections.join(parts)
        if len(parts) > 1:
            kept, boxes = fuse_members(found, vote=self.merge == "vote")
            found = replace(found[kept], boxes=boxes)
        return found

    def announce(self) -> None:
        for member in self.members:
            if isinstance(member, Predictor):
                where = "Dask's workers" if self.scheduler else member.device
                log.info(
                    "Model: %s, on %s in %s. Terms: %s.", member.name, where, self._precision(member), member.info.terms
                )
        ranges, gsd_m = [member.gsd_range_m for member in self.members if member.gsd_range_m], self.settings.gsd_m
        if gsd_m and ranges and gsd_m > max(map(max, ranges)) * MAX_ENLARGEMENT:
            log.warning("--gsd %g is in metres, and the model is made for %g to %g m.", gsd_m, *ranges[0])
        if len(self.members) > 1 and not all(self.calibrations):
            log.warning(UNCALIBRATED_WARNING)

    def __str__(self) -> str:
        members = " + ".join(
            f"{name} in {self._precision(member)}" if isinstance(member, Predictor) else name
            for name, member in zip(self.names, self.members, strict=True)
        )
        if len(self.members) > 1:
            members += ", calibrated" if all(self.calibrations) else ", pooled WITHOUT calibration"
        sizing = f"tiles of up to {self.settings.tile} with overlap {self.settings.overlap_px}"
        if self.fit_px:
            sizing = f"images resized to fit {self.fit_px} pixels"
        scales = f"scale{'s' * (len(self.scales) > 1)} {', '.join(f'{scale:g}' for scale in sorted(self.scales))}"
        merge = f", merged by {self.merge}" * (self.merge != "auto")
        return f"{members}; {scales}{' and mirrored' * self.flip}{merge}; {sizing}; scores from {self.min_score:g}"

    def _precision(self, member: Predictor) -> str:
        """A cluster's workers each choose for their own hardware."""
        return member.asked_precision if self.scheduler else member.precision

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
