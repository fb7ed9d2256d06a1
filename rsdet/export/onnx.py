"""`rsdet.export_model`: a model as one ONNX graph, from a tile's pixels to its boxes."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

import rsdet
from rsdet.checkpoints.model_file import Model
from rsdet.checkpoints.store import load_model, model_path
from rsdet.detection.forward import predict_batch
from rsdet.detection.predictor import Predictor
from rsdet.errors import ModelError, OutputError, SettingsError
from rsdet.geometry.detections import Detections
from rsdet.geometry.overlap import sparse_iou
from rsdet.imagery.scene import Scene
from rsdet.imagery.view import SceneView
from rsdet.models.preprocess import network_input
from rsdet.models.proposals import grid_anchors
from rsdet.support.files import PathLike, check_writable, staged
from rsdet.support.image_ops import Pixels

log = logging.getLogger(__name__)

OUTPUTS = ("boxes", "scores", "labels")
_OPSET = 18
_SAME_IOU, _SAME_SCORE, _SAME_FEATURES, _UNMATCHED_SHARE = 0.98, 0.01, 1e-3, 0.02
_BOX_CONVENTION = (
    "centre x, centre y, length, width and angle. Pixels, with (0, 0) at the top left corner of the image. "
    "The angle is the long side's, in radians from the x axis, clockwise on screen, from -pi/2 to under pi/2."
)


def export_model(
    model: PathLike | None,
    out: PathLike,
    *,
    tile: int = 1024,
    min_score: float = 0.05,
    check_on: PathLike | None = None,
) -> Path:
    """Writes ONNX for tiles of one size, unless ONNX Runtime's answers then differ from the model's.

    They are compared on the middle of the raster `check_on`, or else on a drawn picture.
    """
    if (path := Path(out)).suffix.lower() != ".onnx":
        raise OutputError(f"{out} must end in .onnx.")
    if not 64 <= tile <= 2048 or tile % 32 or not 0.001 <= min_score < 1:
        raise SettingsError("Export needs a --tile of 64 to 2048, a multiple of 32, and a --min-score of 0.001 to 1.")
    try:
        import onnxruntime
        import onnxscript.optimizer
    except ImportError as error:
        raise SettingsError("Export needs ONNX; install it with `pip install onnx onnxruntime onnxscript`.") from error
    check_writable(path, [model_path(model), check_on])
    source = load_model(model)
    pixels = _sample(source, check_on, tile) if check_on else _drawn(len(source.info.mean), tile)
    graph = _Graph(source, min_score).eval()
    log.info("Tracing %s, which takes a minute or two.", source.name)
    program = _trace(graph, torch.from_numpy(pixels))

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])
    *exported, features = map(torch.from_numpy, session.run(None, {"image": pixels}))
    expected = Predictor(source, "cpu", "fp32")(pixels, min_score)
    _compare(source.name, Detections(*exported), expected, features, graph.features(torch.from_numpy(pixels)))

    program.model.graph.outputs.pop()  # the features were there to be compared
    onnxscript.optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props.update(_metadata(source, tile, min_score))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with staged(path) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())
    return path


class _Graph(nn.Module):
    def __init__(self, model: Model, min_score: float) -> None:
        super().__init__()
        self.detector, self.info, self.min_score = model.detector.requires_grad_(False), model.info, min_score

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        exported = predict_batch(self.detector, self.info, image[None], torch.float32, self.min_score)[0]
        return exported.boxes, exported.scores, exported.labels, self.features(image)

    def features(self, image: Tensor) -> Tensor:
        """Something to compare even where nothing is found."""
        return self.detector.features(network_input(image[None], self.info.mean, self.info.std))[0]


def _trace(graph: _Graph, pixels: Tensor) -> Any:
    import torchvision  # noqa: F401  the exporter looks for its operators before it traces

    grid_anchors.cache_clear()
    logging.disable(logging.WARNING)  # the exporter's remarks on its own workings
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # ONNX Runtime optimises a graph as it loads it, in a fraction of the exporter's time.
            names: dict[str, Any] = {"input_names": ["image"], "output_names": [*OUTPUTS, "features"]}
            return torch.onnx.export(graph, (pixels,), opset_version=_OPSET, verbose=False, optimize=False, **names)
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"PyTorch {torch.__version__} could not export this model; upgrade torch (2.14 or later) and onnxscript."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
        grid_anchors.cache_clear()  # it now holds the tracer's stand-ins for tensors


def _compare(
    name: str, exported: Detections, expected: Detections, features: Tensor, expected_features: Tensor
) -> None:
    first, second, iou = sparse_iou(exported.boxes.double(), expected.boxes.double())
    same = (iou > _SAME_IOU) & (exported.labels[first] == expected.labels[second])
    same &= (exported.scores[first] - expected.scores[second]).abs() < _SAME_SCORE
    count = max(len(exported), len(expected))
    unmatched = count - len(second[same].unique())
    error = float((features - expected_features).abs().max() / expected_features.abs().max())
    if unmatched > _UNMATCHED_SHARE * count or not error < _SAME_FEATURES:
        raise ModelError(
            f"In ONNX Runtime, {unmatched} of {name}'s {count} boxes differ, and its features by {error:.1e}, so "
            "nothing was written; upgrade torch, onnxscript and onnxruntime, or check on a less crowded raster."
        )
    if count:
        log.info("Checked in ONNX Runtime: %d of %d boxes are the same.", count - unmatched, count)
    else:
        log.warning("Only the features were checked, as the picture gave no box; --check-on takes a raster of yours.")


def _metadata(model: Model, tile: int, min_score: float) -> dict[str, str]:
    info = model.info
    values = {
        "rsdet_version": rsdet.__version__,
        "architecture": info.architecture,
        "classes": info.classes,
        "terms": info.terms,
        "input": f"uint8, {tile} x {tile} x {len(info.mean)}: rows, columns, bands. Pad a smaller image with zeros.",
        "bands": info.band_numbers or ("red", "green", "blue"),
        "preprocessing": "Stretch deeper imagery to 8 bits. The graph normalises by mean and std itself.",
        "mean": info.mean,
        "std": info.std,
        "gsd_range_m": info.gsd_range_m,
        "boxes": _BOX_CONVENTION,
        "lowest_score": min_score,
        "suggested_min_score": info.min_score,
        "class_min_scores": info.class_min_scores,
        "class_lengths_m": info.class_lengths_m,
        "radar": info.radar,
    }
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}


def _sample(model: Model, raster: PathLike, side: int) -> Pixels:
    with Scene(str(raster), bands=model.info.band_numbers, radar=model.info.radar) as scene:
        view = SceneView(scene, gsd_range_m=model.info.gsd_range_m)
        width, height = min(side, view.width), min(side, view.height)
        pixels = view.read((view.width - width) // 2, (view.height - height) // 2, width, height)
    return np.pad(pixels, [(0, side - height), (0, side - width), (0, 0)])


def _drawn(bands: int, side: int) -> Pixels:
    """Bright hulls and discs of many sizes, on dark noise."""
    rng, grey = np.random.default_rng(0), np.full((side, side), 50, np.uint8)
    for _ in range(side // 12):
        length = float(10 * np.exp(rng.uniform(0, 2)))
        shape = (rng.uniform(0, side, 2).tolist(), (length * 2, length * rng.choice([0.6, 2])), rng.uniform(0, 180))
        cv2.ellipse(grey, shape, int(rng.integers(150, 240)), -1, cv2.LINE_AA)
    return (grey[..., None] + rng.integers(0, 15, (side, side, bands))).astype(np.uint8)
