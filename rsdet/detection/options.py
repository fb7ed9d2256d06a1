"""The inference options that `detect`, `eval` and `calibrate` share. `Engine` has their defaults."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from rsdet.support.files import PathLike

if TYPE_CHECKING:
    from rsdet.detection.predictor import TileDetector


class InferenceOptions(TypedDict, total=False):
    model: "PathLike | TileDetector | Sequence[PathLike | TileDetector] | None"  # several are an ensemble
    calibration: PathLike | Sequence[PathLike] | None  # one for each model
    uncalibrated: bool
    scales: Sequence[float] | None
    flip: bool
    merge: str  # auto, nms or vote
    gsd: float | None
    bands: Sequence[int] | None
    tile: int
    overlap: int | None
    device: str
    precision: str  # auto, fp32, bf16, fp16 or int8
    scheduler: str | None  # a Dask scheduler's address


def listed_models(model: Any) -> list[Any]:
    """None stands for the bundled model."""
    return (list(model) or [None]) if isinstance(model, Sequence) and not isinstance(model, str) else [model]
