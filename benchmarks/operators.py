"""Rotated IoU, NMS and RoIAlign, beside mmcv's compiled ones."""

from functools import partial

import numpy as np
import torch
from measure import in_turns, peer, seconds

from rsdet.geometry.nms import rotated_nms
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.ops.roi_align import roi_align


def operators(folder):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((1, 256, 256, 256), np.float32)
    for count in (100, 2000):
        boxes = rng.uniform((0, 0, 20, 8, -1.5), (1024, 1024, 90, 30, 1.5), (count, 5)).astype(np.float32)
        scores = rng.random(count, np.float32)
        np.savez(folder / "given.npz", boxes=boxes, scores=scores, features=features)
        boxes, scores = torch.from_numpy(boxes), torch.from_numpy(scores)
        feature_map = torch.from_numpy(features).contiguous(memory_format=torch.channels_last)
        ours = {
            "iou": partial(sparse_iou, boxes, boxes),
            "nms": partial(rotated_nms, boxes, scores, 0.1),
            "roi_align": partial(roi_align, feature_map, boxes, torch.zeros(count, dtype=torch.long), 4),
        }
        for name, call in ours.items():
            with peer("MMROTATE_PYTHON", "peer_mmcv.py", name, folder / "given.npz") as theirs:
                times = in_turns({"mmcv": theirs, "ours": partial(seconds, call)}, rounds=3, warm_up=1)
            both = f"mmcv {1e3 * times['mmcv']:.2f} ms, rsdet {1e3 * times['ours']:.2f} ms"
            print(f"{name}, {count:,} boxes: {both}, {times['mmcv'] / times['ours']:.2f}x", flush=True)
