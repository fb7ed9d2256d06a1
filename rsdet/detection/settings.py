"""The inference settings that `detect`, `eval` and `calibrate` share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rsdet.classes import Aliases
from rsdet.detection.thresholds import MinScore, parse_min_score
from rsdet.errors import SettingsError
from rsdet.imagery.tiles import check_scales, check_tiling, default_overlap
from rsdet.support.files import PathLike

if TYPE_CHECKING:
    from rsdet.detection.predictor import TileDetector

type ModelSource = PathLike | TileDetector | None  # None is the bundled model

MERGES = ("auto", "nms", "vote")
_MIN_OVERLAP = 16
# Each is a tile's side and the overlap. They compute a pixel 1.54, 1.23 and 1.19 times. Larger tiles gain little more,
# and a large model's would take gigabytes.
PAPERS_TILING, LARGE_MODELS_TILING, SMALL_MODELS_TILING = (1024, 200), (1280, 128), (1536, 128)


@dataclass(frozen=True, kw_only=True)
class InferenceSettings:
    """Each field but the last three is a keyword of the three functions, and a flag of their commands."""

    model: ModelSource | Sequence[ModelSource] = None  # several are an ensemble
    min_score: MinScore = None
    aliases: Aliases = None
    calibration: PathLike | Sequence[PathLike] | None = None  # one for each model
    uncalibrated: bool = False
    scales: Sequence[float] | None = None
    flip: bool = False
    merge: str = "auto"
    gsd: float | None = None
    pixel_size: float | None = None  # in metres, for rasters without a CRS
    bands: Sequence[int] | None = None
    tile: int | None = None
    overlap: int | None = None
    device: str = "auto"
    precision: str = "auto"  # auto, fp32, bf16, fp16 or int8
    scheduler: str | None = None  # a Dask scheduler's address
    fit_px: int | None = None  # a benchmark's protocol resizes each whole image to fit this side
    as_published: bool = False  # a benchmark's protocol gives the papers' models the papers' tiles
    score_floor: float | None = None  # boxes under their threshold are found too, down to this score

    def __post_init__(self) -> None:
        check_tiling(*self.tiling(SMALL_MODELS_TILING), _MIN_OVERLAP)
        check_merge(self.merge)
        check_scales(self.scales or (1,))
        parse_min_score(self.min_score)
        for flag, metres in (("--gsd", self.gsd), ("--pixel-size", self.pixel_size)):
            if metres is not None and not 0 < metres < math.inf:
                raise SettingsError(f"{flag} is {metres}; give a pixel size in metres, above 0.")
        if self.fit_px and self.scales:
            raise SettingsError(f"This benchmark resizes every image to fit {self.fit_px} pixels; leave --scales out.")

    @property
    def models(self) -> list[ModelSource]:
        if isinstance(self.model, Sequence) and not isinstance(self.model, str):
            return list(self.model) or [None]
        return [self.model]

    def tiling(self, usual: tuple[int, int]) -> tuple[int, int]:
        """The largest tile and the overlap. `usual` suits the models, and serves where the user sets neither."""
        if self.tile is None:
            tile, overlap = usual
        else:
            tile, overlap = self.tile, max(default_overlap(self.tile), _MIN_OVERLAP)
        return tile, overlap if self.overlap is None else self.overlap


def check_merge(merge: str) -> None:
    if merge not in MERGES:
        raise SettingsError(f"--merge cannot be {merge!r}; choose from {', '.join(MERGES)}.")
