"""Times an untrained YOLO26 OBB model as `yolo predict` runs it. Runs in an environment with ultralytics.

Usage: peer_yolo.py SIZE TILE.png. Each line on stdin is answered with one run's seconds.
"""

import os
import sys
import time

os.environ["YOLO_OFFLINE"] = "true"

import cv2
import torch
from ultralytics import YOLO

model, tile = YOLO(f"yolo26{sys.argv[1]}-obb.yaml"), cv2.imread(sys.argv[2])
model.predict(tile, imgsz=1024, device="cpu", verbose=False)
torch.set_num_threads(os.cpu_count())  # ultralytics leaves one core idle

for _ in sys.stdin:
    started = time.perf_counter()
    model.predict(tile, imgsz=1024, device="cpu", verbose=False)
    print("seconds", time.perf_counter() - started, flush=True)
