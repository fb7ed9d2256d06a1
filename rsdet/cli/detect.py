from pathlib import Path
from typing import Annotated

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.tables import print_table


def detect(
    scenes: Annotated[list[str], typer.Argument(help="Rasters, folders of rasters, or URLs.")],
    out: Annotated[Path, typer.Option(help="A .geojson, .gpkg, .shp, .fgb or .parquet file.")],
    model: options.Model = None,
    gsd: options.Gsd = None,
    bands: options.Bands = None,
    crs: Annotated[str | None, typer.Option(help="The CRS of rasters that state none, as with a world file.")] = None,
    aoi: Annotated[str | None, typer.Option(metavar="LAYER", help="Only objects centred in these polygons.")] = None,
    classes: options.Classes = None,
    min_score: Annotated[float, typer.Option(help="Lowest score to keep.")] = 0.3,
    tile: options.Tile = 1024,
    overlap: options.Overlap = None,
    preview: Annotated[Path | None, typer.Option(help="Also draw the boxes on a .png or .jpg.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Find objects in rasters, and write them as oriented boxes on the map.

    \b
    Example:
      rsdet detect scene.tif --out boxes.geojson --preview boxes.png
    """
    layer = rsdet.detect(
        scenes,
        out,
        model=model,
        gsd=gsd,
        bands=options.listed(bands, int, "--bands"),
        crs=crs,
        aoi=aoi,
        classes=options.listed(classes, str, "--classes"),
        min_score=min_score,
        tile=tile,
        overlap=overlap,
        preview=preview,
        device=device,
        precision=precision,
        progress=True,
    )
    counts = [(str(name), f"{count:,}") for name, count in layer["class"].value_counts().items()]
    print_table(("class", "objects"), counts, ("all", f"{len(layer):,}"))
    typer.echo(f"Wrote {out}.", err=True)
