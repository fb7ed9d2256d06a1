"""Strip R-CNN's second stage."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsdet.geometry.coders import RotatedCoder
from rsdet.models.roi_align import BINS
from rsdet.models.stripnet import StripGate


class StripHead(nn.Module):
    """Classifies (R, 7, 7, C) features and, as a separate and dearer step, refines their boxes.

    In the paper, class and angle share two linear layers; the authors' code gives the angle its
    own (`shared_angle=False`). The background is the last class.
    """

    def __init__(self, width: int, hidden: int, classes: int, *, shared_angle: bool = True) -> None:
        super().__init__()
        flat = width * BINS * BINS
        self.class_layers = _two_layers(flat, hidden)
        self.class_logits = nn.Linear(hidden, classes + 1)
        self.angle_layers = None if shared_angle else _two_layers(flat, hidden)
        self.angle_delta = nn.Linear(hidden, 1)
        self.box_conv = nn.Conv2d(width, width, 3, padding=1)
        self.box_gate = StripGate(width)
        self.box_deltas = nn.Linear(flat, 4)
        self.coder = RotatedCoder()
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        nn.init.kaiming_normal_(self.box_conv.weight, mode="fan_out")
        nn.init.zeros_(self.box_conv.get_parameter("bias"))

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, and the hidden values that `localise` needs."""
        hidden = self.class_layers(features.flatten(1))
        return self.class_logits(hidden).float(), hidden

    def localise(self, features: Tensor, hidden: Tensor) -> Tensor:
        """(R, 5) deltas, the same for every class."""
        gated = self.box_gate(self.box_conv(features.permute(0, 3, 1, 2)).relu_())
        if self.angle_layers is not None:
            hidden = self.angle_layers(features.flatten(1))
        return torch.cat([self.box_deltas(gated.permute(0, 2, 3, 1).flatten(1)), self.angle_delta(hidden)], 1).float()

    def losses(self, features: Tensor, rois: Tensor, boxes: Tensor, answers: Tensor) -> dict[str, Tensor]:
        """The first RoIs are positive, one for each of `boxes`.

        `answers` (R, K + 1) marks the classes that count as right: a positive's own class, and for
        a negative the background together with the classes that its image does not label.
        """
        logits, hidden = self.classify(features)
        right = logits.log_softmax(1).masked_fill(~answers, -math.inf).logsumexp(1)
        positives = len(boxes)
        deltas = self.localise(features[:positives], hidden[:positives])
        box_loss = F.smooth_l1_loss(deltas, self.coder.encode(rois[:positives], boxes), reduction="sum")
        count = max(len(rois), 1)
        return {"roi_class": -right.sum() / count, "roi_box": box_loss / count}


def _two_layers(inputs: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, hidden), nn.ReLU(inplace=True)
    )
