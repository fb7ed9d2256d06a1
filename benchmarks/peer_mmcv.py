"""Times one of mmcv's operators. Runs in mmrotate's environment.

Usage: peer_mmcv.py OPERATOR GIVEN.npz. Each line on stdin is answered with one run's seconds.
"""

import sys
import time

import numpy as np
import torch
from mmcv import ops

given = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[2]).items()}
boxes, rois = given["boxes"], torch.nn.functional.pad(given["boxes"], (1, 0))
call = {
    "iou": lambda: ops.box_iou_rotated(boxes, boxes),
    "nms": lambda: ops.nms_rotated(boxes, given["scores"], 0.1),
    "roi_align": lambda: ops.RoIAlignRotated(7, 1 / 4, 2, clockwise=True)(given["features"], rois),
}[sys.argv[1]]

for _ in sys.stdin:
    started = time.perf_counter()
    call()
    print("seconds", time.perf_counter() - started, flush=True)
