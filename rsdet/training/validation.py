"""What a finished model scores on data that it has not seen, and the calibration and threshold that follow."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rsdet.checkpoints.model_file import open_model, save_model
from rsdet.classes import ClassList
from rsdet.datasets.labelled import Dataset
from rsdet.datasets.layouts import LAYOUTS
from rsdet.detection.pipeline import InferencePipeline
from rsdet.detection.predictor import Predictor
from rsdet.detection.settings import InferenceSettings
from rsdet.ensembles.calibrate import FEWEST_DETECTIONS, fit_calibration
from rsdet.errors import LabelError
from rsdet.evaluation.inputs import LOWEST_SCORE, EvalInputs, Predictions
from rsdet.evaluation.matching import GroundTruth
from rsdet.evaluation.metrics import Scores
from rsdet.evaluation.predictions import predict_scenes
from rsdet.evaluation.results import Results
from rsdet.support.files import staged
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.thresholds import choose_thresholds

log = logging.getLogger(__name__)


def validate(
    folder: RunFolder, datasets: Sequence[Dataset], whole_scenes: bool, fit_px: int | None, device: str, progress: bool
) -> None:
    """Writes the scores, and saves the model again with its calibration and thresholds.

    `whole_scenes` is false if the datasets hold only the ground near their labels.
    """
    if not datasets:
        log.info("With nothing to validate on, the model is not calibrated; `rsdet calibrate` does that on other data.")
        return
    model = replace(open_model(folder.model), name=folder.path.name)  # the file is to hold no path of this machine
    pipeline = InferencePipeline(
        InferenceSettings(model=Predictor(model, device), score_floor=LOWEST_SCORE, fit_px=fit_px)
    )
    parts = []
    for dataset in datasets:
        found = predict_scenes(dataset.scenes, pipeline, progress)
        try:
            predictions = Predictions(dataset.scenes, found, str(pipeline), pipeline.classes.names)
            parts.append(predictions.against(dataset, None, include_trained=False))
        except LabelError:
            log.warning("The validation part of %s has no object of the model's classes.", dataset.path)
    if not parts:
        return
    pooled, info = _pooled(parts, pipeline.classes), model.info
    strictly_above = LAYOUTS[datasets[0].layout].devkit_rules
    scores = Scores(pooled.found, pooled.truth, metric="voc07", strictly_above=strictly_above)
    if unscored := [name for name in info.classes if name not in scores.classes]:
        log.warning(
            "Validation has no object of these classes, so its figures leave them out: %s.", ", ".join(unscored)
        )
    min_score, class_min_scores = choose_thresholds(scores, whole_scenes)
    calibration = fit_calibration(pooled, str(pipeline), "validation scenes", model.name, pipeline.members[0].weights)
    class_min_scores = info.class_min_scores | class_min_scores  # a refined model's other classes keep theirs
    info = replace(info, calibration=calibration, min_score=min_score, class_min_scores=class_min_scores)
    if not calibration:
        log.warning("The model is not calibrated: validation gave under %d detections.", FEWEST_DETECTIONS)
    save_model(folder.model, model.detector, info)
    with staged(folder.validation) as draft:
        summary = scores.summary() | {"min_score": min_score, "class_min_scores": class_min_scores}
        summary["scenes"] = [scene.name for scene in pooled.scenes]
        draft.write_text(json.dumps(summary, indent=1, ensure_ascii=False), "utf-8")


def _pooled(parts: Sequence[EvalInputs], classes: ClassList) -> EvalInputs:
    """Several datasets as one. Each still counts only for the classes that it labels."""
    found, truth, first_scene = [], [], 0
    for scenes, own, objects, _ in parts:
        labels = np.array([*map(classes.find, own.classes), -1])
        found.append((own.scene + first_scene, labels[own.label], own.score, own.quads))
        truth.append((objects.scene + first_scene, labels[objects.label], objects.quads, objects.ignored))
        first_scene += len(scenes)
    found_columns, truth_columns = (map(np.concatenate, zip(*rows, strict=True)) for rows in (found, truth))
    scenes = [scene for part in parts for scene in part.scenes]
    return EvalInputs(scenes, Results(classes.names, *found_columns), GroundTruth(*truth_columns), {})
