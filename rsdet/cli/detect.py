from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rsdet
from rsdet.cli import options
from rsdet.cli.inference import parsed, with_inference_flags
from rsdet.cli.tables import print_counts, print_table
from rsdet.errors import RasterError

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@with_inference_flags
def detect(
    scenes: Annotated[list[str], typer.Argument(help="Rasters, folders of rasters, URLs or STAC items.")],
    out: Annotated[Path, typer.Option(help="A .gpkg, .geojson, .shp, .fgb, .parquet, .kml, .csv or .xlsx file.")],
    crs: Annotated[str | None, typer.Option(help="The CRS of rasters that state none, as with a world file.")] = None,
    aoi: Annotated[str | None, typer.Option(metavar="LAYER", help="Only objects centred in these polygons.")] = None,
    classes: options.Classes = None,
    min_score: options.MinScore = None,
    preview: Annotated[Path | None, typer.Option(help="Also draw the boxes on a .png or .jpg.")] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Write the rest if a scene is broken, and exit with an error.")
    ] = False,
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
        min_score=options.joined(min_score),
        preview=preview,
        keep_going=keep_going,
        progress=True,
        **parsed(inference),
    )
    _print_scene_counts(layer)
    print_counts(layer["class"])
    typer.echo(f"Wrote {out}.", err=True)
    if failures := layer.attrs.get("failures"):
        for name, problem in failures.items():
            typer.echo(f"Failed: {name}: {problem}", err=True)
        raise RasterError(f"{out} lacks the scenes that failed, {len(failures):,} in all; mend them and run again.")


def _print_scene_counts(layer: GeoDataFrame) -> None:
    from rsdet.outputs.provenance import Provenance

    provenance = Provenance.of(layer)
    counts = {scene.name: Counter[str]() for scene in (provenance.scenes if provenance else ())}
    if len(counts) > 1:
        for scene, name in zip(layer["scene"].tolist(), layer["class"].tolist(), strict=True):
            counts[scene][name] += 1
        rows = [
            (scene, f"{classes.total():,}", ", ".join(f"{name} {count:,}" for name, count in classes.most_common()))
            for scene, classes in counts.items()
        ]
        print_table(("scene", "objects", "by class"), rows, text_columns=(0, 2))
        print()
