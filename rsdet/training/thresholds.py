"""A model's default score thresholds, from its validation."""

import numpy as np

from rsdet.evaluation.metrics import HIT, IGNORED, Scores

_LOWEST, _HIGHEST = 0.2, 0.95
_TRUSTED_OBJECTS = 30  # with this many, a class's own threshold counts as much as the shared one
_MISSED_SHARE, _BELOW_HITS = 0.05, 0.7


def choose_thresholds(scores: Scores, whole_scenes: bool) -> tuple[float, dict[str, float]]:
    """One for all classes, and for each class the one at which as many objects are reported as were labelled."""
    shared, by_class = max(scores.shared_threshold(), _LOWEST), {}
    for label in np.flatnonzero(scores.objects):
        objects, is_class = scores.objects[label], scores.found.label == label
        ranked = np.append(scores.found.score[is_class & (scores.outcome != IGNORED)], np.zeros(objects + 1))
        counting = ranked[objects - 1 : objects + 1].mean()
        hits = scores.found.score[is_class & (scores.outcome == HIT)]
        if len(hits):  # false alarms far below nearly every hit must not make up for objects that are never found
            counting = max(counting, _BELOW_HITS * np.quantile(hits, _MISSED_SHARE))
        weight = objects / (objects + _TRUSTED_OBJECTS)
        threshold = weight * counting + (1 - weight) * shared
        hits = hits[hits >= threshold]
        if not whole_scenes and len(hits):
            # Other ground will add false alarms that validation never met, so go as high as the objects allow.
            threshold = np.quantile(hits, _MISSED_SHARE) * weight + (1 - weight) * threshold
        by_class[scores.found.classes[label]] = round(float(np.clip(threshold, _LOWEST, _HIGHEST)), 2)
    return shared, by_class
