"""What second stages share, and the plain one with two linear layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_exporting

from rsdet.geometry.coders import RotatedCoder
from rsdet.geometry.detections import Detections
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.assignment.targets import Sampler, Targets
from rsdet.models.ops.roi_align import BINS, pool_pyramid


class SampledRois(NamedTuple):
    """A batch's RoIs, all positives first."""

    rois: Tensor
    image: Tensor
    # (R, K + 1), the classes that count as right: a positive's own, and for a negative the
    # background together with the classes that its image does not label.
    valid_classes: Tensor
    is_proposal: Tensor  # and not a labelled box that stands in for one
    boxes: Tensor  # the positives' objects


class RoiHead(nn.Module):
    """Classifies RoIs and, as a separate step, refines their boxes. The background is the last class."""

    def __init__(self, width: int, hidden: int, classes: int, coder: RotatedCoder, bins: int = BINS) -> None:
        super().__init__()
        self.class_layers = two_layers(width * bins**2, hidden)
        self.class_logits = linear(hidden, classes + 1)
        self.coder, self.bins = coder, bins

    def pool(self, maps: Sequence[Tensor], rois: Tensor, image: Tensor) -> Tensor:
        return pool_pyramid(maps, rois, image, self.bins)

    def as_rois(self, boxes: Tensor) -> Tensor:
        """Labelled boxes in the form of this head's RoIs."""
        return boxes

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """From (R, bins, bins, C) features: logits, and the hidden values that `localise` needs."""
        hidden = self.class_layers(features.flatten(1))
        return self.class_logits(hidden).float(), hidden

    def localise(self, features: Tensor, hidden: Tensor, chosen: Tensor) -> Tensor:
        """The chosen RoIs' deltas: (N, K, 5), or (N, 1, 5) if all classes share them."""
        raise NotImplementedError

    def look(self, maps: Sequence[Tensor], rois: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features, logits and hidden values. The first and last may have spare rows at their end."""
        features = self.pool(maps, padded(rois), padded(image))
        logits, hidden = self.classify(features)
        return features, logits if is_exporting() else logits[: len(rois)], hidden

    def detect(
        self,
        maps: Sequence[Tensor],
        rois: Tensor,
        image: Tensor,
        sizes: Tensor,
        min_score: float,
        objectness_prior: Tensor,
        prior: Tensor | None = None,
    ) -> Detections:
        """Every (RoI, class) above `min_score`, before NMS, labelled as `Detections.of_batch` does.

        `objectness_prior` counts against the background's logit, and `prior` holds an earlier head's logits.
        """
        features, logits, hidden = self.look(maps, rois, image)
        logits = logits if prior is None else (logits + prior) / 2
        logits[:, -1] -= objectness_prior
        scores = logits.softmax(1)[:, :-1]
        # Localising can cost more than classifying, and most RoIs are background.
        alive = (scores.amax(1) > min_score).nonzero()[:, 0]
        if not is_exporting() and not len(alive):
            return Detections(rois[:0], scores[:0, 0], alive)
        row, label = (scores[alive] > min_score).nonzero().T
        roi = alive[row]
        deltas = self.localise(features, hidden, padded(alive))
        boxes = self.coder.decode(rois[roi], deltas[row, label % deltas.shape[1]], sizes[image[roi]])
        return Detections(boxes, scores[roi, label], label * len(sizes) + image[roi])

    def losses(
        self, maps: Sequence[Tensor], proposals: Sequence[Tensor], targets: Sequence[Targets], sampler: Sampler
    ) -> dict[str, Tensor]:
        sampled = self.sample(proposals, targets, sampler)
        features = self.pool(maps, sampled.rois, sampled.image)
        return self.sampled_losses(sampled, features, *self.classify(features))

    def sample(self, proposals: Sequence[Tensor], targets: Sequence[Targets], sampler: Sampler) -> SampledRois:
        positives, negatives, matched = [], [], []
        for image, (proposed, target) in enumerate(zip(proposals, targets, strict=True)):
            objects = self.as_rois(target.boxes)
            rois = torch.cat([objects, proposed])
            assigned = sampler.assign(
                len(rois), sparse_iou(objects, rois), sparse_iou(self.as_rois(target.ignore_boxes), rois)
            )
            assigned[: len(objects)] = torch.arange(len(objects), device=rois.device)
            positive, negative = sampler.sample(assigned)
            not_an_object = F.pad(~target.labelled, (0, 1), value=True).expand(len(negative), -1)
            own_class = F.one_hot(target.labels[assigned[positive]], len(target.labelled) + 1).bool()
            positives.append((rois[positive], torch.full_like(positive, image), own_class, positive >= len(objects)))
            negatives.append((rois[negative], torch.full_like(negative, image), not_an_object, negative >= 0))
            matched.append(target.boxes[assigned[positive]])
        rois, images, valid_classes, is_proposal = (
            torch.cat(column) for column in zip(*positives, *negatives, strict=True)
        )
        return SampledRois(rois, images, valid_classes, is_proposal, torch.cat(matched))

    def sampled_losses(
        self, sampled: SampledRois, features: Tensor, logits: Tensor, hidden: Tensor
    ) -> dict[str, Tensor]:
        right = logits.log_softmax(1).masked_fill(~sampled.valid_classes, -math.inf).logsumexp(1)
        positives = torch.arange(len(sampled.boxes), device=logits.device)
        deltas = self.localise(features, hidden, positives)
        deltas = deltas[positives, sampled.valid_classes[positives].byte().argmax(1) % deltas.shape[1]]
        box_loss = F.smooth_l1_loss(deltas, self.coder.encode(sampled.rois[positives], sampled.boxes), reduction="sum")
        count = max(len(sampled.rois), 1)
        return {"roi_class": -right.sum() / count, "roi_box": box_loss / count}


class TwoLayerHead(RoiHead):
    """Oriented R-CNN's head: class and box both come from the two linear layers."""

    def __init__(
        self, width: int, hidden: int, classes: int, *, coder: RotatedCoder | None = None, box_per_class: bool = False
    ) -> None:
        super().__init__(width, hidden, classes, coder or RotatedCoder())
        self.deltas = linear(hidden, 5 * (classes if box_per_class else 1))

    def localise(self, features: Tensor, hidden: Tensor, chosen: Tensor) -> Tensor:
        return self.deltas(hidden[chosen]).float().unflatten(1, (-1, 5))


def padded(rows: Tensor) -> Tensor:
    """Repeats the last row up to a round count: building kernels for a new count takes as long as 150 RoIs do."""
    if is_exporting():
        return rows
    step = 16 if len(rows) <= 64 else 64 if len(rows) <= 1024 else 512
    return torch.cat([rows, rows[-1:].expand(-len(rows) % step, *rows.shape[1:])])


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def two_layers(inputs: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, hidden), nn.ReLU(inplace=True), linear(hidden, hidden), nn.ReLU(inplace=True))
