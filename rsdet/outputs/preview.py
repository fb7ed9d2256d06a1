"""A picture of a scene with its boxes, a legend and a scale bar."""

import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from rsdet.errors import OutputError
from rsdet.imagery.ground import Points
from rsdet.imagery.tiles import Tile
from rsdet.outputs.colours import Colour
from rsdet.outputs.provenance import KEY, Provenance
from rsdet.support.files import PREVIEW_MARK, staged
from rsdet.support.image_ops import Pixels, as_rgb

PICTURE_ENDINGS = (".png", ".jpg", ".jpeg")
_SMALLEST_PX, _LARGEST_PX = 1024, 4096
_NARROWEST_PX = 400  # leaves room for the legend under a thin scene
_JPEG_COMMENT_BYTES = 60_000
_WHITE = (255, 255, 255)


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in PICTURE_ENDINGS:
        raise OutputError(f"{path} does not end in a picture format; use .png or .jpg.")


def draw_quads(rgb: Pixels, quads: Points, colour: Colour, thickness: int = 1) -> None:
    sixteenths = ((quads - 0.5) * 16).round().astype(np.int32)
    cv2.polylines(rgb, list(sixteenths), True, colour, thickness, cv2.LINE_AA, shift=4)


class Canvas:
    """Shows the part of a picture within `bounds`. Its memory is bounded, however large that is."""

    def __init__(self, bounds: ArrayLike, title: str = "") -> None:
        self.origin, end = np.reshape(bounds, (2, 2))
        extent = end - self.origin
        self.title = title
        self.zoom = float(np.clip(extent.max(), _SMALLEST_PX, _LARGEST_PX) / extent.max())
        self.pixels: Pixels = np.zeros((*np.ceil(extent[::-1] * self.zoom).astype(int), 3), np.uint8)

    @classmethod
    def over(cls, tiles: Sequence[Tile]) -> Self:
        bounds = np.array([tile.bounds for tile in tiles])
        return cls([bounds[:, :2].min(0), bounds[:, 2:].max(0)])

    def paste(self, tile: Tile, pixels: Pixels) -> None:
        (left, top), (right, bottom) = self._place(np.reshape(tile.bounds, (2, 2))).round().astype(int)
        if right > left and bottom > top:
            method = cv2.INTER_AREA if self.zoom <= 1 else cv2.INTER_CUBIC
            self.pixels[top:bottom, left:right] = cv2.resize(
                as_rgb(pixels), (right - left, bottom - top), interpolation=method
            )

    def draw(self, quads: Points, colour: Colour, thickness: int = 1) -> None:
        draw_quads(self.pixels, self._place(quads), colour, thickness)

    def _place(self, points: NDArray[np.number]) -> Points:
        return np.asarray((points - self.origin) * self.zoom)


def save_preview(
    path: Path,
    canvases: Sequence[Canvas],
    legend: Sequence[tuple[str, Colour]],
    pixel_size_m: float | None,
    provenance: Provenance,
) -> None:
    """Canvases of one size, side by side. `pixel_size_m` is that of the pixels that were pasted."""
    height, panel_width, _ = canvases[0].pixels.shape
    row = max(26, max(height, panel_width) // 60)  # text grows with the picture, which is looked at as a whole
    font = ImageFont.truetype(str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), row * 0.62)
    top = row if any(canvas.title for canvas in canvases) else 0
    width = max(len(canvases) * (panel_width + row) - row, _NARROWEST_PX)
    column_width = 2 * row + max((font.getlength(text) for text, _ in legend), default=0)
    columns = max(int(width // column_width), 1)

    picture = Image.new("RGB", (width, top + height + row * (1 + math.ceil(len(legend) / columns))))
    pen = ImageDraw.Draw(picture)
    for index, canvas in enumerate(canvases):
        left = index * (panel_width + row)
        picture.paste(Image.fromarray(canvas.pixels), (left, top))
        pen.text((left + row / 3, row / 2), canvas.title, _WHITE, font, "lm")

    # The scale bar's row, and then the legend's.
    x, y = row // 3, top + height + row // 2
    length_px, label = scale_bar(width / 4, (pixel_size_m or 1) / canvases[0].zoom, "m" if pixel_size_m else "px")
    pen.rectangle((x, y - row // 8, x + length_px - 1, y + row // 8), _WHITE)
    pen.text((x + length_px + row / 3, y), label, _WHITE, font, "lm")
    for index, (text, colour) in enumerate(legend):
        left, middle = x + index % columns * column_width, y + row * (1 + index // columns)
        pen.rectangle((left, middle - row / 4, left + row * 0.8, middle + row / 4), outline=colour, width=row // 10)
        pen.text((left + row * 1.1, middle), " ".join(text.split()), _WHITE, font, "lm")
    _save(picture, path, provenance)


def scale_bar(longest_px: float, pixel_size: float, unit: str) -> tuple[int, str]:
    """The length in pixels, and the label, of the longest bar that is 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(longest_px * pixel_size))
    length = max((step * power for step in (2, 5) if step * power <= longest_px * pixel_size), default=power)
    label = f"{length / 1000:,g} km" if unit == "m" and length >= 1000 else f"{length:,g} {unit}"
    return round(length / pixel_size), label


def _save(picture: Image.Image, path: Path, provenance: Provenance) -> None:
    header = PngInfo()
    header.add_text("Comment", PREVIEW_MARK)
    header.add_itxt(KEY, provenance.to_json(), zip=True)
    comment = f"{PREVIEW_MARK}\n{provenance.to_json()}".encode()
    if len(comment) > _JPEG_COMMENT_BYTES:
        comment = f"{PREVIEW_MARK}\n{provenance.with_scenes([]).to_json()}".encode()[:_JPEG_COMMENT_BYTES]
    with staged(path) as draft:
        picture.save(draft, compress_level=1, quality=90, pnginfo=header, comment=comment)


def stored_provenance(path: Path) -> str | bytes | None:
    with Image.open(path) as picture:
        if KEY in picture.info:
            return picture.info[KEY].encode()
        return picture.info.get("comment", b"").partition(f"{PREVIEW_MARK}\n".encode())[2]
