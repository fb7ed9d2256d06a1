"""Runs models over labelled scenes."""

from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
from tqdm import tqdm

from rsdet.datasets.labelled import LabelledScene
from rsdet.detection.execution.prefetch import Scales
from rsdet.detection.pipeline import InferencePipeline, SceneResult
from rsdet.evaluation.results import Results
from rsdet.geometry.boxes import corners
from rsdet.geometry.detections import Detections
from rsdet.imagery.scene import Scene


def predict_scenes(scenes: Sequence[LabelledScene], pipeline: InferencePipeline, progress: bool) -> Results:
    pipeline.announce()
    parts, quads = [], []
    with closing(_opened(scenes, pipeline)) as opened, closing(pipeline.predict(opened, len(scenes))) as results:
        finished = (result for result in results if isinstance(result, SceneResult))
        for result in tqdm(finished, total=len(scenes), unit="scene", disable=None if progress else True):
            parts.append(result.objects)
            quads.append(result.view.to_raster(corners(result.objects.boxes).numpy()))
    objects = Detections.join(parts)
    scene_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return Results(
        pipeline.classes.names, scene_of, objects.labels.numpy(), objects.scores.numpy(), np.concatenate(quads)
    )


def _opened(scenes: Sequence[LabelledScene], pipeline: InferencePipeline) -> Generator[Scales]:
    for labelled in scenes:
        with Scene(str(labelled.image), bands=pipeline.bands) as scene:
            yield pipeline.tile(scene, labelled.area)
