"""From a batch of pixels to boxes, in tensors alone. Detection runs this, and export traces it."""

from typing import Any

import torch
from torch import Tensor

from rsdet.checkpoints.info import ModelInfo
from rsdet.geometry.detections import Detections
from rsdet.models.architectures import Network
from rsdet.models.preprocess import network_input
from rsdet.models.scale_ranges import REDUCTION, SHORTEST_REDUCED_SHARE, join_ranges, reduce


def predict_batch(
    detector: Network, info: ModelInfo, pixels: Tensor, dtype: torch.dtype, min_score: float
) -> list[Detections]:
    """`pixels` are (B, H, W, C), from 0 to 255, red first."""

    def predict(shown: Tensor, **options: Any) -> list[Detections]:
        images = network_input(shown, info.mean, info.std).to(dtype)
        return detector.predict(images, [(shown.shape[1], shown.shape[2])] * len(shown), min_score=min_score, **options)

    pixels = pixels.flip(3) if info.bands[0] == "blue" else pixels
    unreduced = predict(pixels)
    shortest = SHORTEST_REDUCED_SHARE * (info.crop_px or 0)
    if not info.crop_px or min(pixels.shape[1:3]) < REDUCTION or max(pixels.shape[1:3]) < shortest:
        return unreduced
    # The head does not double a proposal's length, so shorter ones would be refined only to be dropped.
    long = predict(reduce(pixels), shortest=shortest / REDUCTION / 2)
    reduced = Detections.of_batch(long).scaled(REDUCTION, REDUCTION)
    return join_ranges(Detections.of_batch(unreduced), reduced, info.crop_px).by_image(len(pixels))
