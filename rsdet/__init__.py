"""Oriented object detection for remote sensing, from rasters to boxes on a map."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rsdet.errors import RsdetError

if TYPE_CHECKING:
    from rsdet.datasets.splitting import split
    from rsdet.detection.run import detect
    from rsdet.evaluation.run import eval
    from rsdet.training.run import train

__all__ = ["RsdetError", "detect", "eval", "split", "train"]
__version__ = "0.1.0"

# Huge pages spare a CPU most of its page faults. PyTorch reads this when it makes its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Imported on first use, so that `rsdet --help` does not wait for torch.
_HOMES = {"detect": "detection.run", "eval": "evaluation.run", "split": "datasets.splitting", "train": "training.run"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rsdet' has no attribute {name!r}")
    return getattr(import_module(f"rsdet.{_HOMES[name]}"), name)
