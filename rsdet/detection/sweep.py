"""Runs a detector over a scene, tile by tile, reading ahead while it computes."""

import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
import torch
from numpy.typing import NDArray

import rsdet
from rsdet.detection.journal import Journal, tile_key
from rsdet.detection.predictor import TileDetector
from rsdet.detection.seams import merge_tiles
from rsdet.errors import RasterError, SettingsError
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import limit_block_cache
from rsdet.imagery.tiles import Tile, check_tiling, default_overlap, even_spans
from rsdet.imagery.view import SceneView

MAX_TILES = 5_000_000
_MIN_OVERLAP = 16
_READ_AHEAD = 2
# Tiles report down to this score whatever is asked, since a weak piece may complete a strong one.
_PIECE_SCORE = 0.1

OnTile = Callable[["Sweep", Tile, NDArray[np.uint8] | None], object]


@dataclass(frozen=True)
class SweepSettings:
    min_score: float
    tile: int = 1024
    overlap: int | None = None
    gsd_m: float | None = None

    def __post_init__(self) -> None:
        check_tiling(self.tile, self.overlap_px, _MIN_OVERLAP)
        if not 0 <= self.min_score <= 1:
            raise SettingsError(f"--min-score is {self.min_score}; give a number from 0 to 1.")
        if self.gsd_m is not None and not 0 < self.gsd_m < math.inf:
            raise SettingsError(f"--gsd is {self.gsd_m}; give a pixel size in metres, above 0.")

    @property
    def overlap_px(self) -> int:
        return max(default_overlap(self.tile), _MIN_OVERLAP) if self.overlap is None else self.overlap


class _Read(NamedTuple):
    pixels: NDArray[np.uint8] | None  # None where there is nothing to see
    key: bytes = b""


class Sweep:
    """One scene's tiles. `area`, in the raster's pixels, keeps those that touch it."""

    def __init__(
        self,
        scene: Scene,
        detector: TileDetector,
        settings: SweepSettings,
        area: shapely.Geometry | None = None,
        scale: float = 1,
    ) -> None:
        self.detector, self.settings = detector, settings
        self.view = view = SceneView(scene, gsd_m=settings.gsd_m, gsd_range_m=detector.gsd_range_m, scale=scale)
        self.area = None if area is None else shapely.transform(area, view.from_raster)
        step = settings.tile - settings.overlap_px
        left, top, right, bottom = (0, 0, view.width, view.height) if self.area is None else self.area.bounds
        if max((right - left) / step, 1) * max((bottom - top) / step, 1) > MAX_TILES:
            raise RasterError(f"{scene.name} would take over {MAX_TILES:,} tiles; use a coarser --gsd, or --aoi.")
        columns, rows = (
            [
                (start, size)
                for start, size in even_spans(length, settings.tile, settings.overlap_px)
                if low - size <= start <= high
            ]
            for length, low, high in ((view.width, left, right), (view.height, top, bottom))
        )
        self.tiles = [Tile(x, y, width, height) for y, height in rows for x, width in columns]
        if self.area is not None:
            shapely.prepare(self.area)
            self.tiles = [tile for tile in self.tiles if self.area.intersects(shapely.box(*tile.bounds))]

    def run(self, journal: Journal | None = None, on_tile: OnTile | None = None) -> Detections:
        """The scene's objects, best first, in the view's pixels."""
        min_score = min(self.settings.min_score, _PIECE_SCORE)
        context = (
            f"{rsdet.__version__} {self.detector.fingerprint} {min_score} {self.view.scene.name}" if journal else None
        )
        parts, frames = [], []
        cache = limit_block_cache(self.view.cache_bytes(self.settings.tile, self.settings.tile))
        with cache, closing(self._read_ahead(context)) as reads:
            for tile, (pixels, key) in zip(self.tiles, reads, strict=True):
                if pixels is not None:
                    rows = journal.get(key) if journal else None
                    if rows is None:
                        rows = self.detector(pixels, min_score).rows()
                        if journal:
                            journal.put(key, rows)
                    parts.append(Detections.from_rows(rows + rows.new_tensor([tile.x, tile.y, 0, 0, 0, 0, 0])))
                    frames.append(tile.bounds)
                if on_tile:
                    on_tile(self, tile, pixels)
        tile_of = torch.repeat_interleave(torch.tensor([len(part) for part in parts], dtype=torch.long))
        outlines = torch.tensor(frames, dtype=torch.float64).view(-1, 4)
        size = (self.view.width, self.view.height)
        found = merge_tiles(Detections.join(parts), tile_of, outlines, self.settings.overlap_px, size)
        wanted = found.scores >= self.settings.min_score
        if self.area is not None:
            wanted &= torch.from_numpy(shapely.intersects_xy(self.area, *found.boxes[:, :2].T.numpy()))
        return found[wanted]

    def _read_ahead(self, context: str | None) -> Generator[_Read, None, None]:
        with ThreadPoolExecutor(1) as reader:
            pending: deque[Future[_Read]] = deque()
            for tile in self.tiles:
                pending.append(reader.submit(self._read, tile, context))
                if len(pending) > _READ_AHEAD:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _read(self, tile: Tile, context: str | None) -> _Read:
        if self.view.is_blank(*tile):
            return _Read(None)
        pixels = self.view.read(*tile)
        if pixels.max() == 0 or pixels.min() == 255:  # nodata, or a mosaic's white collar
            return _Read(None)
        return _Read(pixels, tile_key(f"{context} {tile}", pixels) if context else b"")
