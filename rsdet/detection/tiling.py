"""One scene at one scale: its tiles, and their boxes merged into objects."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import shapely
import torch

from rsdet.detection.seams import merge_tiles
from rsdet.detection.tta import TileDetections
from rsdet.errors import RasterError
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.tiles import Tile, even_spans
from rsdet.imagery.view import SceneView
from rsdet.support.image_ops import Pixels

MAX_TILES = 5_000_000


class TiledScene:
    """`area`, in the raster's pixels, keeps only the tiles near it, and the objects that are centred in it."""

    def __init__(self, view: SceneView, tile_px: int, overlap_px: int, area: shapely.Geometry | None = None) -> None:
        self.view, self.tile_px, self.overlap_px = view, tile_px, overlap_px
        self.area = None if area is None else shapely.transform(area, view.from_raster)
        self.finished: dict[Tile, TileDetections] = {}  # empty for a tile with nothing to see
        if max(view.width, view.height) > MAX_TILES * (tile_px - overlap_px):
            raise self._too_large()
        self._columns, self._rows = (even_spans(length, tile_px, overlap_px) for length in (view.width, view.height))
        if self.area is None:
            self.tiles = self._tiles_within(0, 0, view.width, view.height)
        else:  # an object centred in the area may run on into a tile that does not touch it
            shapely.prepare(self.area)
            self.tiles = self._tiles_near(self.area, overlap_px)

    @property
    def covers_scene(self) -> bool:
        return len(self.tiles) == len(self._columns) * len(self._rows)

    def missing_tiles(self) -> list[Tile]:
        """The unread tiles into which long objects run on from the area."""
        assert self.area is not None
        by_tile = {tile: Detections.join(by_variant) for tile, by_variant in self.finished.items() if by_variant}
        long = {tile: boxes[boxes.boxes[:, 2:4].amax(1) > self.overlap_px / 2] for tile, boxes in by_tile.items()}
        shapes = shapely.polygons(corners(self._mend_seams(long).boxes).numpy())
        reaches = shapely.buffer(shapes[shapely.intersects(self.area, shapes)], self.overlap_px / 4, quad_segs=1)
        read = shapely.union_all([shapely.box(*tile.bounds) for tile in self.finished])
        unread = shapely.intersection(shapely.union_all(reaches), shapely.box(0, 0, self.view.width, self.view.height))
        return [tile for tile in self._tiles_near(unread - read, 0) if tile not in self.finished]

    def read(self, tile: Tile) -> Pixels | None:
        """None where there is nothing to see."""
        if self.view.is_blank(*tile):
            return None
        pixels = self.view.read(*tile)
        return None if pixels.max() == 0 or pixels.min() == 255 else pixels  # nodata, or a mosaic's white collar

    def merge(self, variant: int, min_score: float) -> Detections:
        """One variant's objects, best first, in the view's pixels."""
        objects = self._mend_seams({tile: boxes[variant] for tile, boxes in self.finished.items() if boxes})
        wanted = objects.scores >= min_score
        if self.area is not None:
            wanted &= torch.from_numpy(shapely.intersects_xy(self.area, *objects.boxes[:, :2].T.numpy()))
        return objects[wanted]

    def _mend_seams(self, by_tile: Mapping[Tile, Detections]) -> Detections:
        pooled = Detections.join(list(by_tile.values()))
        if len(self._columns) == len(self._rows) == 1:  # there is no seam, and small scenes come in thousands
            return pooled[pooled.scores.argsort(descending=True, stable=True)]
        tile_of = torch.repeat_interleave(torch.tensor(list(map(len, by_tile.values())), dtype=torch.long))
        frames = torch.tensor([tile.bounds for tile in by_tile], dtype=torch.float64).view(-1, 4)
        pooled = replace(pooled, boxes=pooled.boxes + torch.nn.functional.pad(frames[tile_of, :2], (0, 3)))
        return merge_tiles(pooled, tile_of, frames, self.overlap_px, (self.view.width, self.view.height))

    def _tiles_near(self, shape: shapely.Geometry, distance_px: int) -> list[Tile]:
        """Part by part: growing a shape of thousands of parts takes time as the square of their number."""
        if shape.is_empty:
            return []
        tiles = self._tiles_within(*np.add(shape.bounds, np.array([-1, -1, 1, 1]) * distance_px))
        frames = shapely.STRtree(shapely.box(*np.reshape([tile.bounds for tile in tiles], (-1, 4)).T))
        near = frames.query(shapely.get_parts(shape), "dwithin", distance_px)[1]
        return [tiles[number] for number in np.unique(near)]

    def _tiles_within(self, left: float, top: float, right: float, bottom: float) -> list[Tile]:
        columns, rows = (
            [(start, size) for start, size in spans if low - size <= start <= high]
            for spans, low, high in ((self._columns, left, right), (self._rows, top, bottom))
        )
        if len(columns) * len(rows) > MAX_TILES:
            raise self._too_large()
        return [Tile(x, y, width, height) for y, height in rows for x, width in columns]

    def _too_large(self) -> RasterError:
        return RasterError(
            f"{self.view.scene.name} would take over {MAX_TILES:,} tiles; use a coarser --gsd, or --aoi."
        )
