"""The weights that a run starts from."""

import logging
from pathlib import Path

import torch

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import load_strict, read_weights
from rsdet.checkpoints.store import model_path
from rsdet.classes import ClassList
from rsdet.errors import SettingsError, TrainingError
from rsdet.models.architectures import ARCHITECTURES, FIRST_VERSION, SMALL, UNSHARED, build_detector
from rsdet.models.detector import Detector
from rsdet.models.preprocess import set_channels
from rsdet.models.stripnet import StripNet
from rsdet.support.files import PathLike
from rsdet.support.image_ops import channels_for
from rsdet.training.config.recipes import DEFAULT_ARCHITECTURE
from rsdet.training.config.settings import TrainingSettings

log = logging.getLogger(__name__)

SCRATCH = "scratch"


class InitialWeights:
    """A detector's file, a backbone's, ImageNet (an architecture alone), or `scratch`."""

    def __init__(self, architecture: str | None, source: PathLike | None, *, as_published: bool = False) -> None:
        """`as_published` starts from the papers' ImageNet weights, and not from the bundled model."""
        if architecture and architecture not in ARCHITECTURES:
            raise SettingsError(
                f"--model cannot be {architecture!r}; choose from {', '.join(ARCHITECTURES)}, or give a model that "
                "is trained already as --from."
            )
        if as_published and source is None:
            architecture = architecture or DEFAULT_ARCHITECTURE
            source = ARCHITECTURES[architecture].authors_backbone
        self.info: ModelInfo | None = None
        self.path: Path | None = None
        self._imagenet = source is None
        self.architecture = architecture or (DEFAULT_ARCHITECTURE if as_published else SMALL)
        if source == SCRATCH or (architecture and source is None):
            return
        self.path = model_path(source)
        stored, self.info, self._tensors = read_weights(self.path)
        self.architecture = stored if architecture in (None, stored.removesuffix(FIRST_VERSION)) else str(architecture)
        if self.architecture != stored and (self.info or self.architecture != stored + UNSHARED):
            raise SettingsError(f"{self.path} is for {stored}, not {architecture}; leave --model out.")

    def build(self, classes: list[str], settings: TrainingSettings) -> Detector:
        detector = self._loaded(classes)
        set_channels(detector, channels_for(settings.bands))
        if settings.drop_path is not None and isinstance(detector.backbone, StripNet):
            detector.backbone.set_drop_path(settings.drop_path)
        return detector

    def _loaded(self, classes: list[str]) -> Detector:
        detector = build_detector(self.architecture, len(classes), len(self.info.mean) if self.info else 3)
        if not isinstance(detector, Detector):
            raise SettingsError(f"{self.architecture} is for inference only; train a Strip R-CNN or an HA-RDet.")
        if self.path is None:
            if self._imagenet:
                _load_imagenet(detector)
            return detector
        if self.info is None:
            load_strict(
                detector.backbone, {name.removeprefix("backbone."): t for name, t in self._tensors.items()}, self.path
            )
            return detector
        # Classes that the model already knows keep what it learnt, and so does the background.
        known = ClassList(self.info.classes)
        rows = torch.tensor([*map(known.find, classes), len(self.info.classes)])
        tensors = dict(self._tensors)
        for name, tensor in tensors.items():
            if ".class_logits." in name and len(tensor) == len(self.info.classes) + 1:
                tensors[name] = _take(tensor, rows)
            elif name.startswith("head.oriented.deltas.") and len(tensor) == 5 * len(self.info.classes):
                tensors[name] = _take(tensor.unflatten(0, (-1, 5)), rows[:-1]).flatten(0, 1)
        load_strict(detector, tensors, self.path)
        return detector


def _take(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Zeros for the row -1."""
    return torch.cat([tensor, torch.zeros_like(tensor[:1])])[rows]


def _load_imagenet(detector: Detector) -> None:
    if not callable(load := getattr(detector.backbone, "load_imagenet", None)):
        log.warning(
            "The backbone starts at random; --from with its ImageNet file in `rsdet models list` learns much faster."
        )
        return
    try:
        load()
    except Exception as error:  # the hub passes on its HTTP library's errors, which have no base that lasts
        raise TrainingError(
            "The ImageNet weights could not be downloaded from huggingface.co; check the connection, "
            "or leave --model out to start from the bundled model."
        ) from error
