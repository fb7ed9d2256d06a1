"""Labelled scenes as the training loop wants them, read by the same code as `detect` reads."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Sequence

import cv2
import numpy as np
import shapely
import torch
from numpy.typing import NDArray

from rsdet.classes import ROUND_CLASSES, ClassList
from rsdet.datasets.labelled import Dataset, LabelledScene, minimum_rectangles, objects_on_image, outlines, tile_place
from rsdet.geometry.boxes import from_corners
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import Tile
from rsdet.imagery.view import MAX_ENLARGEMENT, SceneView
from rsdet.models.assignment.targets import Targets
from rsdet.training.data.batches import TrainingScene

_KEPT_BYTES = 4 << 30
_LARGEST_KEPT_PIXELS = 1 << 25  # a larger scene is read a window at a time
_OPEN_SCENES = 64
_GOOD_LENGTHS_PX = (20, 200)  # of the median object
_MOST_ENLARGEMENT = 3

GsdRange = tuple[float, float]


def coarsest_gsd(datasets: Sequence[Dataset]) -> float:
    """In metres; 0 if no scene is on the map."""
    coarsest = 0.0
    for labelled in (scene for dataset in datasets for scene in dataset.scenes):
        with Scene(str(labelled.image)) as scene:
            coarsest = max(coarsest, SceneView(scene).gsd_m or 0)
    return coarsest


def labelled_pixels(labelled: LabelledScene, gsd_range_m: GsdRange | None) -> float:
    """About how many pixels a model must look at to cover a scene's labelled part."""
    with Scene(str(labelled.image)) as scene:
        view = SceneView(scene, gsd_range_m=gsd_range_m)
        whole = view.width * view.height
        if labelled.area is None:
            return whole
        return float(min(shapely.transform(labelled.area, view.from_raster).buffer(400).area, whole))


class SceneCache:
    """Keeps small scenes decoded and large ones open, the least recently used making way."""

    def __init__(
        self, datasets: Sequence[Dataset], classes: ClassList, bands: Sequence[int] | None, gsd_range_m: GsdRange | None
    ) -> None:
        self.classes, self.bands, self.gsd_range_m = classes, bands, gsd_range_m
        self._round_classes = torch.tensor([name in ClassList(ROUND_CLASSES) for name in classes.names])
        self._measured_gsds_m: list[float | None] = []
        self._decoded: OrderedDict[str, NDArray[np.uint8]] = OrderedDict()
        self._decoded_bytes, self._lock = 0, threading.Lock()
        self._view = functools.lru_cache(_OPEN_SCENES)(self._open)
        self._labelled = [scene for dataset in datasets for scene in dataset.scenes]
        self.scenes = [self._add(scene, dataset) for dataset in datasets for scene in dataset.scenes]

    def __str__(self) -> str:
        """How the first scene is read."""
        view = self._view(str(self._labelled[0].image))
        if self.bands or not view.scene.unused_bands:
            return str(view)
        every = ",".join(map(str, dict.fromkeys([*view.scene.bands.indexes, *view.scene.unused_bands])))
        return f"{view} To learn from its other bands too, add --bands {every}."

    def gsd_range(self, coarsest_elsewhere_m: float = 0) -> GsdRange | None:
        """The middle of what the scenes state, unless most state nothing."""
        stated = [gsd or scene.gsd_m for gsd, scene in zip(self._measured_gsds_m, self._labelled, strict=True)]
        known = [gsd for gsd in stated if gsd]
        if len(known) * 2 <= len(stated):
            return None
        finest, coarsest = np.percentile(known, (10, 90))
        return self._usable(finest * 0.9, coarsest * 1.1, coarsest_elsewhere_m)

    def better_gsd_range(self, coarsest_elsewhere_m: float) -> GsdRange | None:
        """Where the objects are very small or very large in the rasters' own pixels, pixels that suit them."""
        lengths, native = torch.cat([scene.targets.boxes[:, 2] for scene in self.scenes]), self.gsd_range()
        if not (all(self._measured_gsds_m) and native and len(lengths)):
            return None
        usual = float(lengths.median())
        zoom = min(float(np.clip(usual, *_GOOD_LENGTHS_PX)) / usual, _MOST_ENLARGEMENT)
        return None if 0.8 < zoom < 1.25 else self._usable(native[0] / zoom, native[1] / zoom, coarsest_elsewhere_m)

    def _usable(self, finest_m: float, coarsest_m: float, coarsest_elsewhere_m: float) -> GsdRange:
        """Wide enough that no scene of the run is refused as too coarse."""
        needed_m = max([coarsest_elsewhere_m, *filter(None, self._measured_gsds_m)]) / MAX_ENLARGEMENT * 1.02
        return float(f"{finest_m:.3g}"), float(f"{max(coarsest_m, needed_m):.3g}")

    def _add(self, labelled: LabelledScene, dataset: Dataset) -> TrainingScene:
        source = str(labelled.image)
        view = self._view(source)
        self._measured_gsds_m.append(view.gsd_m)
        labelled = objects_on_image(labelled, view.scene.width, view.scene.height, dataset.skipped)
        labels = torch.tensor([self.classes.find(name) for name in labelled.classes], dtype=torch.long)
        boxes = from_corners(torch.from_numpy(minimum_rectangles(outlines(view.from_raster(labelled.quads))))).float()
        area, sure, grounds = None, labels >= 0, np.array([[0.0, 0, view.width, view.height]])
        if labelled.area is not None:
            area = shapely.transform(labelled.area, view.from_raster)
            shapely.prepare(area)
            sure &= torch.from_numpy(shapely.intersects_xy(area, *boxes[:, :2].T.numpy()))
            grounds = shapely.bounds(shapely.get_parts(area))
        complete = ClassList(dataset.classes)
        is_labelled = torch.tensor([name in complete for name in self.classes.names])
        return TrainingScene(
            labelled.name,
            str(dataset.path),
            view.width,
            view.height,
            functools.partial(self._read, source, area, view.width * view.height <= _LARGEST_KEPT_PIXELS),
            Targets(boxes[sure], labels[sure], is_labelled, boxes[~sure & (labels >= 0)]),
            grounds,
            self._round_classes,
            is_tile=tile_place(labelled.name) is not None,
        )

    def _open(self, source: str) -> SceneView:
        return SceneView(Scene(source, bands=self.bands), gsd_range_m=self.gsd_range_m)

    def _read(
        self, source: str, area: shapely.Geometry | None, small: bool, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        if small:
            pixels = self._whole(source)[y : y + height, x : x + width]
        else:
            with self._lock:  # an open raster serves one thread at a time
                pixels = self._view(source).read(x, y, width, height)
        with self._lock:  # and so does a prepared geometry
            if area is None or area.contains(shapely.box(x, y, x + width, y + height)):
                return pixels
        # Outside the labelled area there may be unlabelled objects, so it is shown as nodata.
        return np.asarray(cv2.copyTo(pixels, Tile(x, y, width, height).pixels_in(area).view(np.uint8)), np.uint8)

    def _whole(self, source: str) -> NDArray[np.uint8]:
        pixels = self._decoded.get(source)
        if pixels is None:
            view = self._open(source)
            with view.scene:
                pixels = view.read(0, 0, view.width, view.height)
        with self._lock:
            self._decoded_bytes += 0 if source in self._decoded else pixels.nbytes
            self._decoded[source] = pixels
            self._decoded.move_to_end(source)
            while self._decoded_bytes > _KEPT_BYTES:
                self._decoded_bytes -= self._decoded.popitem(last=False)[1].nbytes
        return pixels
