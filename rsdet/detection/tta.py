"""Every model of an ensemble on a tile, and on its mirror image for test-time augmentation."""

import itertools
from collections.abc import Sequence

from rsdet.detection.predictor import BasePredictor
from rsdet.geometry.detections import Detections
from rsdet.support.image_ops import Pixels

type TileDetections = Sequence[Detections]  # one for each variant, on the CPU and in double precision


class TTAEnsemble:
    """A *variant* is one member, with or without the flip. Variants stay apart until their seams are mended."""

    def __init__(self, members: Sequence[BasePredictor], flip: bool = False) -> None:
        self.members = members
        self.variants = list(itertools.product(members, (False, True) if flip else (False,)))

    def predict(self, tiles: Sequence[Pixels], min_score: float) -> list[TileDetections]:
        results: list[list[Detections]] = [[] for _ in tiles]
        for member, flipped in self.variants:
            batch = member.predict_batch([pixels[:, ::-1] if flipped else pixels for pixels in tiles], min_score)
            by_tile = Detections.join(batch).rows().split(list(map(len, batch)))  # one copy from a GPU serves all
            for by_variant, pixels, rows in zip(results, tiles, by_tile, strict=True):
                if flipped:
                    rows[:, 0], rows[:, 4] = pixels.shape[1] - rows[:, 0], -rows[:, 4]
                by_variant.append(Detections.from_rows(rows))
        return list(results)
