"""Oriented object detection for remote sensing, from rasters to boxes on a map.

Every command is a function here: `rsdet.detect("scene.tif")` returns a GeoDataFrame. Failures raise `RsdetError`.
"""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rsdet.errors import RsdetError
from rsdet.support.redaction import redact_record

if TYPE_CHECKING:
    from rsdet.analysis.change.run import change
    from rsdet.analysis.count import count
    from rsdet.checkpoints.store import import_model, list_models, model_info, pull_model
    from rsdet.datasets.split.run import split
    from rsdet.detection.run import detect
    from rsdet.ensembles.calibrate import calibrate
    from rsdet.ensembles.ensemble import ensemble
    from rsdet.evaluation.run import eval
    from rsdet.export.onnx import export_model
    from rsdet.outputs.layers import read_provenance
    from rsdet.training.run import train

__all__ = [
    "RsdetError", "calibrate", "change", "count", "detect", "ensemble", "eval", "export_model", "import_model",
    "list_models", "model_info", "pull_model", "read_provenance", "split", "train",
]  # fmt: skip
__version__ = "0.3.0"

# Huge pages spare a CPU most of its page faults. PyTorch reads this when it makes its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# PyTorch keeps a oneDNN kernel for each count of RoIs that it meets; its default 1,024 add 600 MB to a long scene.
os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
# The few operators that Apple's GPUs lack then run on the CPU.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

# GDAL's messages, which rasterio logs, quote whole addresses.
for _name in ("rasterio._env", "rasterio._err"):
    logging.getLogger(_name).addFilter(redact_record)

# Imported on first use, so that `rsdet --help` does not wait for torch.
_HOMES = {
    "calibrate": "ensembles.calibrate",
    "change": "analysis.change.run",
    "count": "analysis.count",
    "detect": "detection.run",
    "ensemble": "ensembles.ensemble",
    "eval": "evaluation.run",
    "export_model": "export.onnx",
    "read_provenance": "outputs.layers",
    "split": "datasets.split.run",
    "train": "training.run",
    **dict.fromkeys(("import_model", "list_models", "model_info", "pull_model"), "checkpoints.store"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rsdet' has no attribute {name!r}")
    return getattr(import_module(f"rsdet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
