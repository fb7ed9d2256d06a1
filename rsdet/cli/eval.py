from pathlib import Path
from typing import Annotated

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.tables import print_table
from rsdet.evaluation import wording


def eval(
    data: Annotated[list[str] | None, typer.Argument(help="A dataset, or rasters with --labels.")] = None,
    dataset: options.Dataset = None,
    split: Annotated[str | None, typer.Option(help="[default: val, else test]")] = None,
    labels: options.Labels = None,
    class_field: options.ClassField = None,
    aoi: options.LabelledArea = None,
    model: options.Model = None,
    detections: Annotated[
        str | None, typer.Option(metavar="PATH", help="A folder or zip of Task1 files, or a layer from detect.")
    ] = None,
    classes: options.Classes = None,
    metric: Annotated[str, typer.Option(help="voc07 (11 points) or voc12 (all points).")] = "voc07",
    include_trained: Annotated[
        bool, typer.Option("--include-trained", help="Also score scenes that the model was trained on.")
    ] = False,
    json: Annotated[Path | None, typer.Option(help="Write every figure, and the protocol.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with curves and pictures.")] = None,
    errors: Annotated[Path | None, typer.Option(help="Write a layer of hits, misses and false alarms.")] = None,
    submission: Annotated[Path | None, typer.Option(help="Write the DOTA or FAIR1M server's zip.")] = None,
    gsd: options.Gsd = None,
    bands: options.Bands = None,
    min_score: Annotated[float, typer.Option(help="Lowest score that the model reports.")] = 0.05,
    tile: options.Tile = 1024,
    overlap: options.Overlap = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Score a model, or saved detections, by a benchmark's own protocol.

    \b
    Example:
      rsdet eval data/dota --model run/model.safetensors --report report.html
    """
    summary = rsdet.eval(
        data,
        dataset=dataset,
        split=split,
        labels=labels,
        class_field=class_field,
        aoi=aoi,
        model=model,
        detections=detections,
        classes=options.listed(classes, str, "--classes"),
        metric=metric,
        include_trained=include_trained,
        json=json,
        report=report,
        errors=errors,
        submission=submission,
        gsd=gsd,
        bands=options.listed(bands, int, "--bands"),
        min_score=min_score,
        tile=tile,
        overlap=overlap,
        device=device,
        precision=precision,
        progress=True,
    )
    if summary:
        for table in (
            wording.class_table(summary),
            wording.range_table("aspect ratio", summary["by_aspect_ratio"]),
            wording.range_table("size, px", summary["by_size_px"]),
        ):
            print_table(*table)
            print()
        print(*wording.protocol_sentences(summary), f"mAP50: {wording.percent(summary['map'])}", sep="\n")
    for path in filter(None, (json, report, errors, submission)):
        typer.echo(f"Wrote {path}.", err=True)
