"""Runs sahi with an untrained YOLO26 OBB model over a scene. Usage: peer_sahi.py SIZE SCENE."""

import os
import sys

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}

import numpy as np
import torch
from PIL import Image
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction
from ultralytics import YOLO

Image.MAX_IMAGE_PIXELS = None
yolo = YOLO(f"yolo26{sys.argv[1]}-obb.yaml")
model = AutoDetectionModel.from_pretrained("ultralytics", model=yolo, device="cpu", image_size=1024)
model.perform_inference(np.zeros((64, 64, 3), np.uint8))
torch.set_num_threads(os.cpu_count())  # ultralytics leaves one core idle, from its first call on
overlaps = dict.fromkeys(("overlap_height_ratio", "overlap_width_ratio"), 200 / 1024)
get_sliced_prediction(sys.argv[2], model, 1024, 1024, **overlaps, perform_standard_pred=False)
assert torch.get_num_threads() == os.cpu_count(), "YOLO did not get every core"
