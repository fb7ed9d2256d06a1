"""One box for each object, wherever the edges of the tiles fall.

A box that ends at an inner edge of its tile is a *piece*. Another tile's view of all of a piece
replaces it. The pieces left belong to objects longer than the overlap, and are joined. What is then
still seen twice is settled by score.
"""

import numpy as np
import shapely
import torch
from numpy.typing import NDArray
from torch import Tensor

from rsdet.datasets.labelled import minimum_rectangles
from rsdet.geometry.boxes import corners, from_corners, hulls, wrap_angle
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import suppress
from rsdet.geometry.overlap import intersection_area, paired_iou, touching_pairs
from rsdet.support.components import connected_components

_FAR = 1e9
# A model's box of a cut object ends near the edge, not on it.
_EDGE_PX, _EDGE_SHARE_OF_LENGTH = 3, 0.04
_SAME_OBJECT_IOU = 0.4  # of two pieces, within the ground that both their tiles show
_COMPARABLE_SCORE = 0.2  # a guess far weaker than a piece does not extend or replace it
_COVERED_SHARE = 0.6
_ALIGNED_RAD = 0.2
_TWIN_IOU = 0.7


def merge_tiles(
    detections: Detections, tile_of: Tensor, frames: Tensor, overlap: int, size: tuple[int, int]
) -> Detections:
    """`detections` is in the pixels of a (width, height) picture; `frames` are the hulls of its tiles."""
    at_border = torch.cat([frames[:, :2] <= 0, frames[:, 2:] >= frames.new_tensor(size)], 1)
    frames = torch.where(at_border, frames.new_tensor([-_FAR, -_FAR, _FAR, _FAR]), frames)
    margin = (_EDGE_PX + _EDGE_SHARE_OF_LENGTH * detections.boxes[:, 2:4].amax(1)).clamp(max=overlap / 6)
    outlines = hulls(detections.boxes)
    is_piece = _clearance(outlines, frames[tile_of]) < margin

    pieces = is_piece.nonzero()[:, 0]
    piece_frames = frames[tile_of[pieces]]
    shown = outlines[pieces].clamp(piece_frames[:, :2].repeat(1, 2), piece_frames[:, 2:].repeat(1, 2))
    piece, frame = touching_pairs(shown, frames)
    # Twice the margin, or two slightly different views of one object could each give way to the other.
    seen_better = _clearance(shown[piece], frames[frame]) > 2 * margin[pieces[piece]]
    pieces = pieces[~torch.isin(torch.arange(len(pieces)), piece[seen_better])]

    joined = _join(detections[pieces], frames[tile_of[pieces]])
    merged = Detections.join([detections[~is_piece], joined])
    views = torch.cat([tile_of[~is_piece], len(frames) + torch.arange(len(joined))])
    spare = _covered(merged, first_piece=len(merged) - len(joined))
    return merged[~spare][drop_repeats(merged[~spare], views[~spare])]


def drop_repeats(detections: Detections, view_of: Tensor, iou_threshold: float = NMS_IOU) -> Tensor:
    """NMS between views, such as tiles. Neighbours that one view told apart stay apart."""
    first, second = _rivals(detections, view_of)
    iou = paired_iou(detections.boxes[first], detections.boxes[second])
    views = int(view_of.max()) + 1 if len(view_of) else 1
    twins = iou > _TWIN_IOU
    first_in_other, second_in_other = first * views + view_of[second], second * views + view_of[first]
    told_apart = torch.isin(first_in_other, first_in_other[twins]) | torch.isin(second_in_other, first_in_other[twins])
    same = twins | ((iou > iou_threshold) & ~told_apart)
    return suppress(detections.scores, first[same], second[same])


def _clearance(inner: Tensor, outer: Tensor) -> Tensor:
    """How far each hull stays inside another; negative if it sticks out."""
    return torch.cat([inner[:, :2] - outer[:, :2], outer[:, 2:] - inner[:, 2:]], 1).amin(1)


def _rivals(detections: Detections, view_of: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs, both ways round, of nearby boxes of one class from different views."""
    outlines = hulls(detections.boxes)
    first, second = touching_pairs(outlines, outlines)
    rivals = (detections.labels[first] == detections.labels[second]) & (view_of[first] != view_of[second])
    return first[rivals], second[rivals]


def _join(pieces: Detections, frames: Tensor) -> Detections:
    if not len(pieces):
        return pieces
    first, second = _rivals(pieces, frames.unique(dim=0, return_inverse=True)[1])
    scores = torch.stack([pieces.scores[first], pieces.scores[second]])
    likely = (first < second) & (scores.amin(0) >= _COMPARABLE_SCORE * scores.amax(0))
    likely &= intersection_area(pieces.boxes[first], pieces.boxes[second]) > 0
    first, second = first[likely], second[likely]

    tiles = shapely.box(*frames.T.numpy())
    shapes = shapely.intersection(shapely.polygons(corners(pieces.boxes).numpy()), tiles)
    a, b = first.numpy(), second.numpy()
    shared = shapely.area(shapely.intersection(shapes[a], shapes[b]))
    summed = shapely.area(shapely.intersection([shapes[a], shapes[b]], [tiles[b], tiles[a]])).sum(0)
    linked = shared > _SAME_OBJECT_IOU * (summed - shared)
    if not linked.any():
        return pieces
    a, b, agreed = a[linked], b[linked], shapes.copy()
    # A box around a slanting cut overshoots. Where a neighbour sees the same ground, both must agree.
    for piece, other in zip((*a, *b), (*b, *a), strict=True):
        agreed[piece] -= tiles[other] - shapes[other]

    groups = connected_components(len(pieces), np.column_stack([a, b]))
    joined = pieces[torch.tensor([members[0] for members in groups])]
    for index, members in enumerate(groups):
        if len(members) > 1:
            joined.scores[index] = pieces.scores[members].max()
            joined.boxes[index] = _enclose(agreed[members], pieces.boxes[members])
    return joined


def _enclose(shapes: NDArray[np.object_], boxes: Tensor) -> Tensor:
    """One box around the shapes of pieces. A tip, whose own box lies askew, adds length but not width."""

    def around(parts: NDArray[np.object_]) -> Tensor:
        whole = shapely.GeometryCollection(list(parts))
        return (
            boxes[main] if whole.is_empty else from_corners(torch.from_numpy(minimum_rectangles(np.array([whole]))))[0]
        )

    main = int(shapely.area(shapes).argmax())
    aligned = (wrap_angle(2 * (boxes[:, 4] - boxes[main, 4])).abs() < 2 * _ALIGNED_RAD).numpy()
    body = around(shapes[aligned]).clone()
    if aligned.all() or body[2] < 1.5 * body[3]:  # a squarish body does not show which way the object runs
        return around(shapes)
    body[2] += 2 * boxes[:, 2:4].sum()
    return around(shapely.intersection(shapes, shapely.Polygon(corners(body).numpy())))


def _covered(detections: Detections, first_piece: int) -> Tensor:
    """Marks the pieces, listed last, that lie within a whole box or a larger piece."""
    grown = detections.boxes + detections.boxes.new_tensor([0, 0, _EDGE_PX, _EDGE_PX, 0])
    area = detections.boxes[:, 2:4].prod(1)
    piece, other = touching_pairs(hulls(detections.boxes[first_piece:]), hulls(grown))
    piece = piece + first_piece
    within = intersection_area(detections.boxes[piece], grown[other]) >= _COVERED_SHARE * area[piece]
    within &= (detections.labels[piece] == detections.labels[other]) & (
        (other < first_piece) | (area[other] > area[piece])
    )
    within &= detections.scores[other] >= _COMPARABLE_SCORE * detections.scores[piece]
    return torch.zeros(len(detections), dtype=torch.bool).index_fill_(0, piece[within], True)
