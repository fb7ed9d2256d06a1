"""Labelled scenes as the trainer wants them, read by the same code as `detect` reads."""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely
import torch
from numpy.typing import NDArray

from rsdet.classes import ROUND_CLASSES, ClassList
from rsdet.datasets.labelled import UNREVIEWED, Dataset, LabelledScene, objects_on_image, tile_place
from rsdet.detection.quads import boxes_around
from rsdet.imagery.scene import Scene
from rsdet.imagery.tiles import Tile
from rsdet.imagery.view import SceneView
from rsdet.models.assignment.targets import Targets
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.scene import TrainingScene

_OPEN_SCENES = 8


class _OpenScene(NamedTuple):
    view: SceneView  # as the model sees it
    stored: SceneView  # the same, but never enlarged
    lock: threading.Lock  # an open raster serves one thread at a time, and so does a prepared geometry


class RasterScenes:
    """Reads straight from the rasters, which suits the one pass over them that packing makes."""

    def __init__(self, datasets: Sequence[Dataset], classes: ClassList, settings: TrainingSettings) -> None:
        self.classes, self.settings = classes, settings
        self._round_classes = torch.tensor([name in ClassList(ROUND_CLASSES) for name in classes.names])
        self._open = functools.lru_cache(_OPEN_SCENES)(self._open_scene)
        self._first = datasets[0].scenes[0]
        self.scenes = [self._add(scene, dataset) for dataset in datasets for scene in dataset.scenes]

    def __str__(self) -> str:
        """How the first scene is read."""
        view = self._open(str(self._first.image), self._first.gsd_m).view
        if self.settings.bands or not view.scene.unused_bands:
            return str(view)
        every = ",".join(map(str, dict.fromkeys([*view.scene.bands.indexes, *view.scene.unused_bands])))
        return f"{view} To learn from its other bands too, add --bands {every}."

    def _add(self, labelled: LabelledScene, dataset: Dataset) -> TrainingScene:
        view, stored, _ = self._open(str(labelled.image), labelled.gsd_m)
        enlargement = view.width / stored.width
        size = np.array([stored.width, stored.height]) * enlargement
        labelled = objects_on_image(labelled, view.scene.width, view.scene.height, dataset.skipped)
        labels = torch.tensor([self.classes.find(name) for name in labelled.classes], dtype=torch.long)
        boxes, negatives = (
            boxes_around(stored.from_raster(quads) * enlargement).float()
            for quads in (labelled.quads, labelled.negatives)
        )
        # Difficult objects are mostly specks and fragments, which teach false alarms. The papers keep them.
        doubtful = labelled.difficult == UNREVIEWED if self.settings.recipe else labelled.difficult != 0
        area, taught, grounds = None, (labels >= 0) & ~torch.from_numpy(doubtful), np.array([[0.0, 0, *size]])
        if labelled.area is not None:
            area = shapely.transform(labelled.area, stored.from_raster)
            shapely.prepare(area)
            inside, negative_inside = (
                torch.from_numpy(shapely.intersects_xy(area, *rows[:, :2].T.numpy() / enlargement))
                for rows in (boxes, negatives)
            )
            taught, negatives = taught & inside, negatives[negative_inside]
            grounds = shapely.bounds(shapely.get_parts(area)) * enlargement
        complete = ClassList(dataset.classes)
        is_labelled = torch.tensor([name in complete for name in self.classes.names])
        return TrainingScene(
            labelled.name,
            str(dataset.path),
            round(size[0]),
            round(size[1]),
            functools.partial(self._read, labelled, area),
            Targets(boxes[taught], labels[taught], is_labelled, boxes[~taught & (labels >= 0)]),
            grounds,
            self._round_classes,
            enlargement,
            view.gsd_m,
            is_tile=tile_place(labelled.name) is not None,
            upright=dataset.upright,
            negatives=negatives[:, :3].double().numpy(),
        )

    def _open_scene(self, source: str, pixel_size: float | None) -> _OpenScene:
        scene = Scene(source, bands=self.settings.bands, pixel_size=pixel_size, radar=self.settings.radar)
        view = SceneView(scene, gsd_range_m=self.settings.gsd_range_m)
        is_enlarged = view.gsd_m and view.native_gsd_m and view.gsd_m < view.native_gsd_m
        return _OpenScene(view, SceneView(scene) if is_enlarged else view, threading.Lock())

    def _read(
        self, labelled: LabelledScene, area: shapely.Geometry | None, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        _, stored, lock = self._open(str(labelled.image), labelled.gsd_m)
        with lock:
            pixels = stored.read(x, y, width, height)
            if area is None or area.contains(shapely.box(x, y, x + width, y + height)):
                return pixels
        # Outside the labelled area there may be unlabelled objects, so it is shown as nodata.
        return np.asarray(cv2.copyTo(pixels, Tile(x, y, width, height).pixels_in(area).view(np.uint8)), np.uint8)
