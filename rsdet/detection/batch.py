"""Runs a pipeline over the scenes of one job, and can carry on past those that are broken."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

import shapely
from tqdm import tqdm

from rsdet.datasets.labelled import LayerLike
from rsdet.datasets.layers import Area, layer_title, missed_raster
from rsdet.detection.execution.prefetch import Scales, TileResult
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.pipeline import InferencePipeline, SceneResult
from rsdet.errors import RasterError, SettingsError
from rsdet.imagery.discovery import Scenes, find_rasters
from rsdet.imagery.memory import original_sources
from rsdet.imagery.mosaic import Mosaic, join_sheets
from rsdet.imagery.scene import Scene
from rsdet.outputs.provenance import ModelEntry, Provenance
from rsdet.outputs.scene_output import SceneOutput

log = logging.getLogger(__name__)


class SceneBatch:
    """Every scene is opened first, so that a bad one is found before the work and not after it."""

    def __init__(
        self,
        pipeline: InferencePipeline,
        scenes: Scenes,
        crs: str | None = None,
        aoi: LayerLike | None = None,
        keep_going: bool = False,
    ) -> None:
        self.sources = find_rasters(scenes, pipeline.bands)
        self._named = [
            at for at in (scenes if isinstance(scenes, list | tuple) else [scenes]) if isinstance(at, str | os.PathLike)
        ]
        if not self.sources:
            raise SettingsError("No scene was named; give at least one raster.")
        self._pipeline, self._crs, self._aoi, self._area = pipeline, crs, aoi, None if aoi is None else Area(aoi)
        self._keep_going = keep_going
        self.failures: dict[str, str] = {}  # each broken scene's name, and what is wrong with it
        self.mosaics: list[Mosaic] = []
        self._tiles = self._pixels = 0
        self._plan(self._join(self._intact(self.sources, read=False) if keep_going else self.sources))

    @property
    def files(self) -> list[object]:
        """All that the job reads, which no output may replace."""
        rasters = [file for source in self.sources.values() for file in original_sources(source)]
        return [*rasters, *filter(os.path.isfile, self._named), self._aoi, *self._pipeline.files]

    @property
    def folders(self) -> list[object]:
        """They may hold pictures that are no scenes, such as a vendor's browse image, which a preview must spare."""
        return [*filter(os.path.isdir, self._named)]

    def provenance(self, command: str, classes: Sequence[str]) -> Provenance:
        """Without the scenes, which each `SceneOutput` describes."""
        area_name = None if self._aoi is None else layer_title(self._aoi)
        settings = self._pipeline.settings_record | {"crs": self._crs and str(self._crs), "aoi": area_name}
        if self._keep_going:
            settings["failures"] = self.failures
        models = [ModelEntry(**model) for model in self._pipeline.model_records]
        return Provenance(command=command, models=models, classes=classes, settings=settings)

    def run(
        self, cache: TileCache | None, previews: bool, progress: bool
    ) -> Generator[tuple[Mosaic, SceneOutput, SceneResult]]:
        waiting = deque(self.mosaics)
        with tqdm(total=self._tiles, unit="tile", disable=None if progress else True) as bar:
            while waiting:
                try:
                    for output, result in self._predict(list(waiting), cache, previews, bar):
                        yield waiting.popleft(), output, result
                except RasterError as error:
                    if not self._keep_going:
                        raise
                    # The scenes before the broken one have finished. Of a mosaic, the intact sheets are joined anew.
                    names = waiting.popleft().names
                    intact = self._intact(names, read=True) if len(names) > 1 else []
                    if 0 < len(intact) < len(names):
                        waiting.extendleft(reversed(self._join(intact)))
                    else:
                        self._fail(names, error)

    def _predict(
        self, mosaics: list[Mosaic], cache: TileCache | None, previews: bool, bar: tqdm
    ) -> Generator[tuple[SceneOutput, SceneResult]]:
        started: deque[tuple[Scales, SceneOutput]] = deque()  # reading runs ahead of the results

        def open_scenes() -> Generator[Scales]:
            for mosaic in mosaics:
                with self.open(mosaic) as scene:
                    scales = self._pipeline.tile(scene, area := self._area_on(scene))
                    view, tiles = scales[0].view, scales[0].tiles
                    started.append((scales, SceneOutput(mosaic, view, tiles, area, preview=previews and bool(tiles))))
                    log.info("%s", view)
                    yield scales

        with closing(open_scenes()) as scenes, closing(self._pipeline.predict(scenes, self._pixels, cache)) as results:
            for result in results:
                if not isinstance(result, TileResult):
                    yield started.popleft()[1], result
                else:
                    bar.update(result.planned)
                    scales, output = started[0]
                    if result.tiling is scales[0]:
                        output.add_tile(result.tile, result.pixels)

    def _plan(self, mosaics: Iterable[Mosaic]) -> None:
        outside, placed, unplaced = list[tuple[Mosaic, Scene]](), list[Scene](), list[Scene]()
        for mosaic in mosaics:
            try:
                with self.open(mosaic) as scene:
                    area = self._area_on(scene)
                    if area is not None and not area.area:
                        outside.append((mosaic, scene))
                        continue
                    tiles = [tile for tiling in self._pipeline.tile(scene, area) for tile in tiling.tiles]
            except RasterError as error:
                if not self._keep_going:
                    raise
                self._fail(mosaic.names, error)
                continue
            self.mosaics.append(mosaic)
            self._tiles += len(tiles)
            self._pixels += sum(tile.width * tile.height for tile in tiles)
            (placed if scene.ground.crs else unplaced).append(scene)
        if self._area and outside and not self.mosaics:
            raise missed_raster(self._area.source, self._area.layer, outside[-1][1])
        if placed and unplaced:
            raise RasterError(
                f"{placed[0].name} is on the map and {unplaced[0].name} is not, so they share no layer; run them apart."
            )
        if outside:
            log.info("Outside --aoi, and not read: %s.", ", ".join(name for at, _ in outside for name in at.names))
        if any(scene.ground.method == "pixels" for scene in unplaced):
            log.info("Without georeferencing, coordinates are pixels, with y negated as QGIS shows an image.")
        if any(scene.ground.method != "pixels" for scene in unplaced):
            log.warning("Without a CRS, coordinates are the raster's own; --crs states one.")
        if any(scene.ground.unit == "px" for scene in unplaced):
            log.warning("The pixel size is not known, so sizes are pixels too; --pixel-size states it.")

    def _intact(self, names: Iterable[str], *, read: bool) -> list[str]:
        """The rasters that open and, with `read`, whose pixels can be read. The others are noted as failures."""
        intact = []
        for name in names:
            try:
                with self.open(Mosaic(self.sources[name], [name])) as scene:
                    for tiling in self._pipeline.tile(scene, self._area_on(scene))[:1] if read else ():
                        deque(map(tiling.read, tiling.tiles), maxlen=0)
                intact.append(name)
            except RasterError as error:
                self._fail([name], error)
        return intact

    def _fail(self, names: Iterable[str], error: RasterError) -> None:
        log.warning("Carrying on past a broken scene: %s", error)
        self.failures |= dict.fromkeys(names, str(error))

    def _join(self, names: Iterable[str]) -> list[Mosaic]:
        return join_sheets({name: self.sources[name] for name in names}, self._pipeline.bands, self._crs)

    def open(self, mosaic: Mosaic) -> Scene:
        pipeline = self._pipeline
        return mosaic.open(pipeline.bands, self._crs, pixel_size=pipeline.settings.pixel_size, radar=pipeline.radar)

    def _area_on(self, scene: Scene) -> shapely.Geometry | None:
        return self._area.on(scene) if self._area else None
