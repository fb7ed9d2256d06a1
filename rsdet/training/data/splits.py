"""From DATA to the part that is trained on and the part that is validated on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Self

from rsdet.checkpoints.scene_record import SceneRecord
from rsdet.classes import ClassList
from rsdet.datasets.holdout import hold_out, near_its_labels
from rsdet.datasets.labelled import Dataset
from rsdet.datasets.leakage import TrainingScenes
from rsdet.datasets.loading import LabelSource
from rsdet.errors import LabelError, SettingsError
from rsdet.support.files import PathLike
from rsdet.support.redaction import display_name
from rsdet.support.wording import counted
from rsdet.training.config.settings import TrainingSettings

log = logging.getLogger(__name__)

_REVIEWED_MARGIN_PX = 256  # a model has searched the ground around its boxes


@dataclass(frozen=True)
class TrainingData:
    training: list[Dataset]
    validation: list[Dataset]
    classes: ClassList
    refines: bool  # the labels are reviewed boxes, all of classes that the starting model knows

    @classmethod
    def load(
        cls,
        data: Sequence[PathLike],
        source: LabelSource,
        wanted: Sequence[str] | None,
        settings: TrainingSettings,
        seen: Sequence[SceneRecord],
        known: Sequence[str],
    ) -> Self:
        """`seen` is what the starting model was trained on, and `known` are its classes."""
        datasets = source.load(data, ("train", "trainval"))
        if refines := all(one.reviewed and all(name in ClassList(known) for name in one.classes) for one in datasets):
            datasets = [replace(dataset, classes=list(known)) for dataset in datasets]
        classes = _classes(datasets, wanted)
        if source.is_layer and source.aoi is None:
            log.info("Without --aoi, only the ground near the labels is used.")
            near = partial(near_its_labels, margin_px=_REVIEWED_MARGIN_PX) if datasets[0].reviewed else near_its_labels
            datasets = [replace(dataset, scenes=[*map(near, dataset.scenes)]) for dataset in datasets]
        training, validation = [], list[Dataset]()
        for path, dataset in zip(data, datasets, strict=False):
            # A test split is never used, nor a val split that is part of a benchmark's trainval.
            has_val = dataset.split == "train" and "val" in source.splits(path)
            stated = source.load([path], ("val",))[0] if has_val else None
            stated = replace(stated, scenes=stated.with_images()) if stated and stated.has_labels else None
            kept, held_out = _hold_out_unseen(dataset, 0 if stated else settings.val, settings.seed, seen)
            training.append(kept)
            validation += filter(None, [stated or held_out])
        return cls(training, validation, classes, refines)

    def unseen_by(self, records: Sequence[SceneRecord]) -> list[Dataset]:
        """The validation data, less what a model or its start was trained on."""
        known, unseen = TrainingScenes(records), []
        for dataset in self.validation:
            scenes = [part for part in known.unseen_parts(dataset.scenes, dataset.split) if part]
            if len(scenes) < len(dataset.scenes):
                log.warning(
                    "Not validated on, as this run or its starting model is trained on the same ground: %s of %s.",
                    counted(len(dataset.scenes) - len(scenes), "scene"),
                    display_name(dataset.path),
                )
            unseen += [replace(dataset, scenes=scenes)] if scenes else []
        return unseen


def _hold_out_unseen(
    dataset: Dataset, share: float, seed: int, seen: Sequence[SceneRecord]
) -> tuple[Dataset, Dataset | None]:
    """A scene that the starting model has seen cannot be scored, so holding it out would only waste it."""
    if not (share and seen):
        return hold_out(dataset, share, seed)
    known, scenes = TrainingScenes(seen), dataset.with_images()
    is_new = [part is not None for part in known.unseen_parts(scenes, dataset.split)]
    if not all(is_new):
        log.warning("Not held out, as the starting model has seen them: %s.", counted(is_new.count(False), "scene"))
    if not any(is_new):
        return replace(dataset, scenes=scenes), None
    kept, held_out = hold_out(replace(dataset, scenes=list(compress(scenes, is_new))), share, seed)
    return replace(kept, scenes=[*kept.scenes, *compress(scenes, (not new for new in is_new))]), held_out


def _classes(datasets: Sequence[Dataset], wanted: Sequence[str] | None) -> ClassList:
    for dataset in datasets:
        if not dataset.has_labels:
            raise LabelError(
                f"{display_name(dataset.path)} has images and no labels; add them, or give a layer with --labels."
            )
    present = ClassList(name for dataset in datasets for scene in dataset.scenes for name in scene.classes)
    for dataset in datasets:  # a class whose boxes were all rejected must stay, so that they can be unlearnt
        for name in dataset.classes if dataset.reviewed or any(len(one.negatives) for one in dataset.scenes) else ():
            present.add(name)
    for name in wanted or ():
        if name not in present:
            raise SettingsError(f"The labels have no {name!r}; their classes are {', '.join(present.names)}.")
    declared = [name for dataset in datasets for name in dataset.classes if name in present]
    return ClassList(wanted or [*declared, *present.names])
