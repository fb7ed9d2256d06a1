"""Cuts square tiles out of a raster as files, with its values untouched."""

import copy
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import shapely
from isal import isal_zlib
from numpy.typing import NDArray
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader, MemoryFile
from rasterio.windows import Window

from rsdet.imagery.sources import reading
from rsdet.imagery.tiles import Tile

_PNG_PADDING = np.array([124, 116, 104], np.uint8)  # mmrotate's
_LARGEST_WHOLE_BYTES = 1 << 27  # a larger raster is read a tile at a time


def is_plain_picture(raster: DatasetReader) -> bool:
    """Whether a PNG can hold all that the raster does."""
    placed = not raster.transform.is_identity or raster.gcps[0] or raster.rpcs
    return not placed and fits_png(raster)


def fits_png(raster: DatasetReader) -> bool:
    """Whether its values are 8-bit grey or RGB."""
    is_plain = not _colour_table(raster) and not _grey_coding(raster)
    return raster.count in (1, 3) and raster.dtypes[0] == "uint8" and is_plain


class Cut(NamedTuple):
    """The part of a tile that is on the raster."""

    tile: Tile
    values: NDArray[Any]  # (bands, height, width)
    mask: NDArray[np.uint8] | None


class Cutter:
    """`read` belongs to one thread; any thread may `write` what it returns."""

    def __init__(self, raster: DatasetReader, source: str, area: shapely.Geometry | None) -> None:
        self.raster, self.source, self.area = raster, source, area
        self._whole: NDArray[Any] | None = None
        self._small = (
            raster.width * raster.height * raster.count * np.dtype(raster.dtypes[0]).itemsize <= _LARGEST_WHOLE_BYTES
        )
        self._has_mask = raster.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self.fill = raster.nodata or 0
        self._profile = {"count": raster.count, "dtype": raster.dtypes[0], "nodata": raster.nodata, "crs": raster.crs}
        self._grey_coding = _grey_coding(raster)
        self._band_facts = {
            name: getattr(raster, name) for name in ("colorinterp", "descriptions", "scales", "offsets")
        }
        self._colours, self._transform, self._gcps, self._rpcs = (
            _colour_table(raster),
            raster.transform,
            raster.gcps,
            raster.rpcs,
        )

    def read(self, tile: Tile) -> Cut:
        window = Window(*tile)
        with reading(self.source, whole=self._small and self._whole is None):
            if self._small and self._whole is None:
                # Pixel by pixel in memory, as a PNG has it.
                self._whole = np.empty((*self.raster.shape, self.raster.count), self.raster.dtypes[0]).transpose(
                    2, 0, 1
                )
                self.raster.read(out=self._whole)
            values = self.raster.read(window=window) if self._whole is None else self._whole[:, *window.toslices()]
            mask = self.raster.read_masks(1, window=window) if self._has_mask else None
        if self.area is not None and not self.area.contains(shapely.box(*tile.bounds)):
            values = np.where(tile.pixels_in(self.area), values, np.array(self.fill, values.dtype))
        return Cut(tile, values, mask)

    def is_blank(self, cut: Cut) -> bool:
        def holds_data(values: NDArray[Any]) -> bool:
            return bool(((values != self.fill) & (values == values)).any())  # NaN differs from itself

        return not (holds_data(cut.values[:, ::16, ::16]) or holds_data(cut.values))

    def write_geotiff(self, cut: Cut, size: int, path: Path) -> None:
        x, y, width, height = cut.tile
        padding = ((0, size - height), (0, size - width))
        placing: dict[str, Any] = {}
        if not self._transform.is_identity:
            placing["transform"] = rasterio.windows.transform(Window(*cut.tile), self._transform)
        elif self._gcps[0]:
            points = [GroundControlPoint(p.row - y, p.col - x, p.x, p.y, p.z) for p in self._gcps[0]]
            placing |= {"gcps": points, "crs": self._gcps[1] or rasterio.CRS()}
        if self._rpcs:
            placing["rpcs"] = shifted = copy.copy(self._rpcs)
            shifted.samp_off, shifted.line_off = shifted.samp_off - x, shifted.line_off - y
        is_rgb = self._band_facts["colorinterp"][:3] == (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
        layout = {"compress": "deflate", "zlevel": 1, "photometric": "RGB" if is_rgb else "MINISBLACK"}
        if self._colours:
            del layout["photometric"]
        elif cut.values.dtype.kind in "iu" and "nbits" not in self._grey_coding:
            layout["predictor"] = 2
        layout |= self._grey_coding
        # In memory first: GDAL does not report a disk that fills while it closes a file.
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), MemoryFile() as memory:
            with memory.open(driver="GTiff", width=size, height=size, **self._profile | placing | layout) as out:
                if self._colours:
                    out.write_colormap(1, self._colours)
                for name, value in self._band_facts.items():
                    setattr(out, name, value)
                out.write(np.pad(cut.values, ((0, 0), *padding), constant_values=self.fill))
                if cut.mask is not None:
                    out.write_mask(np.pad(cut.mask, padding))
            path.write_bytes(memory.getbuffer())


def write_png(rgb: NDArray[np.uint8], size: int, path: Path) -> None:
    """(H, W, 3) or (H, W, 1), padded to a square. ISA-L deflates several times faster than libpng's zlib."""
    height, width, _ = rgb.shape
    if rgb.shape != (size, size, 3):
        padded = np.tile(_PNG_PADDING, (size, size, 1))
        padded[:height, :width] = rgb
        rgb = padded
    rows = rgb.reshape(size, -1)
    filtered = np.empty((size, 1 + 3 * size), np.uint8)
    filtered[:, 0], filtered[0, 1:] = 2, rows[0]  # filter 2: each byte less the one above it
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, data in ((b"IHDR", header), (b"IDAT", isal_zlib.compress(filtered.data, 1)), (b"IEND", b"")):
            file.writelines(
                [
                    struct.pack(">I", len(data)),
                    kind,
                    data,
                    struct.pack(">I", isal_zlib.crc32(data, isal_zlib.crc32(kind))),
                ]
            )


def _grey_coding(raster: DatasetReader) -> dict[str, str]:
    """The options that a TIFF needs to keep the meaning of values of under 8 bits, or whose zero is white."""
    bits = raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", "8")
    coding = {"nbits": bits} if int(bits) < 8 else {}
    return coding | ({"photometric": "MINISWHITE"} if "MINISWHITE" in raster.tags(ns="IMAGE_STRUCTURE") else {})


def _colour_table(raster: DatasetReader) -> dict[int, tuple[int, ...]] | None:
    return raster.colormap(1) if raster.colorinterp[0] == ColorInterp.palette else None
