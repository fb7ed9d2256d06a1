"""An open raster: its bands, valid pixels, stretch and place on the ground."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window

from rsdet.imagery.bands import choose_bands
from rsdet.imagery.blank import blank_finder
from rsdet.imagery.ground import Georeference
from rsdet.imagery.memory import source_name
from rsdet.imagery.sources import open_raster, reading
from rsdet.imagery.stretch import Stretch

_SAMPLE_PIXELS = 1 << 21
_SAMPLE_WINDOWS = 64  # spread over the scene in each round of sampling
_SAMPLE_SIDE = 256
# In 8-bit imagery, a masked patch narrower than this is a white roof or a black shadow, not a gap.
_SMALLEST_GAP = np.ones((31, 31), np.uint8)


class Scene:
    """Use as a context manager, and from one thread at a time."""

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

    def read_rgb(self, window: Window, height: int, width: int) -> NDArray[np.uint8]:
        """A window as (height, width, 3), or of as many bands as were chosen; black wherever there is no data."""
        with reading(self.source):
            values = self._read(window, self.bands.indexes, (height, width))
            valid = self._declared_valid(values, window)
            if self._palette is not None:
                rgb = self._palette[values[0]]
            else:
                bands = list(values if self.stretch is None else self.stretch.apply(values))
                rgb = cv2.merge(bands * 3 if len(bands) == 1 else bands)
        if valid is not None:
            rgb = cv2.copyTo(rgb, valid.view(np.uint8))
        return np.asarray(rgb, np.uint8)

    def is_blank(self, window: Window) -> bool:
        """True only where the file's structure shows, cheaply, that a window holds no data."""
        with reading(self.source):
            return self._known_blank(window)

    @property
    def unused_bands(self) -> list[int]:
        return [band for band in self.raster.indexes if band not in (*self.bands.indexes, self._alpha_band)]

    @cached_property
    def stretch(self) -> Stretch | None:
        """None for 8-bit and palette imagery, which is shown as it is."""
        if self._palette is not None or self._dtypes(self.bands.indexes) == {"uint8"}:
            return None
        samples = [np.empty((len(self.bands.indexes), 0), np.float32)]
        with reading(self.source):
            for window, values in self._samples(self.bands.indexes):
                valid = self._declared_valid(values, window)
                filled = values.any(0)  # zero borders are often undeclared
                samples.append(values[:, filled if valid is None else filled & valid])
        return Stretch.fit(np.concatenate(samples, axis=1))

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

    @cached_property
    def _alpha_band(self) -> int | None:
        if ColorInterp.alpha not in self.raster.colorinterp:
            return None
        band = self.raster.colorinterp.index(ColorInterp.alpha) + 1
        if band in self.bands.indexes:
            return None
        # GDAL tags the fourth of four 8-bit bands as alpha unasked, though it is often near infrared.
        # Alpha is nearly all one value where it is not zero.
        seen = [values[values != 0] for _, values in self._samples((band,), rounds=1)]
        shown = np.concatenate(seen) if seen else np.zeros(0)
        return band if not shown.size or (shown == shown.max()).mean() > 0.5 else None

    def _read(self, window: Window, bands: Sequence[int], shape: tuple[int, int] | None = None) -> NDArray[Any]:
        shape = shape or (round(window.height), round(window.width))
        resampling = Resampling.average if window.width * window.height > math.prod(shape) else Resampling.cubic
        if self._palette is not None:
            resampling = Resampling.nearest
        if len(self._dtypes(bands)) > 1:  # a VRT can stack any files
            return np.concatenate([self._read(window, (band,), shape) for band in bands])
        values: NDArray[Any] = self.raster.read(
            list(bands), window=window, out_shape=(len(bands), *shape), resampling=resampling
        )
        return values

    def _dtypes(self, bands: Sequence[int]) -> set[str]:
        return {self.raster.dtypes[band - 1] for band in bands}

    def _is_nodata(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """A pixel is nodata when all its bands are: one band at 0 is only dark."""
        nodata = self.raster.nodatavals[self.bands.indexes[0] - 1]
        with np.errstate(over="ignore"):
            missing = np.zeros(values.shape[1:], bool) if nodata is None else (values == nodata).all(0)
        return np.asarray(missing | ~np.isfinite(values).all(0) if values.dtype.kind == "f" else missing)

    def _has_data(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(values.any(0) & ~self._is_nodata(values))

    def _declared_valid(self, values: NDArray[Any], window: Window) -> NDArray[np.bool_] | None:
        """What nodata, NaN, alpha and the mask band leave; None if that is everything."""
        valid = ~self._is_nodata(values)
        band = self.bands.indexes[0]
        if self.raster.mask_flag_enums[band - 1] == [MaskFlags.per_dataset]:
            valid &= self.raster.read_masks(band, window=window, out_shape=values.shape[1:]) > 0
        if self._alpha_band:
            valid &= self.raster.read(self._alpha_band, window=window, out_shape=values.shape[1:]) > 0
        if values.dtype == np.uint8 and self._palette is None and not valid.all():
            valid = cv2.morphologyEx(valid.view(np.uint8), cv2.MORPH_CLOSE, _SMALLEST_GAP).view(bool)
        return None if valid.all() else valid

    def _samples(self, bands: Sequence[int], rounds: int | None = None) -> Iterator[tuple[Window, NDArray[Any]]]:
        """Windows spread evenly over the scene, the same every time, until enough hold data."""
        block_height, block_width = self.raster.block_shapes[0]
        width = self.width if block_width == self.width else _SAMPLE_SIDE  # a strip is decoded whole anyway
        height = math.ceil(_SAMPLE_SIDE**2 / width) if block_height < _SAMPLE_SIDE else _SAMPLE_SIDE
        columns = math.ceil(self.width / width)
        cells = columns * math.ceil(self.height / height)
        # Stepping by the golden ratio visits every cell once, and is evenly spread whenever it stops.
        step = next(step for step in range(int(cells * 0.618), cells + 2) if math.gcd(step, cells) == 1)
        found, done = 0, 0
        while done < cells and found < _SAMPLE_PIXELS and rounds != 0:
            turns = range(done, min(cells, 2 * done + _SAMPLE_WINDOWS))
            # In file order, because a PNG or JPEG is decoded from the top again at each step back.
            for cell in sorted(turn * step % cells for turn in turns):
                window = Window(cell % columns * width, cell // columns * height, width, height)
                window = window.crop(self.height, self.width)
                if not self._known_blank(window):
                    values = self._read(window, bands)
                    if count := int(self._has_data(values).sum()):
                        found += count
                        yield window, values
            done, rounds = turns.stop, rounds and rounds - 1
