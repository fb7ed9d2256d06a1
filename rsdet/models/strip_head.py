"""Strip R-CNN's second stage."""

import torch
from torch import Tensor, nn

from rsdet.geometry.coders import RotatedCoder
from rsdet.models.ops.roi_align import BINS
from rsdet.models.roi_head import RoiHead, linear, two_layers
from rsdet.models.stripnet import STRIP_TAPS, StripGate


class StripHead(RoiHead):
    """Position and size come from strip convolutions over the RoI.

    In the paper, class and angle share two linear layers; the authors' code gives the angle its
    own (`shared_angle=False`). A `light` head has a third of the cost, which a crowded tile pays for every object.
    """

    def __init__(
        self, width: int, hidden: int, classes: int, *, shared_angle: bool = True, light: bool = False
    ) -> None:
        bins, box_width, taps = (5, width // 2, 5) if light else (BINS, width, STRIP_TAPS)
        super().__init__(width, hidden, classes, RotatedCoder(), bins)
        self.angle_layers = None if shared_angle else two_layers(width * bins**2, hidden)
        self.angle_delta = linear(hidden, 1)
        self.box_conv = nn.Conv2d(width, box_width, 3, padding=1)
        self.box_activation = nn.ReLU(inplace=True)
        self.box_gate = StripGate(box_width, taps)
        self.box_deltas = linear(box_width * bins**2, 4)
        nn.init.kaiming_normal_(self.box_conv.weight, mode="fan_out")
        nn.init.zeros_(self.box_conv.get_parameter("bias"))

    def localise(self, features: Tensor, hidden: Tensor, chosen: Tensor) -> Tensor:
        features = features.index_select(0, chosen)
        gated = self.box_gate(self.box_activation(self.box_conv(features.permute(0, 3, 1, 2))))
        hidden = hidden[chosen] if self.angle_layers is None else self.angle_layers(features.flatten(1))
        deltas = torch.cat([self.box_deltas(gated.permute(0, 2, 3, 1).flatten(1)), self.angle_delta(hidden)], 1)
        return deltas.float()[:, None]
