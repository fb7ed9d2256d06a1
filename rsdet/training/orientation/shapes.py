"""The upright label that an oriented object would get, and the way back.

People draw a label around an object's outline, not around its oriented box. So a plane at 45 degrees has a label that
is smaller than its box's hull. The outline is taken to be a superellipse, whose *roundness* is 0 for a rectangle,
0.5 for an ellipse and 1 for a diamond. Sizes are logarithms, so that errors are relative.
"""

import torch
from torch import Tensor

_FIT_STEPS, _FIT_RATE = 80, 0.03
_LABEL_ERROR = 0.02
_GUESS_ERRORS = torch.tensor([0.12, 0.12, 0.05])  # of the two log sides, and of the angle in radians


def label_sizes(shapes: Tensor, roundness: Tensor) -> Tensor:
    """(..., 3) shapes, which are two log sides and an angle, to their labels' (..., 2) log width and height."""
    power, angle_rad = 1 / (1 - roundness[..., None]), shapes[..., 2]
    shares = torch.stack([angle_rad.cos(), angle_rad.sin()], -1).abs().clamp(min=1e-4).log()
    along, across = (shapes[..., :1] + shares) * power, (shapes[..., 1:2] + shares.flip(-1)) * power
    return torch.logaddexp(along, across) / power


@torch.enable_grad()
def fit_to_labels(guesses: Tensor, roundness: Tensor, log_sizes: Tensor) -> Tensor:
    """The shapes nearest to the guesses that have these labels.

    Near 45 degrees a label cannot tell length from width, so there the guess decides.
    """
    change = torch.zeros_like(guesses, requires_grad=True)
    optimiser = torch.optim.Adam([change])
    for step in range(_FIT_STEPS):
        optimiser.param_groups[0]["lr"] = _FIT_RATE * (1 - step / _FIT_STEPS)
        optimiser.zero_grad()
        misfit = (label_sizes(guesses + change, roundness) - log_sizes) / _LABEL_ERROR
        (misfit.square().sum() + (change / _GUESS_ERRORS).square().sum()).backward()
        optimiser.step()
    return guesses + change.detach()
