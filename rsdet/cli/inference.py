"""The inference flags that `detect`, `eval` and `calibrate` share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from rsdet.cli import options


def _flags(
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="A published model, a model file or a .pth; several are an ensemble."),
    ] = None,
    calibration: options.Calibrations = None,
    uncalibrated: options.Uncalibrated = False,
    aliases: options.Aliases = None,
    scales: Annotated[str | None, typer.Option(metavar="0.5,1,1.5", help="Run at each of these zooms.")] = None,
    flip: Annotated[bool, typer.Option("--flip", help="Run on the mirror image too.")] = False,
    merge: options.Merge = "auto",
    gsd: Annotated[float | None, typer.Option(metavar="METRES", help="Ground resolution to run at.")] = None,
    pixel_size: Annotated[
        float | None, typer.Option(metavar="METRES", help="The pixel size of images without a CRS.")
    ] = None,
    bands: options.Bands = None,
    tile: Annotated[
        int | None, typer.Option(help="Largest tile, in pixels. [default: 1536; 1280 for the papers' models]")
    ] = None,
    overlap: Annotated[
        int | None, typer.Option(help="Pixels that neighbouring tiles share. [default: 128, or a fifth of --tile]")
    ] = None,
    device: options.Device = "auto",
    precision: Annotated[str, typer.Option(help="auto, fp32, bf16, fp16 or int8.")] = "auto",
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Only its signature is used."""


def with_inference_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer these flags in place of a command's `**inference`."""
    *named, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*named, *inspect.signature(_flags).parameters.values()])  # type: ignore[attr-defined]
    command.__annotations__ |= _flags.__annotations__
    return command


def parsed(inference: dict[str, Any], runs_model: bool = True) -> dict[str, Any]:
    """The flags as the functions' keywords. A command owns its process, so this also tunes that for the model."""
    if runs_model:
        from rsdet.support.hardware import prepare_cpu  # imports torch

        prepare_cpu()
    lists = {"scales": float, "bands": int}
    return inference | {name: options.listed(inference[name], kind, f"--{name}") for name, kind in lists.items()}
