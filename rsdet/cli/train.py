from pathlib import Path
from typing import Annotated, cast

import typer

import rsdet
from rsdet.cli import options
from rsdet.training.settings import TrainingSettings


def train(
    data: Annotated[list[str], typer.Argument(help="Datasets, or rasters with --labels.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="Folder for the model file and checkpoints.")],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="ARCHITECTURE",
            help="strip-rcnn-n, -t or -s; ha-rdet-r50, -r101 or -x101; oriented-rcnn-r50; lsknet-t or -s.",
        ),
    ] = None,
    start_from: Annotated[
        str | None, typer.Option("--from", metavar="NAME|FILE", help="Weights to start from, or 'scratch'.")
    ] = None,
    dataset: options.Dataset = None,
    labels: options.Labels = None,
    class_field: options.ClassField = None,
    aoi: options.LabelledArea = None,
    classes: options.Classes = None,
    bands: options.Bands = None,
    epochs: Annotated[
        float | None, typer.Option(help="Passes over the data. [default: 12, or 600 steps if more]")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The schedule's length in steps.")] = None,
    time: Annotated[str | None, typer.Option(metavar="30m", help="The schedule's length in time.")] = None,
    crop: Annotated[int, typer.Option(help="Side of a training crop, in pixels.")] = TrainingSettings.crop,
    batch: Annotated[int, typer.Option(help="Crops in a step.")] = TrainingSettings.batch,
    learning_rate: Annotated[float, typer.Option(help="The schedule's peak.")] = TrainingSettings.learning_rate,
    gsd_range: Annotated[
        str | None, typer.Option(metavar="0.2,0.5", help="Pixel sizes, in metres, that the model is for.")
    ] = None,
    terms: Annotated[str | None, typer.Option(help="The data's terms of use, stored in the model file.")] = None,
    rotate_taps: Annotated[
        bool, typer.Option("--rotate-taps", help="HA-RDet: turn O-AwareConv by the true angle.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Fixes every random choice.")] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in RUN.")] = False,
    device: options.Device = "auto",
) -> None:
    """Train a detector. With neither --model nor --from, fine-tune the bundled one.

    \b
    Example:
      rsdet train scene.tif --labels boats.gpkg --out run --time 10m
    """
    path = rsdet.train(
        data,
        out,
        model=model,
        start_from=start_from,
        dataset=dataset,
        labels=labels,
        class_field=class_field,
        aoi=aoi,
        classes=options.listed(classes, str, "--classes"),
        bands=options.listed(bands, int, "--bands"),
        epochs=epochs,
        steps=steps,
        time=time,
        crop=crop,
        batch=batch,
        learning_rate=learning_rate,
        gsd_range=cast("tuple[float, float] | None", options.listed(gsd_range, float, "--gsd-range")),
        terms=terms,
        rotate_taps=rotate_taps,
        seed=seed,
        resume=resume,
        device=device,
        progress=True,
    )
    print(f"Wrote {path}")
