"""What a model file says about its model."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from rsdet.checkpoints.calibration import Calibration

FORMAT_VERSION = 1


class SceneRecord(NamedTuple):
    name: str
    split: str | None
    sketch: str | None  # a 64-bit hash of the picture, in hexadecimal


@dataclass(frozen=True)
class ModelInfo:
    architecture: str
    classes: tuple[str, ...]
    terms: str = "none stated"
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    bands: tuple[str, ...] = ("red", "green", "blue")
    band_numbers: tuple[int, ...] | None = None  # if it was trained on chosen bands in place of those
    gsd_range_m: tuple[float, float] | None = None
    calibration: Calibration | None = None
    training_scenes: tuple[SceneRecord, ...] = ()

    def __post_init__(self) -> None:
        if not self.classes or not all(
            isinstance(text, str) for text in (self.architecture, self.terms, *self.classes)
        ):
            raise ValueError("its architecture, terms and classes must be text")
        if (
            len(self.mean) != 3
            or len(self.std) != 3
            or not math.isfinite(sum(self.mean + self.std))
            or min(self.std) <= 0
        ):
            raise ValueError("its normalisation is not three means and three deviations")
        if self.gsd_range_m is not None and not 0 < self.gsd_range_m[0] <= self.gsd_range_m[1] < math.inf:
            raise ValueError("its range of ground resolution is not from finer to coarser")

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text).items()
        }
        values["training_scenes"] = tuple(SceneRecord(*scene) for scene in values["training_scenes"])
        values["calibration"] = values["calibration"] and Calibration.from_dict(values["calibration"])
        return cls(**values)
