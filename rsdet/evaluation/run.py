"""`rsdet.eval`: scores a model, or saved detections, against labels."""

import json as json_format
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rsdet.datasets.labelled import tile_place
from rsdet.datasets.layouts import LAYOUTS
from rsdet.datasets.loading import LabelSource
from rsdet.detection.settings import InferenceSettings
from rsdet.errors import LabelError, SettingsError
from rsdet.evaluation.align import whole_scenes
from rsdet.evaluation.inputs import load_labels, obtain_results
from rsdet.evaluation.metrics import METRICS, Scores
from rsdet.support.files import PathLike, as_list, check_writable, staged


def eval(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    dataset: str | None = None,
    split: str | None = None,
    labels: PathLike | None = None,
    class_field: str | None = None,
    aoi: PathLike | None = None,
    detections: PathLike | None = None,
    classes: Sequence[str] | None = None,
    metric: str = "voc07",
    include_trained: bool = False,
    json: PathLike | None = None,
    report: PathLike | None = None,
    errors: PathLike | None = None,
    submission: PathLike | None = None,
    min_score: float | None = None,
    progress: bool = False,
    **inference: Any,
) -> dict[str, Any]:
    """Scores whole scenes by their benchmark's protocol, and returns what `json` would hold.

    Without labels there is nothing to score: `submission` is written and the result is empty.
    """
    if (metric := metric.lower()) not in METRICS:
        raise SettingsError(f"--metric cannot be {metric!r}; choose {' or '.join(METRICS)}.")
    settings = InferenceSettings(min_score=min_score, **inference)
    source = load_labels(data, LabelSource(dataset, labels, class_field, aoi), split, prefer_test=bool(submission))
    if not source.has_labels and (json or report or errors or not submission):
        raise LabelError(
            f"{source.path} has no labels to score against; choose another --split, or ask only for --submission."
        )
    if errors:
        from rsdet.outputs.layers import check_layer_path

        check_layer_path(Path(errors))
    outputs = [Path(path).absolute() for path in (json, report, errors, submission) if path]
    if len(set(outputs)) < len(outputs):
        raise SettingsError("Two outputs share one path; give each its own.")
    for path in outputs:
        check_writable(Path(path), [*as_list(data or []), labels, aoi, detections])

    layout = LAYOUTS[source.layout]
    run_all = include_trained or bool(submission)
    predictions = obtain_results(source, detections, settings, run_all=run_all, progress=progress)
    # Before anything is written, since it may refuse.
    inputs = predictions.against(source, classes, include_trained) if source.has_labels else None
    if submission:
        from rsdet.evaluation.submission import write_submission

        write_submission(Path(submission), *whole_scenes(predictions.of_classes(classes), predictions.scenes), layout)
    if inputs is None:
        return {}

    scenes, found, truth, not_scored = inputs
    scores = Scores(found, truth, metric=metric, strictly_above=layout.devkit_rules)
    summary = scores.summary() | {
        "protocol": {
            "dataset": layout.name,
            "split": source.split,
            "scenes": len(scenes),
            "unit": "tiles, unmerged" if all(tile_place(scene.name) for scene in scenes) else "whole scenes",
            "ground_truth": "quadrilaterals as labelled" if layout.devkit_rules else "rectangles fitted to the labels",
            "match": "> 0.5" if layout.devkit_rules else ">= 0.5",
            "difficult": "ignored" if layout.devkit_rules else "counted",
            "metric": metric,
            "detections": predictions.description,
            "includes_training_scenes": include_trained and bool(predictions.trained_on),
        },
        "trained_on": predictions.trained_on,
        "not_scored": not_scored,
        "skipped": dict(source.skipped.places),
    }
    if json:
        with staged(Path(json)) as draft:
            draft.write_text(json_format.dumps(summary, indent=1, ensure_ascii=False), "utf-8")
    if errors:
        from rsdet.evaluation.error_analysis import write_errors

        write_errors(Path(errors), scores, scenes)
    if report:
        from rsdet.evaluation.report import write_report

        write_report(Path(report), summary, scores, scenes, settings.bands)
    return summary
