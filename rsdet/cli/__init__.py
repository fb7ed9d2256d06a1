"""The command line. Each command parses, calls the function of its name, and prints."""

import io
import logging
import sys
from typing import Annotated

import typer

import rsdet
from rsdet.cli import calibrate, detect, ensemble, eval, models, split, train
from rsdet.errors import RsdetError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (detect.detect, split.split, train.train, eval.eval, calibrate.calibrate, ensemble.ensemble):
    app.command(no_args_is_help=True)(command)
app.add_typer(models.app, name="models")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rsdet {rsdet.__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Find objects in overhead imagery, as oriented boxes on a map.

    \b
    Example:
      rsdet detect scene.tif --out boxes.geojson
    """


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(record.getMessage(), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not crash a terminal that lacks its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("rsdet")
    logger.setLevel(logging.INFO)
    logger.handlers = [_AboveProgressBars()]
    try:
        app(arguments, prog_name="rsdet")
    except RsdetError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
