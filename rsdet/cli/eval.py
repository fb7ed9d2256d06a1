from pathlib import Path
from typing import Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.inference import parsed, with_inference_flags
from rsdet.cli.tables import print_table
from rsdet.evaluation import tables


@with_inference_flags
def eval(
    data: Annotated[list[str] | None, typer.Argument(help="A dataset, or rasters with --labels.")] = None,
    dataset: options.Dataset = None,
    split: options.Split = None,
    labels: options.Labels = None,
    class_field: options.ClassField = None,
    aoi: options.LabelledArea = None,
    detections: options.Detections = None,
    classes: options.Classes = None,
    metric: Annotated[str, typer.Option(help="voc07 (11 points) or voc12 (all points).")] = "voc07",
    include_trained: options.IncludeTrained = False,
    json: Annotated[Path | None, typer.Option(help="Write every figure, and the protocol.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with curves and pictures.")] = None,
    errors: Annotated[Path | None, typer.Option(help="Write a layer of hits, misses and false alarms.")] = None,
    submission: Annotated[Path | None, typer.Option(help="Write the DOTA or FAIR1M server's zip.")] = None,
    min_score: options.LowestScored = None,
    **inference: Any,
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
        detections=detections,
        classes=options.listed(classes, str, "--classes"),
        metric=metric,
        include_trained=include_trained,
        json=json,
        report=report,
        errors=errors,
        submission=submission,
        min_score=options.joined(min_score),
        progress=True,
        **parsed(inference, runs_model=not detections),
    )
    if summary:
        for table in (
            tables.class_table(summary),
            tables.count_table(summary),
            tables.range_table("aspect ratio", summary["by_aspect_ratio"]),
            tables.range_table("size, px", summary["by_size_px"]),
        ):
            print_table(*table)
            print()
        print(*tables.protocol_sentences(summary), f"mAP50: {tables.percent(summary['map'])}", sep="\n")
    for path in filter(None, (json, report, errors, submission)):
        typer.echo(f"Wrote {path}.", err=True)
