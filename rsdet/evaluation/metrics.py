"""Average precision, and the figures that go with it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rsdet.evaluation.matching import MIN_IOU, GroundTruth, best_overlaps, sides
from rsdet.evaluation.results import Results

METRICS = ("voc07", "voc12")
HIT, FALSE_ALARM, IGNORED = 1, 0, -1
_IOUS = np.arange(10, 20) / 20
_THRESHOLDS = np.arange(5, 19) / 20
_ASPECT_EDGES = (1, 2, 3, 5, 8, math.inf)
_SIZE_EDGES_PX = (0, 16, 32, 96, math.inf)


@dataclass(frozen=True)
class Curve:
    """Precision and recall after each detection, by falling score."""

    precision: NDArray[np.float64]
    recall: NDArray[np.float64]

    @classmethod
    def of(cls, outcome: NDArray[np.int8], objects: int) -> Curve:
        hits = np.cumsum(outcome[outcome != IGNORED] == HIT)
        return cls(hits / np.arange(1, len(hits) + 1), hits / objects)

    def average_precision(self, metric: str) -> float:
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        if metric == "voc12":
            return float(envelope @ np.diff(self.recall, prepend=0))
        # i * 0.1 and not i / 10: the official tools' recall of exactly 0.3 just misses its point.
        return float(np.append(envelope, 0)[np.searchsorted(self.recall, np.arange(11) * 0.1)].mean())


class Scores:
    """`results` and `truth` share their scene and class numbers."""

    def __init__(self, results: Results, truth: GroundTruth, *, metric: str, strictly_above: bool) -> None:
        self.found = results.keep(np.lexsort((-results.score, results.label)))
        self.truth, self.metric, self.strictly_above = truth, metric, strictly_above
        self.target, self.iou = best_overlaps(self.found, truth)
        starts = np.searchsorted(self.found.label, np.arange(len(results.classes) + 1))
        self._of_class = [slice(*span) for span in itertools.pairwise(starts)]
        self.objects = self._count(~truth.ignored)
        outcomes = [self._outcomes(threshold) for threshold in _IOUS]
        self.outcome = outcomes[0]
        self.curves: dict[str, Curve] = {}
        self.classes: dict[str, dict[str, Any]] = {}
        self.thresholds = np.full(len(results.classes), math.inf)
        for label in np.flatnonzero(self.objects):
            of_class, name = self._of_class[label], results.classes[label]
            curves = [Curve.of(outcome[of_class], self.objects[label]) for outcome in outcomes]
            by_iou = [curve.average_precision(metric) for curve in curves]
            self.curves[name] = curves[0]
            self.classes[name] = {
                "ap": by_iou[0],
                **{f"ap50_{kind}": curves[0].average_precision(kind) for kind in METRICS},
                "ap75": by_iou[5],
                "ap50_95": float(np.mean(by_iou)),
                "objects": int(self.objects[label]),
                "detections": int(of_class.stop - of_class.start),
                **self._count_and_length_errors(int(label)),
                **_best_threshold(curves[0], self.found.score[of_class][self.outcome[of_class] != IGNORED]),
            }
            if self.classes[name]["best_score"] is not None:
                self.thresholds[label] = self.classes[name]["best_score"]

    def summary(self) -> dict[str, Any]:
        keys = {
            "map": "ap",
            "map50_voc07": "ap50_voc07",
            "map50_voc12": "ap50_voc12",
            "map75": "ap75",
            "map50_95": "ap50_95",
        }
        found_sides, truth_sides = sides(self.found.quads), sides(self.truth.quads)
        aspects = [length / np.maximum(width, 1e-9) for length, width in (found_sides.T, truth_sides.T)]
        sizes = [np.sqrt(both.prod(1)) for both in (found_sides, truth_sides)]
        return {
            **{key: float(np.mean([row[column] for row in self.classes.values()])) for key, column in keys.items()},
            "classes": self.classes,
            "by_aspect_ratio": self._by_range(aspects[0].clip(1), aspects[1].clip(1), _ASPECT_EDGES),
            "by_size_px": self._by_range(sizes[0], sizes[1], _SIZE_EDGES_PX),
        }

    def shared_threshold(self) -> float:
        """One score threshold for all classes: the middle of those with nearly the best F1 over all objects.

        A mean over classes would let a few large, sure objects set it too high for a thousand cars.
        """
        counted = self.objects[self.found.label] > 0
        outcome = np.where(self.found.score[counted] >= _THRESHOLDS[:, None], self.outcome[counted], IGNORED)
        f1 = 2 * (outcome == HIT).sum(1) / ((outcome != IGNORED).sum(1) + self.objects.sum())
        return round(float(np.median(_THRESHOLDS[f1 >= 0.95 * f1.max()])), 2)

    def confident(self) -> NDArray[np.bool_]:
        """The detections at or above their class's best score threshold."""
        return np.asarray(self.found.score >= self.thresholds[self.found.label])

    def missed(self) -> NDArray[np.intp]:
        """The objects that no confident detection found."""
        hit = self.target[self.confident() & (self.outcome == HIT)]
        return np.setdiff1d(np.flatnonzero(~self.truth.ignored & (self.truth.label >= 0)), hit)

    def _count_and_length_errors(self, label: int) -> dict[str, Any]:
        """Of the detections that `detect` would report. Errors are shares of the true value, and signed if a bias."""
        of_class, reported = self._of_class[label], self.found.reported
        counted = (self.outcome[of_class] != IGNORED) & (True if reported is None else reported[of_class])
        hits = counted & (self.outcome[of_class] == HIT)
        lengths = sides(self.found.quads[of_class][hits])[:, 0]
        errors = lengths / sides(self.truth.quads[self.target[of_class][hits]])[:, 0] - 1
        return {
            "count": int(counted.sum()),
            "count_error": float(counted.sum() / self.objects[label] - 1),
            "length_error": float(np.abs(errors).mean()) if len(errors) else None,
            "length_bias": float(errors.mean()) if len(errors) else None,
        }

    def _count(self, chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
        return np.bincount(self.truth.label[chosen & (self.truth.label >= 0)], minlength=len(self.found.classes))

    def _passes(self, threshold: float) -> NDArray[np.bool_]:
        return self.iou > threshold if self.strictly_above else self.iou >= threshold

    def _outcomes(self, threshold: float) -> NDArray[np.int8]:
        """An object goes to its best-scoring detection; further ones are false alarms."""
        passing = np.flatnonzero(self._passes(threshold))
        outcome = np.full(len(self.iou), FALSE_ALARM, np.int8)
        outcome[passing[np.unique(self.target[passing], return_index=True)[1]]] = HIT
        outcome[passing[self.truth.ignored[self.target[passing]]]] = IGNORED
        return outcome

    def _by_range(
        self, found_value: NDArray[np.float64], truth_value: NDArray[np.float64], edges: Sequence[float]
    ) -> dict[str, dict[str, Any]]:
        """A detection belongs where its object does or, without one, where its own shape puts it."""
        value = np.where(self._passes(MIN_IOU), truth_value[self.target], found_value)
        ranges = {}
        for low, high in itertools.pairwise(edges):
            objects = self._count(~self.truth.ignored & (truth_value >= low) & (truth_value < high))
            outcome = np.where((value >= low) & (value < high), self.outcome, IGNORED)
            by_class = {
                self.found.classes[label]: Curve.of(outcome[self._of_class[label]], objects[label]).average_precision(
                    self.metric
                )
                for label in np.flatnonzero(objects)
            }
            mean = float(np.mean(list(by_class.values()))) if by_class else None
            ranges[f"{low}-{high}" if high < math.inf else f"{low}+"] = {
                "map": mean,
                "objects": int(objects.sum()),
                "classes": by_class,
            }
        return ranges


def _best_threshold(curve: Curve, scores: NDArray[np.float64]) -> dict[str, float | None]:
    """The score threshold with the highest F1, and the precision and recall there."""
    if not len(scores):
        return {"precision": 0.0, "recall": 0.0, "best_score": None}
    f1 = curve.precision * curve.recall / np.maximum(curve.precision + curve.recall, 1e-300)
    f1[:-1][scores[:-1] == scores[1:]] = -1  # no threshold parts equal scores
    best = int(f1.argmax())
    return {
        "precision": float(curve.precision[best]),
        "recall": float(curve.recall[best]),
        "best_score": float(scores[best]),
    }
