"""One scene at one scale: its tiles, and their boxes merged into objects."""

from collections.abc import Mapping
from dataclasses import replace

import shapely
import torch

from rsdet.detection.seams import merge_tiles
from rsdet.errors import RasterError
from rsdet.geometry.detections import Detections
from rsdet.imagery.tiles import Tile, even_spans
from rsdet.imagery.view import SceneView
from rsdet.support.image_ops import Pixels

MAX_TILES = 5_000_000


class TiledScene:
    """`area`, in the raster's pixels, keeps only the tiles near it."""

    def __init__(self, view: SceneView, tile_px: int, overlap_px: int, area: shapely.Geometry | None = None) -> None:
        self.view, self.tile_px, self.overlap_px = view, tile_px, overlap_px
        self.area = None if area is None else shapely.transform(area, view.from_raster)
        step = tile_px - overlap_px
        # An object centred in the area may run on into a tile that does not touch it.
        near = None if self.area is None else self.area.buffer(overlap_px, quad_segs=2)
        left, top, right, bottom = (0, 0, view.width, view.height) if near is None else near.bounds
        if max((right - left) / step, 1) * max((bottom - top) / step, 1) > MAX_TILES:
            raise RasterError(f"{view.scene.name} would take over {MAX_TILES:,} tiles; use a coarser --gsd, or --aoi.")
        columns, rows = (
            [(start, size) for start, size in even_spans(length, tile_px, overlap_px) if low - size <= start <= high]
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

    def merge(self, by_tile: Mapping[Tile, Detections], min_score: float) -> Detections:
        """The scene's objects, best first, in the view's pixels."""
        tile_of = torch.repeat_interleave(torch.tensor(list(map(len, by_tile.values())), dtype=torch.long))
        frames = torch.tensor([tile.bounds for tile in by_tile], dtype=torch.float64).view(-1, 4)
        pooled = Detections.join(list(by_tile.values()))
        pooled = replace(pooled, boxes=pooled.boxes + torch.nn.functional.pad(frames[tile_of, :2], (0, 3)))
        objects = merge_tiles(pooled, tile_of, frames, self.overlap_px, (self.view.width, self.view.height))
        wanted = objects.scores >= min_score
        if self.area is not None:
            wanted &= torch.from_numpy(shapely.intersects_xy(self.area, *objects.boxes[:, :2].T.numpy()))
        return objects[wanted]
