"""The optimisation loop, and the state that lets it resume."""

import contextlib
import logging
import pickle
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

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
from rsdet.support.hardware import has_bf16, is_out_of_memory
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.artifacts.history import History
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.batches import Batch, CropSampler
from rsdet.training.data.loader import MicroBatch, load_steps
from rsdet.training.data.object_sampler import ObjectSampler
from rsdet.training.distributed import DistributedContext
from rsdet.training.mining import mine
from rsdet.training.optim import Ema, build_optimisers, learning_rate

log = logging.getLogger(__name__)

SAVE_EVERY_S = 120
_BAD_STEPS_IN_A_ROW = 10
_ROWS_OF_HISTORY = 100
_LEAST_PIXELS_FOR_NORMS = 256**2  # statistics from fewer are so noisy that a trained model loses objects
_LEAST_TRAINING_SHARE = 0.5  # of --time, however long loading and validation take
_MINED_SHARE = 0.3  # of the pixels trained on since the last round, which costs about a twentieth of their time


def assigner_for(detector: Detector, settings: TrainingSettings) -> AssignerConfig:
    """The papers' rules suit 1024-pixel tiles and long schedules. On small crops they give few positives."""
    assigner = AssignerConfig(rotate_taps=settings.rotate_taps)
    hybrid = isinstance(detector.rpn, HybridAnchorRpn)
    if hybrid:
        assigner = replace(assigner, anchors=replace(assigner.anchors, negative_iou=0.7), anchors_inside_only=False)
    if settings.sampling == "tiles":
        return assigner
    rois = Sampler(0.5, 0.5, size=48, positive_share=0.5, favours_first=True)
    return replace(assigner, rois=rois, proposals=200) if hybrid else AssignerConfig(task_aligned=True)


class _Losses(nn.Module):
    """`Detector.losses` as a `forward`, which is what DDP wraps."""

    def __init__(self, detector: Detector, info: ModelInfo, assigner: AssignerConfig, device: torch.device) -> None:
        super().__init__()
        self.detector, self.info, self.assigner, self.device = detector, info, assigner, device

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        batch = batch.to(self.device)
        images = network_input(batch.pixels, self.info.mean, self.info.std)
        sizes = [(batch.pixels.shape[1], batch.pixels.shape[2])] * len(images)
        return self.detector.losses(images, sizes, batch.targets, self.assigner)


class Trainer:
    def __init__(
        self,
        detector: Detector,
        info: ModelInfo,
        settings: TrainingSettings,
        folder: RunFolder,
        world: DistributedContext,
    ) -> None:
        self.detector = detector.to(world.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if info.inherited_scenes and settings.batch * settings.crop**2 < _LEAST_PIXELS_FOR_NORMS:
            for module in self.detector.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        self.uses_bf16 = settings.mixed_precision and has_bf16(world.device)
        self.ema = Ema(self.detector, settings.average_decay)
        if world.device.type == "cpu" and not self.uses_bf16:
            use_winograd(self.detector, TrainableWinogradConv)
        self.optimisers = build_optimisers(self.detector, settings)
        self.info, self.settings, self.folder, self.world = info, settings, folder, world
        self.losses = world.wrap_ddp(_Losses(self.detector, info, assigner_for(detector, settings), world.device))
        self.step, self.elapsed_s = 0, 0.0
        self.history = History()
        self.mined, self.mining_round = torch.zeros(0, 4, dtype=torch.float64), 0
        self._loading_s, self._validation_steps = 0.0, 0.0
        self._parameters, self._buffers = list(self.detector.parameters()), list(self.detector.buffers())

    def leave_time_for(self, loading_s: float, validation_steps: float) -> None:
        """So that `--time` bounds the whole run. Validation is to cost as much as that many steps."""
        self._loading_s, self._validation_steps = self._agreed(loading_s)[0], validation_steps

    @property
    def progress(self) -> float:
        """How much of the schedule is done, from 0 to 1."""
        if not (seconds := self.settings.seconds):
            return self.step / (self.settings.steps or 1)
        left_s = seconds - self._loading_s - self._validation_steps * self.elapsed_s / max(self.step, 1)
        return min(1.0, self.elapsed_s / max(left_s, _LEAST_TRAINING_SHARE * seconds))

    def fit(self, sampler: CropSampler, show_progress: bool) -> None:
        last_saved, bad_steps, steps = time.monotonic(), 0, None
        layout = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(total=1, initial=self.progress, bar_format=layout, disable=None if show_progress else True)
        with bar, _deferred_interrupt() as interrupted:
            while (progress := self.progress) < 1:
                started = time.monotonic()
                if self._mine_if_due(sampler) or steps is None:
                    steps = load_steps(sampler, self.settings, self.world, self.step)
                asked = time.monotonic()
                micro_batches = next(steps)
                waited_s = time.monotonic() - asked
                rate = learning_rate(self.settings, self.step, progress)
                losses = self.train_step(micro_batches, rate)
                bad_steps = 0 if losses else bad_steps + 1
                if bad_steps:
                    self._warn_non_finite(sampler, bad_steps)
                self.step += 1
                took_s, must_stop = self._agreed(time.monotonic() - started, interrupted.is_set())
                self.elapsed_s += took_s
                self.history.add(losses, rate, waited_s, took_s)
                if int(self.progress * _ROWS_OF_HISTORY) > int(progress * _ROWS_OF_HISTORY):
                    self.history.close_row(self.step, self.elapsed_s)
                    bar.set_postfix_str(f"step {self.step}, loss {self.history.rows[-1]['loss']:.3f}", refresh=False)
                bar.update(max(self.progress - bar.n, 0))
                if must_stop:
                    self.save()
                    log.info("Saved step %d in %s; add --resume to go on.", self.step, self.folder.path)
                    raise KeyboardInterrupt
                if not bad_steps and time.monotonic() - last_saved > SAVE_EVERY_S:
                    self.save()
                    last_saved = time.monotonic()
            self.save()

    def train_step(self, micro_batches: Sequence[MicroBatch], rate: float) -> dict[str, float]:
        """One step, and its losses. If it is not finite, nothing changes and there are none."""
        statistics = torch._foreach_add(self._buffers, 0)
        self.detector.zero_grad()
        parts = [self._backward(part, is_last=part is micro_batches[-1]) for part in micro_batches]
        losses = self.world.mean(sum(torch.stack(list(part.values())) for part in parts))  # type: ignore[arg-type]
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self.settings.gradient_limit)
        if not (losses.sum() + norm).isfinite():
            torch._foreach_copy_(self._buffers, statistics)
            return {}
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
        self.ema.update(self.step)
        return dict(zip(parts[0], losses.tolist(), strict=True))

    def save(self) -> None:
        self.history.close_row(self.step, self.elapsed_s)
        if not self.world.is_main:
            return
        state = {
            "detector": self.detector.state_dict(),
            "average": self.ema.model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "step": self.step,
            "elapsed_s": self.elapsed_s,
            "metrics": self.history.rows,
            "mined": (self.mined, self.mining_round),
        }
        with staged(self.folder.checkpoint, RuntimeError) as draft:
            torch.save(state, draft)
        save_model(self.folder.model, self.ema.model, self.info)
        self.history.write(self.folder.metrics, self.folder.curves)

    def restore(self) -> None:
        path = self.folder.checkpoint
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.detector.load_state_dict(state["detector"])
            self.ema.model.load_state_dict(state["average"])
            for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
            self.step, self.elapsed_s, self.history.rows = state["step"], state["elapsed_s"], state["metrics"]
            self.mined, self.mining_round = state.get("mined", (self.mined, 0))  # formats 1 and 2 have none
        except (OSError, RuntimeError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
            raise TrainingError(f"{path} is damaged; start a new run with --from {self.folder.model}.") from error

    def _mine_if_due(self, sampler: CropSampler) -> bool:
        """The rounds divide the schedule evenly. True if the sampler's plans have changed."""
        if not isinstance(sampler, ObjectSampler):
            return False
        settings, due = self.settings, int(self.progress * (self.settings.mining_rounds + 1))
        if is_due := due > self.mining_round:
            pixels = _MINED_SHARE * self.step / due * settings.batch * settings.crop**2
            dtype = torch.bfloat16 if self.uses_bf16 else torch.float32
            rows = self.world.from_main(lambda: mine(self.ema.model, self.info, sampler, pixels, dtype, due))
            self.mined, self.mining_round = torch.from_numpy(rows), due
        sampler.mined = self.mined.numpy()
        return is_due

    def _backward(self, part: MicroBatch, is_last: bool) -> dict[str, Tensor]:
        torch.manual_seed(part.seed)
        waits = isinstance(self.losses, nn.parallel.DistributedDataParallel) and not is_last
        try:
            with self.losses.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
                with torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.uses_bf16):
                    losses = self.losses(part.batch)
                (torch.stack(list(losses.values())).sum() * part.weight).backward()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                f"{self.world.device} has too little memory for {len(part.batch.pixels)} crops at once; start again "
                "with a smaller --pass-size, which keeps the batch."
            ) from error
        return {name: loss.detach() * part.weight for name, loss in losses.items()}

    def _warn_non_finite(self, sampler: CropSampler, bad_steps: int) -> None:
        names = ", ".join(dict.fromkeys(crop.scene.name for crop in sampler.plan(self.step)))
        log.warning("Step %d was skipped: its loss is not finite on %s.", self.step, names)
        if bad_steps == _BAD_STEPS_IN_A_ROW:
            raise TrainingError(
                f"The loss was not finite {bad_steps} steps in a row, so {self.folder.path} keeps its last good "
                "checkpoint; check the scenes named above, or start again with a lower --learning-rate."
            )

    def _agreed(self, *values: float) -> list[float]:
        """Means over the processes, so that all keep one clock, take the same rate and stop together."""
        return self.world.mean(torch.tensor(values, device=self.world.device if self.world.size > 1 else None)).tolist()


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, as a step that is cut short would leave half-updated weights."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def on_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
