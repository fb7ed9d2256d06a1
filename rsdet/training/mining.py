"""Hard-negative mining: finds where the model so far makes false alarms, so that later crops show those places."""

import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.checkpoints.info import ModelInfo
from rsdet.geometry.detections import Detections
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.assignment.targets import Targets
from rsdet.models.detector import Detector
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.models.preprocess import network_input
from rsdet.training.data.augment import CropTransform
from rsdet.training.data.batches import Batch, Crop
from rsdet.training.data.object_sampler import ObjectSampler

_WINDOW, _WINDOWS_AT_ONCE = 512, 4
_MOST_COVERINGS = 2  # of the labelled ground: more windows would only find the same places again
_CONFIDENT, _NEAR_IOU = 0.3, 0.1
_UNLABELLED_CROWD = 6  # this many of one class in a window are more likely a gap in the labels


def mine(
    detector: Detector, info: ModelInfo, sampler: ObjectSampler, pixels: float, dtype: torch.dtype, seed: int
) -> NDArray[np.float64]:
    """Looks at about that many pixels. Each row is a scene's number, and a false alarm's x, y and length."""
    device = next(detector.parameters()).device
    model = optimize_for_inference(detector, device, dtype)
    if info.taught_by_fit and isinstance(model, Detector):
        model.rpn.keep_to_peaks()
    rng, rows = np.random.default_rng([sampler.settings.seed, seed, 2]), []
    pixels = min(pixels, _MOST_COVERINGS * sum(scene.areas.sum() for scene in sampler.scenes))
    for _ in range(int(pixels / _WINDOW**2 / _WINDOWS_AT_ONCE)):
        places = [sampler.anywhere(rng) for _ in range(_WINDOWS_AT_ONCE)]
        crops = [
            Crop(sampler.scenes[number], CropTransform(centre, scale, 0, False, _WINDOW), None)
            for number, centre, scale in places
        ]
        batch = Batch.of(crops).to(device)
        images = network_input(batch.pixels, info.mean, info.std).to(dtype)
        with torch.inference_mode():
            detections = model.predict(images, [(_WINDOW, _WINDOW)] * len(crops), min_score=_CONFIDENT)
        for (number, centre, scale), found, targets in zip(places, detections, batch.targets, strict=True):
            for x, y, length in false_alarms(found, targets).boxes[:, :3].tolist():
                rows.append([number, *centre + (np.array([x, y]) - _WINDOW / 2) / scale, length / scale])
    return np.array(rows).reshape(-1, 4)


def false_alarms(found: Detections, targets: Targets) -> Detections:
    """The most confident one of each labelled class, among boxes that lie on no label. `found` is best first."""
    near, _, iou = sparse_iou(found.boxes, torch.cat([targets.boxes, targets.ignore_boxes]))
    found = found[targets.labelled[found.labels].index_fill(0, near[iou > _NEAR_IOU], False)]
    same_class = found.labels[:, None] == found.labels
    return found[~same_class.tril(-1).any(1) & (same_class.sum(1) < _UNLABELLED_CROWD)]
