"""Runs a pipeline over labelled scenes."""

import logging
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
from rsdet.imagery.view import MAX_ENLARGEMENT

log = logging.getLogger(__name__)

_FINEST_STATED_M = 0.005  # a few of DOTA's files state degrees


def predict_scenes(scenes: Sequence[LabelledScene], pipeline: InferencePipeline, progress: bool) -> Results:
    pipeline.announce()
    parts, quads, reported = [], [], []
    pixels = len(scenes) << 20  # a guess, which spares opening every scene twice
    with closing(_open_scenes(scenes, pipeline)) as opened, closing(pipeline.predict(opened, pixels)) as results:
        finished = (result for result in results if isinstance(result, SceneResult))
        for result in tqdm(finished, total=len(scenes), unit="scene", disable=None if progress else True):
            parts.append(result.objects)
            quads.append(result.view.to_raster(corners(result.objects.boxes).numpy()))
            reported.append(result.reported)
    objects, scene_of = Detections.join(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    columns = objects.labels.numpy(), objects.scores.numpy(), np.concatenate(quads), np.concatenate(reported)
    return Results(pipeline.classes.names, scene_of, *columns)


def _open_scenes(scenes: Sequence[LabelledScene], pipeline: InferencePipeline) -> Generator[Scales]:
    for labelled in scenes:
        pixel_size = pipeline.settings.pixel_size or _stated_pixel_size(labelled, pipeline)
        with Scene(str(labelled.image), bands=pipeline.bands, pixel_size=pixel_size, radar=pipeline.radar) as scene:
            yield pipeline.tile(scene, labelled.area)


def _stated_pixel_size(labelled: LabelledScene, pipeline: InferencePipeline) -> float | None:
    """The one in the labels, such as DOTA's `gsd:`. A scene for which `detect` would refuse it is still scored."""
    if not labelled.gsd_m or pipeline.settings.fit_px:
        return None
    coarsest_m = pipeline.gsd_range_m[1] * MAX_ENLARGEMENT if pipeline.gsd_range_m else np.inf
    if _FINEST_STATED_M <= labelled.gsd_m <= coarsest_m:
        return labelled.gsd_m
    log.info(
        "%s states pixels of %.3g m, far from the model's, so it runs at its own size.", labelled.name, labelled.gsd_m
    )
    return None
