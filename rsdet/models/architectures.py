"""The named detectors, each a plain composition of parts."""

from collections.abc import Callable
from functools import partial

from rsdet.errors import SettingsError
from rsdet.models.backbones import mobilenet, resnet
from rsdet.models.backbones.lsknet import SelectiveKernelGate
from rsdet.models.cascade_head import CascadeHead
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
UNSHARED = "-unshared"  # ends the name of a model with the head layout of the authors' released code
STRIPNET_SHAPES = {"t": ((32, 64, 160, 256), (3, 3, 5, 2)), "s": ((64, 128, 320, 512), (2, 2, 4, 2))}  # widths, depths

Network = Detector | Rtmdet


def strip_rcnn_n(classes: int) -> Detector:
    return Detector(
        backbone=mobilenet.MobileNet(),
        neck=FeaturePyramid(mobilenet.WIDTHS, 64, norm=True),
        rpn=OrientedRpn(64, anchor_scale=4, min_objectness=0.2),
        head=StripHead(64, 256, classes),
    )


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


ARCHITECTURES: dict[str, Callable[[int], Network]] = {
    SMALL: strip_rcnn_n,
    **{f"strip-rcnn-{size}": partial(strip_rcnn, size) for size in "ts"},
    **{f"strip-rcnn-{size}{UNSHARED}": partial(strip_rcnn, size, shared_angle=False) for size in "ts"},
    **{f"ha-rdet-{variant}": partial(ha_rdet, variant) for variant in ("r50", "r101", "x101")},
    "oriented-rcnn-r50": oriented_rcnn_r50,
    **{f"lsknet-{size}": partial(lsknet, size) for size in "ts"},
    "rtmdet-r-tiny": partial(Rtmdet, 24, (1, 1, 1, 1), exponential=False),
    "rtmdet-r-l": partial(Rtmdet, 64, (3, 6, 6, 3), exponential=True),
}


def build_detector(architecture: str, classes: int, channels: int = 3) -> Network:
    """An untrained detector."""
    if architecture not in ARCHITECTURES:
        raise SettingsError(f"There is no architecture named {architecture!r}; choose from {', '.join(ARCHITECTURES)}.")
    detector = ARCHITECTURES[architecture](classes)
    set_channels(detector, channels)
    return detector
