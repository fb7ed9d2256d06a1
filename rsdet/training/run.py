"""`rsdet.train`: from DATA to a run's folder."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from rsdet.checkpoints.info import ModelInfo
from rsdet.classes import Aliases
from rsdet.datasets import leakage
from rsdet.datasets.labelled import Dataset, LayerLike
from rsdet.datasets.loading import LabelSource
from rsdet.datasets.preview import write_label_preview
from rsdet.errors import LabelError, SettingsError, TrainingError
from rsdet.support.files import PathLike, as_list, check_outputs, staged
from rsdet.support.image_ops import channels_for
from rsdet.support.redaction import display_name
from rsdet.support.wording import counted
from rsdet.training import review
from rsdet.training.artifacts.areas import show_areas
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.config import overrides
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data import sizes
from rsdet.training.data.object_sampler import needs_reduction
from rsdet.training.data.pack import is_pack, open_pack, write_pack
from rsdet.training.data.rasters import RasterScenes
from rsdet.training.data.splits import TrainingData
from rsdet.training.distributed import init_distributed
from rsdet.training.fit import crop_sampler
from rsdet.training.init_weights import SCRATCH, InitialWeights
from rsdet.training.orientation.relabel import orient_labels
from rsdet.training.trainer import Trainer, assigner_for
from rsdet.training.validation import validate

log = logging.getLogger(__name__)

_DEFAULT_EPOCHS, _FEWEST_DEFAULT_STEPS = 12, 600
_DETECTING_COST = 0.5  # of training on as many pixels


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    model: str | None = None,
    start_from: PathLike | None = None,
    recipe: str | None = None,
    settings: PathLike | None = None,
    dataset: str | None = None,
    labels: LayerLike | None = None,
    class_field: str | None = None,
    aoi: LayerLike | None = None,
    classes: Sequence[str] | None = None,
    aliases: Aliases = None,
    time: str | float | None = None,
    terms: str | None = None,
    resume: bool = False,
    pack_only: bool = False,
    device: str = "auto",
    progress: bool = False,
    **flags: Any,
) -> Path:
    """Trains a detector in the folder `out`, validates and calibrates it, and returns the path of its model file.

    `model` names an architecture, and `start_from` a file; with neither, the bundled model is
    fine-tuned. `settings` is a TOML file, and `flags` are any of its settings, such as `epochs`,
    `steps`, `crop`, `batch`, `learning_rate`, `val`, `bands` and `gsd_range`. `time` is seconds, or
    text such as "30m". `resume` goes on from the last checkpoint, with the settings that the run began with.
    `pack_only` prepares the folder for `python -m rsdet.training.fit`, and does not train.
    """
    began, folder = monotonic(), RunFolder(Path(out))
    asked = overrides.gather(settings, {"model": model, "recipe": recipe, "time": time} | flags)
    source = LabelSource(dataset, labels, class_field, aoi, aliases)
    folder.check(resume)
    if resuming := folder.checkpoint.exists():
        resolved, info = folder.read_settings()
        start, classes = InitialWeights(resolved.architecture, SCRATCH), info.classes
        seen, known = info.training_scenes[: info.inherited_scenes], info.classes
    else:
        start = InitialWeights(asked.get("architecture"), start_from, as_published="recipe" in asked)
        inherited = {"bands": start.info.band_numbers, "radar": start.info.radar} if start.info else {}
        seen, known = (start.info.training_scenes, start.info.classes) if start.info else ((), ())
        resolved = overrides.resolve(inherited | asked, start.architecture)

    with init_distributed(device) as world, folder.locked(world.is_main):
        world.from_main(lambda: folder.check(resume))  # another run may have ended here meanwhile
        parts = TrainingData.load(as_list(data), source, classes, resolved, seen, known)
        if parts.refines and start.info:
            log.info("The labels are reviewed boxes, so the model is refined gently, and keeps its classes.")
            resolved = review.refining_settings(resolved, start.info, asked)
        files = [file for part in (*parts.training, *parts.validation) for file in part.files]
        check_outputs([folder.model, folder.checkpoint, *folder.reports], [*files, labels, aoi, settings, start.path])
        rasters, coarsest_m = (
            RasterScenes(parts.training, parts.classes, resolved),
            sizes.coarsest_gsd(parts.validation),
        )
        is_free = not (resuming or resolved.gsd_range_m or resolved.recipe)
        if is_free and (better := sizes.better_gsd_range(rasters.scenes, coarsest_m)):
            log.info("To suit the objects' size, the model is made for pixels of %g to %g m.", *better)
            resolved = replace(resolved, gsd_range_m=better)
            rasters = RasterScenes(parts.training, parts.classes, resolved)
        if not sum(len(scene.targets.labels) for scene in rasters.scenes):
            raise LabelError(
                f"{display_name(parts.training[0].path)} has no usable object to learn from; label some that are "
                "not marked difficult, or widen --aoi."
            )
        epoch_steps = crop_sampler(rasters.scenes, resolved).epoch_steps
        torch.manual_seed(resolved.seed)
        detector = start.build(parts.classes.names, resolved)
        if resuming:
            _check_same_run(folder, resolved, info, asked, parts, epoch_steps)
        else:
            if not (resolved.steps or resolved.seconds):
                resolved = replace(resolved, steps=_steps(epoch_steps, resolved.epochs))
            info = replace(
                _describe(start, parts, rasters, resolved, terms),
                gsd_range_m=resolved.gsd_range_m or sizes.native_gsd_range(rasters.scenes, coarsest_m),
                taught_by_fit=assigner_for(detector, resolved).task_aligned,
            )
            if parts.refines and start.info:
                info = review.refining_info(info, start.info)
            if resume and folder.read_settings() != (resolved, info):
                raise TrainingError(
                    f"{folder.path} has no checkpoint, and these settings differ from the saved ones; repeat the "
                    "original command."
                )
        validation = parts.unseen_by(info.training_scenes)
        trainer = Trainer(detector, info, resolved, folder, world)
        if resuming:
            trainer.restore()
            log.info(
                "Resuming at step %d, %.0f%% through, with the saved settings.", trainer.step, 100 * trainer.progress
            )
        if world.is_main:
            folder.write_settings(resolved, info)
            _report(parts, rasters, validation, folder)
            if not resuming:
                show_areas(parts, folder.areas)
                write_label_preview(parts.training, folder.labels, resolved.bands)
        if trainer.progress < 1:
            if not world.from_main(lambda: resuming and is_pack(folder.pack)):
                doubter = (start.path or folder.model) if parts.refines and aoi is None else None
                world.from_main(lambda: _pack(rasters, parts, doubter, folder, str(world.device), progress))
            if pack_only:
                trainer.save()
                return folder.model
            pixels = sum(sizes.labelled_pixels(scene, info.gsd_range_m) for part in validation for scene in part.scenes)
            validation_steps = _DETECTING_COST * pixels * world.size / (resolved.batch * resolved.crop**2)
            trainer.leave_time_for(monotonic() - began, validation_steps)
            trainer.fit(crop_sampler(open_pack(folder.pack), resolved), progress and world.is_main)
        if world.is_main:
            shutil.rmtree(folder.pack, ignore_errors=True)
            whole_scenes = labels is None or aoi is not None or parts.training[0].reviewed
            fit_px = resolved.crop if resolved.fit else None
            validate(folder, validation, whole_scenes, fit_px, str(world.device), progress)
    return folder.model


def _pack(
    rasters: RasterScenes, parts: TrainingData, doubter: Path | None, folder: RunFolder, device: str, progress: bool
) -> None:
    """`doubter` is the model whose boxes were reviewed, if the objects that it missed may be unlabelled."""
    scenes, settings = rasters.scenes, rasters.settings
    if doubter:
        datasets = [review.with_doubtful_boxes(dataset, doubter, device, progress) for dataset in parts.training]
        scenes = RasterScenes(datasets, parts.classes, settings).scenes
    if settings.learn_angles:
        # A short run gets a short lesson: a tenth of its time, or a tenth of a second for each of its steps.
        scenes = orient_labels(scenes, settings.seed, (settings.seconds or settings.steps or 0) / 10)
    write_pack(scenes, channels_for(settings.bands), folder.pack, progress)


def _steps(epoch_steps: float, epochs: float | None) -> int:
    return math.ceil(epochs * epoch_steps if epochs else max(_DEFAULT_EPOCHS * epoch_steps, _FEWEST_DEFAULT_STEPS))


def _describe(
    start: InitialWeights, parts: TrainingData, rasters: RasterScenes, settings: TrainingSettings, terms: str | None
) -> ModelInfo:
    labelled = [(scene, dataset.split) for dataset in parts.training for scene in dataset.scenes]
    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        records = tuple(readers.map(lambda pair: leakage.record(pair[0], pair[1], among=len(labelled)), labelled))
    info = start.info or ModelInfo(start.architecture, tuple(parts.classes.names))
    inherited = f"starting weights: {info.terms.removeprefix('starting weights: ')}" if start.info else None
    return replace(
        info.with_bands(settings.bands),
        architecture=start.architecture,
        classes=tuple(parts.classes.names),
        calibration=None,
        min_score=None,
        class_min_scores={},
        class_lengths_m=_class_lengths(start, rasters),
        rates_fit=False,
        radar=settings.radar,
        crop_px=settings.crop if needs_reduction(rasters.scenes, settings) else None,
        terms="; ".join(filter(None, [terms, None if terms == info.terms else inherited])) or info.terms,
        training_scenes=tuple(dict.fromkeys(info.training_scenes + records)),
        inherited_scenes=len(set(info.training_scenes)),
    )


def _class_lengths(start: InitialWeights, rasters: RasterScenes) -> dict[str, tuple[float, float]]:
    """A class that the starting model knows keeps the sizes that it learnt there too."""
    names, ranges = rasters.classes.names, sizes.class_lengths(rasters.scenes, rasters.classes.names)
    for name, (shortest, longest) in start.info.class_lengths_m.items() if start.info else ():
        if name in rasters.classes and (ours := names[rasters.classes.find(name)]) in ranges:
            ranges[ours] = min(shortest, ranges[ours][0]), max(longest, ranges[ours][1])
    return ranges


def _check_same_run(
    folder: RunFolder,
    settings: TrainingSettings,
    info: ModelInfo,
    asked: Mapping[str, Any],
    parts: TrainingData,
    epoch_steps: float,
) -> None:
    known = {(record.name, record.area) for record in info.training_scenes}
    scenes = [scene for dataset in parts.training for scene in dataset.scenes]
    if not all({(scene.name, None), (scene.name, leakage.recorded_area(scene))} & known for scene in scenes):
        raise TrainingError(
            f"{folder.path} was started on other scenes or areas; give the same, or start a new run with --from."
        )
    wanted = overrides.resolve(asked, settings.architecture)
    length = (_steps(epoch_steps, wanted.epochs) if wanted.epochs else wanted.steps, wanted.seconds)
    if any(name in asked for name in overrides.LENGTHS) and length != (settings.steps, settings.seconds):
        raise SettingsError(
            f"{folder.path} keeps the schedule that it began with; to train on, start a new run --from it."
        )


def _report(parts: TrainingData, rasters: RasterScenes, validation: Sequence[Dataset], folder: RunFolder) -> None:
    names = parts.classes
    for dataset in parts.training:
        others = [place for scene in dataset.scenes for place in scene.places[[n not in names for n in scene.classes]]]
        dataset.skipped.add("objects of classes that were not asked for", *others)
        dataset.skipped.report()
    with staged(folder.skipped) as draft:
        draft.write_text("".join(dataset.skipped.as_text() for dataset in parts.training), "utf-8")
    log.info("%s", rasters)
    held_out = sum(len(dataset.scenes) for dataset in validation)
    objects = sum(len(scene.targets.labels) for scene in rasters.scenes)
    counts = counted(len(rasters.scenes), "scene"), counted(objects, "object"), f"{held_out:,}" if held_out else "none"
    log.info("Training on %s with %s; validating on %s.", *counts)
