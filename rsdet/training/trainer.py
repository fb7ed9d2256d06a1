"""The optimisation loop, and the state that lets it resume."""

import contextlib
import copy
import itertools
import logging
import math
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import save_model
from rsdet.errors import TrainingError
from rsdet.models.assignment.targets import AssignerConfig, Sampler
from rsdet.models.detector import Detector
from rsdet.models.hybrid_rpn import HybridAnchorRpn
from rsdet.models.optimize.winograd import TrainableWinogradConv, use_winograd
from rsdet.models.preprocess import network_input
from rsdet.support.files import staged
from rsdet.support.hardware import has_bf16
from rsdet.support.threads import read_ahead
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.artifacts.history import History
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.batches import Batch, CropSampler
from rsdet.training.distributed import DistributedContext
from rsdet.training.optim import build_optimisers, learning_rate

log = logging.getLogger(__name__)

SAVE_EVERY_S = 120
_BAD_STEPS_IN_A_ROW = 10
_ROWS_OF_HISTORY = 100
_GPU_READERS = 8
_LEAST_TRAINING_SHARE = 0.5  # of --time, however long loading and validation take


class Pass(NamedTuple):
    """The part of a step that goes through the network at once."""

    batch: Batch
    weight: float
    seed: int


def assigner_for(detector: Detector, settings: TrainingSettings) -> AssignerConfig:
    """The papers' rules suit 1024-pixel tiles and long schedules. On small crops they give few positives."""
    assigner = AssignerConfig(rotate_taps=settings.rotate_taps)
    hybrid = isinstance(detector.rpn, HybridAnchorRpn)
    if hybrid:
        assigner = replace(assigner, anchors=replace(assigner.anchors, negative_iou=0.7), anchors_inside_only=False)
    if settings.sampling == "tiles":
        return assigner
    rois = Sampler(0.5, 0.5, size=48, positive_share=0.5, favours_first=True)
    anchors = assigner.anchors if hybrid else replace(assigner.anchors, size=512)
    return replace(assigner, anchors=anchors, rois=rois, proposals=200, by_fit=not hybrid)


class _Losses(nn.Module):
    """`Detector.losses` as a `forward`, which is what DDP wraps."""

    def __init__(self, detector: Detector, info: ModelInfo, assigner: AssignerConfig, device: torch.device) -> None:
        super().__init__()
        self.detector, self.info, self.assigner, self.device = detector, info, assigner, device

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        images = network_input(batch.pixels.to(self.device), self.info.mean, self.info.std)
        sizes = [(batch.pixels.shape[1], batch.pixels.shape[2])] * len(images)
        return self.detector.losses(images, sizes, [target.to(self.device) for target in batch.targets], self.assigner)


class Trainer:
    def __init__(
        self,
        detector: Detector,
        info: ModelInfo,
        settings: TrainingSettings,
        folder: RunFolder,
        team: DistributedContext,
    ) -> None:
        self.detector = detector.to(team.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.mixes = settings.mixed_precision and has_bf16(team.device)
        if team.device.type == "cpu" and not self.mixes:
            use_winograd(self.detector, TrainableWinogradConv)
        self.average = copy.deepcopy(self.detector) if settings.average_decay else self.detector
        self.optimisers = build_optimisers(self.detector, settings)
        self.info, self.settings, self.folder, self.team = info, settings, folder, team
        assigner = assigner_for(detector, settings)
        self.losses = team.share(_Losses(self.detector, info, assigner, team.device))
        self.step, self.elapsed_s = 0, 0.0
        self.history = History()
        self._loading_s, self._validation_steps = 0.0, 0.0

    def leave_time_for(self, loading_s: float, validation_steps: float) -> None:
        """So that `--time` bounds the whole run. Validation is to cost as much as that many steps."""
        self._loading_s, self._validation_steps = self._agreed(loading_s), validation_steps

    @property
    def progress(self) -> float:
        """How much of the schedule is done, from 0 to 1."""
        if not (seconds := self.settings.seconds):
            return self.step / (self.settings.steps or 1)
        left_s = seconds - self._loading_s - self._validation_steps * self.elapsed_s / max(self.step, 1)
        return min(1.0, self.elapsed_s / max(left_s, _LEAST_TRAINING_SHARE * seconds))

    def fit(self, crops: CropSampler, show_progress: bool) -> None:
        last_saved, bad_steps = time.monotonic(), 0
        layout = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(total=1, initial=self.progress, bar_format=layout, disable=None if show_progress else True)
        readers = 1 if self.team.device.type == "cpu" else _GPU_READERS
        with ThreadPoolExecutor(readers) as pool, bar:
            steps = read_ahead(pool, lambda step: self._passes(crops, step), itertools.count(self.step), readers)
            while (progress := self.progress) < 1:
                started = time.monotonic()
                passes = next(steps)
                waited_s = time.monotonic() - started
                rate = learning_rate(self.settings, self.step, progress)
                losses = self._learn(passes, rate)
                bad_steps = 0 if losses else bad_steps + 1
                if bad_steps:
                    self._complain(crops, bad_steps)
                self.step += 1
                took_s = self._agreed(time.monotonic() - started)
                self.elapsed_s += took_s
                self.history.add(losses, rate, waited_s, took_s)
                if int(self.progress * _ROWS_OF_HISTORY) > int(progress * _ROWS_OF_HISTORY):
                    self.history.close_row(self.step, self.elapsed_s)
                    bar.set_postfix_str(f"step {self.step}, loss {self.history.rows[-1]['loss']:.3f}", refresh=False)
                bar.update(max(self.progress - bar.n, 0))
                if not bad_steps and time.monotonic() - last_saved > SAVE_EVERY_S:
                    self.save()
                    last_saved = time.monotonic()
        self.save()

    def save(self) -> None:
        self.history.close_row(self.step, self.elapsed_s)
        if not self.team.leads:
            return
        state = {
            "detector": self.detector.state_dict(),
            "average": self.average.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "step": self.step,
            "elapsed_s": self.elapsed_s,
            "metrics": self.history.rows,
        }
        with staged(self.folder.checkpoint, RuntimeError) as draft:
            torch.save(state, draft)
        save_model(self.folder.model, self.average, self.info)
        self.history.write(self.folder.metrics, self.folder.curves)

    def restore(self) -> None:
        path = self.folder.checkpoint
        try:
            state = torch.load(path, map_location=self.team.device, weights_only=True)
            self.detector.load_state_dict(state["detector"])
            self.average.load_state_dict(state["average"])
            for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
            self.step, self.elapsed_s, self.history.rows = state["step"], state["elapsed_s"], state["metrics"]
        except (OSError, RuntimeError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
            raise TrainingError(f"{path} is damaged; start a new run with --from {self.folder.model}.") from error

    def _passes(self, crops: CropSampler, step: int) -> list[Pass]:
        """This process's share of a step. Their weighted losses, averaged over the team, are the step's."""
        planned, team = crops.plan(step), self.team
        size = min(self.settings.pass_size or len(planned), math.ceil(len(planned) / team.size))
        seed = hash((self.settings.seed, step))
        parts = {first: planned[first : first + size] for first in range(0, len(planned), size)[team.rank :: team.size]}
        passes = [
            Pass(Batch.of(part), team.size * len(part) / len(planned), seed ^ first) for first, part in parts.items()
        ]
        return passes or [Pass(Batch.of(planned[:1]), 0, seed)]  # the others wait for its gradient

    def _learn(self, passes: Sequence[Pass], rate: float) -> dict[str, float]:
        """One step, and its losses. If it is not finite, nothing changes and there are none."""
        statistics = [buffer.clone() for buffer in self.detector.buffers()]
        self.detector.zero_grad()
        parts = [self._backward(each, is_last=each is passes[-1]) for each in passes]
        losses = self.team.mean(sum(torch.stack(list(part.values())) for part in parts))  # type: ignore[arg-type]
        norm = torch.nn.utils.clip_grad_norm_(self.detector.parameters(), self.settings.gradient_limit)
        if not (losses.sum() + norm).isfinite():
            for buffer, before in zip(self.detector.buffers(), statistics, strict=True):
                buffer.copy_(before)
            return {}
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
        if self.average is not self.detector:
            decay = min(self.settings.average_decay, self.step / (self.step + 20))
            means, values = (
                [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
                for model in (self.average, self.detector)
            )
            torch._foreach_lerp_(means, values, 1 - decay)
        return dict(zip(parts[0], losses.tolist(), strict=True))

    def _backward(self, part: Pass, is_last: bool) -> dict[str, Tensor]:
        torch.manual_seed(part.seed)
        waits = isinstance(self.losses, nn.parallel.DistributedDataParallel) and not is_last
        try:
            with self.losses.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
                with torch.autocast(self.team.device.type, torch.bfloat16) if self.mixes else contextlib.nullcontext():
                    losses = self.losses(part.batch)
                (torch.stack(list(losses.values())).sum() * part.weight).backward()
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"{self.team.device} has too little memory for {len(part.batch.targets)} crops at once; start again "
                "with a smaller --pass-size, which keeps the batch."
            ) from error
        return {name: loss.detach() * part.weight for name, loss in losses.items()}

    def _complain(self, crops: CropSampler, bad_steps: int) -> None:
        names = ", ".join(dict.fromkeys(crop.scene.name for crop in crops.plan(self.step)))
        log.warning("Step %d was skipped: its loss is not finite on %s.", self.step, names)
        if bad_steps == _BAD_STEPS_IN_A_ROW:
            raise TrainingError(
                f"The loss was not finite {bad_steps} steps in a row, so {self.folder.path} keeps its last good "
                "checkpoint; check the scenes named above, or start again with a lower --learning-rate."
            )

    def _agreed(self, seconds: float) -> float:
        """One clock for the team, so that all take the same rate and stop together."""
        return float(self.team.mean(torch.tensor(seconds, device=self.team.device)))
