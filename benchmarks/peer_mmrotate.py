"""Times mmrotate's Oriented R-CNN R50. Runs in mmrotate's own environment.

Usage: peer_mmrotate.py WEIGHTS.npz TILE.png. Each line on stdin is answered with one run's seconds.
"""

import sys
import time
from pathlib import Path

import cv2
import mmrotate
import numpy as np
import torch
from mmcv import Config
from mmrotate.models import build_detector

config = Config.fromfile(
    Path(mmrotate.__file__).parent / ".mim/configs/oriented_rcnn/oriented_rcnn_r50_fpn_1x_dota_le90.py"
)
model = build_detector(config.model).eval()
model.load_state_dict({name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()})
rgb = cv2.imread(sys.argv[2])[..., ::-1]
normalised = (rgb - np.array(config.img_norm_cfg["mean"])) / config.img_norm_cfg["std"]
image = torch.from_numpy(normalised).float().permute(2, 0, 1)[None].contiguous()
meta = {"img_shape": rgb.shape, "ori_shape": rgb.shape, "pad_shape": rgb.shape, "scale_factor": np.ones(4, "f")}

for _ in sys.stdin:
    started = time.perf_counter()
    with torch.no_grad():
        model.simple_test(image, [meta], rescale=True)
    print("seconds", time.perf_counter() - started, flush=True)
