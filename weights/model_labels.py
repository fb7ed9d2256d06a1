"""Has a model label the cars and pools of scenes that nobody labelled.

All else in them is then taught as background. Left untaught, a long run finds ever more false cars there.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rsdet.checkpoints.info import ModelInfo
from rsdet.detection.forward import predict_batch
from rsdet.geometry.boxes import canonical
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.assignment.targets import Targets
from rsdet.models.detector import Detector
from rsdet.training.data.augment import CropTransform
from rsdet.training.data.scene import TrainingScene

TAUGHT = ("small-vehicle", "swimming-pool")  # the few boxes of a rarer class would be repeated often, errors and all
SURE, UNSURE = 0.7, 0.45  # mean scores over the views; a box between them is taught neither way
SAME_IOU, SCENES_AT_ONCE = 0.4, 32
VIEWS = [  # of scenes that are 512 pixels wide to the model
    CropTransform(np.array([256.0, 256.0]), zoom, quarter * math.pi / 2, False, round(512 * zoom))
    for quarter, zoom in enumerate((1, 1.25, 1, 1.25))
]


@torch.no_grad()
def model_labelled(scenes: Sequence[TrainingScene], detector: Detector, info: ModelInfo) -> list[TrainingScene]:
    device, labelled = next(detector.parameters()).device, []
    for first in range(0, len(scenes), SCENES_AT_ONCE):
        some, by_view = scenes[first : first + SCENES_AT_ONCE], []
        for view in VIEWS:
            pixels = torch.from_numpy(np.stack([view.render(scene) for scene in some])).to(device)
            by_view.append([_in_scene(own, view) for own in predict_batch(detector, info, pixels, torch.float32, 0.1)])
        labelled += [_voted(scene, Detections.join(own), info) for scene, *own in zip(some, *by_view, strict=True)]
    return labelled


def _in_scene(found: Detections, view: CropTransform) -> Detections:
    rows = found.rows()
    rows[:, :2] = torch.from_numpy((rows[:, :2].numpy() - view.size / 2) @ np.linalg.inv(view.linear).T + view.centre)
    rows[:, 2:4] /= view.zoom
    rows[:, 4] -= view.turn_rad
    return Detections.from_rows(rows.float())


def _voted(scene: TrainingScene, found: Detections, info: ModelInfo) -> TrainingScene:
    best = found.suppress(NMS_IOU)
    own, other, iou = sparse_iou(best.boxes, found.boxes)
    votes = found.scores[other] * (iou > SAME_IOU) * (best.labels[own] == found.labels[other])
    scores = torch.zeros(len(best)).index_add_(0, own, votes) / len(VIEWS)
    # The scene's labelled classes are those that it is taken to lack, but a few scenes do show an airfield.
    is_plane = (best.labels == info.classes.index("plane")) & (scores > SURE)
    scores *= ~scene.targets.labelled[best.labels] | is_plane
    best = replace(best, scores=scores)[rotated_nms(best.boxes, scores, SAME_IOU)]  # one class for each object
    taught = (best.scores > SURE) & torch.tensor([name in TAUGHT for name in info.classes])[best.labels]
    boxes, is_unsure = canonical(best.boxes), ~taught & (best.scores > UNSURE)
    every_class = torch.ones_like(scene.targets.labelled)
    return replace(scene, targets=Targets(boxes[taught], best.labels[taught], every_class, boxes[is_unsure]))
