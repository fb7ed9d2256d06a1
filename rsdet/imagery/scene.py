"""An open raster: its bands, valid pixels, stretch and place on the ground."""

import datetime
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, Resampling
from rasterio.windows import Window

from rsdet.imagery.bands import choose_bands
from rsdet.imagery.blank import blank_finder
from rsdet.imagery.dates import acquisition_date
from rsdet.imagery.exposure import is_fill
from rsdet.imagery.ground import Georeference
from rsdet.imagery.memory import source_name
from rsdet.imagery.radar import RadarEncoding
from rsdet.imagery.sources import open_raster, reading
from rsdet.imagery.stretch import Stretch
from rsdet.imagery.vrt import has_mask_band

_SAMPLE_PIXELS = 1 << 18
_SAMPLE_WINDOWS = 8  # spread over the scene in each round of sampling
_SAMPLE_SIDE = 256
_CUBIC_REACH = 3
_TRUE_ALPHA_DRIVERS = ("PNG", "WEBP", "GPKG", "MBTiles", "WMS", "WMTS")
# In 8-bit imagery, a masked patch narrower than this is a white roof or a black shadow, not a gap.
_SMALLEST_GAP = 31


class Scene:
    """Use as a context manager, and from one thread at a time.

    `crs` and `pixel_size`, in metres, stand in for what the raster does not state. `radar` is for a radar model.
    """

    def __init__(
        self,
        source: str,
        *,
        bands: Sequence[int] | None = None,
        crs: str | None = None,
        pixel_size: float | None = None,
        radar: bool = False,
        name: str | None = None,
    ) -> None:
        self.source, self.radar = source, radar
        self.name = name or source_name(source)
        self.raster = open_raster(source)
        self.width: int = self.raster.width
        self.height: int = self.raster.height
        self._stretches: dict[int, Stretch] = {}
        try:
            with reading(source):
                self.bands = choose_bands(self.raster, bands)
                self.ground = Georeference(self.raster, crs, pixel_size)
        except BaseException:
            self.raster.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.raster.close()
        self._stretches.clear()

    def read_rgb(self, window: Window, height: int, width: int) -> NDArray[np.uint8]:
        """A window as (height, width, 3), or of as many bands as were chosen; black wherever there is no data."""
        with reading(self.source):
            shown = values = self._read(window, self.bands.indexes, (height, width))
            if self._palette is not None:
                rgb = self._palette[values[0]]
            else:
                if not self._is_radar_picture:
                    shown = self._stretch(window.width * window.height / (width * height)).apply(values, window)
                rgb = cv2.merge(list(shown) * (3 if len(shown) == 1 else 1))
            valid = self._shown_pixels(values, window, without_fill=shown is not values)
        if valid is not None:
            rgb = cv2.copyTo(rgb, valid.view(np.uint8))
        return np.asarray(rgb, np.uint8)

    def is_blank(self, window: Window) -> bool:
        """True only where the file's structure shows, cheaply, that a window holds no data."""
        with reading(self.source):
            return self._known_blank(window)

    @property
    def unused_bands(self) -> list[int]:
        return [band for band in self.raster.indexes if band not in (*self.bands.indexes, self.alpha_band)]

    @cached_property
    def date(self) -> datetime.date | None:
        """The day on which it was taken, if that is known."""
        with reading(self.source):
            return acquisition_date(self.raster, source_name(self.source))

    @cached_property
    def radar_encoding(self) -> RadarEncoding | None:
        if not self.radar or self._palette is not None:
            return None
        with reading(self.source):
            pieces = (
                np.where(self._has_data(values) & ~is_fill(values), values[0], np.nan).astype(np.float32)
                for values in self._samples(self.bands.indexes)
            )
            return RadarEncoding.of(self.raster, self.bands.indexes[0], pieces)

    @cached_property
    def alpha_band(self) -> int | None:
        if ColorInterp.alpha not in self.raster.colorinterp:
            return None
        band = self.raster.colorinterp.index(ColorInterp.alpha) + 1
        if band in self.bands.indexes:
            return None
        if self.raster.driver in _TRUE_ALPHA_DRIVERS:
            return band
        # GDAL tags the fourth of four 8-bit bands as alpha unasked, though it is often near infrared.
        # Alpha is nearly all one value where it is not zero.
        with reading(self.source):
            seen = [values[values != 0] for values in self._samples((band,), rounds=3)]
        shown = np.concatenate(seen) if seen else np.zeros(0)
        return band if not shown.size or (shown == shown.max()).mean() > 0.5 else None

    def read_values(self, window: Window, shape: tuple[int, int]) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """The chosen bands unstretched, as (bands, *shape), and the pixels that are declared valid, or None for all."""
        if self.is_blank(window):
            return np.zeros((len(self.bands.indexes), *shape), np.uint8), np.zeros(shape, bool)
        with reading(self.source):
            values = self._read(window, self.bands.indexes, shape)
            valid = self._declared_valid(values, window)
        return values, None if valid.all() else valid

    def _stretch(self, pixels_per_pixel: float) -> Stretch:
        """A reduced read takes its levels from a reduced picture too, which overviews serve cheaply."""
        reduction = 1 << max(math.floor(math.log2(pixels_per_pixel) / 2 + 0.123), 0)  # no usual ratio is at a step
        if reduction not in self._stretches:
            self._stretches[reduction] = Stretch(
                self.read_values, self.width, self.height, reduction, self.radar_encoding
            )
        return self._stretches[reduction]

    @cached_property
    def _is_radar_picture(self) -> bool:
        return self.radar_encoding == RadarEncoding("amplitude") and self._dtypes(self.bands.indexes) == {"uint8"}

    @cached_property
    def _grey_levels(self) -> NDArray[Any] | None:
        """What the values of a TIFF mean, if it has fewer than 8 bits or its zero is white."""
        dtype, is_inverted = self.raster.dtypes[0], self.raster.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
        if self._palette is not None or dtype not in ("uint8", "uint16"):
            return None
        bits = int(self.raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", np.iinfo(dtype).bits))
        if bits >= 8 and not is_inverted:
            return None
        levels = (np.arange(np.iinfo(dtype).max + 1) / (2**bits - 1)).clip(0, 1)
        return np.asarray(((1 - levels if is_inverted else levels) * (2 ** max(bits, 8) - 1)).round(), dtype)

    @cached_property
    def _known_blank(self) -> Any:
        return blank_finder(
            self.raster, lambda window: not self._has_data(self._read(window, self.bands.indexes)).any()
        )

    @cached_property
    def _palette(self) -> NDArray[np.uint8] | None:
        band = self.bands.indexes[0]
        if self.raster.colorinterp[band - 1] != ColorInterp.palette:
            return None
        table = np.zeros((1 << 16, 3), np.uint8)
        for value, (*colour, alpha) in self.raster.colormap(band).items():
            table[value] = colour if alpha else 0
        return table

    def _read(self, window: Window, bands: Sequence[int], shape: tuple[int, int] | None = None) -> NDArray[Any]:
        shape = shape or (round(window.height), round(window.width))
        resampling = Resampling.average if window.width * window.height > math.prod(shape) else Resampling.cubic
        if self._palette is not None:
            resampling = Resampling.nearest
        if len(self._dtypes(bands)) > 1:  # a VRT can stack any files
            return np.concatenate([self._read(window, (band,), shape) for band in bands])
        values: NDArray[Any]
        if self.raster.driver == "VRT" and window.width * window.height < math.prod(shape):
            values = self._read_enlarged(window, bands, shape, resampling)
        else:
            values = self.raster.read(list(bands), window=window, out_shape=(len(bands), *shape), resampling=resampling)
        return values if self._grey_levels is None else self._grey_levels[values]

    def _read_enlarged(
        self, window: Window, bands: Sequence[int], shape: tuple[int, int], resampling: Resampling
    ) -> NDArray[Any]:
        """GDAL would enlarge each member of a mosaic by itself, which leaves a line where two meet."""
        left, top = (max(math.floor(start) - _CUBIC_REACH, 0) for start in (window.col_off, window.row_off))
        around = Window(left, top, *(math.ceil(side) + 2 * _CUBIC_REACH + 1 for side in (window.width, window.height)))
        values = self.raster.read(list(bands), window=around.crop(self.height, self.width))
        nodata = self.raster.nodatavals[bands[0] - 1]
        with rasterio.open("", "w+", "MEM", *values.shape[::-1], dtype=values.dtype, nodata=nodata) as joined:
            joined.write(values)
            inner = Window(window.col_off - left, window.row_off - top, window.width, window.height)
            return np.asarray(joined.read(window=inner, out_shape=(len(bands), *shape), resampling=resampling))

    def _dtypes(self, bands: Sequence[int]) -> set[str]:
        return {self.raster.dtypes[band - 1] for band in bands}

    def _is_nodata(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """A pixel is nodata when all its bands are: one band at 0 is only dark."""
        nodata = self.raster.nodatavals[self.bands.indexes[0] - 1]
        if nodata is not None and self._grey_levels is not None:
            nodata = self._grey_levels.take(int(nodata), mode="clip")
        with np.errstate(over="ignore"):
            missing = np.zeros(values.shape[1:], bool) if nodata is None else (values == nodata).all(0)
        if values.dtype.kind == "f":  # in decibels, no echo is minus infinity
            missing |= ~(values < np.inf if self.radar else np.isfinite(values)).all(0)
        return np.asarray(missing)

    def _has_data(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(values.any(0) & ~self._is_nodata(values))

    def _declared_valid(self, values: NDArray[Any], window: Window) -> NDArray[np.bool_]:
        """What nodata, NaN, alpha and the mask band leave."""
        valid = ~self._is_nodata(values)
        band = self.bands.indexes[0]
        if has_mask_band(self.raster, band):
            valid &= self.raster.read_masks(band, window=window, out_shape=values.shape[1:]) > 0
        if self.alpha_band:
            valid &= self.raster.read(self.alpha_band, window=window, out_shape=values.shape[1:]) > 0
        return valid

    def _shown_pixels(self, values: NDArray[Any], window: Window, without_fill: bool) -> NDArray[np.bool_] | None:
        """None if that is all of them. Specks of fill, and of an 8-bit raster's mask, are ground of that value."""
        is_8_bit = values.dtype == np.uint8 and self._palette is None

        def masks(values: NDArray[Any], window: Window) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
            declared = self._declared_valid(values, window)
            filled = ~is_fill(values) if without_fill else np.ones_like(declared)
            return declared, filled & declared if is_8_bit else filled

        declared, speckled = masks(values, window)
        if not speckled.all():
            # A gap's width may show only beyond the window.
            height, width = declared.shape
            x, y, step_x, step_y = window.col_off, window.row_off, window.width / width, window.height / height
            room = x / step_x, y / step_y, (self.width - x) / step_x - width, (self.height - y) / step_y - height
            left, top, right, bottom = (min(max(int(pixels + 1e-6), 0), _SMALLEST_GAP) for pixels in room)
            shape = top + height + bottom, left + width + right
            wider = Window(max(x - left * step_x, 0), max(y - top * step_y, 0), shape[1] * step_x, shape[0] * step_y)
            if shape != declared.shape:
                _, speckled = masks(self._read(wider, self.bands.indexes, shape), wider)
            closed = cv2.morphologyEx(speckled.view(np.uint8), cv2.MORPH_CLOSE, np.ones((_SMALLEST_GAP,) * 2, np.uint8))
            speckled = closed[top : top + height, left : left + width] > 0
        valid = speckled if is_8_bit else speckled & declared
        return None if valid.all() else valid

    def _samples(self, bands: Sequence[int], rounds: int | None = None) -> Iterator[NDArray[Any]]:
        """Windows spread evenly over the scene, the same every time, until enough hold data."""
        block_height, block_width = self.raster.block_shapes[0]
        width = self.width if block_width == self.width else _SAMPLE_SIDE  # a strip is decoded whole anyway
        height = math.ceil(_SAMPLE_SIDE**2 / width) if block_height < _SAMPLE_SIDE else _SAMPLE_SIDE
        columns = math.ceil(self.width / width)
        cells = columns * math.ceil(self.height / height)
        # Stepping by the golden ratio visits every cell once, and is evenly spread whenever it stops.
        step = next(step for step in range(int(cells * 0.618), cells + 2) if math.gcd(step, cells) == 1)
        sampled, done = 0, 0
        while done < cells and sampled < _SAMPLE_PIXELS and rounds != 0:
            turns = range(done, min(cells, 2 * done + _SAMPLE_WINDOWS))
            # In file order, because a PNG or JPEG is decoded from the top again at each step back.
            for cell in sorted(turn * step % cells for turn in turns):
                window = Window(cell % columns * width, cell // columns * height, width, height)
                window = window.crop(self.height, self.width)
                if not self._known_blank(window):
                    values = self._read(window, bands)
                    if count := int(self._has_data(values).sum()):
                        sampled += count
                        yield values
            done, rounds = turns.stop, rounds and rounds - 1
