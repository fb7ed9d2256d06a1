"""`rsdet.calibrate`: learns, on labelled data, what IoU a detector's scores stand for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rsdet.checkpoints.calibration import Calibration
from rsdet.datasets.labelled import LayerLike
from rsdet.datasets.loading import LabelSource
from rsdet.detection.settings import InferenceSettings
from rsdet.detection.thresholds import MinScore
from rsdet.errors import LabelError, OutputError, SettingsError
from rsdet.evaluation.inputs import EvalInputs, load_labels, load_pipeline, model_predictions, saved_predictions
from rsdet.evaluation.matching import best_overlaps
from rsdet.evaluation.overwriting import check_spares_inputs
from rsdet.support.files import PathLike, as_list
from rsdet.support.redaction import display_name

FEWEST_DETECTIONS = 20


def calibrate(
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    dataset: str | None = None,
    split: str | None = None,
    labels: LayerLike | None = None,
    class_field: str | None = None,
    aoi: LayerLike | None = None,
    detections: PathLike | None = None,
    include_trained: bool = False,
    min_score: MinScore = None,
    progress: bool = False,
    **inference: Any,
) -> Calibration:
    """Fits one rising map, for all classes, from score to the best IoU with an object of the same class.

    `out` is a .json file, or a .safetensors copy of the model that carries its calibration.
    The further keywords, such as `model`, are as for `detect`.
    """
    settings = InferenceSettings(min_score=min_score, **inference)
    if len(settings.models) > 1 or settings.calibration:
        raise SettingsError("Each detector has a calibration of its own; give one --model, and no --calibration.")
    source = load_labels(data, LabelSource(dataset, labels, class_field, aoi, settings.aliases), split)
    if not source.has_labels:
        raise LabelError(f"{source.path} has no labels to calibrate against; choose another --split.")
    embed = out is not None and Path(out).suffix.lower() == ".safetensors"
    if out is not None and ((embed and detections) or not (embed or Path(out).suffix.lower() == ".json")):
        raise OutputError(f"{display_name(out)} must end in .json or, for a calibrated copy of --model, .safetensors.")
    pipeline = load_pipeline(source, detections, settings)
    check_spares_inputs([out], source, [*as_list(data), labels, aoi, detections, *(pipeline.files if pipeline else ())])

    if pipeline:
        predictions = model_predictions(source, pipeline, run_all=include_trained, progress=progress)
    else:
        predictions = saved_predictions(source, detections or "", settings)
    inputs = predictions.against(source, None, include_trained)
    source.skipped.report()
    data_name = Path(display_name(source.path)).resolve().name
    calibration = fit_calibration(
        inputs, predictions.description, f"scenes of {data_name}", predictions.name, predictions.weights
    )
    if calibration is None:
        raise LabelError(
            f"{data_name} gave too few detections to calibrate on ({len(inputs.found.score)}); use data that "
            f"gives at least {FEWEST_DETECTIONS}, and better thousands."
        )
    if out is not None and embed:
        from rsdet.checkpoints.model_file import save_model
        from rsdet.checkpoints.store import load_model

        model = load_model(settings.models[0])  # type: ignore[arg-type]
        save_model(Path(out), model.detector, replace(model.info, calibration=calibration))
    elif out is not None:
        calibration.save(Path(out))
    return calibration


def fit_calibration(
    inputs: EvalInputs, detector: str, scenes_are: str, made_for: str = "", weights: str = ""
) -> Calibration | None:
    """None where there are too few detections."""
    _, iou = best_overlaps(inputs.found, inputs.truth, min_iou=0)
    scenes = (
        f"{len(inputs.scenes):,} {scenes_are}"
        if len(inputs.scenes) > 1
        else f"1 {scenes_are.replace('scenes', 'scene', 1)}"
    )
    fitted_on = f"{len(iou):,} detections in {scenes}"
    if len(iou) < FEWEST_DETECTIONS:
        return None
    return Calibration.fit(inputs.found.score, iou, detector, fitted_on, made_for, weights)
