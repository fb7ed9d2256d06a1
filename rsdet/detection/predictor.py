"""Detectors made ready to predict on tiles: rsdet's own models, and anyone else's."""

import hashlib
import itertools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import cv2
import numpy as np
import torch

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import Model
from rsdet.detection.forward import predict_batch
from rsdet.errors import SettingsError
from rsdet.geometry.detections import Detections
from rsdet.models.architectures import Network
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.models.rtmdet import Rtmdet
from rsdet.support.hardware import check_precision, choose_device, choose_precision, float_type
from rsdet.support.image_ops import Pixels, resize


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
                results += [boxes.scaled(*original / size) for boxes in self._predict(np.stack(batch), min_score)]
            except torch.OutOfMemoryError as error:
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
        self.detector, self.fingerprint = detector, detector.fingerprint

    def _predict(self, batch: Pixels, min_score: float) -> list[Detections]:
        return [self.detector(pixels, min_score) for pixels in batch]


class Predictor(BasePredictor):
    """The device and precision are chosen on first use, so that a pickled copy suits the machine that it reaches."""

    asked_precision: str

    def __init__(self, model: Model, device: str = "auto", precision: str = "auto", fit_px: int | None = None) -> None:
        super().__init__(model.name, model.info, fit_px)
        self.model, self.asked_device, self.asked_precision = model, device, check_precision(precision)
        self._optimized: dict[torch.device, Network] = {}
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
    def fingerprint(self) -> str:  # type: ignore[override]
        digest = hashlib.sha256(f"{self.info.to_json()} {self.asked_precision} {self.fit_px}".encode())
        for tensor in self.model.detector.state_dict().values():
            digest.update(tensor.flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    def _predict(self, batch: Pixels, min_score: float) -> list[Detections]:
        if self.fit_px and isinstance(self.model.detector, Rtmdet):  # it averages over the whole input, padding too
            padding = [(0, 0), *((0, self.fit_px - side) for side in batch.shape[1:3]), (0, 0)]
            batch = np.pad(batch, padding, constant_values=114)
        pixels, dtype = _send(torch.from_numpy(batch), self.device), float_type(self.precision, self.device)
        with self._optimizing:
            if (device := pixels.device) not in self._optimized:
                self._optimized[device] = optimize_for_inference(
                    self.model.detector, device, dtype, self.precision == "int8"
                )
        with torch.inference_mode():
            return predict_batch(self._optimized[device], self.info, pixels, dtype, min_score)


def _send(pixels: torch.Tensor, device: torch.device) -> torch.Tensor:
    """To a GPU from pinned memory on a stream of its own, so that another thread's batch computes meanwhile."""
    if device.type != "cuda":
        return pixels.to(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        sent = pixels.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    sent.record_stream(torch.cuda.current_stream(device))
    return sent
