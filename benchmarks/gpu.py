"""Checks and times rsdet on an accelerator. It needs no geospatial library and no data.

Usage: gpu.py [DEVICE [ARCHITECTURE [TILE]]]. It fails if the device's boxes or losses are not the CPU's.
"""

import copy
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from rsdet.checkpoints.info import ModelInfo
from rsdet.checkpoints.model_file import Model
from rsdet.checkpoints.store import load_model
from rsdet.detection.execution.local import local_executor
from rsdet.detection.forward import predict_batch
from rsdet.detection.predictor import Predictor
from rsdet.detection.tta import TTAEnsemble
from rsdet.geometry.overlap import sparse_iou
from rsdet.models.architectures import build_detector
from rsdet.models.assignment.targets import AssignerConfig, Sampler, Targets

EXAMPLE = Path(__file__).parents[1] / "examples/harbour.tif"


def check_boxes(device, pixels):
    model = load_model()
    expected = Predictor(model, "cpu", "fp32")(pixels, 0.5)
    for precision in ("fp32", "auto"):
        for found in Predictor(model, device, precision).predict_batch([pixels] * 2, 0.3):
            own, _, iou = sparse_iou(expected.boxes, found.boxes.cpu())
            share = len(own[iou > 0.8].unique()) / len(expected)
            assert share > 0.97, f"{precision} on {device} has only {share:.0%} of the CPU's boxes"
        print(f"{precision}: {share:.1%} of the CPU's {len(expected)} boxes")


def check_losses(device, architecture):
    detector, images = build_detector(architecture, 1).eval(), torch.randn(1, 3, 128, 128)
    boxes = torch.tensor([[64.0, 60, 60, 30, 0.4]])
    targets = Targets(boxes, torch.tensor([0]), torch.tensor([True]), boxes[:0])
    # Samplers that take everything leave nothing to chance.
    assigner = AssignerConfig(Sampler(0.7, 0.3, 10**6, 0.5, 0.3), Sampler(0.5, 0.5, 10**6, 0.5), proposals=50)
    results = []
    for where in ("cpu", device):
        own = copy.deepcopy(detector).to(where)
        total = sum(own.losses(images.to(where), [(128, 128)], [targets.to(where)], assigner).values())
        total.backward()
        results.append([total.item(), torch.nn.utils.clip_grad_norm_(own.parameters(), 1).item()])
    np.testing.assert_allclose(*results, rtol=0.1)
    print(f"{architecture}: loss and gradient norm {results[1]}, and on the CPU {results[0]}")


def tiles_per_second(run, count):
    run()
    started = time.perf_counter()
    run()
    return count / (time.perf_counter() - started)


def untrained(architecture):
    detector = build_detector(architecture, 15).eval()
    with torch.no_grad():  # as in a trained model, nearly every proposal is then background
        for name, bias in detector.named_parameters():
            if name.endswith("class_logits.bias"):
                bias[-1] = 4
    return Model(architecture, detector, ModelInfo(architecture, tuple("abcdefghijklmno")))


def time_tiles(device, model, pixels):
    count, detector, info = 8 if device == "cpu" else 64, model.detector, model.info
    with local_executor(TTAEnsemble([Predictor(model, device)]), count * len(pixels) ** 2, len(pixels)) as pool:
        batch = np.clip(pool.batch_pixels // len(pixels) ** 2, 1, count)

        def pooled():
            for call in [pool.submit([pixels] * batch, 0.05) for _ in range(count // batch)]:
                call.result()

        ours = tiles_per_second(pooled, count // batch * batch)
    detector.to(device)

    def plain():
        for _ in range(count // 4):
            predict_batch(detector, info, torch.from_numpy(pixels).to(device)[None], torch.float32, 0.05)[0].rows()

    theirs = tiles_per_second(plain, count // 4)
    print(f"{model.name}: {ours:.1f} tiles a second, {ours / theirs:.1f}x plain fp32, one tile at a time")


def main(device="cuda", architecture="strip-rcnn-s", tile="1024"):
    torch.manual_seed(0)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # it warns of the GeoTIFF tags
    pixels = cv2.imread(str(EXAMPLE))[..., ::-1].copy()
    check_boxes(device, pixels[:512, :512].copy())
    check_losses(device, architecture)
    for model in (load_model(), untrained(architecture)):
        time_tiles(device, model, np.tile(pixels, (4, 4, 1))[: int(tile), : int(tile)].copy())


if __name__ == "__main__":
    main(*sys.argv[1:])
