"""The Strip R-CNN authors' files, translated to our names and layout."""

import argparse
import logging
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rsdet.checkpoints.info import ModelInfo
from rsdet.classes import DIOR_CLASSES, DOTA_15_CLASSES, DOTA_20_CLASSES, DOTA_CLASSES, FAIR1M_CLASSES
from rsdet.errors import ModelError
from rsdet.models.architectures import STRIPNET_SHAPES, UNSHARED
from rsdet.models.roi_align import BINS

log = logging.getLogger(__name__)

_TERMS = "none stated; the authors' own weights come from a CC BY-NC 4.0 repository and from academic-use data"
_RENAMES = [
    (r"^backbone\.patch_embed(\d)\.proj", r"backbone.stages.<\1>.embed"),
    (r"^backbone\.patch_embed(\d)\.norm", r"backbone.stages.<\1>.embed_norm"),
    (r"^backbone\.block(\d)", r"backbone.stages.<\1>.blocks"),
    (r"^backbone\.norm(\d)", r"backbone.stages.<\1>.norm"),
    (r"\.norm1\.", ".attention_norm."),
    (r"\.norm2\.", ".mlp_norm."),
    (r"layer_scale_1", "attention_scale"),
    (r"layer_scale_2", "mlp_scale"),
    (r"attn\.proj_1", "attention_in"),
    (r"attn\.proj_2", "attention_out"),
    (r"attn\.spatial_gating_unit", "gate"),
    (r"mlp\.fc1", "mlp_in"),
    (r"mlp\.dwconv\.dwconv", "mlp_spatial"),
    (r"mlp\.fc2", "mlp_out"),
    (r"^neck\.lateral_convs\.(\d)\.conv", r"neck.lateral.\1.0"),
    (r"^neck\.fpn_convs\.(\d)\.conv", r"neck.output.\1.0"),
    (r"^rpn_head\.rpn_conv", "rpn.conv"),
    (r"^rpn_head\.rpn_cls", "rpn.objectness"),
    (r"^rpn_head\.rpn_reg", "rpn.deltas"),
    (r"^roi_head\.bbox_head", "head"),
    (r"cls_fcs", "class_layers"),
    (r"reg_theta_fcs", "angle_layers"),
    (r"_layers\.1", "_layers.2"),
    (r"fc_cls", "class_logits"),
    (r"fc_reg_theta", "angle_delta"),
    (r"fc_reg_xy_wh", "box_deltas"),
    (r"reg_xy_wh_convs\.0\.conv", "box_conv"),
    (r"reg_xy_wh_convs\.1", "box_gate"),
    (r"gate\.conv0", "gate.square"),
    (r"gate\.(conv_spatial|strip_conv)1", "gate.horizontal"),
    (r"gate\.(conv_spatial|strip_conv)2", "gate.vertical"),
    (r"gate\.conv1", "gate.mix"),
]
# An ImageNet classifier, and a layer that the released head creates and never uses.
_UNUSED = re.compile(r"(backbone\.head|roi_head\.bbox_head\.fc_reg)\.(weight|bias)")
_READS_FLAT_ROI = ("head.class_layers.0.weight", "head.angle_layers.0.weight", "head.box_deltas.weight")


def our_name(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return re.sub(r"<(\d)>", lambda stage: str(int(stage[1]) - 1), key)


def read(path: Path) -> tuple[ModelInfo | None, dict[str, Tensor]]:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            content = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise ModelError(
                f"{path} would run code ({code[1]}) if opened; ask its source for plain weights."
            ) from error
        raise ModelError(f"{path} is damaged or not a model file; download or copy it again.") from error
    return translate(content.get("state_dict", content.get("model", content)), content.get("meta") or {}, path)


def translate(state: dict[str, Tensor], meta: dict[str, Any], path: Path) -> tuple[ModelInfo | None, dict[str, Tensor]]:
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    if "patch_embed1.proj.weight" in state:
        state = {f"backbone.{key}": tensor for key, tensor in state.items()}
    ignored = [key for key in state if _UNUSED.fullmatch(key)]
    tensors = {our_name(key): tensor for key, tensor in state.items() if key not in ignored}
    if not any(".gate.horizontal." in name for name in tensors):
        raise ModelError(f"{path} is not a Strip R-CNN or StripNet file; use one of those, or an rsdet model file.")
    if ignored:
        log.info("%s: %d tensors used; ignored %s, which no detector needs.", path, len(tensors), ", ".join(ignored))
    if all(name.startswith("backbone.") for name in tensors):
        return None, tensors

    for name, tensor in tensors.items():
        if name in _READS_FLAT_ROI and tensor.shape[-1] % BINS**2 == 0:  # channels first to channels last
            tensors[name] = tensor.unflatten(1, (-1, BINS**2)).transpose(1, 2).flatten(1)
        elif name in ("rpn.objectness.weight", "rpn.deltas.weight"):
            tensors[name] = tensor.flatten(1)
    if "head.class_logits.weight" not in tensors:
        raise ModelError(f"{path} lacks the tensor fc_cls.weight; use a complete file of a supported model.")
    unshared = any(name.startswith("head.angle_layers") for name in tensors)
    classes = _classes(meta.get("CLASSES"), len(tensors["head.class_logits.weight"]) - 1, path)
    return ModelInfo(stripnet_architecture(tensors, path) + UNSHARED * unshared, classes, _TERMS), tensors


def stripnet_architecture(tensors: dict[str, Tensor], path: Path) -> str:
    first_widths = {len(tensor) for name, tensor in tensors.items() if name.startswith("backbone.stages.0.embed.")}
    for name, (widths, _) in STRIPNET_SHAPES.items():
        if widths[0] in first_widths:
            return name
    raise ModelError(f"{path} has neither StripNet-T's nor StripNet-S's first layer; use a file of one of those.")


def _classes(stated: Any, count: int, path: Path) -> tuple[str, ...]:
    names = tuple(map(str, [stated] if isinstance(stated, str) else stated or ()))
    if len(names) == count:
        return names
    known = (DOTA_CLASSES, DOTA_15_CLASSES, DOTA_20_CLASSES, DIOR_CLASSES, FAIR1M_CLASSES, ("ship",))
    assumed = next((names for names in known if len(names) == count), tuple(f"class-{index}" for index in range(count)))
    log.warning("%s does not name its %d classes; taking them to be %s.", path, count, ", ".join(assumed))
    return assumed
