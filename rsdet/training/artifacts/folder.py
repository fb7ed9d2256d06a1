"""A run's folder, and the settings saved in it."""

import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from rsdet.checkpoints.info import ModelInfo
from rsdet.errors import TrainingError
from rsdet.support.files import sole_writer, staged
from rsdet.training.config.settings import TrainingSettings

FORMAT_VERSION = 3
_BEFORE_3 = {"mining_rounds": 0, "learn_angles": False}
_IMPLIED_BY_VERSION = {1: {"val": 0, "reduce_long": False} | _BEFORE_3, 2: _BEFORE_3}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoint = path / "model.safetensors", path / "checkpoint.pt"
        self.metrics, self.curves = path / "metrics.jsonl", path / "curves.png"
        self.validation, self.areas = path / "validation.json", path / "areas.gpkg"
        self.settings, self.skipped = path / "settings.json", path / "skipped.txt"
        self.labels, self.pack = path / "labels.png", path / "pack"
        self.reports = (
            self.settings,
            self.metrics,
            self.curves,
            self.validation,
            self.areas,
            self.skipped,
            self.labels,
        )

    def check(self, resume: bool) -> None:
        if not resume and (self.checkpoint.exists() or self.model.exists()):
            raise TrainingError(
                f"{self.path} already holds a run; add --resume to go on with it, or choose another --out."
            )
        if resume and not self.checkpoint.exists() and self.model.exists():
            raise TrainingError(f"{self.checkpoint} is missing; to train on, start a new run --from {self.model}.")
        if resume and not self.checkpoint.exists() and not self.settings.exists():
            raise TrainingError(f"{self.path} holds no run to resume; check the path, or leave --resume out.")
        is_ours = self.settings.is_file() and self.settings.read_bytes().lstrip(b"{ \r\n").startswith(
            b'"format_version"'
        )
        for path in (*self.reports, self.pack):
            if path.exists() and not is_ours and not resume:
                raise TrainingError(f"The run would replace {path}; choose another --out.")

    def locked(self, is_writer: bool) -> AbstractContextManager[None]:
        """Under torchrun, only the first process writes."""
        return sole_writer(self.path, is_folder=True) if is_writer else nullcontext()

    def write_settings(self, settings: TrainingSettings, info: ModelInfo) -> None:
        saved = {"format_version": FORMAT_VERSION, "settings": asdict(settings), "model": json.loads(info.to_json())}
        with staged(self.settings) as draft:
            draft.write_text(json.dumps(saved, indent=1), "utf-8")

    def read_settings(self) -> tuple[TrainingSettings, ModelInfo]:
        try:
            saved = json.loads(self.settings.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                raise TrainingError(f"{self.path} was written by a newer rsdet; upgrade rsdet.")
            info = ModelInfo.from_json(json.dumps(saved["model"]))
            values = saved["settings"] | _IMPLIED_BY_VERSION.get(saved["format_version"], {})
            values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
            return replace(TrainingSettings(**values), architecture=info.architecture), info
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TrainingError(
                f"{self.settings} is missing or damaged; start a new run with --from {self.model}."
            ) from error
