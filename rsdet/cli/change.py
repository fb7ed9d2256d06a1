from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.inference import parsed, with_inference_flags
from rsdet.cli.tables import print_table


@with_inference_flags
def change(
    before: Annotated[
        str, typer.Argument(help="The earlier date: a raster, a folder of rasters, a URL or a STAC item.")
    ],
    after: Annotated[str, typer.Argument(help="The later date.")],
    out: Annotated[Path, typer.Option(help="A .gpkg, or any other format that detect writes.")],
    crs: Annotated[str | None, typer.Option(help="The CRS of rasters that state none.")] = None,
    aoi: Annotated[str | None, typer.Option(metavar="LAYER", help="Compare only within these polygons.")] = None,
    classes: options.Classes = None,
    min_score: options.MinScore = None,
    preview: Annotated[Path | None, typer.Option(help="Also draw both dates on a .png or .jpg.")] = None,
    **inference: Any,
) -> None:
    """Find the objects that arrived, left or stayed between two dates.

    \b
    Example:
      rsdet change may.tif june.tif --out change.gpkg --preview change.png
    """
    from rsdet.outputs.colours import CHANGE_COLOURS

    chosen: dict[str, Any] = {
        "classes": options.listed(classes, str, "--classes"),
        "min_score": options.joined(min_score),
    }
    layer = rsdet.change(
        before, after, out, crs=crs, aoi=aoi, preview=preview, progress=True, **chosen | parsed(inference)
    )
    counts, totals = Counter(zip(layer["class"], layer["change"], strict=True)), Counter(layer["change"])
    rows = [
        (name, *(f"{counts[name, verdict]:,}" for verdict in CHANGE_COLOURS))
        for name, _ in Counter(layer["class"]).most_common()
    ]
    print_table(("class", *CHANGE_COLOURS), rows, ("all", *(f"{totals[verdict]:,}" for verdict in CHANGE_COLOURS)))
    typer.echo(f"Wrote {out}.", err=True)
