"""How a model that was trained on small crops finds objects too long for one.

It was shown those objects reduced, so it looks for them in a reduced copy of each tile, which has
a ninth of the pixels. The two ranges of length overlap, and NMS settles what both report.
"""

import functools

import torch
from torch import Tensor

from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import suppress, where
from rsdet.geometry.overlap import sparse_iou

REDUCTION = 3
SHORTEST_REDUCED_SHARE = 0.55  # of the crop's side
_LONGEST_UNREDUCED_SHARE = 1.1
_FRAGMENT_SHARE = 0.6  # of a box's area that lies in a longer one
_FRAGMENT_SCORE_RATIO = 0.8


def reduce(pixels: Tensor) -> Tensor:
    """The means of whole squares of (B, H, W, C) pixels."""
    height, width = (side // REDUCTION * REDUCTION for side in pixels.shape[1:3])
    # Strided sums, rows first: a pooling layer is several times slower on so few channels.
    rows = functools.reduce(torch.add, (pixels[:, at:height:REDUCTION, :width].float() for at in range(REDUCTION)))
    return functools.reduce(torch.add, (rows[:, :, at::REDUCTION] for at in range(REDUCTION))) / REDUCTION**2


def join_ranges(unreduced: Detections, reduced: Detections, crop_px: int) -> Detections:
    """Both are in the tile's pixels, and have been through NMS."""
    short = unreduced[unreduced.boxes[:, 2] < _LONGEST_UNREDUCED_SHARE * crop_px]
    long = reduced[reduced.boxes[:, 2] > SHORTEST_REDUCED_SHARE * crop_px]
    # A long ship's bow, seen close up, can outscore the whole ship.
    part, whole, iou = sparse_iou(short.boxes, long.boxes)
    part_area, whole_area = short.boxes[part, 2:4].prod(1), long.boxes[whole, 2:4].prod(1)
    inside = iou * (part_area + whole_area) / (1 + iou) > _FRAGMENT_SHARE * part_area
    same_class = short.labels[part] == long.labels[whole]
    fragment = inside & (iou < 0.5) & same_class & (long.scores[whole] > _FRAGMENT_SCORE_RATIO * short.scores[part])
    both = Detections.join([short, long])
    is_fragment = torch.zeros_like(both.labels, dtype=torch.bool).index_fill_(0, part[fragment], True)
    clash = where(same_class & (iou > NMS_IOU) & ~is_fragment[part])
    first, second = part[clash], whole[clash] + short.labels.shape[0]
    leads = both.scores[first] >= both.scores[second]
    kept = suppress(both.scores, first.where(leads, second), second.where(leads, first))
    return both[kept[~is_fragment[kept]]]
