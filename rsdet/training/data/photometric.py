"""Makes a crop look as other sensors and other weather would show it."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rsdet.support.image_ops import resize

_GREY_SHARE, _BLUR_SHARE, _NOISE_SHARE, _JPEG_SHARE, _DULL_SHARE = 0.08, 0.12, 0.15, 0.12, 0.12
_COARSE_SHARE, _COARSEST = 0.3, 2.6


def imitate_sensor(
    pixels: NDArray[Any], rng: np.random.Generator, enlargement: float, shortest_px: float
) -> NDArray[Any]:
    """`enlargement` is how much the crop is enlarged already. Its shortest objects stay at least 7 pixels long."""
    size = len(pixels)
    coarseness = min(rng.uniform(1.3, _COARSEST), shortest_px / 7) if rng.random() < _COARSE_SHARE else 1
    if is_coarsened := coarseness > max(1.2 * enlargement, 1.2):
        pixels = resize(pixels, round(size / coarseness), round(size / coarseness), cv2.INTER_AREA)
    pixels = _recolour(pixels, rng)
    if rng.random() < _BLUR_SHARE:
        pixels = np.asarray(cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.4, 0.7 if is_coarsened else 1.2)))
    if rng.random() < _NOISE_SHARE:
        noise = rng.standard_normal((*pixels.shape[:2], 1), np.float32) * rng.uniform(2, 9)
        pixels = (pixels + noise).clip(0, 255).astype(np.uint8)
    if rng.random() < _JPEG_SHARE and pixels.shape[2] == 3:
        encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 85))])[1]
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return resize(np.asarray(pixels), size, size, cv2.INTER_CUBIC) if is_coarsened else pixels


def _recolour(pixels: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    saturation = 0 if rng.random() < _GREY_SHARE else rng.uniform(0.6, 1.5)
    if pixels.shape[2] == 3:
        pixels = cv2.transform(pixels, saturation * np.eye(3) + (1 - saturation) * np.array([[0.3, 0.59, 0.11]]))
    gamma = np.exp(rng.uniform(-0.35, 0.35) + rng.uniform(-0.06, 0.06, pixels.shape[2]))
    tone = np.linspace(0, 1, 256)[:, None] ** gamma
    tone = (tone - 0.4) * math.exp(rng.uniform(-0.3, 0.3)) + 0.4 + rng.uniform(-0.08, 0.08)
    if rng.random() < _DULL_SHARE:  # from a dark exposure to bright haze
        contrast = rng.uniform(0.35, 0.8)
        tone = tone * contrast + rng.random() * (1 - contrast)
    return cv2.LUT(pixels, (tone.clip(0, 1) * 255).round().astype(np.uint8)[None])
