from pathlib import Path
from typing import Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.inference import parsed, with_inference_flags
from rsdet.cli.tables import print_counts


@with_inference_flags
def detect(
    scenes: Annotated[list[str], typer.Argument(help="Rasters, folders of rasters, or URLs.")],
    out: Annotated[Path, typer.Option(help="A .geojson, .gpkg, .shp, .fgb or .parquet file.")],
    crs: Annotated[str | None, typer.Option(help="The CRS of rasters that state none, as with a world file.")] = None,
    aoi: Annotated[str | None, typer.Option(metavar="LAYER", help="Only objects centred in these polygons.")] = None,
    classes: options.Classes = None,
    min_score: Annotated[
        float | None, typer.Option(help="Lowest score to keep. [default: the model's own, or 0.3]")
    ] = None,
    preview: Annotated[Path | None, typer.Option(help="Also draw the boxes on a .png or .jpg.")] = None,
    **inference: Any,
) -> None:
    """Find objects in rasters, and write them as oriented boxes on the map.

    \b
    Example:
      rsdet detect scene.tif --out boxes.geojson --preview boxes.png
    """
    layer = rsdet.detect(
        scenes,
        out,
        crs=crs,
        aoi=aoi,
        classes=options.listed(classes, str, "--classes"),
        min_score=min_score,
        preview=preview,
        progress=True,
        **parsed(inference),
    )
    print_counts(layer["class"])
    typer.echo(f"Wrote {out}.", err=True)
