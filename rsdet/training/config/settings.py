"""What a training run is told, saved with it as resolved. docs/training.md explains each setting."""

import difflib
import math
from dataclasses import dataclass, fields
from typing import Literal

from rsdet.errors import SettingsError

_POSITIVE = ("epochs", "steps", "seconds", "batch", "pass_size", "learning_rate", "gradient_limit", "min_zoom")
_SHARES = ("val", "background_share", "turn_share", "average_decay", "drop_path")


@dataclass(frozen=True)
class TrainingSettings:
    architecture: str
    recipe: str | None = None
    seed: int = 0
    # The schedule's length: one of these. Epochs are turned into steps when the run begins.
    epochs: float | None = None
    steps: int | None = None
    seconds: float | None = None

    val: float = 0.2
    bands: tuple[int, ...] | None = None
    gsd_range_m: tuple[float, float] | None = None
    radar: bool = False
    learn_angles: bool = True

    sampling: Literal["objects", "tiles"] = "objects"
    crop: int = 256
    batch: int = 8
    pass_size: int | None = None
    background_share: float = 0.12
    mining_rounds: int = 2
    turn_share: float = 0.6
    recolour: bool = True
    min_zoom: float = 0.55
    max_zoom: float = 1.5
    reduce_long: bool = True
    scales: tuple[float, ...] = (1,)
    overlap: int = 200
    fit: bool = False

    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    rate_drops: tuple[float, ...] = ()
    gradient_limit: float = 10
    average_decay: float = 0.998
    mixed_precision: bool = True
    drop_path: float | None = None
    rotate_taps: bool = False

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise SettingsError(f"{_flag(name)} is {value}; give more than 0.")
        for name in _SHARES:
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise SettingsError(f"{_flag(name)} is {getattr(self, name)}; give a share from 0 to under 1.")
        if not 64 <= self.crop <= 2048 or self.crop % 32:
            raise SettingsError(f"--crop is {self.crop}; give a multiple of 32 from 64 to 2048.")
        if not 0 <= self.seed < 1 << 32:
            raise SettingsError(f"--seed is {self.seed}; give 0 to {(1 << 32) - 1}.")
        if not 0 <= self.mining_rounds <= 100:
            raise SettingsError(f"mining_rounds is {self.mining_rounds}; give 0 to 100.")
        if not self.min_zoom <= self.max_zoom <= 8:
            raise SettingsError(f"max_zoom is {self.max_zoom}; give from min_zoom, {self.min_zoom}, to 8.")
        if not 0 <= self.weight_decay < math.inf or not all(0 < share < 1 for share in self.rate_drops):
            raise SettingsError("weight_decay must be 0 or more, and rate_drops shares of the schedule, as [0.6, 0.9].")
        if self.gsd_range_m and not 0 < self.gsd_range_m[0] <= self.gsd_range_m[1] < math.inf:
            raise SettingsError("--gsd-range needs the finest and the coarsest pixel size in metres, such as 0.2,0.5.")


# Where users' word for a setting is not its field's.
USER_NAMES = {"architecture": "model", "seconds": "time", "gsd_range_m": "gsd_range"}
FIELDS = {USER_NAMES.get(field.name, field.name): field.name for field in fields(TrainingSettings)}
_WITH_FLAGS = ("epochs", "steps", "seconds", "batch", "pass_size", "learning_rate", "val")


def user_name(key: str, source: str) -> str:
    name = key.strip().lower().replace("-", "_")
    if name not in FIELDS:
        guess = difflib.get_close_matches(name, FIELDS, 1)
        way_out = f"perhaps {guess[0]} is meant" if guess else f"choose from {', '.join(FIELDS)}"
        raise SettingsError(f"There is no setting named {key!r}, as in {source}; {way_out}.")
    return name


def _flag(name: str) -> str:
    return f"--{USER_NAMES.get(name, name).replace('_', '-')}" if name in _WITH_FLAGS else name
