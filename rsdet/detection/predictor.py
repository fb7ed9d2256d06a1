"""A model made ready to look at tiles."""

import hashlib
import itertools
import sys
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import cv2
import numpy as np
import torch

from rsdet.checkpoints.model_file import Model
from rsdet.detection.looking import find_boxes
from rsdet.errors import SettingsError
from rsdet.geometry.detections import Detections
from rsdet.models.architectures import Network
from rsdet.models.optimize.fold import tune
from rsdet.models.rtmdet import Rtmdet
from rsdet.support.hardware import check_precision, choose_device, choose_precision, float_type, prepare_cpu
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


class Predictor:
    """`fit_px` resizes each picture first, as the HRSC2016 and DIOR-R protocols do.

    The device and precision are chosen on first use, so that a pickled copy suits the machine that it reaches.
    """

    def __init__(self, model: Model, device: str = "auto", precision: str = "auto", fit_px: int | None = None) -> None:
        self.model, self.name, self.info, self.fit_px = model, model.name, model.info, fit_px
        self.classes, self.gsd_range_m = model.info.classes, model.info.gsd_range_m
        self.asked_device, self.asked_precision = device, check_precision(precision)
        self._tuned: dict[torch.device, Network] = {}
        self._tuning, self._most_at_once = threading.Lock(), sys.maxsize
        prepare_cpu()

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model, self.asked_device, self.asked_precision, self.fit_px)

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.asked_device)

    @cached_property
    def precision(self) -> str:
        return choose_precision(self.asked_precision, self.device)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.info.to_json()} {self.asked_precision} {self.fit_px}".encode())
        for tensor in self.model.detector.state_dict().values():
            digest.update(tensor.flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    def __call__(self, pixels: Pixels, min_score: float) -> Detections:
        return self.many([pixels], min_score)[0]

    def many(self, tiles: Sequence[Pixels], min_score: float) -> list[Detections]:
        """Neighbours of one shape go through the network together, in halves if memory runs out."""
        found: list[Detections] = []
        while len(found) < len(tiles):
            rest = tiles[len(found) :][: self._most_at_once]
            batch = list(next(itertools.groupby(rest, np.shape))[1])
            try:
                found += self._batch(batch, min_score)
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise SettingsError(
                        f"{self.device} has too little memory for one tile; use a smaller --tile, or --device cpu."
                    ) from error
                self._most_at_once = len(batch) // 2
        return found

    def _batch(self, tiles: Sequence[Pixels], min_score: float) -> list[Detections]:
        original = size = np.array(tiles[0].shape[1::-1])
        if self.fit_px:
            size = np.maximum((original * self.fit_px / original.max() + 0.5).astype(int), 1)
            tiles = [resize(pixels, int(size[0]), int(size[1]), cv2.INTER_LINEAR) for pixels in tiles]
        pixels = np.stack(tiles)
        if self.fit_px and isinstance(self.model.detector, Rtmdet):  # it averages over the whole input, padding too
            padding = [(0, 0), *((0, self.fit_px - side) for side in size[::-1]), (0, 0)]
            pixels = np.pad(pixels, padding, constant_values=114)
        sent = _send(torch.from_numpy(pixels), self.device)
        with self._tuning:
            dtype = float_type(self.precision, self.device)
            if sent.device not in self._tuned:
                self._tuned[sent.device] = tune(self.model.detector, sent.device, dtype, self.precision == "int8")
        with torch.inference_mode():
            found = find_boxes(self._tuned[sent.device], self.info, sent, dtype, min_score)
        return [each.scaled(*original / size) for each in found]


def _send(pixels: torch.Tensor, device: torch.device) -> torch.Tensor:
    """To a GPU from pinned memory on a stream of its own, so that another thread's batch computes meanwhile."""
    if device.type != "cuda":
        return pixels.to(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        sent = pixels.pin_memory().to(device, non_blocking=True)
    stream.synchronize()
    sent.record_stream(torch.cuda.current_stream(device))
    return sent
