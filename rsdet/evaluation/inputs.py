"""What is being judged, from a model or from saved results, set against the labels that count."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import shapely

from rsdet.checkpoints.catalogue import catalogue
from rsdet.classes import ClassAliases, ClassList
from rsdet.datasets.labelled import Dataset, LabelledScene
from rsdet.datasets.layouts import LAYOUTS
from rsdet.datasets.loading import LabelSource, default_location
from rsdet.detection.settings import InferenceSettings
from rsdet.detection.thresholds import OTHER_CLASSES, class_thresholds, parse_min_score
from rsdet.errors import LabelError, SettingsError
from rsdet.evaluation.align import align_results
from rsdet.evaluation.coverage import PARTLY_LABELLED, on_unlabelled_ground
from rsdet.evaluation.matching import GroundTruth, without_angles
from rsdet.evaluation.results import Results, read_saved
from rsdet.support.files import PathLike, as_list
from rsdet.support.redaction import display_name

if TYPE_CHECKING:
    from rsdet.detection.pipeline import InferencePipeline

log = logging.getLogger(__name__)

LOWEST_SCORE = 0.05  # the papers'


class EvalInputs(NamedTuple):
    """Detections and ground truth with the same scene and class numbers."""

    scenes: list[LabelledScene]
    found: Results
    truth: GroundTruth
    not_scored: dict[str, list[str]]  # classes, by reason


@dataclass(frozen=True)
class Predictions:
    scenes: list[LabelledScene]
    found: Results
    description: str
    known_classes: Sequence[str] | None = None  # other programs' saved results do not say
    trained_on: list[str] = field(default_factory=list)
    # For provenance, and to bind a calibration.
    models: Sequence[dict[str, Any]] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    weights: str = ""

    def of_classes(self, wanted: Sequence[str] | None) -> Results:
        if not wanted:
            return self.found
        kept = [name in ClassList(wanted) for name in self.found.classes]
        if not any(kept):
            raise SettingsError(f"The detections have no {wanted[0]!r}; choose from {', '.join(self.found.classes)}.")
        return self.found.keep(np.array(kept)[self.found.label])

    def against(self, source: Dataset, classes: Sequence[str] | None, include_trained: bool) -> EvalInputs:
        """Without training scenes, unlabelled classes, or detections where nobody labelled."""
        scenes = self.scenes if include_trained else _without(self.scenes, set(self.trained_on))
        position = {id(scene): index for index, scene in enumerate(scenes)}
        index = np.array([position.get(id(scene), -1) for scene in self.scenes])[self.found.scene]
        scored, not_scored = _scored_classes(source, scenes, self, classes)
        label = np.array([scored.find(name) for name in self.found.classes], int)[self.found.label]
        results = replace(self.found, classes=scored.names, scene=index, label=label).keep((index >= 0) & (label >= 0))
        results, truth = without_angles(results, GroundTruth.of(scenes, scored, LAYOUTS[source.layout]), source)
        centres, counted = results.quads.mean(1), np.ones(len(results.score), bool)
        for scene, chosen in zip(scenes, results.by_scene(len(scenes)), strict=True):
            if scene.area is not None:
                counted[chosen] = shapely.intersects_xy(scene.area, *centres[chosen].T)
        results = results.keep(counted)
        if source.layout != "layer":
            return EvalInputs(scenes, results, truth, not_scored)
        # Datasets label whole images. A layer often covers part of its raster, unless an area states that part.
        without_area = {scene.name for scene in source.scenes if scene.area is None}
        left_out = on_unlabelled_ground(results, truth, [scene.name in without_area for scene in scenes])
        source.skipped.add(PARTLY_LABELLED, *(scenes[number].name for number in np.unique(results.scene[left_out])))
        return EvalInputs(scenes, results.keep(~left_out), truth, not_scored)


def load_labels(
    data: PathLike | Sequence[PathLike] | None, source: LabelSource, split: str | None, prefer_test: bool = False
) -> Dataset:
    paths = as_list(data) if data else [default_location(source.dataset)]
    if len(paths) > 1 and not source.is_layer:
        raise SettingsError("Scoring follows one protocol; give one dataset at a time.")
    splits = [split] if split else ["test", "val"] if prefer_test else ["val", "test"]
    return source.load(paths, splits, exact=bool(split))[0]


def load_pipeline(
    source: Dataset, detections: PathLike | None, settings: InferenceSettings
) -> InferencePipeline | None:
    """None for saved detections, which take less time to score than torch takes to import."""
    if detections:
        for name in ("model", "calibration", "scales", "flip", "gsd"):
            if getattr(settings, name):
                raise SettingsError(
                    f"--detections are finished results, so --{name} cannot apply; give only one of them."
                )
        return None
    from rsdet.detection.pipeline import InferencePipeline

    floor = parse_min_score(settings.min_score).get(OTHER_CLASSES, LOWEST_SCORE)
    layout = LAYOUTS[source.layout]
    protocol = replace(settings, score_floor=floor, fit_px=layout.fit_px, as_published=bool(layout.classes))
    return InferencePipeline(protocol)


def saved_predictions(source: Dataset, detections: PathLike, settings: InferenceSettings) -> Predictions:
    saved, aliases = read_saved(detections, source.skipped), ClassAliases(settings.aliases)
    results, provenance = align_results(saved, source.scenes, source.skipped), saved.provenance
    looked_for = provenance.classes if provenance else ()
    classes = ClassList(map(aliases, [*results.classes, *looked_for]))
    label = np.array([classes.find(aliases(name)) for name in results.classes], int)[results.label]
    results = _above_stated_scores(replace(results, classes=classes.names, label=label), settings)
    models = msgspec.to_builtins(provenance.models) if provenance else []
    known_classes = classes.names if looked_for else None
    recorded = dict(provenance.settings) if provenance else {}
    return Predictions(
        source.scenes, results, saved.source, known_classes, [], models, recorded, saved.source, saved.weights
    )


def model_predictions(source: Dataset, pipeline: InferencePipeline, *, run_all: bool, progress: bool) -> Predictions:
    """`run_all` runs the models on the ground that they were trained on too."""
    from rsdet.datasets.leakage import TrainingScenes
    from rsdet.evaluation.predictions import predict_scenes

    scenes, members = source.with_images(), pipeline.members
    published = [member.name for member in members if member.name in catalogue()]
    if published and source.layout.startswith("dota"):
        if not pipeline.settings.gsd:  # their papers' protocol takes DOTA's pixels as they are
            scenes = [replace(scene, gsd_m=None) for scene in scenes]
        for name in published if source.split in ("train", "val") else ():
            log.warning("If these are DOTA's own scenes, %s may have been trained on them, and scores too high.", name)
    training = TrainingScenes(record for member in members for record in member.info.training_scenes)
    unseen = training.unseen_parts(scenes, source.split)
    trained_on = {scene.name for scene, part in zip(scenes, unseen, strict=True) if part is not scene}
    if not run_all:
        if partly := [part.name for part in unseen if part and part.name in trained_on]:
            log.info("Only the ground that was not trained on counts in %s.", ", ".join(partly))
        trained_on -= set(partly)
        scenes = _without([part or scene for scene, part in zip(scenes, unseen, strict=True)], trained_on)
    results = _above_stated_scores(predict_scenes(scenes, pipeline, progress), pipeline.settings)
    return Predictions(
        scenes,
        results,
        str(pipeline),
        pipeline.classes.names,
        sorted(trained_on),
        pipeline.model_records,
        pipeline.settings_record,
        members[0].name,
        members[0].weights,
    )


def _above_stated_scores(results: Results, settings: InferenceSettings) -> Results:
    stated, aliases = parse_min_score(settings.min_score), ClassAliases(settings.aliases)
    thresholds = class_thresholds(stated, ClassList(results.classes), aliases, [-np.inf] * len(results.classes))
    return results.keep(results.score >= np.array(thresholds)[results.label])


def _without(scenes: list[LabelledScene], trained_on: set[str]) -> list[LabelledScene]:
    fresh = [scene for scene in scenes if scene.name not in trained_on]
    if not fresh:
        raise LabelError(
            f"The model, or one that it started from, was trained on all the scenes here, such as "
            f"{scenes[0].name}; score it on others, or add --include-trained."
        )
    return fresh


def _scored_classes(
    source: Dataset, scenes: list[LabelledScene], predictions: Predictions, wanted: Sequence[str] | None
) -> tuple[ClassList, dict[str, list[str]]]:
    """The classes to score, and the others by the reason that they are not."""
    counts_all = not LAYOUTS[source.layout].devkit_rules
    present = ClassList(name for scene in scenes for name in scene.classes[(scene.difficult == 0) | counts_all])
    everything = ClassList([*source.classes, *present.names, *predictions.found.classes])
    for name in wanted or ():
        if name not in everything:
            raise SettingsError(
                f"Neither labels nor detections have {name!r}; choose from {', '.join(everything.names)}."
            )
    complete, known = ClassList(source.classes), ClassList(predictions.known_classes or everything.names)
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
            f"{display_name(source.path)} has objects of {', '.join(present.names) or 'no class'}, and none can be "
            f"scored against {', '.join(wanted or known.names)}; check --classes, or match names with --alias OLD=NEW."
        )
    return scored, not_scored
