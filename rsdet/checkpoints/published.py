"""Files in the layouts of the papers' authors and of OpenMMLab, recognised by their tensors."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.key_names import our_name
from rsdet.checkpoints.mm_config import stated_normalisation
from rsdet.classes import DIOR_CLASSES, DOTA_15_CLASSES, DOTA_20_CLASSES, DOTA_CLASSES, FAIR1M_CLASSES
from rsdet.errors import ModelError
from rsdet.models.architectures import ARCHITECTURES, STRIPNET_SHAPES, UNSHARED
from rsdet.models.ops.roi_align import BINS

log = logging.getLogger(__name__)

_TERMS = "none stated; published weights come from academic-use data, and some from CC BY-NC 4.0 repositories"
# An ImageNet classifier, a second copy of the weights, and constants of the input pipeline.
_UNUSED = r"backbone\.head\.(weight|bias)|ema_.*|data_preprocessor\..*"
_UNUSED_BY_STRIP_HEAD = r"|roi_head\.bbox_head\.fc_reg\.(weight|bias)"
_READS_FLAT_ROI = re.compile(r"head\..*(_layers\.0|box_deltas)\.weight")
_POINTWISE = re.compile(r"rpn\.(objectness|deltas|free_deltas)\.weight")
_CLASS_LAYERS = {"head.class_logits.weight": 1, "head.oriented.class_logits.weight": 1, "levels.0.logits.weight": 0}


class RenamedTensors(dict[str, Tensor]):
    """Tensors under our names. `names_in_file` lets an error name them as their file does."""

    def __init__(self, state: dict[str, Tensor], architecture: str) -> None:
        self.names_in_file = {our_name(key, architecture): key for key in state}
        super().__init__({name: state[key] for name, key in self.names_in_file.items()})


class Weights(NamedTuple):
    architecture: str
    info: ModelInfo | None  # a file with only a backbone has none
    tensors: dict[str, Tensor]  # under our names


def translate(state: dict[str, Tensor], meta: dict[str, Any], path: Path) -> Weights:
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    if "patch_embed1.proj.weight" in state:
        state = {f"backbone.{key}": tensor for key, tensor in state.items()}
    architecture = _recognise(state, path)
    unused = re.compile(_UNUSED + _UNUSED_BY_STRIP_HEAD * architecture.startswith("strip"))
    ignored = [key for key in state if unused.fullmatch(key)]
    tensors = RenamedTensors({key: tensor for key, tensor in state.items() if key not in ignored}, architecture)
    if ignored:
        log.info("%s: ignoring the tensors that no detector needs (%d), such as %s.", path, len(ignored), ignored[0])
    if all(name.startswith("backbone.") for name in tensors):
        return Weights(architecture, None, tensors)

    for name, tensor in tensors.items():
        if _READS_FLAT_ROI.fullmatch(name) and tensor.shape[-1] % BINS**2 == 0:  # channels first to channels last
            tensors[name] = tensor.unflatten(1, (-1, BINS**2)).transpose(1, 2).flatten(1)
        elif _POINTWISE.fullmatch(name):
            tensors[name] = tensor.flatten(1)
    counts = [len(tensors[name]) - background for name, background in _CLASS_LAYERS.items() if name in tensors]
    if not counts:
        raise ModelError(f"{path} lacks the tensors of its class layer; use a complete file of a supported model.")
    class_names = meta.get("CLASSES") or (meta.get("dataset_meta") or {}).get("classes")
    info = ModelInfo(architecture, _classes(class_names, counts[0], path), _TERMS)
    if stated := stated_normalisation(meta):
        info = replace(info, bands=info.bands[:: 1 if stated.is_rgb else -1], mean=stated.mean, std=stated.std)
    elif architecture.startswith("rtmdet"):
        info = replace(info, bands=info.bands[::-1], mean=info.mean[::-1], std=info.std[::-1])
    return Weights(architecture, info, tensors)


def _recognise(state: dict[str, Tensor], path: Path) -> str:
    keys = " ".join(state)

    def width(layer: str) -> int:
        return next((len(tensor) for key, tensor in state.items() if key.startswith(f"backbone.{layer}.")), 0)

    size = next((name for name, (widths, _) in STRIPNET_SHAPES.items() if widths[0] == width("patch_embed1")), "")
    if "bbox_head.rtm_ang" in keys:
        name = "rtmdet-r-" + {24: "tiny", 64: "l"}.get(width("stem.2"), "")
    elif "spatial_gating_unit.conv_squeeze" in keys:
        name = f"lsknet-{size}"
    elif "spatial_gating_unit" in keys:
        name = f"strip-rcnn-{size}" + UNSHARED * ("reg_theta_fcs" in keys)
    else:
        variant = "x101" if "conv_offset" in keys else "r101" if "layer3.22." in keys else "r50"
        family = "ha-rdet" if "rpn_head.stages" in keys else "oriented-rcnn" if "rpn_head" in keys else ""
        name = f"{family}-{variant}"
    if name not in ARCHITECTURES:
        raise ModelError(f"{path} holds a model that rsdet does not have; `rsdet models list` shows those it does.")
    return name


def _classes(stated: Any, count: int, path: Path) -> tuple[str, ...]:
    names = tuple(map(str, [stated] if isinstance(stated, str) else stated or ()))
    if len(set(names)) == len(names) == count:
        return names
    known = (DOTA_CLASSES, DOTA_15_CLASSES, DOTA_20_CLASSES, DIOR_CLASSES, FAIR1M_CLASSES, ("ship",))
    assumed = next((names for names in known if len(names) == count), tuple(f"class-{index}" for index in range(count)))
    log.warning("%s does not name its %d classes; taking them to be %s.", path, count, ", ".join(assumed))
    return assumed
