"""A map from one detector's scores to the IoU that its boxes have. Plain data."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rsdet.errors import ModelError
from rsdet.support.files import staged

FORMAT_VERSION = 1
_RAW_SHARE = 1e-3  # of the raw score, to keep in order the boxes that a flat stretch would tie


@dataclass(frozen=True)
class Calibration:
    """Linear between its points, and level beyond them."""

    scores: tuple[float, ...]
    ious: tuple[float, ...]
    detector: str = ""
    fitted_on: str = ""

    def __post_init__(self) -> None:
        scores, ious = np.array([self.scores, self.ious], float)
        rising = (np.diff(scores) > 0).all() and (np.diff(ious) >= 0).all()
        if not (len(scores) and rising and np.isfinite(scores).all() and 0 <= ious[0] <= ious[-1] <= 1):
            raise ValueError("its scores must rise, and its IoUs rise from 0 to at most 1")

    @classmethod
    def fit(cls, scores: NDArray[np.float64], ious: NDArray[np.float64], detector: str, fitted_on: str) -> Self:
        """By isotonic regression."""
        from scipy.optimize import isotonic_regression  # slow to import

        distinct, index, counts = np.unique(scores, return_inverse=True, return_counts=True)
        fitted = isotonic_regression(np.bincount(index, ious) / counts, weights=counts)
        ends = np.unique([*fitted.blocks[:-1], *(fitted.blocks[1:] - 1)])
        return cls(
            tuple(distinct[ends].tolist()), tuple(fitted.x[ends].clip(0, 1).round(6).tolist()), detector, fitted_on
        )

    def __call__(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        return (1 - _RAW_SHARE) * np.interp(scores, self.scores, self.ious) + _RAW_SHARE * scores.clip(0, 1)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(tuple(values["scores"]), tuple(values["ious"]), str(values["detector"]), str(values["fitted_on"]))

    def save(self, path: Path) -> None:
        with staged(path) as draft:
            draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise ModelError(f"{path} was written by a newer rsdet; upgrade rsdet.")
            return cls.from_dict(values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ModelError(
                f"{path} is missing or not a calibration ({error}); make one with `rsdet calibrate`."
            ) from error
