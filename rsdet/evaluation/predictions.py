"""Runs a model over labelled scenes."""

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from rsdet.datasets.labelled import LabelledScene
from rsdet.detection.predictor import TileDetector
from rsdet.detection.sweep import Sweep, SweepSettings
from rsdet.evaluation.results import Results
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene


def predict_scenes(
    scenes: Sequence[LabelledScene],
    detector: TileDetector,
    settings: SweepSettings,
    bands: Sequence[int] | None,
    progress: bool,
) -> Results:
    parts, quads = [], []
    for labelled in tqdm(scenes, unit="scene", disable=None if progress else True):
        with Scene(str(labelled.image), bands=bands) as scene:
            sweep = Sweep(scene, detector, settings, labelled.area)
            parts.append(sweep.run())
            quads.append(sweep.view.to_raster(corners(parts[-1].boxes).numpy()))
    found = Detections.join(parts)
    scene_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return Results(list(detector.classes), scene_of, found.labels.numpy(), found.scores.numpy(), np.concatenate(quads))
