"""Whether the pixels under a box look the same on the other date. This needs no model."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rsdet.analysis.change.grid import GridReader, detail
from rsdet.imagery.ground import Points

_SHORT_SIDE_PX, _LONG_SIDE_PX = 16, 96  # a larger box is compared at a coarser scale
_MARGIN_PX = 1  # takes in the object's outline, which may be all that a plain roof shows
_SEARCH_PX = 1  # for what registration leaves
_CONTEXT_PX = 4  # for the filters
_FINEST_SIGMA_PX = 0.7  # evens out noise and sharpness
_LEAST_CONTRAST = 0.5  # exposure explains a pattern that is this faint; a fainter one is a stain or a marking


def likeness(here: GridReader, there: GridReader, box: NDArray[np.float64], shift: Points) -> float:
    """The correlation of a box's pixels with those at `shift` from it on the other date, from -1 to 1."""
    step = max(1, box[3] / _SHORT_SIDE_PX, box[2] / _LONG_SIDE_PX)
    size = (box[2:4] / step).round().astype(int)
    width, height = size + 2 * (_MARGIN_PX + _SEARCH_PX + _CONTEXT_PX)
    first, first_valid = here.read(box[:2], width, height, step, box[4])
    second, second_valid = there.read(box[:2] + shift, width, height, step, box[4])
    searched, inner = (np.s_[border:-border, border:-border] for border in (_CONTEXT_PX, _CONTEXT_PX + _SEARCH_PX))
    valid = (first_valid & second_valid)[inner]
    if not valid.any():
        return 0.0
    # What is broader than the object, such as a kerb beside a car, would look alike whether it stayed or not.
    sigmas = _FINEST_SIGMA_PX, max(size[1] / 2, 1.2)
    template = detail(first, first_valid, *sigmas)[inner][valid]
    candidates = sliding_window_view(detail(second, second_valid, *sigmas)[searched], valid.shape)[..., valid]
    template, candidates = template - template.mean(), candidates - candidates.mean(-1, keepdims=True)
    contrast = np.linalg.norm(template) + 1e-6
    norms = contrast * np.maximum(np.linalg.norm(candidates, axis=-1), _LEAST_CONTRAST * contrast)
    return float((candidates @ template / norms).max())
