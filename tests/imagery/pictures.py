"""Made-up ground, and what a model is shown of it."""

import cv2
import numpy as np
from rasterio.windows import Window

from rsdet.imagery.scene import Scene


def town(height, width, seed=0):
    """(3, height, width): roofs and cars from dark to white on grey ground, with a little noise."""
    rng = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 110.0)
    for x, y in rng.integers(0, (width, height), (height * width // 500, 2)).tolist():
        colour = np.clip(rng.uniform(0, 280) + rng.normal(0, 8, 3), 26, 254)
        cv2.rectangle(pixels, (x, y), (x + int(rng.integers(4, 20)), y + int(rng.integers(4, 20))), colour.tolist(), -1)
    return (pixels + rng.normal(0, 0.6, pixels.shape)).round().clip(0, 255).astype(np.uint8).transpose(2, 0, 1)


def picture(path, **options):
    with Scene(str(path), **options) as scene:
        return scene.read_rgb(Window(0, 0, scene.width, scene.height), scene.height, scene.width).transpose(2, 0, 1)


def assert_close(shown, expected, levels=1):
    assert shown.shape == expected.shape
    difference = np.abs(shown.astype(int) - expected).max()
    assert difference <= levels, difference
