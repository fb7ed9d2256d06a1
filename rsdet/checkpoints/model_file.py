"""Opens and saves models. No file's code is ever run."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rsdet.checkpoints import published
from rsdet.checkpoints.info import FORMAT_VERSION, ModelInfo
from rsdet.checkpoints.pth import read_checkpoint
from rsdet.errors import ModelError, SettingsError
from rsdet.models.architectures import Network, build_detector
from rsdet.models.detector import Detector
from rsdet.support.files import staged
from rsdet.support.redaction import cause_of, display_name, is_remote

_VERSION_KEY, _INFO_KEY = "rsdet_format_version", "rsdet"
_NAMED_TENSORS = 5  # of each kind that does not fit


@dataclass(frozen=True)
class Model:
    name: str
    detector: Network
    info: ModelInfo


def open_model(path: Path) -> Model:
    """One of our files, or a detector in its authors' layout."""
    _, info, tensors = read_weights(path)
    if info is None:
        raise ModelError(
            f"{path} holds only a backbone, which finds nothing by itself; use a detector's file, "
            "or train one from it with `rsdet train --from`."
        )
    try:
        # Not on the meta device, whose initialisers take longer to import than these take to run.
        detector = build_detector(info.architecture, len(info.classes), len(info.mean))
    except SettingsError as error:
        raise ModelError(f"{path} is a {info.architecture} model, which this rsdet lacks; upgrade rsdet.") from error
    load_strict(detector, tensors, path)
    if info.taught_by_fit and isinstance(detector, Detector):
        detector.rpn.keep_to_peaks()
    elif info.rates_fit and isinstance(detector, Detector):
        detector.rpn.rates_fit = True
    return Model(str(path), detector.eval(), info)


def read_weights(path: Path) -> published.Weights:
    if is_remote(path):
        raise ModelError(f"{display_name(path)} is an address; download the model, and give the file.")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if not is_safetensors:
            return published.translate(*read_checkpoint(path), path)
        with safe_open(path, "pt") as content:
            metadata = content.metadata() or {}
            tensors = {name: content.get_tensor(name).clone() for name in content.keys()}  # noqa: SIM118
        if _VERSION_KEY not in metadata:
            return published.translate(tensors, {}, path)
        if int(metadata[_VERSION_KEY]) > FORMAT_VERSION:
            raise ModelError(f"{path} was written by a newer rsdet (format {metadata[_VERSION_KEY]}); upgrade rsdet.")
        info = ModelInfo.from_json(metadata[_INFO_KEY])
        return published.Weights(info.architecture, info, tensors)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist; check the path, or use a name from `rsdet models list`.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({cause_of(error)}); check the path and its permissions.") from error
    except (SafetensorError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise ModelError(
            f"{path} is damaged or not a model file ({cause_of(error)}); download or copy it again."
        ) from error


def load_strict(module: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    """Loads every tensor of a module, or names those that do not fit: no layer is ever left at random."""
    names_in_file = tensors.names_in_file if isinstance(tensors, published.RenamedTensors) else {}
    expected = module.state_dict()
    tensors = {name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")} | tensors
    misfits = defaultdict(list, {"lacks tensors": [name for name in expected if name not in tensors]})
    for name, tensor in tensors.items():
        label = names_in_file.get(name, name)
        if name not in expected:
            misfits["has unknown tensors"].append(f"{label} {list(tensor.shape)}")
        elif tensor.shape != expected[name].shape:
            shapes = f"{list(tensor.shape)} in place of {list(expected[name].shape)}"
            misfits["has wrongly shaped tensors"].append(f"{label} {shapes}")
        elif not tensor.float().sum().isfinite():
            misfits["has NaN or infinity in tensors"].append(label)
    if problems := [f"{problem} ({_first_few(labels)})" for problem, labels in misfits.items() if labels]:
        raise ModelError(f"{path} {' and '.join(problems)}; use a complete file of a supported model.")
    module.load_state_dict({name: tensors[name].to(expected[name].dtype) for name in expected}, assign=True)


def _first_few(labels: list[str]) -> str:
    rest = len(labels) - _NAMED_TENSORS
    return ", ".join(labels[:_NAMED_TENSORS]) + (f" and {rest} more" if rest > 0 else "")


def save_model(path: Path, detector: nn.Module, info: ModelInfo) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in detector.state_dict().items()}
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _INFO_KEY: info.concealed().to_json()}
    with staged(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, metadata))
