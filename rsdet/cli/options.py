"""Options that several commands share, and the parsing of comma-separated values."""

from collections.abc import Callable
from typing import Annotated

import typer

from rsdet.errors import SettingsError

Dataset = Annotated[
    str | None,
    typer.Option(
        help="The label format or benchmark, such as dota1.5, hrsc2016, yolo, coco, cvat or voc. "
        "Recognised when left out."
    ),
]
Labels = Annotated[str | None, typer.Option(metavar="LAYER", help="Polygons drawn over the rasters named as DATA.")]
ClassField = Annotated[str | None, typer.Option(help="The field of --labels that holds the class, or none.")]
LabelledArea = Annotated[str | None, typer.Option("--aoi", metavar="LAYER", help="Where --labels is complete.")]
Split = Annotated[str | None, typer.Option(help="[default: val, else test]")]
Detections = Annotated[
    str | None, typer.Option(metavar="PATH", help="A folder or zip of Task1 files, or a layer from detect.")
]
IncludeTrained = Annotated[
    bool, typer.Option("--include-trained", help="Also use scenes that the model was trained on.")
]
LowestScored = Annotated[
    list[str] | None,
    typer.Option(metavar="SCORE|CLASS=SCORE", help="Lowest score to use. [default: 0.05 from a model; all saved]"),
]
MinScore = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SCORE|CLASS=SCORE", help="Lowest score to keep, as in 0.4,ship=0.6. [default: the model's own, or 0.3]"
    ),
]
Aliases = Annotated[
    list[str] | None, typer.Option("--alias", "--aliases", metavar="OLD=NEW", help="Rename a class, as in boat=ship.")
]
Calibrations = Annotated[list[str] | None, typer.Option(metavar="FILE", help="One for each member.")]
Uncalibrated = Annotated[bool, typer.Option("--uncalibrated", help="Pool an ensemble's raw scores.")]
Merge = Annotated[
    str, typer.Option(help="How to merge boxes: nms, vote, or auto (vote across scales, NMS across models).")
]
Classes = Annotated[str | None, typer.Option(metavar="A,B", help="Only these classes.")]
Bands = Annotated[str | None, typer.Option(metavar="R,G,B", help="Band numbers, from 1: three, or one for grey.")]
Overlap = Annotated[
    int | None, typer.Option(help="Pixels that neighbouring tiles share. [default: 200 for tiles of 1024]")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda (every GPU), cuda:N or mps.")]


def joined(values: list[str] | None) -> str | None:
    """A flag that is repeated says the same as one with commas."""
    return ",".join(values) if values else None


def listed[T](text: str | None, kind: Callable[[str], T], flag: str) -> tuple[T, ...] | None:
    if text is None:
        return None
    try:
        values = tuple(kind(part.strip()) for part in text.split(",") if part.strip())
    except ValueError:
        values = ()
    if not values:
        raise SettingsError(f"{flag} cannot be {text!r}; give values separated by commas, as --help shows.")
    return values
