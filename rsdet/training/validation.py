"""What a finished model scores on data that it has not seen, and the calibration and threshold that follow."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.model_file import open_model, save_model
from rsdet.classes import ClassList
from rsdet.datasets.labelled import Dataset
from rsdet.datasets.layouts import LAYOUTS
from rsdet.detection.pipeline import Engine
from rsdet.detection.predictor import Predictor
from rsdet.ensembles.calibrate import FEWEST_DETECTIONS
from rsdet.errors import LabelError
from rsdet.evaluation.inputs import LOWEST_SCORE, Candidate, Comparison
from rsdet.evaluation.matching import GroundTruth, best_overlaps
from rsdet.evaluation.metrics import Scores
from rsdet.evaluation.predictions import predict_scenes
from rsdet.evaluation.results import Results
from rsdet.support.files import staged
from rsdet.training.artifacts.folder import RunFolder

log = logging.getLogger(__name__)


def validate(folder: RunFolder, datasets: Sequence[Dataset], fit_px: int | None, device: str, progress: bool) -> None:
    """Writes the scores, and saves the model again with its calibration and threshold."""
    model = replace(open_model(folder.model), name=folder.path.name)  # the file is to hold no path of this machine
    engine = Engine(LOWEST_SCORE, fit_px, model=Predictor(model, device, fit_px=fit_px))
    comparisons = []
    for dataset in datasets:
        found = predict_scenes(dataset.scenes, engine, progress)
        try:
            candidate = Candidate(dataset.scenes, found, str(engine), engine.classes.names)
            comparisons.append(candidate.against(dataset, None, include_trained=False))
        except LabelError:
            log.warning("The validation part of %s has no object of the model's classes.", dataset.path)
    if not comparisons:
        return
    found, truth = _pooled(comparisons, engine.classes)
    scores = Scores(found, truth, metric="voc07", strictly_above=LAYOUTS[datasets[0].layout].devkit_rules)
    scenes = [scene.name for comparison in comparisons for scene in comparison.scenes]
    info = model.info
    if len(found.score) < FEWEST_DETECTIONS:
        log.warning("The model is not calibrated: validation gave under %d detections.", FEWEST_DETECTIONS)
    else:
        fitted_on = f"{len(found.score):,} detections in {len(scenes):,} validation scenes"
        calibration = Calibration.fit(found.score, best_overlaps(found, truth, min_iou=0)[1], str(engine), fitted_on)
        info = replace(info, calibration=calibration, min_score=scores.shared_threshold())
    save_model(folder.model, model.detector, info)
    with staged(folder.validation) as draft:
        summary = scores.summary() | {"min_score": info.min_score, "scenes": scenes}
        draft.write_text(json.dumps(summary, indent=1, ensure_ascii=False), "utf-8")


def _pooled(comparisons: Sequence[Comparison], classes: ClassList) -> tuple[Results, GroundTruth]:
    """Several datasets as one. Each still counts only for the classes that it labels."""
    found, truth, first_scene = [], [], 0
    for scenes, own, objects, _ in comparisons:
        labels = np.array([*map(classes.find, own.classes), -1])
        found.append((own.scene + first_scene, labels[own.label], own.score, own.quads))
        truth.append((objects.scene + first_scene, labels[objects.label], objects.quads, objects.ignored))
        first_scene += len(scenes)
    found_columns, truth_columns = (map(np.concatenate, zip(*rows, strict=True)) for rows in (found, truth))
    return Results(classes.names, *found_columns), GroundTruth(*truth_columns)
