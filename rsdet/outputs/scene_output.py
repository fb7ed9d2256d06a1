"""Everything that is reported about one scene: its objects' fields, the ground that was seen, and its preview."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.imagery.ground import Points
from rsdet.imagery.mosaic import Mosaic
from rsdet.imagery.tiles import Tile
from rsdet.imagery.view import SceneView
from rsdet.outputs.colours import class_colours
from rsdet.outputs.features import Features, features
from rsdet.outputs.footprint import Footprint
from rsdet.outputs.preview import Canvas, save_preview
from rsdet.outputs.provenance import Provenance, SceneEntry, crs_text
from rsdet.outputs.reprojection import Shapes, densified
from rsdet.support.image_ops import Pixels

_EDGE_MARGIN_PX = 2  # a model ends the box of a cut object about this near to the cut


class SceneOutput:
    """Make it while the scene is open, and give it every tile of `view`. `area` is in the raster's pixels."""

    def __init__(
        self,
        mosaic: Mosaic,
        view: SceneView,
        tiles: Sequence[Tile],
        area: shapely.Geometry | None = None,
        *,
        preview: bool = False,
    ) -> None:
        self._mosaic, self._view, self._area = mosaic, view, area
        self._date = view.scene.date
        self._footprint = Footprint()
        self._canvas = Canvas.over(tiles) if preview else None
        self._shown = set(tiles if preview else ())  # a long object may lead on to tiles beyond these
        self._quads, self._class_names = np.zeros((0, 4, 2)), np.zeros(0, object)

    def add_tile(self, tile: Tile, pixels: Pixels | None) -> None:
        if pixels is not None:
            self._footprint.add(tile, pixels)
            if self._canvas and tile in self._shown:
                self._canvas.paste(tile, pixels)

    def features(self, quads: Points, class_names: NDArray[np.object_], scores: NDArray[np.floating]) -> Features:
        """`quads` are (N, 4, 2), in the view's pixels."""
        if self._canvas:
            self._quads, self._class_names = quads, class_names
        in_raster, ground = self._view.to_raster(quads), self._view.scene.ground
        fields = {"class": class_names, "score": scores.round(6)}
        found = features(ground.to_map(in_raster), fields, self._mosaic.sheet_at(in_raster.mean(1)), ground)
        interior = self._valid.buffer(-_EDGE_MARGIN_PX, join_style="mitre")
        shapely.prepare(interior)
        found.columns["at_edge"] = ~shapely.contains(interior, shapely.polygons(quads))
        return found

    def scene_entries(self) -> list[SceneEntry]:
        """One for each sheet."""
        view, ground = self._view, self._view.scene.ground
        seen = shapely.transform(self._valid, view.to_raster)
        if self._area is not None:
            seen &= self._area
        whole, frames = shapely.box(0, 0, view.scene.width, view.scene.height), self._mosaic.frames
        extents = np.array([whole]) if frames is None else _disjoint(frames)
        date, pixel_size_m = str(self._date) if self._date else None, view.native_gsd_m and round(view.native_gsd_m, 4)
        return [
            SceneEntry(name, date, pixel_size_m, crs_text(ground.crs), ground.metres_per_unit, extent, part)
            for name, extent, part in zip(
                self._mosaic.names,
                self._as_wkt(extents),
                self._as_wkt(shapely.intersection(extents, seen)),
                strict=True,
            )
        ]

    def _as_wkt(self, areas: Shapes) -> list[str]:
        """From the raster's pixels to the map."""
        ground = self._view.scene.ground
        if ground.method not in ("geotransform", "pixels"):  # straight edges then bend on the map
            areas = densified(areas)
        on_map = shapely.make_valid(shapely.transform(areas, ground.to_map), method="structure", keep_collapsed=False)
        return list(shapely.to_wkt(on_map, rounding_precision=9))

    def save_preview(self, path: Path, provenance: Provenance) -> None:
        """Shows the objects that `features` was given."""
        assert self._canvas
        legend = []
        for name, colour in class_colours([*provenance.classes, *self._class_names]).items():
            if len(quads := self._quads[self._class_names == name]):
                self._canvas.draw(quads, colour)
                legend.append((f"{name}: {len(quads):,}", colour))
        save_preview(path, [self._canvas], legend, self._view.gsd_m, provenance.with_scenes(self.scene_entries()))
        self._canvas = None  # a batch keeps its outputs to the end

    @cached_property
    def _valid(self) -> shapely.Geometry:
        return self._footprint.outline()


def _disjoint(frames: Shapes) -> Shapes:
    """Ground that sheets share goes to the first."""
    parts = frames.copy()
    for later, earlier in shapely.STRtree(frames).query(frames, "intersects").T:
        if earlier < later:
            parts[later] -= frames[earlier]
    return parts
