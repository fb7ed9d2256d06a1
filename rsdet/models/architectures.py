"""The named detectors, each a plain composition of parts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from rsdet.errors import SettingsError
from rsdet.models.backbones import mobilenet, resnet
from rsdet.models.backbones.lsknet import SelectiveKernelGate
from rsdet.models.cascade_head import CascadeHead
from rsdet.models.context_pyramid import ContextPyramid
from rsdet.models.detector import Detector
from rsdet.models.fpn import FeaturePyramid
from rsdet.models.hybrid_rpn import HybridAnchorRpn
from rsdet.models.preprocess import set_channels
from rsdet.models.roi_head import TwoLayerHead
from rsdet.models.rpn import OrientedRpn
from rsdet.models.rtmdet import Rtmdet
from rsdet.models.strip_head import StripHead
from rsdet.models.stripnet import StripNet

SMALL = "strip-rcnn-n"
FIRST_VERSION = "-v1"  # ends the name of the small model as files of formats 1 and 2 hold it
UNSHARED = "-unshared"  # ends the name of a model with the head layout of the authors' released code
STRIPNET_SHAPES = {"t": ((32, 64, 160, 256), (3, 3, 5, 2)), "s": ((64, 128, 320, 512), (2, 2, 4, 2))}  # widths, depths

Network = Detector | Rtmdet


def strip_rcnn_n(classes: int) -> Detector:
    neck, rpn = ContextPyramid(mobilenet.WIDTHS, 64), OrientedRpn(64, kernel=1, anchor_scale=4, min_objectness=0.2)
    return Detector(backbone=mobilenet.MobileNet(), neck=neck, rpn=rpn, head=StripHead(64, 256, classes, light=True))


def strip_rcnn_n_v1(classes: int) -> Detector:
    neck, rpn = FeaturePyramid(mobilenet.WIDTHS, 64, norm=True), OrientedRpn(64, anchor_scale=4, min_objectness=0.2)
    return Detector(backbone=mobilenet.MobileNet(), neck=neck, rpn=rpn, head=StripHead(64, 256, classes))


def strip_rcnn(size: str, classes: int, *, shared_angle: bool = True) -> Detector:
    widths, depths = STRIPNET_SHAPES[size]
    head = StripHead(256, 1024, classes, shared_angle=shared_angle)
    return Detector(
        backbone=StripNet(widths, depths), neck=FeaturePyramid(widths, 256), rpn=OrientedRpn(256), head=head
    )


def ha_rdet(variant: str, classes: int) -> Detector:
    neck, head = FeaturePyramid(resnet.WIDTHS, 256), CascadeHead(256, 1024, classes)
    return Detector(backbone=resnet.ResNet(variant), neck=neck, rpn=HybridAnchorRpn(256), head=head)


def oriented_rcnn_r50(classes: int) -> Detector:
    neck, head = FeaturePyramid(resnet.WIDTHS, 256), TwoLayerHead(256, 1024, classes)
    return Detector(backbone=resnet.ResNet("r50"), neck=neck, rpn=OrientedRpn(256), head=head)


def lsknet(size: str, classes: int) -> Detector:
    widths, depths = STRIPNET_SHAPES[size]
    backbone, head = StripNet(widths, depths, gate=SelectiveKernelGate, drop_path=0.1), TwoLayerHead(256, 1024, classes)
    return Detector(backbone=backbone, neck=FeaturePyramid(widths, 256), rpn=OrientedRpn(256), head=head)


@dataclass(frozen=True)
class Architecture:
    """All that the rest of rsdet knows about one kind of detector."""

    build: Callable[[int], Network]  # from the number of classes
    recipe_family: Literal["strip-rcnn", "oriented-rcnn", "ha-rdet"] = "strip-rcnn"  # whose schedule `--recipe` follows
    learning_rate: float = 2e-3  # without a recipe
    authors_backbone: str | None = None  # the catalogue's ImageNet weights that a recipe starts from


# Under Muon, a ResNet's frozen norms do not absorb steps as large as the others'.
_RESNET_RATE = 3e-4

ARCHITECTURES = {
    SMALL: Architecture(strip_rcnn_n),
    SMALL + FIRST_VERSION: Architecture(strip_rcnn_n_v1),
    **{
        f"strip-rcnn-{size}{ending}": Architecture(
            partial(strip_rcnn, size, shared_angle=not ending), authors_backbone=f"stripnet-{size}-imagenet"
        )
        for ending in ("", UNSHARED)
        for size in "ts"
    },
    **{
        f"ha-rdet-{variant}": Architecture(partial(ha_rdet, variant), "ha-rdet", _RESNET_RATE)
        for variant in ("r50", "r101", "x101")
    },
    "oriented-rcnn-r50": Architecture(oriented_rcnn_r50, "oriented-rcnn", _RESNET_RATE),
    "lsknet-t": Architecture(partial(lsknet, "t")),
    "lsknet-s": Architecture(partial(lsknet, "s"), authors_backbone="lsknet-s-imagenet"),
    "rtmdet-r-tiny": Architecture(partial(Rtmdet, 24, (1, 1, 1, 1), exponential=False)),
    "rtmdet-r-l": Architecture(partial(Rtmdet, 64, (3, 6, 6, 3), exponential=True)),
}


def build_detector(architecture: str, classes: int, channels: int = 3) -> Network:
    """An untrained detector."""
    if architecture not in ARCHITECTURES:
        raise SettingsError(f"There is no architecture named {architecture!r}; choose from {', '.join(ARCHITECTURES)}.")
    detector = ARCHITECTURES[architecture].build(classes)
    set_channels(detector, channels)
    return detector
