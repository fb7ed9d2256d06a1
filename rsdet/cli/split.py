from typing import Annotated

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.tables import print_table

_ROWS = {
    "scenes": "scenes",
    "tiles": "tiles written",
    "tiles_with_objects": "  with objects",
    "empty_tiles": "  without",
    "windows_skipped": "windows skipped (blank, or mostly padding)",
    "objects": "objects",
    "objects_in_tiles": "  in a tile",
    "objects_in_no_tile": "  in no tile",
    "objects_skipped": "  unusable, or outside --aoi",
}


def split(
    data: Annotated[list[str], typer.Argument(help="A dataset, a folder of images, or rasters.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dataset: options.Dataset = None,
    labels: options.Labels = None,
    class_field: options.ClassField = None,
    aoi: options.LabelledArea = None,
    aliases: options.Aliases = None,
    preset: Annotated[
        str, typer.Option(help="The papers' settings: single (1024, overlap 200) or multi (overlap 500, three scales).")
    ] = "single",
    tile: Annotated[int | None, typer.Option(help="Side of a tile, in pixels. [default: 1024]")] = None,
    overlap: options.Overlap = None,
    scales: Annotated[str | None, typer.Option(metavar="0.5,1,1.5", help="Each divides the tile and overlap.")] = None,
    val: Annotated[float | None, typer.Option(metavar="0.2", help="Share to hold out for validation.")] = None,
    format: Annotated[str, typer.Option(help="png, tif, or auto: PNG where that loses nothing.")] = "auto",
    preview: Annotated[
        str | None, typer.Option(metavar="PICTURE", help="Also draw some labels on their images, to check them.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the validation scenes.")] = 0,
    workers: Annotated[int | None, typer.Option(help="[default: one for each core]")] = None,
) -> None:
    """Cut scenes and their labels into tiles, laid out as mmrotate expects.

    \b
    Example:
      rsdet split data/dota --out tiles --preset multi
    """
    counts = rsdet.split(
        data,
        out,
        dataset=dataset,
        labels=labels,
        class_field=class_field,
        aoi=aoi,
        aliases=aliases,
        preset=preset,
        tile=tile,
        overlap=overlap,
        scales=options.listed(scales, float, "--scales"),
        val=val,
        format=format,
        preview=preview,
        seed=seed,
        workers=workers,
        progress=True,
    )
    print_table(("", "count"), [(title, f"{counts[name]:,}") for name, title in _ROWS.items()])
    typer.echo(f"Wrote {out}.", err=True)
