"""One date of a change: its scenes, and all that the model found in them."""

import functools
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec
import numpy as np
import shapely
import torch
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pyproj import CRS

from rsdet.analysis.change.compare import Observation
from rsdet.analysis.change.grid import Grid, GridReader
from rsdet.detection.batch import SceneBatch
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.pipeline import InferencePipeline
from rsdet.geometry.boxes import corners, from_corners
from rsdet.imagery.ground import Georeference, Points
from rsdet.outputs.features import as_layer
from rsdet.outputs.provenance import Role, SceneEntry


class Date:
    def __init__(self, role: Role, batch: SceneBatch) -> None:
        self.role, self.batch = role, batch
        self.grounds: list[Georeference] = []
        for mosaic in batch.mosaics:
            with batch.open(mosaic) as scene:
                self.grounds.append(scene.ground)
        self.layers: list[GeoDataFrame] = []  # of the boxes that `detect` would report
        self.scenes: list[SceneEntry] = []
        self._quads: list[Points] = []  # of all boxes, on each scene's map
        self._strengths: list[NDArray[np.float64]] = []
        self._reported: list[NDArray[np.bool_]] = []
        self._reductions: list[float] = []

    def __str__(self) -> str:
        first, *others = self.batch.sources
        return f"{first} and {len(others):,} more" if others else first

    @property
    def crs(self) -> CRS | None:
        return self.grounds[0].crs

    def extents(self, grid: Grid) -> list[shapely.Geometry]:
        return [shapely.Polygon(grid.from_map(ground.outline(), ground.crs)) for ground in self.grounds]

    def detect(
        self,
        pipeline: InferencePipeline,
        wanted: NDArray[np.bool_],
        cache: TileCache | None,
        prefix: str,
        progress: bool,
    ) -> None:
        """`prefix` goes before each scene's name."""
        names, thresholds = np.array(pipeline.classes.names, object), np.array(list(pipeline.min_scores.values()))
        with closing(self.batch.run(cache, False, progress)) as results:
            for _, output, result in results:
                view, objects = result.view, result.objects
                quads, labels, scores = corners(objects.boxes).numpy(), objects.labels.numpy(), objects.scores.numpy()
                reported = result.reported & wanted[labels]
                layer = as_layer([output.features(quads[reported], names[labels[reported]], scores[reported])])
                self.layers.append(layer.assign(scene=prefix + layer["scene"]))
                self.scenes += [
                    msgspec.structs.replace(entry, name=prefix + entry.name, role=self.role)
                    for entry in output.scene_entries()
                ]
                self._quads.append(view.scene.ground.to_map(view.to_raster(quads)))
                self._strengths.append(scores / np.maximum(thresholds[labels], 1e-6))
                self._reported.append(reported)
                self._reductions.append(view.gsd_m / view.native_gsd_m if view.gsd_m and view.native_gsd_m else 1)

    def pixel_size(self, grid: Grid) -> float:
        """In the grid's units: of the imagery, or of what the model saw where that is coarser."""
        sizes = []
        for ground, reduction in zip(self.grounds, self._reductions, strict=True):
            origin, *ends = grid.from_map(ground.to_map(np.array([[0.0, 0], [1, 0], [0, 1]])), ground.crs)
            sizes.append(math.sqrt(abs(np.linalg.det(ends - origin))) * max(reduction, 1))
        return float(np.median(sizes)) * grid.pixel_size

    @contextmanager
    def on(self, grid: Grid) -> Iterator[Observation]:
        quads = [grid.from_map(quads, ground.crs) for quads, ground in zip(self._quads, self.grounds, strict=True)]
        boxes = from_corners(torch.from_numpy(np.concatenate(quads))).numpy()
        openers = [functools.partial(self.batch.open, mosaic) for mosaic in self.batch.mosaics]
        with GridReader(openers, self.extents(grid), grid) as reader:
            seen = shapely.union_all(grid.outlines(self.scenes))
            yield Observation(boxes, np.concatenate(self._strengths), np.concatenate(self._reported), seen, reader)
