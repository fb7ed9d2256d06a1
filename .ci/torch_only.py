# /// script
# requires-python = ">=3.12"
# dependencies = [
#     "torch==2.11.*", "torchvision", "timm", "safetensors", "numpy", "opencv-python-headless", "platformdirs", "tqdm",
# ]
# ///
"""What a GPU host with an older Python and no geospatial library must be able to do."""

import importlib
import sys
from pathlib import Path

import torch

from rsdet.checkpoints.store import load_model

paths = [path for package in ("geometry", "models", "checkpoints") for path in Path("rsdet", package).rglob("*.py")]
for path in [*paths, Path("rsdet/training/trainer.py")]:
    if path.stem not in ("__init__", "download"):
        importlib.import_module(".".join(path.with_suffix("").parts))

detector = load_model().detector
features = detector.neck(detector.backbone(torch.randn(1, 3, 128, 128)))
sum(level.mean() for level in features).backward()
assert all(parameter.grad.isfinite().all() for parameter in detector.neck.parameters())
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}: {len(paths)} modules import, and the model runs.")
