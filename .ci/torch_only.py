# /// script
# requires-python = ">=3.12"
# dependencies = [
#     "torch==2.11.*", "torchvision", "timm", "safetensors", "numpy", "opencv-python-headless", "platformdirs", "tqdm",
#     "loky", "matplotlib",
# ]
# ///
"""What a GPU host with an older Python and no geospatial library must be able to do: train from a pack."""

import importlib
import runpy
import sys
from pathlib import Path

import torch

from rsdet.checkpoints.store import load_model

for package in ("geometry", "models", "checkpoints"):
    for path in Path("rsdet", package).rglob("*.py"):
        if path.stem not in ("__init__", "download"):
            importlib.import_module(".".join(path.with_suffix("").parts))

runpy.run_module("rsdet.training.fit", run_name="__main__")
print(f"Python {sys.version.split()[0]} with torch {torch.__version__} trained {load_model(sys.argv[1]).name}.")
