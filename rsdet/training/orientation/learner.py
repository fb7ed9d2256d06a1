"""Learns objects' axes and sides from their upright labels alone.

The signals are those of H2RBox-v2 (Yu et al., 2023): a box must have the label as its enclosing box, it must lie along
an axis of mirror symmetry, and it must follow turns and flips of the picture. No label says which axis is right, so
the loss sums over all of them. One object's evidence may mislead, but the network learns what many agree on.
"""

import torch
from torch import Tensor, nn

from rsdet.training.config.settings import TrainingSettings
from rsdet.training.optim import build_optimisers, learning_rate
from rsdet.training.orientation.chips import AXES, DIRECTIONS, STEP_RAD, mirror_symmetry
from rsdet.training.orientation.network import AxisNetwork
from rsdet.training.orientation.shapes import label_sizes

_BATCH = 32
_BLOCK = 64  # chips whose maps fit in the cache
_SETTINGS = TrainingSettings(architecture="", learning_rate=4e-3)
_SYMMETRY_WEIGHT, _LABEL_ERROR = 15, 0.1
_ZOOM_JITTER, _CENTRE_JITTER = 0.15, 0.02
_ROUNDNESS_RATE, _ROUNDNESS_FROM, _ROUNDEST = 0.03, 0.15, 0.8
_ROUNDNESS_COST = 2  # so that a kind with few objects stays a rectangle


class AxisLearner:
    """`log_sizes` are labels' (N, 2) log sides over their diagonals. Each kind has one roundness."""

    def __init__(self, kind_count: int) -> None:
        self.network = AxisNetwork()
        self.roundness = torch.zeros(kind_count, requires_grad=True)

    def fit(self, chips: Tensor, log_sizes: Tensor, kinds: Tensor, steps: int) -> None:
        symmetry = torch.cat([mirror_symmetry(block) for block in chips.split(_BLOCK)])
        optimisers, outline_optimiser = (
            build_optimisers(self.network, _SETTINGS),
            torch.optim.Adam([self.roundness], _ROUNDNESS_RATE),
        )
        latest_shapes = torch.zeros(len(chips), 3)
        for step in range(steps):
            progress, drawn = step / steps, torch.randint(len(chips), (_BATCH,))
            roundness = self.roundness[kinds[drawn]]
            log_probabilities, log_sides = self.network(
                chips[drawn][:, torch.randperm(3)],
                torch.randint(DIRECTIONS, (_BATCH,)),
                torch.randint(2, (_BATCH,)) * 2 - 1,
                _reaches(latest_shapes[drawn], roundness.detach()) * (torch.randn(_BATCH) * _ZOOM_JITTER).exp(),
                torch.randn(_BATCH, 2) * _CENTRE_JITTER,
            )
            shapes = _at_each_axis(log_sides)
            # Early on the sides are far off, and must not yet choose the axis.
            tolerance = _LABEL_ERROR * max(3 - 4 * progress, 1)
            evidence = _evidence(shapes, roundness, log_sizes[drawn], symmetry[drawn], tolerance)
            scores = log_probabilities + evidence
            latest_shapes[drawn] = shapes.detach()[torch.arange(_BATCH), scores.argmax(1)]
            (_ROUNDNESS_COST * self.roundness.sum() / len(chips) - scores.logsumexp(1).mean()).backward()
            nn.utils.clip_grad_norm_(self.network.parameters(), 5)
            rate = learning_rate(_SETTINGS, step, progress)
            outline_optimiser.param_groups[0]["lr"] = _ROUNDNESS_RATE * (1 - progress) * (progress > _ROUNDNESS_FROM)
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = rate
            for optimiser in (*optimisers, outline_optimiser):
                optimiser.step()
                optimiser.zero_grad()
            self.roundness.detach().clamp_(0, _ROUNDEST)
        self.network.eval()

    @torch.no_grad()
    def predict(self, chips: Tensor, log_sizes: Tensor, kinds: Tensor) -> Tensor:
        """(N, 3) shapes. A second look is mirrored, and scaled as in training by what the first one saw."""
        ones, roundness, symmetry = torch.ones(len(chips)), self.roundness[kinds], mirror_symmetry(chips)
        shapes, looks = torch.zeros(len(chips), 3), []
        for turn, sense in ((0, 1), (3, -1)):
            reaches, centres = _reaches(shapes, roundness), torch.zeros(len(chips), 2)
            looks.append(self.network(chips, turn * ones.long(), sense * ones.long(), reaches, centres))
            log_probabilities, log_sides = (torch.stack(answers).mean(0) for answers in zip(*looks, strict=True))
            candidates = _at_each_axis(log_sides)
            evidence = _evidence(candidates, roundness, log_sizes, symmetry, _LABEL_ERROR)
            shapes = _around_best(candidates, log_probabilities + evidence)
        return shapes


def _at_each_axis(log_sides: Tensor) -> Tensor:
    return torch.cat([log_sides, (torch.arange(AXES) * STEP_RAD).expand(len(log_sides), -1)[..., None]], 2)


def _evidence(shapes: Tensor, roundness: Tensor, log_sizes: Tensor, symmetry: Tensor, tolerance: float) -> Tensor:
    """(N, AXES) log likelihoods of the label and the picture."""
    misfit = (label_sizes(shapes, roundness[:, None]) - log_sizes[:, None]).abs().sum(2)
    return _SYMMETRY_WEIGHT * symmetry - misfit / tolerance


def _reaches(shapes: Tensor, roundness: Tensor) -> Tensor:
    """Each box's diagonal over its label's.

    Chips are scaled by this. Scaled by their labels, they would make every outline seem an ellipse, as only an
    ellipse's label has the same diagonal at every angle.
    """
    return shapes[:, :2].exp().norm(dim=1) / label_sizes(shapes, roundness).exp().norm(dim=1)


def _around_best(shapes: Tensor, scores: Tensor) -> Tensor:
    """The weighted mean of the shapes at and beside the best axis."""
    steps = scores.argmax(1, keepdim=True) + torch.arange(-3, 4)
    axes = steps % AXES
    log_sides = shapes.take_along_dim(axes[..., None], 1)[..., :2]
    log_sides = torch.where((steps == axes)[..., None], log_sides, log_sides.flip(2))  # past a quarter turn
    neighbours = torch.cat([log_sides, steps[..., None] * STEP_RAD], 2)
    return (neighbours * scores.gather(1, axes).softmax(1)[..., None]).sum(1)
