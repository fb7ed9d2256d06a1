"""Times an untrained YOLO26 OBB model as `yolo predict` runs it. Runs in an environment with ultralytics.

Usage: peer_yolo.py SIZE TILE.png pytorch|onnx|openvino. Each line on stdin is answered with one run's seconds.
"""

import os
import sys
import time
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its maker

import cv2  # noqa: E402
import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402

size, tile, form = sys.argv[1:]
os.chdir(Path(tile).parent)
model, pixels = YOLO(f"yolo26{size}-obb.yaml"), cv2.imread(tile)
if form != "pytorch":
    # Untrained, its signal fades to almost nothing, which is no fair input for another runtime.
    model.model.train()
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.model(torch.from_numpy(pixels[:256, :256]).permute(2, 0, 1)[None] / 255)
    model = YOLO(model.export(format=form, imgsz=1024, **({"simplify": False} if form == "onnx" else {})), task="obb")
# No box passes, so YOLO pays nothing for NMS. Random boxes would cost it far more than trained ones.
options = {"imgsz": 1024, "device": "cpu", "verbose": False, "conf": 1.0}
model.predict(pixels, **options)
torch.set_num_threads(os.cpu_count())  # ultralytics leaves one core idle

for _ in sys.stdin:
    started = time.perf_counter()
    model.predict(pixels, **options)
    print("seconds", time.perf_counter() - started, flush=True)
