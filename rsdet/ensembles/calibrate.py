"""`rsdet.calibrate`: learns, on labelled data, what IoU a detector's scores stand for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from rsdet.checkpoints.calibration import Calibration
from rsdet.datasets.loading import LabelSource
from rsdet.detection.options import InferenceOptions, listed_models
from rsdet.errors import LabelError, OutputError, SettingsError
from rsdet.evaluation.inputs import load_labels, obtain_results
from rsdet.evaluation.matching import best_overlaps
from rsdet.support.files import PathLike, as_list, check_writable

FEWEST_DETECTIONS = 20


def calibrate(
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    dataset: str | None = None,
    split: str | None = None,
    labels: PathLike | None = None,
    class_field: str | None = None,
    aoi: PathLike | None = None,
    detections: PathLike | None = None,
    include_trained: bool = False,
    min_score: float | None = None,
    progress: bool = False,
    **inference: Unpack[InferenceOptions],
) -> Calibration:
    """Fits one rising map, for all classes, from score to the best IoU with an object of the same class.

    `out` is a .json file, or a .safetensors copy of the model that carries its calibration.
    """
    models = listed_models(inference.get("model"))
    if len(models) > 1 or inference.get("calibration"):
        raise SettingsError("Each detector has a calibration of its own; give one --model, and no --calibration.")
    source = load_labels(data, LabelSource(dataset, labels, class_field, aoi), split)
    if not source.has_labels:
        raise LabelError(f"{source.path} has no labels to calibrate against; choose another --split.")
    embed = out is not None and Path(out).suffix.lower() == ".safetensors"
    if out is not None:
        if (embed and detections) or not (embed or Path(out).suffix.lower() == ".json"):
            raise OutputError(f"{out} must end in .json or, for a copy of --model that is calibrated, .safetensors.")
        check_writable(Path(out), [*as_list(data), labels, aoi, detections])

    candidate = obtain_results(source, detections, min_score, inference, run_all=include_trained, progress=progress)
    compared = candidate.against(source, None, include_trained)
    if len(compared.found.score) < FEWEST_DETECTIONS:
        raise LabelError(
            f"{source.path} gave {len(compared.found.score)} detections, too few to calibrate on; use data that "
            f"gives at least {FEWEST_DETECTIONS}, and better thousands."
        )
    _, iou = best_overlaps(compared.found, compared.truth, min_iou=0)
    fitted_on = f"{len(iou):,} detections in {len(compared.scenes):,} scenes of {source.path.resolve().name}"
    calibration = Calibration.fit(compared.found.score, iou, candidate.description, fitted_on)
    if out is not None and embed:
        from rsdet.checkpoints.model_file import save_model
        from rsdet.checkpoints.store import load_model

        model = load_model(models[0])
        save_model(Path(out), model.detector, replace(model.info, calibration=calibration))
    elif out is not None:
        calibration.save(Path(out))
    return calibration
