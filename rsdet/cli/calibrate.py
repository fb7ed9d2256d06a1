from pathlib import Path
from typing import Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.inference import parsed, with_inference_flags
from rsdet.cli.tables import print_table


@with_inference_flags
def calibrate(
    data: Annotated[list[str], typer.Argument(help="A dataset, or rasters with --labels.")],
    out: Annotated[Path, typer.Option(help="A .json file, or .safetensors for a calibrated copy of the model.")],
    dataset: options.Dataset = None,
    split: options.Split = None,
    labels: options.Labels = None,
    class_field: options.ClassField = None,
    aoi: options.LabelledArea = None,
    detections: options.Detections = None,
    include_trained: options.IncludeTrained = False,
    min_score: options.LowestScored = None,
    **inference: Any,
) -> None:
    """Learn what IoU a detector's scores stand for, so that it can join an ensemble.

    \b
    Example:
      rsdet calibrate data/dota --model run --out run.json
    """
    import numpy as np

    calibration = rsdet.calibrate(
        data,
        out,
        dataset=dataset,
        split=split,
        labels=labels,
        class_field=class_field,
        aoi=aoi,
        detections=detections,
        include_trained=include_trained,
        min_score=options.joined(min_score),
        progress=True,
        **parsed(inference, runs_model=not detections),
    )
    scores = np.linspace(calibration.scores[0], calibration.scores[-1], 6)
    print_table(
        ("score", "IoU"), [(f"{raw:.2f}", f"{iou:.2f}") for raw, iou in zip(scores, calibration(scores), strict=True)]
    )
    typer.echo(f"Wrote {out}, from {calibration.fitted_on}.", err=True)
