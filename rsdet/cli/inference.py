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
    scales: Annotated[str | None, typer.Option(metavar="0.5,1,1.5", help="Run at each of these zooms.")] = None,
    flip: Annotated[bool, typer.Option("--flip", help="Run on the mirror image too.")] = False,
    merge: options.Merge = "auto",
    gsd: Annotated[float | None, typer.Option(metavar="METRES", help="Ground resolution to run at.")] = None,
    bands: options.Bands = None,
    tile: Annotated[int, typer.Option(help="Largest tile, in pixels.")] = 1024,
    overlap: options.Overlap = None,
    device: options.Device = "auto",
    precision: Annotated[str, typer.Option(help="auto, fp32, bf16, fp16 or int8.")] = "auto",
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Only its signature is used."""


def with_inference_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer these flags in place of a command's `**inference`."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    command.__signature__ = inspect.Signature([*own, *inspect.signature(_flags).parameters.values()])  # type: ignore[attr-defined]
    command.__annotations__ |= _flags.__annotations__
    return command


def parsed(inference: dict[str, Any]) -> dict[str, Any]:
    scales, bands = (
        options.listed(inference["scales"], float, "--scales"),
        options.listed(inference["bands"], int, "--bands"),
    )
    return inference | {"scales": scales, "bands": bands}
