"""The optimisation loop, and the state that lets it resume."""

import copy
import json
import logging
import pickle
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import save_model
from rsdet.errors import TrainingError
from rsdet.files import staged, writing
from rsdet.hardware import mixed_precision
from rsdet.models.detector import Detector
from rsdet.models.hybrid_rpn import HybridAnchorRpn
from rsdet.models.inputs import network_input
from rsdet.models.targets import Sampler, Teaching
from rsdet.training.crops import Batch, CropSampler
from rsdet.training.optimiser import build_optimisers
from rsdet.training.settings import TrainingSettings

log = logging.getLogger(__name__)

MODEL_FILE, CHECKPOINT_FILE, METRICS_FILE = "model.safetensors", "checkpoint.pt", "metrics.jsonl"
SAVE_EVERY_S = 120
_WARM_UP_SHARE, _DECAY_SHARE = 0.01, 0.7
_WARM_UP_STEPS = 30
_AVERAGE_DECAY = 0.998
_GRADIENT_LIMIT = 10
_BAD_STEPS_IN_A_ROW = 10
# The paper's rules suit 1024-pixel tiles and long schedules. On small crops they give few positives.
CROP_TEACHING = Teaching(
    anchors=Sampler(0.5, 0.5, size=640, positive_share=0.4, rescue_iou=0.1),
    rois=Sampler(0.5, 0.5, size=64, positive_share=0.4),
    proposals=200,
    anchors_inside_only=False,
    quality_focal=True,
)
_HYBRID_TEACHING = replace(
    CROP_TEACHING, anchors=Sampler(0.7, 0.7, size=256, positive_share=0.5, rescue_iou=0.3), quality_focal=False
)


class Trainer:
    def __init__(
        self, detector: Detector, info: ModelInfo, settings: TrainingSettings, run: Path, device: torch.device
    ) -> None:
        self.detector = detector.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.detector)
        self.optimisers = build_optimisers(self.detector, settings.weight_decay)
        self.info, self.settings, self.run, self.device = info, settings, run, device
        hybrid = isinstance(detector.rpn, HybridAnchorRpn)
        self.teaching = replace(_HYBRID_TEACHING, rotate_taps=settings.rotate_taps) if hybrid else CROP_TEACHING
        self.step, self.elapsed_s = 0, 0.0
        self.metrics: list[dict[str, float]] = []
        self._losses: dict[str, list[float]] = defaultdict(list)

    @property
    def progress(self) -> float:
        return self.settings.progress(self.step, self.elapsed_s)

    def fit(self, crops: CropSampler, show_progress: bool) -> None:
        last_saved, bad_steps = time.monotonic(), 0
        layout = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(total=1, initial=self.progress, bar_format=layout, disable=None if show_progress else True)
        with ThreadPoolExecutor(1) as reader, bar:
            upcoming = reader.submit(crops.batch, self.step)
            while self.progress < 1:
                started = time.monotonic()
                batch, upcoming = upcoming.result(), reader.submit(crops.batch, self.step + 1)
                bad_steps = 0 if self._learn(batch) else bad_steps + 1
                if bad_steps:
                    log.warning("Step %d was skipped: its loss is not finite on %s.", self.step, ", ".join(batch.names))
                if bad_steps == _BAD_STEPS_IN_A_ROW:
                    raise TrainingError(
                        f"The loss was not finite {bad_steps} steps in a row, so {self.run} keeps its last good "
                        "checkpoint; check the scenes named above, or start again with a lower --learning-rate."
                    )
                self.step += 1
                self.elapsed_s += time.monotonic() - started
                recent = sum(sum(values[-50:]) / len(values[-50:]) for values in self._losses.values())
                bar.set_postfix_str(f"step {self.step}, loss {recent:.3f}", refresh=False)
                bar.update(self.progress - bar.n)
                if not bad_steps and time.monotonic() - last_saved > SAVE_EVERY_S:
                    self.save()
                    last_saved = time.monotonic()
        self.save()

    def save(self) -> None:
        if self._losses:
            means = {name: round(sum(values) / len(values), 4) for name, values in self._losses.items()}
            self.metrics.append({"step": self.step, "seconds": round(self.elapsed_s), **means})
            self._losses.clear()
        state = {
            "detector": self.detector.state_dict(),
            "average": self.average.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "step": self.step,
            "elapsed_s": self.elapsed_s,
            "metrics": self.metrics,
        }
        with staged(self.run / CHECKPOINT_FILE, RuntimeError) as draft:
            torch.save(state, draft)
        save_model(self.run / MODEL_FILE, self.average, self.info)
        with writing(self.run / METRICS_FILE):
            (self.run / METRICS_FILE).write_text("".join(json.dumps(row) + "\n" for row in self.metrics))

    def restore(self) -> None:
        path = self.run / CHECKPOINT_FILE
        try:
            state = torch.load(path, map_location=self.device, weights_only=True)
            self.detector.load_state_dict(state["detector"])
            self.average.load_state_dict(state["average"])
            for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
            self.step, self.elapsed_s, self.metrics = state["step"], state["elapsed_s"], state["metrics"]
        except (OSError, RuntimeError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
            raise TrainingError(f"{path} is damaged; start a new run with --from {self.run / MODEL_FILE}.") from error

    def _learn(self, batch: Batch) -> bool:
        """One step. If it is not finite, nothing changes and the answer is False."""
        torch.manual_seed(self.settings.seed * 1_000_003 + self.step)
        statistics = [buffer.clone() for buffer in self.detector.buffers()]
        images = network_input(batch.pixels.to(self.device), self.info.mean, self.info.std)
        sizes = [(batch.pixels.shape[1], batch.pixels.shape[2])] * len(images)
        targets = [target.to(self.device) for target in batch.targets]
        with mixed_precision(self.device):
            losses = self.detector.losses(images, sizes, targets, self.teaching)
        self.detector.zero_grad()
        total = torch.stack(list(losses.values())).sum()
        total.backward()
        if not (total + torch.nn.utils.clip_grad_norm_(self.detector.parameters(), _GRADIENT_LIMIT)).isfinite():
            for buffer, before in zip(self.detector.buffers(), statistics, strict=True):
                buffer.copy_(before)
            return False

        warmed = min(max(self.progress / _WARM_UP_SHARE, 0.05), (self.step + 1) / _WARM_UP_STEPS)
        rate = self.settings.learning_rate * min(warmed, 1, max((1 - self.progress) / _DECAY_SHARE, 0.02))
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
        decay = min(_AVERAGE_DECAY, self.step / (self.step + 20))
        for mean, value in zip(self.average.state_dict().values(), self.detector.state_dict().values(), strict=True):
            if mean.is_floating_point():
                mean.lerp_(value, 1 - decay)
        for name, loss in losses.items():
            self._losses[name].append(loss.item())
        return True
