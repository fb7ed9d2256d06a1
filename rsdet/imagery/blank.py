"""Tells that a window holds nothing, from a file's structure and without decoding its pixels."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from rasterio.enums import Interleaving
from rasterio.io import DatasetReader
from rasterio.windows import Window

# A block of one value compresses at least this well; others are not worth comparing.
_BLANK_COMPRESSION = 20

IsBlank = Callable[[Window], bool]


def blank_finder(raster: DatasetReader, decoded_is_blank: IsBlank) -> IsBlank:
    """A test that may miss a blank window, but never calls a filled one blank."""
    if raster.driver == "GTiff":
        return _TiffBlocks(raster, decoded_is_blank).is_blank
    if raster.driver == "VRT":
        return _mosaic_gaps(raster)
    return lambda window: False


class _TiffBlocks:
    """A block is blank if it was never written, or is byte for byte one that decoded as blank."""

    def __init__(self, raster: DatasetReader, decoded_is_blank: IsBlank) -> None:
        self.raster = raster
        self.decoded_is_blank = decoded_is_blank
        self.block_height, self.block_width = raster.block_shapes[0]
        self.planes = (1,) if raster.interleaving == Interleaving.pixel else raster.indexes
        block_bytes = self.block_height * self.block_width * np.dtype(raster.dtypes[0]).itemsize
        local = Path(raster.name).is_file()
        self.largest_blank = block_bytes * raster.count // len(self.planes) // _BLANK_COMPRESSION if local else 0
        self.verdicts: dict[tuple[bytes, ...], bool] = {}
        self.block_is_blank = functools.lru_cache(maxsize=1 << 15)(self._block_is_blank)

    def is_blank(self, window: Window) -> bool:
        (top, bottom), (left, right) = window.toranges()
        rows = range(int(top // self.block_height), math.ceil(bottom / self.block_height))
        columns = range(int(left // self.block_width), math.ceil(right / self.block_width))
        return all(self.block_is_blank(row, column) for row in rows for column in columns)

    def _block_is_blank(self, row: int, column: int) -> bool:
        content = []
        for band in self.planes:
            size = int(self.raster.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", bidx=band) or 0)
            if size > self.largest_blank:
                return False
            if size:
                with open(self.raster.name, "rb", buffering=0) as file:
                    file.seek(int(self.raster.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", bidx=band)))
                    content.append(file.read(size))
            else:
                content.append(b"")
        window = self.raster.block_window(1, row, column)
        # A block at the raster's edge shows only part of its bytes, so its size is part of what it is.
        key = (f"{window.width} {window.height}".encode(), *content)
        if key not in self.verdicts:
            if len(self.verdicts) > 1000:
                self.verdicts.clear()
            self.verdicts[key] = self.decoded_is_blank(window)
        return self.verdicts[key]


def _mosaic_gaps(raster: DatasetReader) -> IsBlank:
    root = ElementTree.fromstring(raster.tags(ns="xml:VRT")["xml:VRT"])
    places = [place.attrib for place in root.iter("DstRect")]
    computed = any("subClass" in element.attrib for element in root.iter())
    if computed or len(places) != len(list(root.iter("SourceFilename"))) or not places:
        return lambda window: False
    x, y, width, height = np.array(
        [[place[key] for key in ("xOff", "yOff", "xSize", "ySize")] for place in places], float
    ).T

    def in_gap(window: Window) -> bool:
        (top, bottom), (left, right) = window.toranges()
        return not ((x < right) & (x + width > left) & (y < bottom) & (y + height > top)).any()

    return in_gap
