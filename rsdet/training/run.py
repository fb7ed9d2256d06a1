"""`rsdet.train`: from DATA to a run's folder."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from rsdet.checkpoints.info import ModelInfo
from rsdet.datasets import leakage
from rsdet.datasets.labelled import Dataset
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError, SettingsError, TrainingError
from rsdet.support.files import PathLike, as_list, check_writable, staged
from rsdet.support.hardware import prepare_cpu
from rsdet.training.artifacts.areas import show_areas
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.config import overrides
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.batches import CropSampler
from rsdet.training.data.object_sampler import ObjectSampler, needs_reduction
from rsdet.training.data.scenes import SceneCache, coarsest_gsd, labelled_pixels
from rsdet.training.data.splits import TrainingData
from rsdet.training.data.tile_sampler import TileSampler
from rsdet.training.distributed import joined
from rsdet.training.init_weights import SCRATCH, Start
from rsdet.training.trainer import Trainer, assigner_for
from rsdet.training.validation import validate

log = logging.getLogger(__name__)

_DEFAULT_EPOCHS, _FEWEST_DEFAULT_STEPS = 12, 600
_DETECTING_COST = 0.7  # of training on as many pixels


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    model: str | None = None,
    start_from: PathLike | None = None,
    recipe: str | None = None,
    settings: PathLike | None = None,
    dataset: str | None = None,
    labels: PathLike | None = None,
    class_field: str | None = None,
    aoi: PathLike | None = None,
    classes: Sequence[str] | None = None,
    time: str | float | None = None,
    terms: str | None = None,
    resume: bool = False,
    device: str = "auto",
    progress: bool = False,
    **flags: Any,
) -> Path:
    """Trains a detector in the folder `out`, validates and calibrates it, and returns the path of its model file.

    `model` names an architecture, and `start_from` a file; with neither, the bundled model is
    fine-tuned. `settings` is a TOML file, and `flags` are any of its settings, such as `epochs`,
    `steps`, `crop`, `batch`, `learning_rate`, `val`, `bands` and `gsd_range`. `time` is seconds, or
    text such as "30m". `resume` goes on from the last checkpoint, with the settings that the run began with.
    """
    began, folder = monotonic(), RunFolder(Path(out))
    asked = overrides.gather(settings, {"model": model, "recipe": recipe, "time": time} | flags)
    folder.check(resume)
    if resuming := folder.checkpoint.exists():
        resolved, info = folder.read_settings()
        start, classes = Start(resolved.architecture, SCRATCH), info.classes
    else:
        start = Start(asked.get("architecture"), start_from, as_published="recipe" in asked)
        inherited = {"bands": start.info.band_numbers} if start.info else {}
        resolved = overrides.resolve(inherited | asked, start.architecture)

    with joined(device) as team:
        check_writable(folder.model)
        parts = TrainingData.load(as_list(data), LabelSource(dataset, labels, class_field, aoi), classes, resolved)
        library = SceneCache(parts.training, parts.classes, resolved.bands, resolved.gsd_range_m)
        coarsest_m = coarsest_gsd(parts.validation)
        if not (resuming or resolved.gsd_range_m or resolved.recipe) and (
            better := library.better_gsd_range(coarsest_m)
        ):
            log.info("To suit the objects' size, the model is made for pixels of %g to %g m.", *better)
            resolved = replace(resolved, gsd_range_m=better)
            library = SceneCache(parts.training, parts.classes, resolved.bands, better)
        if not sum(len(scene.targets.labels) for scene in library.scenes):
            raise LabelError(
                f"{parts.training[0].path} has no usable object to learn from; label some, or widen --aoi."
            )
        crops = (TileSampler if resolved.sampling == "tiles" else ObjectSampler)(library.scenes, resolved)
        torch.manual_seed(resolved.seed)
        detector = start.build(parts.classes.names, resolved)
        if resuming:
            _check_same_run(folder, resolved, info, asked, parts, crops)
        else:
            resolved = (
                resolved
                if resolved.steps or resolved.seconds
                else replace(resolved, steps=_steps(crops, resolved.epochs))
            )
            info = _describe(start, parts, library, resolved, terms)
            gsd_range_m = resolved.gsd_range_m or library.gsd_range(coarsest_m)
            info = replace(info, gsd_range_m=gsd_range_m, taught_by_fit=assigner_for(detector, resolved).by_fit)
            if resume and folder.read_settings() != (resolved, info):
                raise TrainingError(f"{folder.path} stopped before its first checkpoint; give its first command again.")
        validation = parts.unseen_by(info.training_scenes)
        prepare_cpu()
        trainer = Trainer(detector, info, resolved, folder, team)
        if resuming:
            trainer.restore()
        if team.leads:
            folder.write_settings(resolved, info)
            _report(parts, library, validation, folder)
            if not resuming:
                show_areas(parts, folder.areas)
        if resuming:
            log.info(
                "Resuming at step %d, %.0f%% through, with the run's saved settings.",
                trainer.step,
                100 * trainer.progress,
            )
        pixels = sum(labelled_pixels(scene, info.gsd_range_m) for own in validation for scene in own.scenes)
        trainer.leave_time_for(
            monotonic() - began, _DETECTING_COST * pixels * team.size / (resolved.batch * resolved.crop**2)
        )
        trainer.fit(crops, progress and team.leads)
    if team.leads and validation:
        validate(folder, validation, resolved.crop if resolved.fit else None, str(team.device), progress)
    elif team.leads:
        log.info("With nothing to validate on, the model is not calibrated; `rsdet calibrate` does that on other data.")
    return folder.model


def _steps(crops: CropSampler, epochs: float | None) -> int:
    default = max(_DEFAULT_EPOCHS * crops.epoch_steps, _FEWEST_DEFAULT_STEPS)
    return math.ceil(epochs * crops.epoch_steps if epochs else default)


def _describe(
    start: Start, parts: TrainingData, library: SceneCache, settings: TrainingSettings, terms: str | None
) -> ModelInfo:
    labelled = [(scene, dataset.split) for dataset in parts.training for scene in dataset.scenes]
    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        records = tuple(readers.map(lambda pair: leakage.record(*pair), labelled))
    info = start.info or ModelInfo(start.architecture, tuple(parts.classes.names))
    inherited = f"starting weights: {info.terms.removeprefix('starting weights: ')}" if start.info else None
    return replace(
        info.with_bands(settings.bands),
        architecture=start.architecture,
        classes=tuple(parts.classes.names),
        calibration=None,
        min_score=None,
        crop_px=settings.crop if needs_reduction(library.scenes, settings) else None,
        terms="; ".join(filter(None, [terms, None if terms == info.terms else inherited])) or info.terms,
        training_scenes=tuple(dict.fromkeys(info.training_scenes + records)),
    )


def _check_same_run(
    folder: RunFolder,
    settings: TrainingSettings,
    info: ModelInfo,
    asked: Mapping[str, Any],
    parts: TrainingData,
    crops: CropSampler,
) -> None:
    known = {(record.name, record.area) for record in info.training_scenes}
    scenes = [scene for dataset in parts.training for scene in dataset.scenes]
    if not all({(scene.name, None), (scene.name, leakage.recorded_area(scene))} & known for scene in scenes):
        raise TrainingError(
            f"{folder.path} was started on other scenes or areas; give the same, or start a new run with --from."
        )
    wanted = overrides.resolve(asked, settings.architecture)
    length = (_steps(crops, wanted.epochs) if wanted.epochs else wanted.steps, wanted.seconds)
    if any(name in asked for name in overrides.LENGTHS) and length != (settings.steps, settings.seconds):
        raise SettingsError(
            f"{folder.path} keeps the schedule that it began with; to train on, start a new run --from it."
        )


def _report(parts: TrainingData, library: SceneCache, validation: Sequence[Dataset], folder: RunFolder) -> None:
    names = parts.classes
    for dataset in parts.training:
        others = [place for scene in dataset.scenes for place in scene.places[[n not in names for n in scene.classes]]]
        dataset.skipped.add("objects of classes that were not asked for", *others)
        dataset.skipped.report()
    with staged(folder.skipped) as draft:
        draft.write_text("".join(dataset.skipped.as_text() for dataset in parts.training), "utf-8")
    log.info("%s", library)
    counts = torch.cat([scene.targets.labels for scene in library.scenes]).bincount(minlength=len(names.names))
    objects = ", ".join(f"{name} {count:,}" for name, count in zip(names.names, counts.tolist(), strict=True))
    held_out = sum(len(dataset.scenes) for dataset in validation)
    log.info(
        "Training on %s scenes with %s; validating on %s.",
        f"{len(library.scenes):,}",
        objects,
        f"{held_out:,}" if held_out else "none",
    )
