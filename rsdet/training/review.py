"""Refining a model on its own reviewed boxes.

Such labels lack the objects that the model missed, and are mostly boxes that it finds already. So the run keeps
the model's classes and resolution, moves its weights only a little, and leaves alone what nobody has judged.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rsdet.checkpoints.info import ModelInfo
from rsdet.datasets.labelled import UNREVIEWED, Dataset, LabelledScene
from rsdet.detection.pipeline import InferencePipeline
from rsdet.detection.settings import InferenceSettings
from rsdet.evaluation.matching import GroundTruth, best_overlaps
from rsdet.evaluation.predictions import predict_scenes
from rsdet.evaluation.results import Results
from rsdet.training.config.settings import TrainingSettings

_RATE_SHARE = 0.1
_DOUBTFUL_SCORE, _JUDGED_IOU = 0.05, 0.3


def refining_settings(settings: TrainingSettings, start: ModelInfo, asked: Mapping[str, Any]) -> TrainingSettings:
    """What the user asked for stays."""
    defaults: dict[str, Any] = {
        "learning_rate": settings.learning_rate * _RATE_SHARE,
        "gsd_range_m": start.gsd_range_m,
        "mining_rounds": 0,  # a confident box on no label may be an object that was missed before
    }
    return replace(settings, **{name: value for name, value in defaults.items() if name not in asked})


def refining_info(info: ModelInfo, start: ModelInfo) -> ModelInfo:
    """One town's boxes say less about sizes and thresholds than all that the starting model has seen."""

    def kept[Value](by_class: dict[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in by_class.items() if name in info.classes}

    return replace(
        info,
        min_score=start.min_score,
        class_min_scores=kept(start.class_min_scores),
        class_lengths_m=kept(start.class_lengths_m) | info.class_lengths_m,
        crop_px=start.crop_px or info.crop_px,
    )


def with_doubtful_boxes(dataset: Dataset, model: Path, device: str, progress: bool) -> Dataset:
    """Adds the model's boxes that the reviewer never saw, as neither objects nor background."""
    pipeline = InferencePipeline(InferenceSettings(model=model, device=device, score_floor=_DOUBTFUL_SCORE))
    found = predict_scenes(dataset.scenes, pipeline, progress)
    parts = zip(dataset.scenes, found.by_scene(len(dataset.scenes)), strict=True)
    return replace(dataset, scenes=[_with_unjudged(scene, found.keep(chosen)) for scene, chosen in parts])


def _with_unjudged(scene: LabelledScene, found: Results) -> LabelledScene:
    judged = np.concatenate([scene.quads, scene.negatives])
    zeros = np.zeros(len(judged), int)
    truth = GroundTruth(zeros, zeros, judged, zeros.astype(bool))
    found = replace(found, scene=np.zeros_like(found.scene))
    found = found.keep(best_overlaps(found, truth, same_class=False, min_iou=_JUDGED_IOU)[0] < 0)
    return replace(
        scene,
        quads=np.concatenate([scene.quads, found.quads]),
        classes=np.append(scene.classes, np.array(found.classes, object)[found.label]),
        difficult=np.append(scene.difficult, np.full(len(found.label), UNREVIEWED)),
        places=np.append(scene.places, np.full(len(found.label), scene.name, object)),
    )
