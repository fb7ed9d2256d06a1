"""One or several models, at one or several scales, over whole scenes."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import shapely
import torch
from numpy.typing import NDArray

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.store import load_model
from rsdet.classes import ClassList
from rsdet.detection.fusion import (
    UNCALIBRATED_WARNING,
    as_member,
    check_merge,
    fuse_members,
    fuse_views,
    member_calibrations,
)
from rsdet.detection.journal import Journal
from rsdet.detection.options import listed_models
from rsdet.detection.predictor import Predictor, TileDetector
from rsdet.detection.sweep import Sweep, SweepSettings
from rsdet.errors import SettingsError
from rsdet.files import PathLike, as_list
from rsdet.geometry.boxes import corners, from_corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import MAX_TILE, Tile, check_scales

log = logging.getLogger(__name__)

_FUSED_FROM_SCORE = 0.05


class Panel:
    """Shows each tile to every member, and mirrored too if asked, as if they were one detector.

    Each showing has class numbers of its own, so that seams are mended within it and not across.
    """

    def __init__(self, members: Sequence[TileDetector], flip: bool, gsd_range_m: tuple[float, float] | None) -> None:
        self.showings = list(itertools.product(members, (False, True)[: 1 + flip]))
        self.classes = tuple(name for member, _ in self.showings for name in member.classes)
        self.gsd_range_m = gsd_range_m
        self._first_labels = [0, *itertools.accumulate(len(member.classes) for member, _ in self.showings)]

    @property
    def fingerprint(self) -> str:
        return " ".join(f"{member.fingerprint} {mirrored}" for member, mirrored in self.showings)

    def __call__(self, pixels: NDArray[np.uint8], min_score: float) -> Detections:
        parts = []
        for (member, mirrored), first_label in zip(self.showings, self._first_labels, strict=False):
            rows = member(np.ascontiguousarray(pixels[:, ::-1]) if mirrored else pixels, min_score).rows()
            if mirrored:
                rows[:, 0], rows[:, 4] = pixels.shape[1] - rows[:, 0], -rows[:, 4]
            rows[:, 6] += first_label
            parts.append(rows)
        return Detections.from_rows(torch.cat(parts))

    def by_showing(self, found: Detections) -> list[Detections]:
        own = (
            found[(found.labels >= first) & (found.labels < end)]
            for first, end in itertools.pairwise(self._first_labels)
        )
        return [replace(part, labels=part.labels - first) for part, first in zip(own, self._first_labels, strict=False)]


class Engine:
    def __init__(
        self,
        min_score: float,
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
    ) -> None:
        self.settings = SweepSettings(min_score, MAX_TILE if fit_px else tile, overlap, gsd)
        check_merge(merge)
        check_scales(scales or (1,))
        if fit_px and scales:
            raise SettingsError(f"This benchmark resizes every image to fit {fit_px} pixels; leave --scales out.")
        self.scales = sorted(set(scales or (1,)), key=lambda scale: (abs(np.log(scale)), scale))
        self.min_score, self.fit_px, self.flip, self.merge = min_score, fit_px, flip, merge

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
        own = [info.calibration if info else None for info in self.infos]
        self.calibrations = member_calibrations(self.names, as_list(calibration or []), own, uncalibrated)
        self.classes = ClassList(name for member in self.members for name in member.classes)
        self._panel = Panel(self.members, flip, None if gsd else self._shared_gsd_range())

    def listen_below_min_score(self) -> None:
        """For a threshold on fused scores: weak opinions count too, where several are fused or calibrated."""
        if len(self._panel.showings) * len(self.scales) > 1 or any(self.calibrations):
            self.settings = replace(self.settings, min_score=min(self.min_score, _FUSED_FROM_SCORE))

    def sweeps(self, scene: Scene, area: shapely.Geometry | None = None) -> list[Sweep]:
        """One for each scale, the nearest to 1 first."""
        return [Sweep(scene, self._panel, self.settings, area, scale) for scale in self.scales]

    def find(
        self,
        sweeps: Sequence[Sweep],
        journal: Journal | None = None,
        on_tile: Callable[[Sweep, Tile, NDArray[np.uint8] | None], object] | None = None,
    ) -> Detections:
        """A scene's objects, best first, in the pixels of the first sweep's view."""
        by_scale = []
        for sweep in sweeps:
            found = sweep.run(journal, on_tile)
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
                log.info(
                    "Model: %s, on %s in %s. Terms: %s.",
                    member.name,
                    member.device,
                    member.precision,
                    member.info.terms,
                )
        if len(self.members) > 1 and not all(self.calibrations):
            log.warning(UNCALIBRATED_WARNING)

    def __str__(self) -> str:
        members = " + ".join(
            f"{name} in {member.precision}" if isinstance(member, Predictor) else name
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
