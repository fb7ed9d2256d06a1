"""Runs models over labelled scenes."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from tqdm import tqdm

from rsdet.datasets.labelled import LabelledScene
from rsdet.detection.execution.prefetch import Job
from rsdet.detection.pipeline import Engine
from rsdet.evaluation.results import Results
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene


def predict_scenes(scenes: Sequence[LabelledScene], engine: Engine, progress: bool) -> Results:
    engine.announce()
    parts, quads = [], []
    with closing(_jobs(scenes, engine)) as jobs, closing(engine.find(jobs, len(scenes))) as results:
        for job, found in tqdm(results, total=len(scenes), unit="scene", disable=None if progress else True):
            parts.append(found)
            quads.append(job.sweeps[0].view.to_raster(corners(found.boxes).numpy()))
    found = Detections.join(parts)
    scene_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return Results(engine.classes.names, scene_of, found.labels.numpy(), found.scores.numpy(), np.concatenate(quads))


def _jobs(scenes: Sequence[LabelledScene], engine: Engine) -> Generator[Job[None], None, None]:
    for labelled in scenes:
        with Scene(str(labelled.image), bands=engine.bands) as scene:
            yield Job(None, engine.sweeps(scene, labelled.area))
