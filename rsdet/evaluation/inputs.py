"""What is being judged, from a model or from saved results, set against the labels that count."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import shapely

from rsdet.checkpoints.catalogue import catalogue
from rsdet.classes import ClassList
from rsdet.datasets.labelled import Dataset, LabelledScene
from rsdet.datasets.layouts import LAYOUTS
from rsdet.datasets.loading import LABELLED_THROUGHOUT, LabelSource, default_location
from rsdet.detection.settings import InferenceSettings
from rsdet.errors import LabelError, SettingsError
from rsdet.evaluation.align import read_results
from rsdet.evaluation.matching import GroundTruth
from rsdet.evaluation.results import Results
from rsdet.support.files import PathLike, as_list

log = logging.getLogger(__name__)

LOWEST_SCORE = 0.05  # the papers'


class EvalInputs(NamedTuple):
    """Detections and objects with the same scene and class numbers."""

    scenes: list[LabelledScene]
    found: Results
    truth: GroundTruth
    not_scored: dict[str, list[str]]  # classes, by reason


@dataclass(frozen=True)
class Predictions:
    scenes: list[LabelledScene]
    found: Results
    description: str
    known_classes: Sequence[str] | None = None  # saved results do not say
    trained_on: list[str] = field(default_factory=list)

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
        for number, scene in enumerate(scenes):
            if scene.area is not None:
                own = np.flatnonzero(index == number)
                index[own[~shapely.intersects_xy(scene.area, *self.found.quads[own].mean(1).T)]] = -1
        scored, not_scored = _scored_classes(source, scenes, self, classes)
        label = np.array([scored.find(name) for name in self.found.classes], int)[self.found.label]
        found = replace(self.found, classes=scored.names, scene=index, label=label).keep((index >= 0) & (label >= 0))
        return EvalInputs(scenes, found, GroundTruth.of(scenes, scored, LAYOUTS[source.layout]), not_scored)


def load_labels(
    data: PathLike | Sequence[PathLike] | None, source: LabelSource, split: str | None, prefer_test: bool = False
) -> Dataset:
    paths = as_list(data) if data else [default_location(source.dataset)]
    if len(paths) > 1 and not source.labels:
        raise SettingsError("Scoring follows one protocol; give one dataset at a time.")
    return source.load(
        paths, [split] if split else ["test", "val"] if prefer_test else ["val", "test"], exact=bool(split)
    )[0]


def obtain_results(
    source: Dataset,
    detections: PathLike | None,
    settings: InferenceSettings,
    *,
    run_all: bool,
    progress: bool,
) -> Predictions:
    """`run_all` runs a model on the scenes that it was trained on too."""
    min_score = settings.min_score
    if detections:
        if given := [name for name in ("model", "calibration", "scales", "flip", "gsd") if getattr(settings, name)]:
            raise SettingsError(
                f"--detections are finished results, so --{given[0]} cannot apply; give only one of them."
            )
        found = read_results(detections, source.scenes, source.skipped)
        predictions = Predictions(
            source.scenes, found if min_score is None else found.keep(found.score >= min_score), str(detections)
        )
    else:
        # Here and not above, because scoring saved results takes less time than importing torch.
        from rsdet.datasets.holdout import near_its_labels
        from rsdet.datasets.leakage import TrainingScenes
        from rsdet.detection.pipeline import InferencePipeline
        from rsdet.evaluation.predictions import predict_scenes

        min_score, fit_px = LOWEST_SCORE if min_score is None else min_score, LAYOUTS[source.layout].fit_px
        pipeline, scenes = (
            InferencePipeline(replace(settings, min_score=min_score, fit_px=fit_px)),
            source.with_images(),
        )
        for name in (member.name for member in pipeline.members):
            if name in catalogue() and source.layout.startswith("dota") and source.split in ("train", "val"):
                log.warning(
                    "If these are DOTA's own scenes, %s may have been trained on them, and scores too high.", name
                )
        training = TrainingScenes(record for member in pipeline.members for record in member.info.training_scenes)
        unseen = {scene.name: training.unseen_part(scene, source.split) for scene in scenes}
        trained_on = {scene.name for scene in scenes if unseen[scene.name] is not scene}
        if not run_all:
            for scene in scenes:
                if _lacks_aoi(source, scene) and scene.name in trained_on:  # scored as its training validated it
                    unseen[scene.name] = training.unseen_part(near_its_labels(scene), source.split)
                    log.info("Without --aoi, only the ground near the labels counts in %s.", scene.name)
            parts = [part for scene in scenes if (part := unseen[scene.name]) and scene.name in trained_on]
            if parts:
                log.info("Only the ground that was not trained on counts in %s.", ", ".join(p.name for p in parts))
            trained_on -= {part.name for part in parts}
            scenes = _without([unseen[scene.name] or scene for scene in scenes], trained_on)
        found = predict_scenes(scenes, pipeline, progress)
        found = found.keep(found.score >= (settings.min_score or 0))
        predictions = Predictions(scenes, found, str(pipeline), pipeline.classes.names, sorted(trained_on))
    if any(_lacks_aoi(source, scene) for scene in predictions.scenes):
        log.info(LABELLED_THROUGHOUT)
    source.skipped.report()
    return predictions


def _lacks_aoi(source: Dataset, scene: LabelledScene) -> bool:
    return source.layout == "layer" and scene.area is None


def _without(scenes: list[LabelledScene], trained_on: set[str]) -> list[LabelledScene]:
    fresh = [scene for scene in scenes if scene.name not in trained_on]
    if not fresh:
        raise LabelError(
            f"The model, or one that it started from, was trained on all {len(scenes):,} scenes here, such as "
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
            f"{source.path} has objects of {', '.join(present.names) or 'no class'}, and none can be scored against "
            f"{', '.join(wanted or known.names)}; check --classes, and that the names match."
        )
    return scored, not_scored
