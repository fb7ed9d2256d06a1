"""Detectors made ready to predict on tiles: rsdet's own models, and anyone else's."""

import hashlib
import itertools
import logging
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import cv2
import numpy as np
import torch
from torch import nn

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import Model
from rsdet.detection.forward import predict_batch
from rsdet.errors import ModelError, SettingsError
from rsdet.geometry.detections import Detections
from rsdet.models.architectures import Network
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.models.rtmdet import Rtmdet
from rsdet.support.hardware import check_precision, choose_device, choose_precision, float_type, is_out_of_memory
from rsdet.support.image_ops import Pixels, resize

log = logging.getLogger(__name__)

_OUTPUT_LAYERS = ("objectness", "logits", "deltas", "delta", "distances", "angle")
# The sums of the output layers' values in the batch that this thread is running.
_output_sums: ContextVar[list[torch.Tensor]] = ContextVar("output_sums")


@runtime_checkable
class TileDetector(Protocol):
    """Anything that finds boxes in a tile gets rsdet's reading, merging and writing."""

    classes: tuple[str, ...]
    gsd_range_m: tuple[float, float] | None

    @property
    def fingerprint(self) -> str:
        """Differs whenever the answers might, so that a resumed run reuses only its own work."""

    def __call__(self, pixels: Pixels, min_score: float) -> Detections:
        """Boxes in the pixels of one (H, W, 3) RGB tile."""


class BasePredictor(ABC):
    """What the pipeline runs. `fit_px` resizes each picture first, as the HRSC2016 and DIOR-R protocols do."""

    fingerprint: str
    weights: str  # their digest, to which a calibration is bound
    # These are None for a detector that is not rsdet's, which sees to its own hardware.
    device: torch.device | None = None
    precision: str | None = None
    asked_precision: str | None = None

    def __init__(self, name: str, info: ModelInfo, fit_px: int | None) -> None:
        self.name, self.info, self.fit_px = name, info, fit_px
        self.classes, self.gsd_range_m = info.classes, info.gsd_range_m
        self._max_batch = sys.maxsize

    def __call__(self, pixels: Pixels, min_score: float) -> Detections:
        return self.predict_batch([pixels], min_score)[0]

    def predict_batch(self, tiles: Sequence[Pixels], min_score: float) -> list[Detections]:
        """Neighbours of one shape go through the network together, in halves if memory runs out."""
        results: list[Detections] = []
        while len(results) < len(tiles):
            batch = list(next(itertools.groupby(tiles[len(results) :][: self._max_batch], np.shape))[1])
            original = size = np.array(batch[0].shape[1::-1])
            if self.fit_px:
                size = np.maximum((original * self.fit_px / original.max() + 0.5).astype(int), 1)
                batch = [resize(pixels, int(size[0]), int(size[1]), cv2.INTER_LINEAR) for pixels in batch]
            try:
                found = self._predict(np.stack(batch), min_score)
                results += [boxes.scaled(*original / size) for boxes in found] if self.fit_px else found
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise SettingsError(
                        f"{self.device} has too little memory for one tile; use a smaller --tile, or --device cpu."
                    ) from error
                self._max_batch = len(batch) // 2
        return results

    @abstractmethod
    def _predict(self, batch: Pixels, min_score: float) -> list[Detections]:
        """`batch` is (B, H, W, C)."""


class CustomPredictor(BasePredictor):
    """Adapts any `TileDetector`."""

    def __init__(self, detector: TileDetector, fit_px: int | None = None) -> None:
        info = ModelInfo("custom", tuple(detector.classes), gsd_range_m=detector.gsd_range_m)
        super().__init__(getattr(detector, "name", type(detector).__name__), getattr(detector, "info", info), fit_px)
        self.detector, self.fingerprint, self.weights = detector, detector.fingerprint, detector.fingerprint

    def _predict(self, batch: Pixels, min_score: float) -> list[Detections]:
        results = [self.detector(pixels, min_score) for pixels in batch]
        if not all(detections.rows().isfinite().all() for detections in results):
            raise ModelError(f"{self.name} gave a box or a score that is not finite; correct the detector.")
        return results


class Predictor(BasePredictor):
    """The device and precision are chosen on first use, so that a pickled copy suits the machine that it reaches."""

    asked_precision: str

    def __init__(self, model: Model, device: str = "auto", precision: str = "auto", fit_px: int | None = None) -> None:
        super().__init__(model.name, model.info, fit_px)
        self.model, self.asked_device, self.asked_precision = model, device, check_precision(precision)
        self._optimized: dict[tuple[torch.device, str], Network] = {}
        self._optimizing = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model, self.asked_device, self.asked_precision, self.fit_px)

    @cached_property
    def device(self) -> torch.device:  # type: ignore[override]
        return choose_device(self.asked_device)

    @cached_property
    def precision(self) -> str:  # type: ignore[override]
        return choose_precision(self.asked_precision, self.device)

    @cached_property
    def weights(self) -> str:  # type: ignore[override]
        digest = hashlib.sha256()
        for tensor in self.model.detector.state_dict().values():
            digest.update(tensor.flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        described = f"{self.weights} {self.info.to_json()} {self.asked_precision} {self.fit_px}"
        return hashlib.sha256(described.encode()).hexdigest()

    def _predict(self, batch: Pixels, min_score: float) -> list[Detections]:
        if self.fit_px and isinstance(self.model.detector, Rtmdet):  # it averages over the whole input, padding too
            padding = [(0, 0), *((0, self.fit_px - side) for side in batch.shape[1:3]), (0, 0)]
            batch = np.pad(batch, padding, constant_values=114)
        pixels, precision = _send(torch.from_numpy(batch), self.device), self.precision
        results = self._run(pixels, precision, min_score)
        if results is None and self.asked_precision == "auto" and precision != "fp32":
            log.warning("%s overflows in %s, so it runs in fp32 from here on.", self.name, precision)
            self.precision = precision = "fp32"
            results = self._run(pixels, precision, min_score)
        if results is None:
            advice = "its weights are broken, so use another file" if precision == "fp32" else "use --precision fp32"
            raise ModelError(f"{self.name} gives values that are not finite in {precision}; {advice}.")
        return results

    def _run(self, pixels: torch.Tensor, precision: str, min_score: float) -> list[Detections] | None:
        """None if the network gave NaN or infinity. Those pass no threshold, so the tile would look empty."""
        key, dtype = (pixels.device, precision), float_type(precision, self.device)
        with self._optimizing:
            if key not in self._optimized:
                network = optimize_for_inference(self.model.detector, pixels.device, dtype, precision == "int8")
                self._optimized[key] = _watch_outputs(network)
        _output_sums.set(sums := list[torch.Tensor]())
        with torch.inference_mode():
            results = predict_batch(self._optimized[key], self.info, pixels, dtype, min_score)
            return results if torch.stack(sums).isfinite().all() else None


def _watch_outputs(network: Network) -> Network:
    """Whatever goes wrong in a network reaches the layers that give scores and boxes."""

    def note_sum(_layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        _output_sums.get().append(output.sum(dtype=torch.float32 if output.dtype == torch.float16 else None).float())

    for name, layer in network.named_modules():
        if name.endswith(_OUTPUT_LAYERS):
            layer.register_forward_hook(note_sum)
    return network


def _send(pixels: torch.Tensor, device: torch.device) -> torch.Tensor:
    """To a GPU from pinned memory on a stream of its own, so that another thread's batch computes meanwhile."""
    if device.type != "cuda":
        return pixels.to(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        sent = pixels.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    sent.record_stream(torch.cuda.current_stream(device))
    return sent
