"""A model made ready to look at tiles."""

import hashlib
from functools import cached_property
from typing import Protocol, runtime_checkable

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.checkpoints.model_file import Model
from rsdet.geometry.detections import Detections
from rsdet.hardware import PRECISIONS, choose_device, choose_precision, reuse_freed_memory
from rsdet.models.inputs import network_input
from rsdet.models.rtmdet import Rtmdet
from rsdet.models.tuning import tune


@runtime_checkable
class TileDetector(Protocol):
    """Anything that finds boxes in a tile gets rsdet's reading, merging and writing."""

    classes: tuple[str, ...]
    gsd_range_m: tuple[float, float] | None

    @property
    def fingerprint(self) -> str:
        """Differs whenever the answers might, so that a resumed run reuses only its own work."""

    def __call__(self, pixels: NDArray[np.uint8], min_score: float) -> Detections:
        """Boxes in the pixels of one (H, W, 3) RGB tile."""


class Predictor:
    """`fit_px` resizes each picture first, as the HRSC2016 and DIOR-R protocols do."""

    def __init__(self, model: Model, device: str = "auto", precision: str = "auto", fit_px: int | None = None) -> None:
        self.name, self.info, self.fit_px = model.name, model.info, fit_px
        self.classes, self.gsd_range_m = model.info.classes, model.info.gsd_range_m
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)
        self.detector = tune(model.detector, self.device, PRECISIONS[self.precision])
        reuse_freed_memory()

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.info.to_json()} {self.precision} {self.fit_px}".encode())
        for tensor in self.detector.state_dict().values():
            digest.update(tensor.flatten().cpu().view(torch.uint8).numpy())
        return digest.hexdigest()

    def __call__(self, pixels: NDArray[np.uint8], min_score: float) -> Detections:
        original = np.array(pixels.shape[1::-1])
        size = original
        if self.fit_px:
            size = np.maximum((original * self.fit_px / original.max() + 0.5).astype(int), 1)
            pixels = np.asarray(cv2.resize(pixels, size.tolist(), interpolation=cv2.INTER_LINEAR), np.uint8)
        if self.fit_px and isinstance(self.detector, Rtmdet):  # it averages over the whole input, padding included
            pixels = np.pad(pixels, [(0, self.fit_px - side) for side in size[::-1]] + [(0, 0)], constant_values=114)
        if self.info.bands[0] == "blue":
            pixels = np.ascontiguousarray(pixels[..., ::-1])
        images = network_input(torch.from_numpy(pixels).to(self.device)[None], self.info.mean, self.info.std)
        sizes = [(pixels.shape[0], pixels.shape[1])]
        found = self.detector.predict(images.to(PRECISIONS[self.precision]), sizes, min_score=min_score)[0]
        scale = found.boxes.new_tensor([*original / size, *original / size, 1])
        return Detections(found.boxes * scale, found.scores, found.labels)
