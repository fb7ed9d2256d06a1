"""`rsdet.train`: from DATA to a run's folder."""

import json
import logging
import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from rsdet.checkpoints.info import ModelInfo
from rsdet.classes import ROUND_CLASSES, ClassList
from rsdet.datasets import identity
from rsdet.datasets.labelled import Dataset
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError, SettingsError, TrainingError
from rsdet.files import PathLike, as_list, check_writable, staged
from rsdet.hardware import choose_device, reuse_freed_memory
from rsdet.training.crops import CropSampler, TrainingScene
from rsdet.training.loop import CHECKPOINT_FILE, MODEL_FILE, Trainer
from rsdet.training.scenes import SceneLibrary, near_its_labels
from rsdet.training.settings import TrainingSettings
from rsdet.training.start import SCRATCH, Start

log = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 1
SETTINGS_FILE = "settings.json"
_DEFAULT_EPOCHS, _FEWEST_DEFAULT_STEPS = 12, 600


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    model: str | None = None,
    start_from: PathLike | None = None,
    dataset: str | None = None,
    labels: PathLike | None = None,
    class_field: str | None = None,
    aoi: PathLike | None = None,
    classes: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    time: str | float | None = None,
    crop: int = TrainingSettings.crop,
    batch: int = TrainingSettings.batch,
    learning_rate: float = TrainingSettings.learning_rate,
    gsd_range: tuple[float, float] | None = None,
    terms: str | None = None,
    rotate_taps: bool = False,
    seed: int = 0,
    resume: bool = False,
    device: str = "auto",
    progress: bool = False,
) -> Path:
    """Trains a detector in the folder `out`, and returns the path of its model file.

    `model` names an architecture, and `start_from` a file; with neither, the bundled model is
    fine-tuned. The schedule lasts `epochs`, `steps` or `time` (seconds, or text such as "30m").
    `resume` goes on from the last checkpoint, with the settings that the run was started with.
    """
    run = Path(out)
    if sum(length is not None for length in (epochs, steps, time)) > 1:
        raise SettingsError("--epochs, --steps and --time each set the schedule's length; give only one.")
    if gsd_range and not (len(gsd_range) == 2 and 0 < gsd_range[0] <= gsd_range[1] < math.inf):
        raise SettingsError("--gsd-range needs the finest and the coarsest pixel size in metres, such as 0.2,0.5.")
    if epochs is not None and not 0 < epochs < math.inf:
        raise SettingsError(f"--epochs is {epochs}; give more than 0.")
    resuming = (run / CHECKPOINT_FILE).exists()
    if not resume and (resuming or (run / MODEL_FILE).exists()):
        raise TrainingError(f"{run} already holds a run; add --resume to go on with it, or choose another --out.")
    if resume and not resuming and not (run / SETTINGS_FILE).exists():
        raise TrainingError(f"{run} holds no run to resume; check the path, or leave --resume out.")
    if resuming:
        settings, info = _read_settings(run)
        start, classes, gsd_range = Start(settings.architecture, SCRATCH), info.classes, settings.gsd_range_m
    else:
        start = Start(model, start_from)
        settings = TrainingSettings(
            start.architecture,
            steps=steps,
            seconds=None if time is None else _seconds(time),
            crop=crop,
            batch=batch,
            learning_rate=learning_rate,
            bands=tuple(bands) if bands else start.info.band_numbers if start.info else None,
            gsd_range_m=gsd_range,
            rotate_taps=rotate_taps,
            seed=seed,
        )
    chosen_device = choose_device(device)
    datasets = LabelSource(dataset, labels, class_field, aoi).load(as_list(data), ("train", "trainval"))
    if labels and not aoi:
        datasets = [replace(source, scenes=[near_its_labels(scene) for scene in source.scenes]) for source in datasets]
    names = _classes(datasets, classes)
    torch.manual_seed(settings.seed)
    detector = start.build(names.names)
    check_writable(run / MODEL_FILE)

    library = SceneLibrary(settings.bands, gsd_range)
    labelled = [(scene, source) for source in datasets for scene in source.with_images()]
    scenes = [library.add(scene, source, names) for scene, source in labelled]
    _report(datasets, scenes, names, run)
    if resuming and not {scene.name for scene in scenes} <= {record.name for record in info.training_scenes}:
        raise TrainingError(f"{run} was started on other scenes; give the same data, or start a new run with --from.")
    asked = (_steps(epochs, scenes, settings) if epochs else steps, None if time is None else _seconds(time))
    if resuming and asked not in ((None, None), (settings.steps, settings.seconds)):
        raise SettingsError(f"{run} keeps the schedule that it began with; to train on, start a new run --from it.")
    if not resuming:
        if steps is None and time is None:
            settings = replace(settings, steps=_steps(epochs, scenes, settings))
        with ThreadPoolExecutor(torch.get_num_threads()) as readers:
            records = tuple(readers.map(lambda pair: identity.record(pair[0], pair[1].split), labelled))
        info = start.info or ModelInfo(start.architecture, tuple(names.names))
        info = replace(
            info,
            classes=tuple(names.names),
            calibration=None,
            band_numbers=settings.bands,
            terms="; ".join(filter(None, [terms, f"starting weights: {info.terms}" if start.info else None]))
            or info.terms,
            gsd_range_m=gsd_range or _gsd_range(library.gsds_m),
            training_scenes=tuple(dict.fromkeys(info.training_scenes + records)),
        )
        with staged(run / SETTINGS_FILE) as draft:
            saved = {
                "format_version": RUN_FORMAT_VERSION,
                "settings": asdict(settings),
                "model": json.loads(info.to_json()),
            }
            draft.write_text(json.dumps(saved, indent=1))

    reuse_freed_memory()
    trainer = Trainer(detector, info, settings, run, chosen_device)
    if resuming:
        trainer.restore()
        log.info(
            "Resuming at step %d, %.0f%% through, with the run's saved settings.", trainer.step, 100 * trainer.progress
        )
    is_round = torch.tensor([name in ClassList(ROUND_CLASSES) for name in names.names])
    trainer.fit(CropSampler(scenes, is_round, settings), progress)
    return run / MODEL_FILE


def _classes(datasets: Sequence[Dataset], wanted: Sequence[str] | None) -> ClassList:
    for dataset in datasets:
        if not dataset.has_labels:
            raise LabelError(f"{dataset.path} has images and no labels; add them, or give a layer with --labels.")
    present = ClassList(name for dataset in datasets for scene in dataset.scenes for name in scene.classes)
    for name in wanted or ():
        if name not in present:
            raise SettingsError(f"The labels have no {name!r}; their classes are {', '.join(present.names)}.")
    declared = [name for dataset in datasets for name in dataset.classes if name in present]
    return ClassList(wanted or [*declared, *present.names])


def _report(datasets: Sequence[Dataset], scenes: Sequence[TrainingScene], names: ClassList, run: Path) -> None:
    for dataset in datasets:
        others = [place for scene in dataset.scenes for place in scene.places[[n not in names for n in scene.classes]]]
        dataset.skipped.add("objects of classes that were not asked for", *others)
        dataset.skipped.report()
    with staged(run / "skipped.txt") as draft:
        draft.write_text("".join(dataset.skipped.as_text() for dataset in datasets), "utf-8")
    counts = torch.cat([scene.targets.labels for scene in scenes]).bincount(minlength=len(names.names)).tolist()
    if not sum(counts):
        raise LabelError(f"{datasets[0].path} has no usable object to learn from; label some, or widen --aoi.")
    objects = ", ".join(f"{name} {count:,}" for name, count in zip(names.names, counts, strict=True))
    log.info("Training on %s scenes with %s.", f"{len(scenes):,}", objects)


def _steps(epochs: float | None, scenes: Sequence[TrainingScene], settings: TrainingSettings) -> int:
    """An epoch draws as many pixels as the scenes have."""
    epoch = sum(scene.area for scene in scenes) / (settings.batch * settings.crop**2)
    return math.ceil(epochs * epoch if epochs else max(_DEFAULT_EPOCHS * epoch, _FEWEST_DEFAULT_STEPS))


def _seconds(time: str | float) -> float:
    if not isinstance(time, str):
        return time
    match = re.fullmatch(r"(?:(\d*\.?\d+)h)?(?:(\d*\.?\d+)m(?:in)?)?(?:(\d*\.?\d+)s)?", time.lower().replace(" ", ""))
    if not match:
        raise SettingsError(f"--time is {time!r}; give a length with its unit, such as 90s, 30m or 1h30m.")
    return sum(float(amount or 0) * unit for amount, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def _gsd_range(gsds_m: Sequence[float | None]) -> tuple[float, float] | None:
    """The middle of what the scenes state, unless most state nothing."""
    known = [gsd for gsd in gsds_m if gsd]
    if len(known) * 2 <= len(gsds_m):
        return None
    finest, coarsest = np.percentile(known, (10, 90))
    return float(f"{finest * 0.9:.3g}"), float(f"{coarsest * 1.1:.3g}")


def _read_settings(run: Path) -> tuple[TrainingSettings, ModelInfo]:
    path = run / SETTINGS_FILE
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > RUN_FORMAT_VERSION:
            raise TrainingError(f"{run} was written by a newer rsdet; upgrade rsdet.")
        return TrainingSettings(**saved["settings"]), ModelInfo.from_json(json.dumps(saved["model"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TrainingError(f"{path} is missing or damaged; start a new run with --from {run / MODEL_FILE}.") from error
