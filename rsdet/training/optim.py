"""The optimisers, their rate and the weight average. By default Muon takes the hidden matrices, AdamW the rest."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rsdet.models.detector import Detector
from rsdet.training.config.settings import TrainingSettings

_SMALLEST_MATRIX_SIDE, _BAND_ROWS = 32, 64
_WARM_UP_SHARE, _DECAY_SHARE = 0.01, 0.7
_WARM_UP_STEPS, _PAPERS_WARM_UP_STEPS = 30, 500


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024), scaled to suit AdamW's rates.

    `torch.optim.Muon` takes no convolution kernels, and works in bf16, which is slow on most CPUs.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                gradients = [parameter.grad for parameter in parameters]
                for parameter in parameters:
                    if not self.state[parameter]:
                        self.state[parameter]["momentum"] = torch.zeros_like(parameter)
                momenta = [self.state[parameter]["momentum"] for parameter in parameters]
                torch._foreach_lerp_(momenta, gradients, 0.05)
                # The order of a kernel's columns does not matter, and channels last spares two copies.
                nesterov = torch.stack([step.movedim(1, -1) for step in torch._foreach_lerp(gradients, momenta, 0.95)])
                updates = _orthogonalise(nesterov.flatten(2)).view(nesterov.shape).movedim(-1, 2)
                gain = 0.2 * math.sqrt(max(shape[0], shape[1:].numel()))
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parameters, updates.unbind(), alpha=-group["lr"] * gain)


class Ema:
    """An exponential moving average of a model's weights and statistics. A decay of 0 follows the model exactly."""

    def __init__(self, source: Detector, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(source), decay
        self._means, self._values = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (self.model, source)
        )

    def update(self, step: int) -> None:
        """Early on it follows more closely, or the starting weights would outweigh a short run."""
        torch._foreach_lerp_(self._means, self._values, 1 - min(self.decay, step / (step + 20)))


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


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Pushes the singular values of each band of rows towards 1, by Newton-Schulz steps.

    Whole, a large matrix would cost a CPU more than the rest of the step.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    x = wide.reshape(-1, _BAND_ROWS if wide.shape[1] % _BAND_ROWS == 0 else wide.shape[1], wide.shape[2])
    # The steps act on the small, square product of a band with itself, and the band is changed once.
    gram = x @ x.mT
    energy = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-24
    identity = torch.eye(x.shape[1], device=x.device)
    gram, change = gram / energy, identity * energy.rsqrt()
    for last in (False, False, False, False, True):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315).add_(identity, alpha=3.4445)
        gram, change = gram if last else factor @ gram @ factor, factor @ change
    x = (change @ x).view(wide.shape)
    return (x.mT if tall else x).contiguous()
