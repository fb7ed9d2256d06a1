"""What a training run is told, saved with it as resolved."""

import math
from dataclasses import dataclass

from rsdet.errors import SettingsError


@dataclass(frozen=True)
class TrainingSettings:
    architecture: str
    steps: int | None = None  # the schedule's length, or
    seconds: float | None = None  # the time that it must fit
    crop: int = 256
    batch: int = 8
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    min_zoom: float = 0.55
    max_zoom: float = 1.5
    background_share: float = 0.12  # of the crops, placed at random and not on an object
    bands: tuple[int, ...] | None = None
    gsd_range_m: tuple[float, float] | None = None  # georeferenced scenes are resampled into it
    rotate_taps: bool = False  # HA-RDet's, by the object's true angle
    seed: int = 0

    def __post_init__(self) -> None:
        lengths = {"--steps": self.steps, "--time": self.seconds}
        for flag, value in (lengths | {"--batch": self.batch, "--learning-rate": self.learning_rate}).items():
            if value is not None and not 0 < value < math.inf:
                raise SettingsError(f"{flag} is {value}; give more than 0.")
        if not 64 <= self.crop <= 2048 or self.crop % 32:
            raise SettingsError(f"--crop is {self.crop}; give a multiple of 32 from 64 to 2048.")
        if not 0 <= self.seed < 1 << 32:
            raise SettingsError(f"--seed is {self.seed}; give 0 to {(1 << 32) - 1}.")

    def progress(self, step: int, elapsed_s: float) -> float:
        """How much of the schedule is done, from 0 to 1."""
        return min(1.0, elapsed_s / self.seconds if self.seconds else step / (self.steps or 1))
