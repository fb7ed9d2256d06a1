"""Runs models over labelled scenes."""

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from rsdet.datasets.labelled import LabelledScene
from rsdet.detection.engine import Engine
from rsdet.evaluation.results import Results
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene


def predict_scenes(scenes: Sequence[LabelledScene], engine: Engine, progress: bool) -> Results:
    engine.announce()
    parts, quads = [], []
    for labelled in tqdm(scenes, unit="scene", disable=None if progress else True):
        with Scene(str(labelled.image), bands=engine.bands) as scene:
            sweeps = engine.sweeps(scene, labelled.area)
            parts.append(engine.find(sweeps))
            quads.append(sweeps[0].view.to_raster(corners(parts[-1].boxes).numpy()))
    found = Detections.join(parts)
    scene_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return Results(engine.classes.names, scene_of, found.labels.numpy(), found.scores.numpy(), np.concatenate(quads))
