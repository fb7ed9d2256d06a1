"""A run's folder, and the settings saved in it."""

import json
from dataclasses import asdict
from pathlib import Path

from rsdet.checkpoints.info import ModelInfo
from rsdet.errors import TrainingError
from rsdet.support.files import staged
from rsdet.training.config.settings import TrainingSettings

FORMAT_VERSION = 2
_IMPLIED_BY_VERSION_1 = {"val": 0, "reduce_long": False}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoint = path / "model.safetensors", path / "checkpoint.pt"
        self.metrics, self.curves = path / "metrics.jsonl", path / "curves.png"
        self.validation, self.areas = path / "validation.json", path / "areas.gpkg"
        self.settings, self.skipped = path / "settings.json", path / "skipped.txt"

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
        for path in (self.settings, self.metrics, self.curves, self.validation, self.areas):
            if path.exists() and not is_ours and not resume:
                raise TrainingError(f"The run would replace {path}; choose another --out.")

    def write_settings(self, settings: TrainingSettings, info: ModelInfo) -> None:
        saved = {"format_version": FORMAT_VERSION, "settings": asdict(settings), "model": json.loads(info.to_json())}
        with staged(self.settings) as draft:
            draft.write_text(json.dumps(saved, indent=1))

    def read_settings(self) -> tuple[TrainingSettings, ModelInfo]:
        try:
            saved = json.loads(self.settings.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                raise TrainingError(f"{self.path} was written by a newer rsdet; upgrade rsdet.")
            values = saved["settings"] | (_IMPLIED_BY_VERSION_1 if saved["format_version"] == 1 else {})
            values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
            return TrainingSettings(**values), ModelInfo.from_json(json.dumps(saved["model"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TrainingError(
                f"{self.settings} is missing or damaged; start a new run with --from {self.model}."
            ) from error
