"""Recognises a picture in a clip, a mosaic or a re-compressed copy of it, from its pixels alone.

A *landmark* is a spot of high contrast, with 64 bits that say which of the points around it are brighter than their
surroundings. Two pictures share ground if several landmarks match at one offset. No position on the map takes part,
because even hashed positions can be found by trying every place on Earth.
"""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.windows import Window

from rsdet.errors import ModelError
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import reading

_BLOCK_PX, _MARGIN_PX = 1024, 32
_FINE_BLUR_PX, _COARSE_BLUR_PX = 1.5, 4
_PEAK_WINDOW = np.ones((21, 21), np.uint8)
_SAMPLE_Y, _SAMPLE_X = np.mgrid[-14:15:4, -14:15:4].reshape(2, 64)
_FLAT_SHARE = 0.03  # of a landmark's contrast: noise on flat ground must not flip its bits
_SMALLEST_CELL_PX = 32
_WEAK_SHARE = 0.15  # of the strong landmarks' contrast; weaker ones are noise on water, which no copy keeps
_MOST_BITS_APART = 8
_FEWEST_MATCHES, _SMALLEST_MATCHED_SHARE, _CONCLUSIVE_MATCHES = 3, 0.4, 40
# On flat ground few bits are set, and like objects in like rows match by chance.
_TEXTURED_BITS, _FEWEST_PLAIN_MATCHES = 22, 12
_STORED = np.dtype([("position", "<u2", 2), ("bits", "<u8")])  # the position is a share of the size
_POSITION_STEPS = 0xFFFF


class Landmarks(NamedTuple):
    size: NDArray[np.int64]  # the picture's width and height
    positions: NDArray[np.float64]  # (N, 2) pixels
    bits: NDArray[np.uint64]

    @classmethod
    def of(cls, scene: Scene, area: shapely.Geometry | None, most: int | None = None) -> Self:
        """All that lie in the area or, with `most`, about that many strong ones that are spread over it."""
        blocks = [(np.zeros((0, 2)), np.zeros(0, np.uint64), np.zeros(0)), *_landmarks_by_block(scene, area)]
        positions, bits, contrast = map(np.concatenate, zip(*blocks, strict=True))
        chosen = np.argsort(-contrast, kind="stable")
        if area is not None:
            chosen = chosen[shapely.intersects_xy(area, *positions[chosen].T)]
        if most and len(chosen):
            chosen = chosen[contrast[chosen] >= _WEAK_SHARE * contrast[chosen[:10][-1]]]
            cell_px = _SMALLEST_CELL_PX
            while len(best := np.unique(_cells(positions[chosen], cell_px), return_index=True)[1]) > most:
                cell_px = math.ceil(1.15 * cell_px)
            chosen = chosen[best]
        return cls(np.array([scene.width, scene.height]), positions[chosen], bits[chosen])

    def to_text(self) -> str:
        stored = np.zeros(len(self.bits), _STORED)
        stored["position"], stored["bits"] = (self.positions / self.size * _POSITION_STEPS).round(), self.bits
        return base64.b64encode(self.size.astype("<u4").tobytes() + stored.tobytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        try:
            content = base64.b64decode(text)
            size, stored = np.frombuffer(content, "<u4", 2).astype(np.int64), np.frombuffer(content, _STORED, offset=8)
        except ValueError as error:
            raise ModelError("The model's record of its training scenes is damaged; copy its file again.") from error
        return cls(size, stored["position"] / _POSITION_STEPS * size, stored["bits"])


class LandmarkIndex:
    """The landmarks of many pictures, sorted by each 16 of their bits: a near match has one such part unchanged."""

    def __init__(self, pictures: Sequence[Landmarks]) -> None:
        self._pictures = pictures
        self._picture_of = np.repeat(np.arange(len(pictures)), [len(picture.bits) for picture in pictures])
        self._positions = np.concatenate([picture.positions for picture in pictures])
        self._bits = np.concatenate([picture.bits for picture in pictures])
        parts = _parts(self._bits)
        # A part that is nearly all one bit describes flat ground, and would match everything.
        usable = np.flatnonzero(np.abs(np.bitwise_count(parts & 0xFFFF).astype(int) - 8) < 7)
        order = usable[np.argsort(parts[usable])]
        self._parts, self._owner = parts[order], order // 4

    def locate(self, query: Landmarks) -> dict[int, list[NDArray[np.float64]]]:
        """The pictures that share ground with the query, each with where its top left corner lies in the query."""
        spot, known = self._near_matches(query.bits)
        offsets, picture_of = query.positions[spot] - self._positions[known], self._picture_of[known]
        occupied, located = _cells(query.positions, _SMALLEST_CELL_PX), dict[int, list[NDArray[np.float64]]]()
        # Offsets agree to a pixel or so, which leaves many of a true match's in one cell.
        cells = np.column_stack([picture_of, (offsets + 2) // 4])
        _, first, votes = np.unique(cells, axis=0, return_index=True, return_counts=True)
        for match in first[votes > 1][np.argsort(-votes[votes > 1])]:
            number, offset = int(picture_of[match]), offsets[match]
            if any(np.abs(offset - earlier).max() < 8 for earlier in located.get(number, ())):
                continue
            agreeing = (picture_of == number) & (np.abs(offsets - offset).max(1) <= 2.5)
            textured = np.bitwise_count(self._bits[np.unique(known[agreeing])]) >= _TEXTURED_BITS
            if (matches := len(textured)) < _FEWEST_PLAIN_MATCHES and textured.sum() < _FEWEST_MATCHES:
                continue
            # Only where the query shows something can a landmark be missed; it may be masked or cut off elsewhere.
            expected = np.isin(_cells(self._pictures[number].positions + offset, _SMALLEST_CELL_PX), occupied).sum()
            if matches >= min(_SMALLEST_MATCHED_SHARE * expected, _CONCLUSIVE_MATCHES):
                located.setdefault(number, []).append(np.median(offsets[agreeing], axis=0).round())
        return located

    def _near_matches(self, bits: NDArray[np.uint64]) -> NDArray[np.intp]:
        """(2, N): indices into `bits`, and into the known landmarks."""
        pairs = [np.zeros((2, 0), np.intp)]
        for start in range(0, len(bits), 1 << 14):  # bounds the candidates in memory
            parts = _parts(bits[start : start + (1 << 14)])
            low = np.searchsorted(self._parts, parts)
            counts = np.searchsorted(self._parts, parts, "right") - low
            spot = start + np.repeat(np.arange(len(parts)) // 4, counts)
            known = self._owner[np.arange(counts.sum()) + np.repeat(low - counts.cumsum() + counts, counts)]
            near = np.bitwise_count(bits[spot] ^ self._bits[known]) <= _MOST_BITS_APART
            pairs.append(np.unique([spot[near], known[near]], axis=1))
        return np.concatenate(pairs, axis=1)


def _parts(bits: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Four for each landmark, each marked with which of the four it is."""
    return (np.ascontiguousarray(bits).view("<u2").reshape(-1, 4) + (np.arange(4) << 16)).ravel()


def _cells(positions: NDArray[np.float64], cell_px: int) -> NDArray[np.int64]:
    return np.asarray(((positions + 0.5) // cell_px).astype(np.int64) @ (1, 1 << 32))


def _landmarks_by_block(
    scene: Scene, area: shapely.Geometry | None
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.uint64], NDArray[np.float32]]]:
    """Positions, bits and contrast. They come from the stored values, which no stretch has touched."""
    left, top, right, bottom = (0, 0, scene.width, scene.height) if area is None or area.is_empty else area.bounds
    for y in range(max(int(top), 0), min(math.ceil(bottom), scene.height), _BLOCK_PX):
        for x in range(max(int(left), 0), min(math.ceil(right), scene.width), _BLOCK_PX):
            if area is not None and not area.intersects(shapely.box(x, y, x + _BLOCK_PX, y + _BLOCK_PX)):
                continue
            reach = _BLOCK_PX + _MARGIN_PX
            rows = max(y - _MARGIN_PX, 0), min(y + reach, scene.height)
            window = Window.from_slices(rows, (max(x - _MARGIN_PX, 0), min(x + reach, scene.width)))
            if scene.is_blank(window):
                continue
            with reading(scene.source):
                grey = sum(
                    scene.raster.read(band, window=window, out_dtype="float32") for band in scene.bands.indexes[:3]
                )
            positions, bits, contrast = _landmarks(np.where(np.abs(grey) < 1e30, grey, np.float32(0)))
            positions += (window.col_off, window.row_off)
            inside = ((positions >= (x, y)) & (positions < (x + _BLOCK_PX, y + _BLOCK_PX))).all(1)
            yield positions[inside], bits[inside], contrast[inside]


def _landmarks(grey: NDArray[np.float32]) -> tuple[NDArray[np.float64], NDArray[np.uint64], NDArray[np.float32]]:
    detail = cv2.GaussianBlur(grey, (0, 0), _FINE_BLUR_PX) - cv2.GaussianBlur(grey, (0, 0), _COARSE_BLUR_PX)
    contrast, border = np.abs(detail), _SAMPLE_X.max() + 2
    # Rounding errors are no contrast, and a straight edge that peaks all along marks no spot.
    peaks = (contrast == cv2.dilate(contrast, _PEAK_WINDOW)) & (contrast > 1e-4 * np.abs(grey))
    peaks &= cv2.boxFilter(peaks.view(np.uint8), -1, (7, 7), normalize=False) <= 2
    y, x = np.add(np.nonzero(peaks[border:-border, border:-border]), border)
    brighter = detail[y[:, None] + _SAMPLE_Y, x[:, None] + _SAMPLE_X] > _FLAT_SHARE * contrast[y, x, None]
    bits = np.packbits(brighter, axis=1).view("<u8").ravel()
    return np.column_stack([x, y]).astype(float), bits, contrast[y, x]
