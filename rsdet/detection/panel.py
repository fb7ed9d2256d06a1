"""All the detectors that look at a tile."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rsdet.detection.predictor import Predictor, TileDetector
from rsdet.geometry.detections import Detections
from rsdet.support.image_ops import Pixels


class Panel:
    """Shows each tile to every member, and mirrored too if asked, as if they were one detector.

    Each showing has class numbers of its own, so that seams are mended within it and not across.
    """

    def __init__(self, members: Sequence[TileDetector], flip: bool) -> None:
        self.showings = list(itertools.product(members, (False, True)[: 1 + flip]))
        self._first_labels = [0, *itertools.accumulate(len(member.classes) for member, _ in self.showings)]

    @property
    def fingerprint(self) -> str:
        return " ".join(f"{member.fingerprint} {mirrored}" for member, mirrored in self.showings)

    @property
    def device(self) -> torch.device | None:
        """None if a member is not rsdet's own."""
        devices = [member.device if isinstance(member, Predictor) else None for member, _ in self.showings]
        return devices[0] if len(set(devices)) == 1 else None

    def look(self, tiles: Sequence[Pixels], min_score: float) -> list[Tensor]:
        """Each tile's `Detections.rows`."""
        parts: list[list[Tensor]] = [[] for _ in tiles]
        for (member, mirrored), first_label in zip(self.showings, self._first_labels, strict=False):
            shown = [np.ascontiguousarray(pixels[:, ::-1]) if mirrored else pixels for pixels in tiles]
            found = (
                member.many(shown, min_score)
                if isinstance(member, Predictor)
                else [member(pixels, min_score) for pixels in shown]
            )
            for own, pixels, rows in zip(parts, tiles, (each.rows() for each in found), strict=True):
                if mirrored:
                    rows[:, 0], rows[:, 4] = pixels.shape[1] - rows[:, 0], -rows[:, 4]
                rows[:, 6] += first_label
                own.append(rows)
        return [torch.cat(own) for own in parts]

    def by_showing(self, found: Detections) -> list[Detections]:
        own = (
            found[(found.labels >= first) & (found.labels < end)]
            for first, end in itertools.pairwise(self._first_labels)
        )
        return [replace(part, labels=part.labels - first) for part, first in zip(own, self._first_labels, strict=False)]
