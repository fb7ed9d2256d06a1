from pathlib import Path
from typing import Annotated

import typer

import rsdet
from rsdet.cli.help import PlainCommand
from rsdet.cli.tables import print_table

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def models(context: typer.Context) -> None:
    """List, describe, fetch and convert models.

    \b
    Example:
      rsdet models pull strip-rcnn-s-dota
    """
    if context.invoked_subcommand is None:
        list_models()


@app.command("list", cls=PlainCommand)
def list_models() -> None:
    """Show the bundled models and the published ones.

    \b
    Example:
      rsdet models list
    """
    rows = [
        (
            model["name"] + " *" * bool(model["file"]),
            str(len(model["classes"]) or ("backbone" if model["architecture"] else "unknown")),
            str(model["size_mb"] or ""),
            f"{model['accuracy']} ({model['measured_by']})" if model.get("accuracy") else "",
            model["terms"].partition(" (")[0],
        )
        for model in rsdet.list_models()
    ]
    print_table(("name", "classes", "MB", "mAP50 (measured by)", "terms"), rows, text_columns=(0, 3, 4))
    print("\n* On this machine. The others are fetched on first use.")


@app.command(cls=PlainCommand)
def info(model: Annotated[str | None, typer.Argument(metavar="[NAME|FILE]")] = None) -> None:
    """Show a model's classes, terms and range of resolution.

    \b
    Example:
      rsdet models info run/model.safetensors
    """
    for key, value in rsdet.model_info(model).items():
        if isinstance(value, dict):
            value = [f"{name} {number}" for name, number in value.items()] or None
        shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        print(f"{key}: {'none' if shown is None else shown}")


@app.command(cls=PlainCommand)
def pull(names: Annotated[list[str], typer.Argument(help="Names from `rsdet models list`.")]) -> None:
    """Download published models into the cache.

    \b
    Example:
      rsdet models pull strip-rcnn-s-dota
    """
    for name in names:
        print(rsdet.pull_model(name))


@app.command("import", cls=PlainCommand)
def import_model(
    file: Annotated[Path, typer.Argument(help="A .pth in its authors' layout.")],
    out: Annotated[Path | None, typer.Option(help="Write it as an rsdet model file.")] = None,
    name: Annotated[str | None, typer.Option(help="Store it in the cache as this published model.")] = None,
) -> None:
    """Convert a checkpoint, or store one that was fetched by hand.

    \b
    Example:
      rsdet models import strip_rcnn_s_dota.pth --name strip-rcnn-s-dota
    """
    print(rsdet.import_model(file, out, name=name))


@app.command(cls=PlainCommand)
def export(
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="Where to write it.")],
    model: Annotated[str | None, typer.Argument(help="A name or a file. [default: the bundled model]")] = None,
    tile: Annotated[int, typer.Option(help="Side of the images that it will take, in pixels.")] = 1024,
    min_score: Annotated[float, typer.Option(help="Lowest score that it will report.")] = 0.05,
    check_on: Annotated[str | None, typer.Option(metavar="RASTER", help="Compare with the model on this.")] = None,
) -> None:
    """Write a model as ONNX, from image to boxes, and check it in ONNX Runtime.

    \b
    Example:
      rsdet models export run/model.safetensors --out boats.onnx
    """
    print(f"Wrote {rsdet.export_model(model, out, tile=tile, min_score=min_score, check_on=check_on)}")
