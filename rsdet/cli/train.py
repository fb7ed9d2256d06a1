import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.tables import print_table
from rsdet.errors import SettingsError
from rsdet.evaluation import tables
from rsdet.training.config.recipes import DATASETS, MULTI_SCALE
from rsdet.training.config.settings import TrainingSettings as Defaults
from rsdet.training.config.settings import user_name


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
    recipe: Annotated[
        str | None,
        typer.Option(help=f"A paper's schedule: {', '.join(DATASETS)}; add {MULTI_SCALE} for multi-scale."),
    ] = None,
    settings: Annotated[str | None, typer.Option(metavar="FILE.toml", help="Settings; flags outrank them.")] = None,
    others: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any setting; see docs/training.md.")
    ] = None,
    dataset: options.Dataset = None,
    labels: options.Labels = None,
    class_field: options.ClassField = None,
    aoi: options.LabelledArea = None,
    classes: options.Classes = None,
    aliases: options.Aliases = None,
    bands: Annotated[
        str | None, typer.Option(metavar="R,G,B,...", help="Any number of bands, from 1. [default: red, green, blue]")
    ] = None,
    val: Annotated[
        float | None, typer.Option(help=f"Share to hold out where there is no val split. [default: {Defaults.val}]")
    ] = None,
    epochs: Annotated[
        float | None, typer.Option(help="Passes over the data. [default: 12, or 600 steps if more]")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The schedule's length in steps.")] = None,
    time: Annotated[str | None, typer.Option(metavar="30m", help="Fit the whole run into this time.")] = None,
    crop: Annotated[int | None, typer.Option(help=f"A crop's side, in pixels. [default: {Defaults.crop}]")] = None,
    batch: Annotated[int | None, typer.Option(help=f"Crops in a step. [default: {Defaults.batch}]")] = None,
    pass_size: Annotated[int | None, typer.Option(help="Crops in memory at once on each device.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help=f"The schedule's peak. [default: {Defaults.learning_rate}]")
    ] = None,
    gsd_range: Annotated[
        str | None, typer.Option(metavar="0.2,0.5", help="Pixel sizes, in metres, that the model is for.")
    ] = None,
    terms: Annotated[str | None, typer.Option(help="The data's terms of use, stored in the model file.")] = None,
    rotate_taps: Annotated[
        bool, typer.Option("--rotate-taps", help="HA-RDet: turn O-AwareConv by the true angle.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Fixes every random choice. [default: 0]")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in RUN.")] = False,
    pack_only: Annotated[
        bool, typer.Option("--pack-only", help="Prepare RUN, to train it on a machine without raster libraries.")
    ] = False,
    device: options.Device = "auto",
) -> None:
    """Train, validate and calibrate a detector. With neither --model nor --from, fine-tune the bundled one.

    \b
    Example:
      rsdet train scene.tif --labels boats.gpkg --out run --time 10m
    """
    flags: dict[str, Any] = {"model": model, "recipe": recipe, "epochs": epochs, "steps": steps, "time": time}
    flags |= {"crop": crop, "batch": batch, "pass_size": pass_size, "learning_rate": learning_rate, "val": val}
    flags |= {"bands": bands, "gsd_range": gsd_range, "rotate_taps": rotate_taps or None, "seed": seed}
    flags = {name: value for name, value in flags.items() if value is not None}
    for text in others or ():
        name, _, value = (part.strip() for part in text.partition("="))
        name = user_name(name, "--set")
        if not value or name in flags:
            raise SettingsError(f"--set cannot be {text!r}; give each setting once, as NAME=VALUE.")
        flags[name] = value
    from rsdet.support.hardware import prepare_cpu  # it imports torch, which --help need not wait for

    prepare_cpu()
    path = rsdet.train(
        data,
        out,
        start_from=start_from,
        settings=settings,
        dataset=dataset,
        labels=labels,
        class_field=class_field,
        aoi=aoi,
        classes=options.listed(classes, str, "--classes"),
        terms=terms,
        aliases=aliases,
        resume=resume,
        pack_only=pack_only,
        device=device,
        progress=True,
        **flags,
    )
    if int(os.environ.get("RANK", 0)):  # under torchrun, the first process speaks for all
        return
    if (scores := out / "validation.json").exists():
        summary = json.loads(scores.read_bytes())
        print_table(*tables.class_table(summary))
        print(f"\nValidation mAP50: {tables.percent(summary['map'])}")
    print(f"Packed {out}; train it with `python -m rsdet.training.fit {out}`." if pack_only else f"Wrote {path}")
