"""A small picture of each labelled object, sampled on rings around its centre.

On rings, turning an object only shifts its picture, so every angle is treated alike. An *axis* is one of `AXES` steps
over a quarter turn from the label's own sides, since a box is the same after a quarter turn with its sides swapped.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rsdet.support.image_ops import as_rgb
from rsdet.training.data.augment import CropTransform
from rsdet.training.data.scene import TrainingScene

AXES = 36
STEP_RAD = math.pi / 2 / AXES
DIRECTIONS = 4 * AXES  # in a whole turn

_CHIP_PX = 72
_CHIP_SIDE = 1.5  # this and every other length here is in diagonals of the label
_EDGE_RINGS, _SYMMETRY_RADIUS, _CIRCLE_RADIUS = 16, 0.375, 0.42
# A tight label's centre lies a little off the object's axis.
_SYMMETRY_CENTRES = 0.025 * torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
_SOBEL = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])


def cut_chip(scene: TrainingScene, label: Tensor) -> Tensor:
    """An 8-bit (3, side, side) picture, whose x runs along the label's w side."""
    x, y, width, height, angle_rad = label.tolist()
    zoom = _CHIP_PX / (_CHIP_SIDE * math.hypot(width, height))
    pixels = CropTransform(np.array([x, y]), zoom, -angle_rad, False, _CHIP_PX).render(scene)
    return torch.from_numpy(as_rgb(pixels)).permute(2, 0, 1)


def sample_rings(chips: Tensor, centres: Tensor, radii: Tensor, angles_rad: Tensor) -> Tensor:
    """(N, C, R, A) samples around (N, 2) centres, at (N, R) radii and (N, A) angles. N may be 1 in those three."""
    directions = torch.stack([angles_rad.cos(), angles_rad.sin()], -1)
    grid = (centres[:, None, None] + radii[:, :, None, None] * directions[:, None]) * (2 / _CHIP_SIDE)
    return functional.grid_sample(chips, grid.expand(len(chips), -1, -1, -1), "bilinear", "border", False)


def mirror_symmetry(chips: Tensor) -> Tensor:
    """(N, AXES): how well each chip's edges match their mirror image about each axis, up to 1."""
    edges, scores = _edges(chips), []
    for centre in _SYMMETRY_CENTRES:
        rings = _ring_edges(edges, centre, _SYMMETRY_RADIUS)
        rings = rings - rings.mean(2, keepdim=True)  # circles are symmetric about every axis
        # A ring's convolution with itself is its match with each of its mirror images.
        matches = torch.fft.ifft(torch.fft.fft(rings).square().sum(1)).real[:, ::2]
        scores.append(matches / _energy(rings)[:, None])
    return torch.cat(scores, 1).unflatten(1, (-1, AXES)).amax(1)


def circularity(chips: Tensor) -> Tensor:
    """(N,): the share of each chip's edges that run in circles around its centre."""
    rings = _ring_edges(_edges(chips), torch.zeros(2), _CIRCLE_RADIUS)
    return DIRECTIONS * _energy(rings.mean(2, keepdim=True)) / _energy(rings)


def _edges(chips: Tensor) -> Tensor:
    grey = functional.pad(chips.float().mean(1, keepdim=True) / 255, (1, 1, 1, 1), "replicate")
    gradients = functional.conv2d(grey, torch.stack([_SOBEL, _SOBEL.T])[:, None])
    # The root keeps one bright neighbour from outweighing the object.
    return gradients * (gradients.square().sum(1, keepdim=True) + 1e-6).rsqrt().sqrt()


def _ring_edges(edges: Tensor, centre: Tensor, radius: float) -> Tensor:
    """Gradients as complex numbers: outwards is real, and along the ring is imaginary."""
    rings, angles_rad = torch.arange(_EDGE_RINGS) + 0.5, torch.arange(DIRECTIONS) * STEP_RAD
    x, y = sample_rings(edges, centre[None], rings[None] * radius / _EDGE_RINGS, angles_rad[None]).unbind(1)
    return torch.complex(x, y) * torch.polar(rings[:, None] ** 0.25, -angles_rad)


def _energy(rings: Tensor) -> Tensor:
    return (rings * rings.conj()).real.sum((1, 2)) + 1e-6
