"""The optimisers and their rate. By default, Muon takes the hidden layers' matrices and AdamW the rest."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rsdet.training.config.settings import TrainingSettings

_SMALLEST_MATRIX_SIDE, _BAND_ROWS = 32, 128
_WARM_UP_SHARE, _DECAY_SHARE = 0.01, 0.7
_WARM_UP_STEPS, _PAPERS_WARM_UP_STEPS = 30, 500


class Muon(torch.optim.Optimizer):
    """Momentum whose every direction is given the same strength, scaled to suit AdamW's rates.

    `torch.optim.Muon` takes no convolution kernels, and works in bf16, which is slow on most CPUs.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 0.05)
                update = _orthogonalise(parameter.grad.lerp(momentum, 0.95).flatten(1))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update.view(parameter.shape), alpha=-group["lr"] * 0.2 * math.sqrt(max(update.shape)))


def build_optimisers(model: nn.Module, settings: TrainingSettings) -> list[torch.optim.Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if settings.optimiser == "sgd":
        return [torch.optim.SGD(trained, momentum=0.9, weight_decay=settings.weight_decay)]
    if settings.optimiser == "adamw":
        return [torch.optim.AdamW(trained, weight_decay=settings.weight_decay, fused=True)]
    others = [parameter for parameter in trained if not _is_matrix(parameter)]
    muon = Muon(filter(_is_matrix, trained), settings.weight_decay)
    return [muon, torch.optim.AdamW(others, weight_decay=0, fused=True)]


def learning_rate(settings: TrainingSettings, step: int, progress: float) -> float:
    """The papers' steps if there are `rate_drops`; else a short warm-up, a plateau and a long, straight fall."""
    if settings.rate_drops:
        warmed = min(1 / 3 + 2 / 3 * step / _PAPERS_WARM_UP_STEPS, 1)
        return settings.learning_rate * warmed * 0.1 ** sum(progress >= drop for drop in settings.rate_drops)
    warmed = min(max(progress / _WARM_UP_SHARE, 0.05), (step + 1) / _WARM_UP_STEPS)
    return settings.learning_rate * min(warmed, 1, max((1 - progress) / _DECAY_SHARE, 0.02))


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= _SMALLEST_MATRIX_SIDE


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes the singular values of each band of rows towards 1, by Newton-Schulz steps.

    Whole, a large matrix would cost a CPU more than the rest of the step.
    """
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    x = wide.reshape(-1, _BAND_ROWS if len(wide) % _BAND_ROWS == 0 else len(wide), wide.shape[1])
    # The steps act on the small, square product of a band with itself, and the band is changed once.
    gram = x @ x.mT
    energy = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-24
    identity = torch.eye(x.shape[1], device=x.device)
    gram, change = gram / energy, identity * energy.rsqrt()
    for last in (False, False, False, False, True):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315).add_(identity, alpha=3.4445)
        gram, change = gram if last else factor @ gram @ factor, factor @ change
    x = (change @ x).view(wide.shape)
    return (x.T if tall else x).contiguous()
