"""Muon for the hidden layers' matrices, and AdamW for everything else."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_SMALLEST_MATRIX_SIDE = 32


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


def build_optimisers(model: nn.Module, weight_decay: float) -> list[torch.optim.Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    others = [parameter for parameter in trained if not _is_matrix(parameter)]
    return [Muon(filter(_is_matrix, trained), weight_decay), torch.optim.AdamW(others, weight_decay=0, fused=True)]


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= _SMALLEST_MATRIX_SIDE


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes the singular values towards 1, by Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).contiguous()
