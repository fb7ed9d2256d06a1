"""The authors' tensor names, as ours. A number in <> counts from 1 for them and from 0 for us."""

import re

_TWO_STAGE = [
    # StripNet and LSKNet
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
    # ResNet
    (r"^backbone\.conv1", "backbone.stem.0"),
    (r"^backbone\.bn1", "backbone.stem.1"),
    (r"^backbone\.layer(\d)", r"backbone.stages.<\1>"),
    (r"conv_offset", "offsets"),
    # Pyramid and proposals
    (r"^neck\.lateral_convs\.(\d)\.conv", r"neck.lateral.\1.0"),
    (r"^neck\.fpn_convs\.(\d)\.conv", r"neck.output.\1.0"),
    (r"^rpn_head\.stages\.0\.rpn_conv\.conv", "rpn.free_conv"),
    (r"^rpn_head\.stages\.0\.rpn_reg", "rpn.free_deltas"),
    (r"^rpn_head\.stages\.1\.rpn_conv\.conv", "rpn.aware_conv"),
    (r"^rpn_head\.rpn_conv", "rpn.conv"),
    (r"^rpn_head(\.stages\.1)?\.rpn_cls", "rpn.objectness"),
    (r"^rpn_head(\.stages\.1)?\.rpn_reg", "rpn.deltas"),
    # Heads
    (r"^roi_head\.bbox_head\.0", "head.upright"),
    (r"^roi_head\.bbox_head\.1", "head.oriented"),
    (r"^roi_head\.bbox_head", "head"),
    (r"(cls|shared)_fcs", "class_layers"),
    (r"reg_theta_fcs", "angle_layers"),
    (r"_layers\.1", "_layers.2"),
    (r"fc_cls", "class_logits"),
    (r"fc_reg_theta", "angle_delta"),
    (r"fc_reg_xy_wh", "box_deltas"),
    (r"fc_reg", "deltas"),
    (r"reg_xy_wh_convs\.0\.conv", "box_conv"),
    (r"reg_xy_wh_convs\.1", "box_gate"),
]
_STRIP_GATE = [
    (r"gate\.conv0", "gate.square"),
    (r"gate\.(conv_spatial|strip_conv)1", "gate.horizontal"),
    (r"gate\.(conv_spatial|strip_conv)2", "gate.vertical"),
    (r"gate\.conv1", "gate.mix"),
]
_SELECTIVE_GATE = [
    (r"gate\.conv0", "gate.near"),
    (r"gate\.conv_spatial", "gate.far"),
    (r"gate\.conv1", "gate.near_out"),
    (r"gate\.conv2", "gate.far_out"),
    (r"gate\.conv_squeeze", "gate.select"),
    (r"gate\.conv\.", "gate.mix."),
]
_DEFORMABLE = [(r"(stages\.<[234]>\.\d+\.conv2)\.weight", r"\1.taps.weight")]
_RTMDET = [
    (r"^backbone\.stage(\d)", r"backbone.stages.<\1>"),
    (r"(stages\.<4>\.1)\.conv1", r"\1.narrow"),
    (r"(stages\.<4>\.1)\.conv2", r"\1.widen"),
    (r"(main|short|final)_conv", r"\1"),
    (r"\.conv1", ".0"),
    (r"conv2\.depthwise_conv", "1"),
    (r"conv2\.pointwise_conv", "2"),
    (r"attention\.fc", "attention"),
    (r"(reduce|top_down|bottom_up)_(layers|blocks)", r"\1"),
    (r"downsamples", "halve"),
    (r"out_convs", "output"),
    (r"^bbox_head\.(\w+)\.(\d)", r"levels.\2.\1"),
    (r"cls_convs", "class_tower"),
    (r"reg_convs", "box_tower"),
    (r"rtm_cls", "logits"),
    (r"rtm_reg", "distances"),
    (r"rtm_ang", "angle"),
]


def our_name(key: str, architecture: str) -> str:
    renames = _TWO_STAGE + (_SELECTIVE_GATE if architecture.startswith("lsknet") else _STRIP_GATE)
    renames += _DEFORMABLE if architecture.endswith("x101") else []
    for pattern, replacement in _RTMDET if architecture.startswith("rtmdet") else renames:
        key = re.sub(pattern, replacement, key)
    return re.sub(r"<(\d)>", lambda stage: str(int(stage[1]) - 1), key)
