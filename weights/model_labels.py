"""Has models label the cars and pools of NAIP's towns in a run's pack. Usage: model_labels.py RUN MODEL...

All else in the towns is then taught as background. Use models that were never taught such labels: one that was
repeats their errors, and more confidently.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rsdet.checkpoints.store import load_model
from rsdet.detection.forward import predict_batch
from rsdet.geometry.boxes import canonical
from rsdet.geometry.detections import NMS_IOU, Detections
from rsdet.geometry.nms import rotated_nms
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.assignment.targets import Targets
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.data.augment import CropTransform
from rsdet.training.data.pack import open_pack, write_labels

TAUGHT = ("small-vehicle", "swimming-pool")  # the few boxes of a rarer class would be repeated often, errors and all
SURE, UNSURE = 0.5, 0.25  # mean scores over the models and views; a box between them is taught neither way
SAME_IOU = 0.4
VIEWS = [  # of scenes that are 512 pixels wide to the model
    CropTransform(np.array([256.0, 256.0]), zoom, quarter * math.pi / 2, False, round(512 * zoom))
    for quarter, zoom in enumerate((1, 1.25, 1, 1.25))
]


def seen(scene, model, view):
    """What the model finds in that view, in the scene's pixels."""
    pixels = torch.from_numpy(view.render(scene))[None]
    rows = predict_batch(model.detector, model.info, pixels, torch.float32, 0.1)[0].rows()
    rows[:, :2] = torch.from_numpy((rows[:, :2].numpy() - view.size / 2) @ np.linalg.inv(view.linear).T + view.centre)
    rows[:, 2:4] /= view.zoom
    rows[:, 4] -= view.turn_rad
    return Detections.from_rows(rows.float())


def model_labelled(scene, models):
    opinions, classes = [seen(scene, model, view) for model in models for view in VIEWS], models[0].info.classes
    found = Detections.join(opinions)
    best = found.suppress(NMS_IOU)
    own, other, iou = sparse_iou(best.boxes, found.boxes)
    votes = found.scores[other] * (iou > SAME_IOU) * (best.labels[own] == found.labels[other])
    scores = torch.zeros(len(best)).index_add_(0, own, votes) / len(opinions)
    # The scene's labelled classes are those that it is taken to lack, but a few scenes do show an airfield.
    is_plane = (best.labels == classes.index("plane")) & (scores > SURE)
    scores *= ~scene.targets.labelled[best.labels] | is_plane
    best = replace(best, scores=scores)[rotated_nms(best.boxes, scores, SAME_IOU)]  # one class for each object
    taught = (best.scores > SURE) & torch.tensor([name in TAUGHT for name in classes])[best.labels]
    boxes, is_unsure = canonical(best.boxes), ~taught & (best.scores > UNSURE)
    every_class = torch.ones_like(scene.targets.labelled)
    return replace(scene, targets=Targets(boxes[taught], best.labels[taught], every_class, boxes[is_unsure]))


def main(run, *paths):
    pack, models = RunFolder(Path(run)).pack, [*map(load_model, paths)]
    scenes = [model_labelled(scene, models) if scene.source.endswith("naip") else scene for scene in open_pack(pack)]
    write_labels(scenes, [scene.read.grid for scene in scenes], 3, pack)


if __name__ == "__main__":
    main(*sys.argv[1:])
