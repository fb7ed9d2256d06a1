"""One scene at one scale: its tiles, and their boxes merged into objects."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import shapely
import torch
from torch import Tensor

from rsdet.detection.seams import merge_tiles
from rsdet.errors import RasterError, SettingsError
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import Tile, check_tiling, default_overlap, even_spans
from rsdet.imagery.view import SceneView
from rsdet.support.image_ops import Pixels

MAX_TILES = 5_000_000
_MIN_OVERLAP = 16
# Tiles report down to this score whatever is asked, since a weak piece may complete a strong one.
_PIECE_SCORE = 0.1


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
    def tile_score(self) -> float:
        return min(self.min_score, _PIECE_SCORE)

    @property
    def overlap_px(self) -> int:
        return max(default_overlap(self.tile), _MIN_OVERLAP) if self.overlap is None else self.overlap


class Sweep:
    """One scene's tiles. `area`, in the raster's pixels, keeps those near it."""

    def __init__(
        self,
        scene: Scene,
        gsd_range_m: tuple[float, float] | None,
        settings: SweepSettings,
        area: shapely.Geometry | None = None,
        scale: float = 1,
    ) -> None:
        self.settings = settings
        self.view = view = SceneView(scene, gsd_m=settings.gsd_m, gsd_range_m=gsd_range_m, scale=scale)
        self.area = None if area is None else shapely.transform(area, view.from_raster)
        step = settings.tile - settings.overlap_px
        # An object centred in the area may run on into a tile that does not touch it.
        near = None if self.area is None else self.area.buffer(settings.overlap_px, quad_segs=2)
        left, top, right, bottom = (0, 0, view.width, view.height) if near is None else near.bounds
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
        if near is not None:
            shapely.prepare([self.area, near])
            self.tiles = [tile for tile in self.tiles if near.intersects(shapely.box(*tile.bounds))]

    def read(self, tile: Tile) -> Pixels | None:
        """None where there is nothing to see."""
        if self.view.is_blank(*tile):
            return None
        pixels = self.view.read(*tile)
        return None if pixels.max() == 0 or pixels.min() == 255 else pixels  # nodata, or a mosaic's white collar

    def merge(self, seen: Mapping[Tile, Tensor]) -> Detections:
        """From the tiles' `Detections.rows`, the scene's objects, best first, in the view's pixels."""
        parts = [
            Detections.from_rows(rows + rows.new_tensor([x, y, 0, 0, 0, 0, 0])) for (x, y, _, _), rows in seen.items()
        ]
        tile_of = torch.repeat_interleave(torch.tensor([len(part) for part in parts], dtype=torch.long))
        outlines = torch.tensor([tile.bounds for tile in seen], dtype=torch.float64).view(-1, 4)
        size = (self.view.width, self.view.height)
        found = merge_tiles(Detections.join(parts), tile_of, outlines, self.settings.overlap_px, size)
        wanted = found.scores >= self.settings.min_score
        if self.area is not None:
            wanted &= torch.from_numpy(shapely.intersects_xy(self.area, *found.boxes[:, :2].T.numpy()))
        return found[wanted]
