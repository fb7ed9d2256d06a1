from pathlib import Path
from typing import Annotated

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.tables import print_counts


def ensemble(
    results: Annotated[list[str], typer.Argument(help="Layers, or folders or zips of Task1 files.")],
    out: Annotated[Path, typer.Option(help="A layer, or a .zip of Task1 files.")],
    calibration: options.Calibrations = None,
    uncalibrated: options.Uncalibrated = False,
    merge: options.Merge = "auto",
    min_score: Annotated[float, typer.Option(help="Lowest calibrated score to keep.")] = 0,
) -> None:
    """Fuse the saved results of several detectors.

    \b
    Example:
      rsdet ensemble a.gpkg b.geojson --calibration a.json --calibration b.json --out merged.geojson
    """
    print_counts(
        rsdet.ensemble(
            results, out, calibration=calibration, uncalibrated=uncalibrated, merge=merge, min_score=min_score
        )["class"]
    )
    typer.echo(f"Wrote {out}.", err=True)
