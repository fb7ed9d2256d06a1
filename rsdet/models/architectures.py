"""The named detectors, each a plain composition of parts."""

from rsdet.errors import SettingsError
from rsdet.models import mobilenet
from rsdet.models.detector import Detector
from rsdet.models.fpn import FeaturePyramid
from rsdet.models.rpn import OrientedRpn
from rsdet.models.strip_head import StripHead
from rsdet.models.stripnet import StripNet

SMALL = "strip-rcnn-n"
STRIPNET_SHAPES = {  # widths, depths
    "strip-rcnn-t": ((32, 64, 160, 256), (3, 3, 5, 2)),
    "strip-rcnn-s": ((64, 128, 320, 512), (2, 2, 4, 2)),
}
UNSHARED = "-unshared"  # ends the name of a model with the head layout of the authors' released code
ARCHITECTURES = (SMALL, *STRIPNET_SHAPES, *(name + UNSHARED for name in STRIPNET_SHAPES))


def build_detector(architecture: str, classes: int) -> Detector:
    """An untrained detector."""
    if architecture not in ARCHITECTURES:
        raise SettingsError(f"There is no architecture named {architecture!r}; choose from {', '.join(ARCHITECTURES)}.")
    if architecture == SMALL:
        return Detector(
            backbone=mobilenet.MobileNet(),
            neck=FeaturePyramid(mobilenet.WIDTHS, 64, norm=True),
            rpn=OrientedRpn(64, anchor_scale=4, min_objectness=0.05),
            head=StripHead(64, 256, classes),
        )
    widths, depths = STRIPNET_SHAPES[architecture.removesuffix(UNSHARED)]
    return Detector(
        backbone=StripNet(widths, depths),
        neck=FeaturePyramid(widths, 256),
        rpn=OrientedRpn(256),
        head=StripHead(256, 1024, classes, shared_angle=not architecture.endswith(UNSHARED)),
    )
