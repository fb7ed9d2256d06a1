"""`rsdet.eval`: scores a model, or saved detections, against labels."""

import json as json_format
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from rsdet.classes import ClassList
from rsdet.datasets.labelled import Dataset, LabelledScene, tile_place
from rsdet.datasets.layouts import LAYOUTS
from rsdet.datasets.loading import LabelSource, default_location
from rsdet.errors import LabelError, SettingsError
from rsdet.evaluation.matching import Truth
from rsdet.evaluation.results import Results, read_results
from rsdet.evaluation.scores import METRICS, Scores
from rsdet.files import PathLike, as_list, check_writable, staged

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Candidate:
    """What is being scored."""

    scenes: list[LabelledScene]
    found: Results
    description: str
    known_classes: Sequence[str] | None = None  # saved results do not say
    trained_on: list[str] = field(default_factory=list)


def eval(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    dataset: str | None = None,
    split: str | None = None,
    labels: PathLike | None = None,
    class_field: str | None = None,
    aoi: PathLike | None = None,
    model: PathLike | None = None,
    detections: PathLike | None = None,
    classes: Sequence[str] | None = None,
    metric: str = "voc07",
    include_trained: bool = False,
    json: PathLike | None = None,
    report: PathLike | None = None,
    errors: PathLike | None = None,
    submission: PathLike | None = None,
    gsd: float | None = None,
    bands: Sequence[int] | None = None,
    min_score: float = 0.05,
    tile: int = 1024,
    overlap: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Scores whole scenes by their benchmark's protocol, and returns what `json` would hold.

    Without labels there is nothing to score: `submission` is written and the result is empty.
    """
    if model and detections:
        raise SettingsError("--model and --detections are alternatives; give only one.")
    if (metric := metric.lower()) not in METRICS:
        raise SettingsError(f"--metric cannot be {metric!r}; choose {' or '.join(METRICS)}.")
    paths = as_list(data) if data else [default_location(dataset)]
    if len(paths) > 1 and not labels:
        raise SettingsError("One evaluation follows one protocol; give one dataset at a time.")
    wanted_splits = [split] if split else ["test", "val"] if submission else ["val", "test"]
    (source,) = LabelSource(dataset, labels, class_field, aoi).load(paths, wanted_splits, exact=bool(split))
    if not source.has_labels and (json or report or errors or not submission):
        raise LabelError(
            f"{source.path} has no labels to score against; choose another --split, or ask only for --submission."
        )
    if errors:
        from rsdet.outputs.layers import check_layer_path

        check_layer_path(Path(errors))
    for path in filter(None, (json, report, errors, submission)):
        check_writable(Path(path), [*paths, labels, aoi, model, detections])

    layout = LAYOUTS[source.layout]
    if detections:
        candidate = _Candidate(source.scenes, read_results(detections, source.scenes, source.skipped), str(detections))
    else:
        settings = {"min_score": min_score, "tile": tile, "overlap": overlap, "gsd_m": gsd}
        run_all = include_trained or bool(submission)
        candidate = _run_model(source, model, settings, bands, device, precision, run_all, progress)
    source.skipped.report()
    if submission:
        from rsdet.evaluation.submission import write_submission

        write_submission(Path(submission), candidate.found, candidate.scenes, layout)
    if not source.has_labels:
        return {}

    scenes, found = _scored_part(candidate, include_trained)
    scored, not_scored = _scored_classes(source, scenes, candidate, classes)
    label = np.array([scored.find(name) for name in found.classes], int)[found.label]
    found = replace(found, classes=scored.names, label=label).keep(label >= 0)
    scores = Scores(found, Truth.of(scenes, scored, layout), metric=metric, strictly_above=layout.devkit_rules)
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
            "detections": candidate.description,
            "includes_training_scenes": include_trained and bool(candidate.trained_on),
        },
        "trained_on": candidate.trained_on,
        "not_scored": not_scored,
        "skipped": dict(source.skipped.places),
    }
    if json:
        with staged(Path(json)) as draft:
            draft.write_text(json_format.dumps(summary, indent=1, ensure_ascii=False), "utf-8")
    if errors:
        from rsdet.evaluation.mistakes import write_errors

        write_errors(Path(errors), scores, scenes)
    if report:
        from rsdet.evaluation.report import write_report

        write_report(Path(report), summary, scores, scenes, bands)
    return summary


def _run_model(
    source: Dataset,
    model: PathLike | None,
    options: dict[str, Any],
    bands: Sequence[int] | None,
    device: str,
    precision: str,
    run_all: bool,
    progress: bool,
) -> _Candidate:
    # Here and not above, because scoring saved results takes less time than importing torch.
    from rsdet.checkpoints.model_file import load_model
    from rsdet.datasets.identity import TrainingScenes
    from rsdet.detection.predictor import Predictor
    from rsdet.detection.sweep import SweepSettings
    from rsdet.evaluation.predictions import predict_scenes
    from rsdet.imagery.tiles import MAX_TILE

    fit_px, settings = LAYOUTS[source.layout].fit_px, SweepSettings(**options)
    predictor = Predictor(load_model(model), device, precision, fit_px)
    log.info("%s", predictor)
    scenes, training = source.with_images(), TrainingScenes(predictor.info.training_scenes)
    trained_on = {scene.name for scene in scenes if training.includes(scene, source.split)}
    if not run_all:
        scenes = _without(scenes, trained_on)
    sizing = f"tiles of up to {settings.tile} with overlap {settings.overlap_px}"
    if fit_px:
        settings, sizing = replace(settings, tile=MAX_TILE), f"images resized to fit {fit_px} pixels"
    description = f"{predictor.name} in {predictor.precision}, at one scale, {sizing}, scores from {settings.min_score}"
    found = predict_scenes(scenes, predictor, settings, bands, progress)
    return _Candidate(scenes, found, description, predictor.classes, sorted(trained_on))


def _without(scenes: list[LabelledScene], trained_on: set[str]) -> list[LabelledScene]:
    fresh = [scene for scene in scenes if scene.name not in trained_on]
    if not fresh:
        raise LabelError(
            f"The model was trained on all {len(scenes):,} scenes here, such as {scenes[0].name}; score it on "
            "others, or add --include-trained."
        )
    return fresh


def _scored_part(candidate: _Candidate, include_trained: bool) -> tuple[list[LabelledScene], Results]:
    """Without training scenes, and without detections where nobody labelled."""
    scenes = candidate.scenes if include_trained else _without(candidate.scenes, set(candidate.trained_on))
    position = {id(scene): index for index, scene in enumerate(scenes)}
    index = np.array([position.get(id(scene), -1) for scene in candidate.scenes])[candidate.found.scene]
    for number, scene in enumerate(scenes):
        if scene.area is not None:
            own = np.flatnonzero(index == number)
            index[own[~shapely.intersects_xy(scene.area, *candidate.found.quads[own].mean(1).T)]] = -1
    return scenes, replace(candidate.found, scene=index).keep(index >= 0)


def _scored_classes(
    source: Dataset, scenes: list[LabelledScene], candidate: _Candidate, wanted: Sequence[str] | None
) -> tuple[ClassList, dict[str, list[str]]]:
    """The classes to score, and the others by the reason that they are not."""
    counts_all = not LAYOUTS[source.layout].devkit_rules
    present = ClassList(name for scene in scenes for name in scene.classes[(scene.difficult == 0) | counts_all])
    everything = ClassList([*source.classes, *present.names, *candidate.found.classes])
    for name in wanted or ():
        if name not in everything:
            raise SettingsError(
                f"Neither labels nor detections have {name!r}; choose from {', '.join(everything.names)}."
            )
    complete, known = ClassList(source.classes), ClassList(candidate.known_classes or everything.names)
    scored, not_scored = ClassList(), dict[str, list[str]]()
    asked = ClassList(wanted or everything.names)
    for name in (name for name in everything.names if name in asked):
        if name not in known:
            reason = "the model does not know them" if name in present else None
        elif name not in complete:
            reason = "the dataset does not label them" + (" all" if name in present else "")
        elif name not in present:
            reason = "no object of theirs counts here"
        else:
            scored.add(name)
            continue
        if reason:
            not_scored.setdefault(reason, []).append(name)
    if not scored.names:
        raise LabelError(
            f"{source.path} has objects of {', '.join(present.names) or 'no class'}, and none can be scored against "
            f"{', '.join(wanted or known.names)}; rename the classes to match, or train a model for them."
        )
    return scored, not_scored
