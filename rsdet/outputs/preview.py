"""A picture of a scene with its boxes, built from the tiles as they pass."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from rsdet.errors import OutputError
from rsdet.imagery.tiles import Tile
from rsdet.support.files import PREVIEW_MARK, staged
from rsdet.support.image_ops import as_rgb

_SMALLEST_PX, _LARGEST_PX = 1024, 4096
_LEGEND_ROW_PX, _LEGEND_COLUMN_PX = 26, 250
_COLOURS = (
    (0, 230, 255), (255, 225, 0), (255, 60, 200), (255, 130, 0), (80, 255, 80), (255, 70, 70),
    (120, 150, 255), (190, 255, 190), (200, 120, 255), (255, 190, 190), (0, 190, 150), (255, 255, 255),
)  # fmt: skip


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise OutputError(f"{path} does not end in a picture format; use .png or .jpg.")


def draw_quads(rgb: NDArray[np.uint8], quads: NDArray[np.float64], colour: tuple[int, int, int]) -> None:
    sixteenths = ((quads - 0.5) * 16).round().astype(np.int32)
    cv2.polylines(rgb, list(sixteenths), isClosed=True, color=colour, lineType=cv2.LINE_AA, shift=4)


class Preview:
    """Shows the extent of `tiles`. Its memory is bounded, however large that is."""

    def __init__(self, tiles: Sequence[Tile]) -> None:
        bounds = np.array([tile.bounds for tile in tiles])
        self._origin = bounds[:, :2].min(0)
        extent = bounds[:, 2:].max(0) - self._origin
        self._zoom = float(np.clip(extent.max(), _SMALLEST_PX, _LARGEST_PX) / extent.max())
        self._canvas = np.zeros((*np.ceil(extent[::-1] * self._zoom).astype(int), 3), np.uint8)

    def paste(self, tile: Tile, pixels: NDArray[np.uint8]) -> None:
        (left, top), (right, bottom) = self._place(np.reshape(tile.bounds, (2, 2))).round().astype(int)
        if right > left and bottom > top:
            method = cv2.INTER_AREA if self._zoom <= 1 else cv2.INTER_CUBIC
            self._canvas[top:bottom, left:right] = cv2.resize(
                as_rgb(pixels), (right - left, bottom - top), interpolation=method
            )

    def save(self, path: Path, quads: NDArray[np.float64], labels: NDArray[np.int64], classes: Sequence[str]) -> None:
        present, counts = np.unique(labels, return_counts=True)
        for label in present:
            draw_quads(self._canvas, self._place(quads[labels == label]), _COLOURS[label % len(_COLOURS)])
        height, width, _ = self._canvas.shape
        columns = max(width // _LEGEND_COLUMN_PX, 1)
        legend_height = -(-len(present) // columns) * _LEGEND_ROW_PX
        picture = Image.new("RGB", (max(width, _LEGEND_COLUMN_PX), height + legend_height))
        picture.paste(Image.fromarray(self._canvas))
        pen, font = ImageDraw.Draw(picture), ImageFont.load_default(17)
        for place, (label, count) in enumerate(zip(present, counts, strict=True)):
            corner = (8 + place % columns * _LEGEND_COLUMN_PX, height + 3 + place // columns * _LEGEND_ROW_PX)
            pen.text(corner, f"{classes[label]}: {count:,}", _COLOURS[label % len(_COLOURS)], font)
        (header := PngInfo()).add_text("Comment", PREVIEW_MARK)
        with staged(path) as draft:
            picture.save(draft, compress_level=1, quality=90, pnginfo=header, comment=PREVIEW_MARK)

    def _place(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray((points - self._origin) * self._zoom)
