"""`rsdet.eval`: scores a model, or saved detections, against labels."""

import json as json_format
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import rsdet
from rsdet.classes import ClassAliases
from rsdet.datasets.labelled import Dataset, LayerLike, tile_place
from rsdet.datasets.layouts import LAYOUTS
from rsdet.datasets.loading import LabelSource
from rsdet.detection.settings import InferenceSettings
from rsdet.detection.thresholds import MinScore
from rsdet.errors import LabelError, SettingsError
from rsdet.evaluation.align import whole_scenes
from rsdet.evaluation.coverage import PARTLY_LABELLED
from rsdet.evaluation.inputs import (
    EvalInputs,
    Predictions,
    load_labels,
    load_pipeline,
    model_predictions,
    saved_predictions,
)
from rsdet.evaluation.metrics import METRICS, Scores
from rsdet.evaluation.overwriting import check_spares_inputs
from rsdet.evaluation.submission import write_submission
from rsdet.imagery.scene import Scene
from rsdet.support.files import PathLike, as_list, staged


def eval(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    dataset: str | None = None,
    split: str | None = None,
    labels: LayerLike | None = None,
    class_field: str | None = None,
    aoi: LayerLike | None = None,
    detections: PathLike | None = None,
    classes: Sequence[str] | None = None,
    metric: str = "voc07",
    include_trained: bool = False,
    json: PathLike | None = None,
    report: PathLike | None = None,
    errors: PathLike | None = None,
    submission: PathLike | None = None,
    min_score: MinScore = None,
    progress: bool = False,
    **inference: Any,
) -> dict[str, Any]:
    """Scores whole scenes by their benchmark's protocol, and returns what `json` would hold.

    Without labels there is nothing to score: `submission` is written and the result is empty.
    The further keywords, such as `model` and `aliases`, are as for `detect`.
    """
    if (metric := metric.lower()) not in METRICS:
        raise SettingsError(f"--metric cannot be {metric!r}; choose {' or '.join(METRICS)}.")
    settings = InferenceSettings(min_score=min_score, **inference)
    label_source = LabelSource(dataset, labels, class_field, aoi, settings.aliases)
    source = load_labels(data, label_source, split, prefer_test=bool(submission))
    if not source.has_labels and (json or report or errors or not submission):
        raise LabelError(
            f"{source.path} has no labels to score against; choose another --split, or ask only for --submission."
        )
    pipeline = load_pipeline(source, detections, settings)
    others = [*as_list(data or []), labels, aoi, detections, *(pipeline.files if pipeline else ())]
    check_spares_inputs([json, report, errors, submission], source, others)
    if errors:
        from rsdet.outputs.layers import check_layer_path  # GeoPandas is slow to import

        check_layer_path(Path(errors), other_outputs=[json, report, submission])

    if pipeline:
        predictions = model_predictions(
            source, pipeline, run_all=include_trained or bool(submission), progress=progress
        )
    else:
        predictions = saved_predictions(source, detections or "", settings)
    layout, aliases = LAYOUTS[source.layout], ClassAliases(settings.aliases)
    classes = classes and list(map(aliases, [classes] if isinstance(classes, str) else classes))
    # Before anything is written, since it may refuse.
    inputs = predictions.against(source, classes, include_trained) if source.has_labels else None
    source.skipped.report()
    if submission:
        write_submission(Path(submission), *whole_scenes(predictions.of_classes(classes), predictions.scenes), layout)
    if inputs is None:
        return {}

    scores = Scores(inputs.found, inputs.truth, metric=metric, strictly_above=layout.devkit_rules)
    summary = scores.summary() | _how_it_was_scored(source, predictions, inputs, metric, include_trained)
    for row in summary["classes"].values() if source.upright else ():  # an enclosing box has no length to compare
        row |= {"length_error": None, "length_bias": None}
    if json:
        with staged(Path(json)) as draft:
            draft.write_text(json_format.dumps(summary, indent=1, ensure_ascii=False), "utf-8")
    if errors:
        from rsdet.evaluation.error_analysis import write_errors
        from rsdet.outputs.provenance import ModelEntry, Provenance

        models, recorded = [ModelEntry(**model) for model in predictions.models], predictions.settings
        provenance = Provenance(command="eval", models=models, settings=recorded | {"protocol": summary["protocol"]})
        write_errors(Path(errors), scores, inputs.scenes, provenance)
    if report:
        from rsdet.evaluation.report import write_report

        bands, radar = (pipeline.bands, pipeline.radar) if pipeline else (settings.bands, False)
        write_report(Path(report), summary, scores, inputs.scenes, partial(Scene, bands=bands, radar=radar))
    return summary


def _how_it_was_scored(
    source: Dataset, predictions: Predictions, inputs: EvalInputs, metric: str, include_trained: bool
) -> dict[str, Any]:
    layout = LAYOUTS[source.layout]
    ground_truth = "quadrilaterals as labelled" if layout.devkit_rules else "rectangles fitted to the labels"
    return {
        "protocol": {
            "dataset": layout.name,
            "split": source.split,
            "scenes": len(inputs.scenes),
            "unit": "tiles, unmerged" if all(tile_place(scene.name) for scene in inputs.scenes) else "whole scenes",
            "ground_truth": "upright labels against the detections' enclosing boxes"
            if source.upright
            else ground_truth,
            "match": "> 0.5" if layout.devkit_rules else ">= 0.5",
            "difficult": "ignored" if layout.devkit_rules else "counted",
            "metric": metric,
            "detections": predictions.description,
            "includes_training_scenes": include_trained and bool(predictions.trained_on),
        },
        "trained_on": predictions.trained_on,
        "partly_labelled": source.skipped.places.get(PARTLY_LABELLED, []),
        "not_scored": inputs.not_scored,
        "skipped": dict(source.skipped.places),
        "version": rsdet.__version__,
        "models": list(predictions.models),
        "settings": predictions.settings,
    }
