from pathlib import Path
from typing import Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.tables import print_table

_MOST_ROWS = 300  # on a terminal
_NUMBERS = {"count": "{:,}", "per_km2": "{:,.2f}", "covered": "{:.1%}"}


def count(
    results: Annotated[list[str], typer.Argument(help="Layers from detect, ensemble or change.")],
    zones: Annotated[
        str | None, typer.Option(metavar="LAYER", help="Polygons to count in. [default: each scene]")
    ] = None,
    zone_field: Annotated[str | None, typer.Option(metavar="NAME", help="The field that names the zones.")] = None,
    classes: options.Classes = None,
    out: Annotated[Path | None, typer.Option(help="A .csv or .xlsx table, or a layer such as .gpkg.")] = None,
) -> None:
    """Count objects by zone, scene and class.

    \b
    Example:
      rsdet count boxes.gpkg --zones marinas.gpkg --out counts.csv
    """
    wanted = options.listed(classes, str, "--classes")
    table = rsdet.count(results, out, zones=zones, zone_field=zone_field, classes=wanted).drop(columns="geometry")
    shown = table.head(_MOST_ROWS)
    cells = [_cells(shown[field], _NUMBERS.get(field, "{}")) for field in shown]
    text_columns = [index for index, field in enumerate(shown) if field not in _NUMBERS]
    print_table(list(shown), zip(*cells, strict=True), text_columns=text_columns)
    if len(table) > len(shown):
        advice = "" if out else "; --out writes them all"
        typer.echo(f"These are the first {len(shown)} of {len(table):,} rows{advice}.", err=True)
    if out:
        typer.echo(f"Wrote {out}.", err=True)


def _cells(values: Any, pattern: str) -> list[str]:
    return ["-" if missing else pattern.format(value) for value, missing in zip(values, values.isna(), strict=True)]
