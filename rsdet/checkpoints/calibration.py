"""A map from one detector's scores to the IoU that its boxes have. Plain data."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rsdet.errors import ModelError
from rsdet.support.files import staged
from rsdet.support.redaction import cause_of, display_name

FORMAT_VERSION = 2  # version 1 lacks the last three fields
_QUANTILES = 41
_RAW_SHARE = 1e-3  # of the raw score, to keep in order the boxes that a flat stretch would tie


@dataclass(frozen=True)
class Calibration:
    """Linear between its points, and level beyond them."""

    scores: tuple[float, ...]
    ious: tuple[float, ...]
    detector: str = ""  # how it was run, in words
    fitted_on: str = ""
    made_for: str = ""  # the name of the model, or of its saved results
    weights: str = ""  # their digest, where it is known
    quantiles: tuple[float, ...] = ()  # of the raw scores, by which results that name no weights are told apart

    def __post_init__(self) -> None:
        scores, ious = np.array([self.scores, self.ious], float)
        rising = (np.diff(scores) > 0).all() and (np.diff(ious) >= 0).all()
        if not (len(scores) and rising and np.isfinite(scores).all() and 0 <= ious[0] <= ious[-1] <= 1):
            raise ValueError("its scores must rise, and its IoUs rise from 0 to at most 1")

    @classmethod
    def fit(
        cls,
        scores: NDArray[np.float64],
        ious: NDArray[np.float64],
        detector: str,
        fitted_on: str,
        made_for: str = "",
        weights: str = "",
    ) -> Self:
        """By isotonic regression."""
        from scipy.optimize import isotonic_regression  # slow to import

        distinct, index, counts = np.unique(scores, return_inverse=True, return_counts=True)
        fitted = isotonic_regression(np.bincount(index, ious) / counts, weights=counts)
        ends = np.unique([*fitted.blocks[:-1], *(fitted.blocks[1:] - 1)])
        points = tuple(distinct[ends].tolist()), tuple(fitted.x[ends].clip(0, 1).round(6).tolist())
        quantiles = tuple(np.quantile(scores, np.linspace(0, 1, _QUANTILES)).round(4).tolist())
        return cls(*points, detector, fitted_on, made_for, weights, quantiles)

    def __call__(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        return (1 - _RAW_SHARE) * np.interp(scores, self.scores, self.ious) + _RAW_SHARE * scores.clip(0, 1)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        detector = str(values["detector"])
        # Version 1 has the name only at the start of the description.
        made_for = values.get("made_for", re.split(r" in (?:auto|fp32|bf16|fp16|int8); ", detector)[0])
        return cls(
            tuple(values["scores"]),
            tuple(values["ious"]),
            detector,
            str(values["fitted_on"]),
            str(made_for),
            str(values.get("weights", "")),
            tuple(map(float, values.get("quantiles", ()))),
        )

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
                f"{display_name(path)} is not a readable calibration ({cause_of(error)}); check the path, or make one "
                "with `rsdet calibrate`."
            ) from None
