"""Recognises a picture in a clip, a mosaic or a re-compressed or resampled copy of it, from its pixels alone.

A *landmark* is a spot of high contrast, with 64 bits that say which of the points around it are brighter than their
surroundings. Two pictures share ground if several landmarks match at one offset, or many under one slight turn and
stretch. No position on the map takes part, because even hashed positions can be found by trying every place on Earth.
"""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from rasterio import Affine
from rasterio.enums import Resampling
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
_AGREEING_PX = 2.5
_LARGEST_DISTORTION = 0.15  # which covers the turn between two UTM zones; the bits bear no more
_STORED = np.dtype([("position", "<u2", 2), ("bits", "<u8")])  # the position is a share of the size
_POSITION_STEPS = 0xFFFF


class Landmarks(NamedTuple):
    size: NDArray[np.int64]  # the picture's width and height
    positions: NDArray[np.float64]  # (N, 2) pixels
    bits: NDArray[np.uint64]

    @classmethod
    def of(cls, scene: Scene, area: shapely.Geometry | None, most: int | None = None, zoom: ArrayLike = 1) -> Self:
        """All that lie in the area, strongest first. With `most`, about that many strong ones that are spread over it.

        `zoom` resamples the scene first, on one axis or both. The size and positions are those of the result.
        """
        size = np.ceil(np.asarray(zoom, float) * (scene.width, scene.height) - 0.5).astype(np.int64).clip(1)
        area = area and shapely.transform(area, lambda points: points * size / (scene.width, scene.height))
        blocks = [(np.zeros((0, 2)), np.zeros(0, np.uint64), np.zeros(0)), *_landmarks_by_block(scene, area, *size)]
        positions, bits, contrast = map(np.concatenate, zip(*blocks, strict=True))
        chosen = np.argsort(-contrast, kind="stable")
        if area is not None:
            chosen = chosen[shapely.intersects_xy(area, *positions[chosen].T)]
        if most and len(chosen):
            chosen = chosen[contrast[chosen] >= _WEAK_SHARE * contrast[chosen[:10][-1]]]
        landmarks = cls(size, positions[chosen], bits[chosen])
        return landmarks.spread(most) if most else landmarks

    def spread(self, most: int) -> Self:
        """The first in each cell of a grid that leaves no more than `most`."""
        cell_px = _SMALLEST_CELL_PX
        while len(first := np.unique(_cells(self.positions, cell_px), return_index=True)[1]) > most:
            cell_px = math.ceil(1.15 * cell_px)
        return self._replace(positions=self.positions[first], bits=self.bits[first])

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

    def locate(self, query: Landmarks, stated_offset: ArrayLike | None = None) -> dict[int, list[Affine]]:
        """The pictures that share ground with the query, each with the ways from its pixels to the query's.

        A tile's name states an offset, and at that one a single match is evidence.
        """
        spot, known = self._near_matches(query.bits)
        spots, picture_of = query.positions[spot], self._picture_of[known]
        offsets, occupied = spots - self._positions[known], _cells(query.positions, _SMALLEST_CELL_PX)
        located = dict[int, list[Affine]]()

        def is_borne_out(number: int, placing: Affine, matches: int) -> bool:
            # Only where the query shows something can a landmark be missed; it may be masked or cut off elsewhere.
            placed = np.column_stack(placing @ tuple(self._pictures[number].positions.T))
            expected = np.isin(_cells(placed, _SMALLEST_CELL_PX), occupied).sum()
            return bool(matches >= min(_SMALLEST_MATCHED_SHARE * expected, _CONCLUSIVE_MATCHES))

        # Offsets agree to a pixel or so, which leaves many of a true match's in one cell.
        cells = np.column_stack([picture_of, (offsets + 2) // 4])
        _, first, votes = np.unique(cells, axis=0, return_index=True, return_counts=True)
        is_stated = (np.abs(offsets - (np.inf if stated_offset is None else stated_offset)) < 1).all(1)
        for match in (*np.flatnonzero(is_stated), *first[votes > 1][np.argsort(-votes[votes > 1])]):
            number, offset = int(picture_of[match]), offsets[match]
            if any(np.abs(offset - (earlier.c, earlier.f)).max() < 8 for earlier in located.get(number, ())):
                continue
            agreeing = (picture_of == number) & (np.abs(offsets - offset).max(1) <= _AGREEING_PX)
            textured = self._are_textured(known[agreeing])
            fewest = 1 if is_stated[match] else _FEWEST_MATCHES
            if len(textured) >= _FEWEST_PLAIN_MATCHES or textured.sum() >= fewest:
                placing = Affine.translation(*np.median(offsets[agreeing], axis=0).round())
                if is_borne_out(number, placing, len(textured)):
                    located.setdefault(number, []).append(placing)

        for number in np.flatnonzero(np.bincount(picture_of) >= _FEWEST_PLAIN_MATCHES).tolist():
            ours = picture_of == number
            placing, agreeing = _distorted_placing(self._positions[known[ours]], spots[ours])
            textured = self._are_textured(known[ours][agreeing])
            shifts_explain = sum(
                (np.abs(offsets[ours] - (shift.c, shift.f)).max(1) <= _AGREEING_PX).sum()
                for shift in located.get(number, ())
            )
            is_better = textured.sum() >= _FEWEST_PLAIN_MATCHES and len(textured) > 1.2 * shifts_explain
            if is_better and is_borne_out(number, placing, len(textured)):
                located[number] = [placing]
        return located

    def _are_textured(self, known: NDArray[np.intp]) -> NDArray[np.bool_]:
        """For each distinct landmark."""
        return np.asarray(np.bitwise_count(self._bits[np.unique(known)]) >= _TEXTURED_BITS)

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


def _distorted_placing(known: NDArray[np.float64], spots: NDArray[np.float64]) -> tuple[Affine, NDArray[np.bool_]]:
    """The slight turn and stretch that takes the most of `known` to their `spots`, and which those are."""
    matrix, agreeing = cv2.estimateAffine2D(known, spots, ransacReprojThreshold=_AGREEING_PX)
    if matrix is None or not np.abs(matrix[:, :2] - np.eye(2)).max() < _LARGEST_DISTORTION:
        return Affine.identity(), np.zeros(len(known), bool)
    return Affine(*matrix.ravel()), agreeing.ravel() > 0


def _parts(bits: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Four for each landmark, each marked with which of the four it is."""
    return (np.ascontiguousarray(bits).view("<u2").reshape(-1, 4) + (np.arange(4) << 16)).ravel()


def _cells(positions: NDArray[np.float64], cell_px: int) -> NDArray[np.int64]:
    return np.asarray(((positions + 0.5) // cell_px).astype(np.int64) @ (1, 1 << 32))


def _landmarks_by_block(
    scene: Scene, area: shapely.Geometry | None, width: int, height: int
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.uint64], NDArray[np.float32]]]:
    """Positions, bits and contrast, in the scene read at that size. No stretch touches the values."""
    left, top, right, bottom = (0, 0, width, height) if area is None or area.is_empty else area.bounds
    resampling = Resampling.average if width < scene.width else Resampling.cubic
    for y in range(max(int(top), 0), min(math.ceil(bottom), height), _BLOCK_PX):
        for x in range(max(int(left), 0), min(math.ceil(right), width), _BLOCK_PX):
            if area is not None and not area.intersects(shapely.box(x, y, x + _BLOCK_PX, y + _BLOCK_PX)):
                continue
            start, end = np.add((x, y), [[-_MARGIN_PX], [_BLOCK_PX + _MARGIN_PX]]).clip(0, (width, height))
            near, far = np.array([start, end]) * (scene.width, scene.height) / (width, height)
            window, shape = Window(*near, *far - near), tuple((end - start)[::-1].tolist())
            if scene.is_blank(window):
                continue
            with reading(scene.source):
                grey = sum(
                    scene.raster.read(band, window=window, out_shape=shape, resampling=resampling, out_dtype="float32")
                    for band in scene.bands.indexes[:3]
                )
            positions, bits, contrast = _landmarks(np.where(np.abs(grey) < 1e30, grey, np.float32(0)))
            positions += start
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
