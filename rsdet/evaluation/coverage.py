"""Finds the ground that nobody labelled, in a raster that came without an area of interest.

Scoring only near the labels would hide the false alarms on empty ground, and scoring everywhere would count
every unlabelled object as one. So only this is left out: ground away from the labels that is filled with
detections as confident as the typical hit, by a detector whose confident boxes among the labels are right.
"""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from rsdet.evaluation.matching import GroundTruth, Quads, best_overlaps, sides
from rsdet.evaluation.results import Results, indices_by_group

PARTLY_LABELLED = "scenes' ground that has many confident detections and no labels"
_REACH_PX, _GAP_REACHES = 64, 3
_FEWEST_UNLABELLED, _SMALLEST_SHARE_OF_HITS = 5, 0.1
_TRUSTED_PRECISION = 0.8


def on_unlabelled_ground(results: Results, truth: GroundTruth, may_be_partial: Sequence[bool]) -> NDArray[np.bool_]:
    """Marks the detections that lie on such ground. `may_be_partial` has a value for each scene."""
    left_out = np.zeros(len(results.score), bool)
    if not any(may_be_partial) or not (matched := best_overlaps(results, truth)[0] >= 0).any():
        return left_out
    confident, centres = results.score >= np.median(results.score[matched]), results.quads.mean(1)
    reach = max(_REACH_PX, float(np.median(sides(truth.quads)[:, 0])))
    scenes = len(may_be_partial)
    among_labels, doubtful = np.ones(len(results.score), bool), []
    for scene, (chosen, labels) in enumerate(
        zip(results.by_scene(scenes), indices_by_group(truth.scene, scenes), strict=True)
    ):
        if may_be_partial[scene]:
            ground = _ground_around(truth.quads[labels], reach, margin=0)
            among_labels[chosen] = matched[chosen] | shapely.intersects_xy(ground, *centres[chosen].T)
            doubtful.append(chosen)
    strays = confident & ~among_labels
    trusted = matched[confident & among_labels].mean() >= _TRUSTED_PRECISION
    if not trusted or strays.sum() < max(_FEWEST_UNLABELLED, _SMALLEST_SHARE_OF_HITS * (confident & matched).sum()):
        return left_out
    for chosen in doubtful:
        quads = results.quads[chosen[strays[chosen]]]
        patches = shapely.get_parts(_ground_around(quads, reach, margin=2 * reach))
        inside = shapely.STRtree(patches).query(shapely.points(quads.mean(1)), "intersects")[1]
        filled = shapely.union_all(patches[np.bincount(inside, minlength=len(patches)) >= _FEWEST_UNLABELLED])
        left_out[chosen] = ~among_labels[chosen] & shapely.intersects_xy(filled, *centres[chosen].T)
    return left_out


def _ground_around(quads: Quads, reach: float, margin: float) -> shapely.Geometry:
    """The boxes, the short gaps between them, and a margin."""
    gap = _GAP_REACHES * reach
    grown = shapely.box(*(quads.min(1) - gap).T, *(quads.max(1) + gap).T)
    return shapely.union_all(grown).buffer(margin - gap, join_style="mitre")
