"""The dense layers (backbone and pyramid) of one tile, under each runtime that might run them."""

import sys

import torch
from measure import in_turns, seconds

from rsdet.models.architectures import build_detector
from rsdet.models.optimize.fold import optimize_for_inference
from rsdet.support.hardware import prepare_cpu


def runtimes(folder, architectures=("strip-rcnn-n", "strip-rcnn-s")):
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its maker
    import onnxruntime
    import openvino

    prepare_cpu()
    threads, path = torch.get_num_threads(), folder / "dense.onnx"
    image = torch.randn(1, 3, 1024, 1024).to(memory_format=torch.channels_last)
    array = image.contiguous().numpy()
    for name in architectures:
        detector = build_detector(name, 15).eval().requires_grad_(False).to(memory_format=torch.channels_last)
        plain = torch.nn.Sequential(detector.backbone, detector.neck).eval()
        exporting = seconds(torch.onnx.export, plain, (image,), path, input_names=["image"], verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        compiled = torch.compile(plain, options={"freezing": True})
        tuned = optimize_for_inference(detector, torch.device("cpu"), torch.float32)
        with torch.inference_mode():
            compiling = seconds(compiled, image)
            runs = {
                "rsdet": lambda: seconds(tuned.features, image),  # noqa: B023
                "plain PyTorch": lambda: seconds(plain, image),  # noqa: B023
                "torch.compile": lambda: seconds(compiled, image),  # noqa: B023
                "ONNX Runtime": lambda: seconds(session.run, None, {"image": array}),  # noqa: B023
                "OpenVINO": lambda: seconds(request.infer, [array], share_outputs=True),  # noqa: B023
            }
            times = in_turns(runs, rounds=3, warm_up=1)
        print(f"{name}, {threads} thread(s); exporting took {exporting:.0f} s and compiling {compiling:.0f} s")
        for runtime, time in times.items():
            print(f"  {runtime}: {time:.3f} s ({times['rsdet'] / time:.2f}x rsdet)", flush=True)
