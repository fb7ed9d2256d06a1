"""What a model file says about its model."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.scene_record import SceneRecord
from rsdet.support.image_ops import channels_for

FORMAT_VERSION = 3  # earlier versions lack the later fields of `ModelInfo` and of `SceneRecord`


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
    crop_px: int | None = None  # if objects too long for a training crop of this side were taught reduced
    taught_by_fit: bool = False  # its proposals' objectness then peaks once on each object
    min_score: float | None = None  # the threshold that did best on validation data
    class_min_scores: dict[str, float] = field(default_factory=dict)  # at which each class's count came out right
    class_lengths_m: dict[str, tuple[float, float]] = field(default_factory=dict)  # shortest and longest plausible
    inherited_scenes: int = 0  # this many of `training_scenes`, the first, are its starting model's
    rates_fit: bool = False  # without `taught_by_fit`, its objectness still says how well a box fits
    radar: bool = False  # it takes radar amplitude, not an optical picture

    def __post_init__(self) -> None:
        if not self.classes or not all(
            isinstance(text, str) for text in (self.architecture, self.terms, *self.classes)
        ):
            raise ValueError("its architecture, terms and classes must be text")
        counts_agree = len(self.mean) == len(self.std) == channels_for(self.band_numbers)
        if not counts_agree or not math.isfinite(sum(self.mean + self.std)) or min(self.std) <= 0:
            raise ValueError("its normalisation is not a mean and a deviation for each band")
        if self.gsd_range_m is not None and not 0 < self.gsd_range_m[0] <= self.gsd_range_m[1] < math.inf:
            raise ValueError("its range of ground resolution is not from finer to coarser")
        if not (self.crop_px is None or self.crop_px > 0) or not 0 <= (self.min_score or 0) <= 1:
            raise ValueError("its crop or its score threshold is out of range")
        if not all(0 <= score <= 1 for score in self.class_min_scores.values()):
            raise ValueError("a class's score threshold is out of range")
        if not all(0 <= shortest < longest for shortest, longest in self.class_lengths_m.values()):
            raise ValueError("a class's range of lengths is not from shorter to longer")

    def with_bands(self, numbers: tuple[int, ...] | None) -> Self:
        """A further band is normalised like the last."""
        count = channels_for(numbers)
        mean, std = ((*values, *values[-1:] * count)[:count] for values in (self.mean, self.std))
        return replace(self, band_numbers=numbers, mean=mean, std=std)

    def concealed(self) -> Self:
        """For a model file, which may be shared: without the names of scenes and folders, which often name a place."""
        scenes = tuple(dict.fromkeys(scene.concealed() for scene in self.training_scenes))
        calibration = self.calibration and replace(
            self.calibration,
            detector="",
            made_for=self.architecture,
            fitted_on=self.calibration.fitted_on.partition(" of ")[0],
        )
        return replace(self, training_scenes=scenes, calibration=calibration)

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text).items()
        }
        values["training_scenes"] = tuple(SceneRecord(*scene) for scene in values["training_scenes"])
        values["calibration"] = values["calibration"] and Calibration.from_dict(values["calibration"])
        values["class_lengths_m"] = {name: tuple(span) for name, span in values.get("class_lengths_m", {}).items()}
        if values["architecture"] == "strip-rcnn-n" and "radar" not in values:  # before format 3, it had another neck
            values |= {"architecture": "strip-rcnn-n-v1", "rates_fit": "taught_by_fit" not in values}  # as in format 1
        return cls(**values)
