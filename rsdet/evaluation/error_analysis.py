"""What went wrong, at each class's best score threshold: as a layer, and as a confusion matrix."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rsdet.datasets.labelled import LabelledScene
from rsdet.errors import OutputError
from rsdet.evaluation.matching import best_overlaps
from rsdet.evaluation.metrics import HIT, IGNORED, Scores
from rsdet.evaluation.results import indices_by_group
from rsdet.imagery.ground import PIXELS_AS_MAP
from rsdet.imagery.scene import Scene

if TYPE_CHECKING:
    from rsdet.outputs.provenance import Provenance


def confusion_matrix(scores: Scores) -> NDArray[np.intp]:
    """Rows are labels and columns detections; the last of each is the background."""
    counted = scores.confident() & (scores.outcome != IGNORED)
    results, truth, hit = scores.found.keep(counted), scores.truth, scores.outcome[counted] == HIT
    background, missed = len(results.classes), scores.missed()
    # A false alarm that lies on a missed object of another class is that object, misnamed.
    target, _ = best_overlaps(results, truth, same_class=False)
    candidates = np.flatnonzero(~hit & np.isin(target, missed))
    candidates = candidates[np.argsort(-results.score[candidates])]
    misnamed = candidates[np.unique(target[candidates], return_index=True)[1]]
    misnamed = misnamed[truth.label[target[misnamed]] != results.label[misnamed]]
    row = np.where(hit, results.label, background)
    row[misnamed] = truth.label[target[misnamed]]
    matrix = np.zeros((background + 1, background + 1), np.intp)
    np.add.at(matrix, (row, results.label), 1)
    np.add.at(matrix[:, background], truth.label[np.setdiff1d(missed, target[misnamed])], 1)
    return matrix


def write_errors(path: Path, scores: Scores, scenes: Sequence[LabelledScene], provenance: Provenance) -> None:
    """Hits and false alarms have the detection's shape, and misses the label's."""
    from rsdet.outputs.features import as_layer, features  # GeoPandas is slow to import
    from rsdet.outputs.layers import write_layer

    counted, missed = scores.confident() & (scores.outcome != IGNORED), scores.missed()
    results, truth = scores.found.keep(counted), scores.truth
    nothing = np.full(len(missed), np.nan)
    outcomes = np.where(scores.outcome[counted] == HIT, "hit", "false alarm")
    table = {
        "outcome": np.concatenate([outcomes, ["miss"] * len(missed)]).astype(object),
        "class": np.array(results.classes, object)[np.concatenate([results.label, truth.label[missed]])],
        "score": np.concatenate([results.score, nothing]),
        "iou": np.concatenate([np.where(scores.target >= 0, scores.iou, np.nan)[counted].round(3), nothing]),
    }
    quads, scene_of = (
        np.concatenate([results.quads, truth.quads[missed]]),
        np.concatenate([results.scene, truth.scene[missed]]),
    )
    layers = []
    for scene, in_scene in zip(scenes, indices_by_group(scene_of, len(scenes)), strict=True):
        ground = None
        if scene.image:
            with Scene(str(scene.image)) as raster:
                ground = raster.ground
        on_map = ground.to_map(quads[in_scene]) if ground else quads[in_scene] * PIXELS_AS_MAP
        layers.append(features(on_map, {name: values[in_scene] for name, values in table.items()}, scene.name, ground))
    if len({layer.crs is None for layer in layers}) > 1:
        raise OutputError(
            f"{path} cannot hold both scenes that are on the map and scenes that are not; score them apart."
        )
    write_layer(provenance.attach(as_layer(layers)), path)
