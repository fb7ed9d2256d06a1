"""Labelled scenes as the training loop wants them, read by the same code as `detect` reads."""

import functools
import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
import torch
from numpy.typing import NDArray

from rsdet.classes import ClassList
from rsdet.datasets.labelled import Dataset, LabelledScene, minimum_rectangles, objects_on_image, outlines
from rsdet.geometry.boxes import from_corners
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import Tile
from rsdet.imagery.view import SceneView
from rsdet.models.targets import Targets
from rsdet.training.crops import TrainingScene

log = logging.getLogger(__name__)

_NEAR_PX = 64
_KEPT_BYTES = 4 << 30
_LARGEST_KEPT_PIXELS = 1 << 25  # a larger scene is read a window at a time
_OPEN_SCENES = 64


def near_its_labels(scene: LabelledScene) -> LabelledScene:
    """People label part of a raster. Objects elsewhere in it must not be taught as background."""
    shapes = outlines(scene.quads)
    reach = max(_NEAR_PX, float(np.median(shapely.length(shapes))) / 4)
    area = shapely.union_all(shapely.buffer(shapes, reach, join_style="mitre"))
    log.info(
        "%s: without --aoi, only the %.1f megapixels within %.0f pixels of a label are taught.",
        scene.name,
        area.area / 1e6,
        reach,
    )
    return replace(scene, area=area)


class SceneLibrary:
    """Keeps small scenes decoded and large ones open, the least recently used making way."""

    def __init__(self, bands: Sequence[int] | None, gsd_range_m: tuple[float, float] | None) -> None:
        self.bands, self.gsd_range_m = bands, gsd_range_m
        self.gsds_m: list[float | None] = []
        self._decoded: OrderedDict[str, NDArray[np.uint8]] = OrderedDict()
        self._decoded_bytes = 0
        self._view = functools.lru_cache(_OPEN_SCENES)(self._open)

    def add(self, labelled: LabelledScene, dataset: Dataset, classes: ClassList) -> TrainingScene:
        source = str(labelled.image)
        view = self._view(source)
        self.gsds_m.append(view.gsd_m or labelled.gsd_m)
        labelled = objects_on_image(labelled, view.scene.width, view.scene.height, dataset.skipped)
        labels = torch.tensor([classes.find(name) for name in labelled.classes], dtype=torch.long)
        boxes = from_corners(torch.from_numpy(minimum_rectangles(outlines(view.from_raster(labelled.quads))))).float()
        area, sure = None, labels >= 0
        if labelled.area is not None:
            area = shapely.transform(labelled.area, view.from_raster)
            shapely.prepare(area)
            sure &= torch.from_numpy(shapely.intersects_xy(area, *boxes[:, :2].T.numpy()))
        complete = ClassList(dataset.classes)
        is_labelled = torch.tensor([name in complete for name in classes.names])
        targets = Targets(boxes[sure], labels[sure], is_labelled, boxes[~sure & (labels >= 0)])
        read = functools.partial(self._read, source, area, view.width * view.height <= _LARGEST_KEPT_PIXELS)
        bounds = (0, 0, view.width, view.height) if area is None else area.bounds
        return TrainingScene(labelled.name, str(dataset.path), view.width, view.height, read, targets, bounds)

    def _open(self, source: str) -> SceneView:
        return SceneView(Scene(source, bands=self.bands), gsd_range_m=self.gsd_range_m)

    def _read(
        self, source: str, area: shapely.Geometry | None, small: bool, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        pixels = (
            self._whole(source)[y : y + height, x : x + width]
            if small
            else self._view(source).read(x, y, width, height)
        )
        if area is None or area.contains(shapely.box(x, y, x + width, y + height)):
            return pixels
        # Outside the labelled area there may be unlabelled objects, so it is shown as nodata.
        return np.asarray(pixels * Tile(x, y, width, height).pixels_in(area)[..., None])

    def _whole(self, source: str) -> NDArray[np.uint8]:
        if source not in self._decoded:
            view = self._open(source)
            with view.scene:
                self._decoded[source] = view.read(0, 0, view.width, view.height)
            self._decoded_bytes += self._decoded[source].nbytes
            while self._decoded_bytes > _KEPT_BYTES:
                self._decoded_bytes -= self._decoded.popitem(last=False)[1].nbytes
        self._decoded.move_to_end(source)
        return self._decoded[source]
