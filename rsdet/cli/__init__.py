"""The command line. Each command parses, calls the function of its name, and prints."""

import atexit
import gc
import io
import logging
import sys
import traceback
from contextlib import redirect_stderr
from typing import Annotated, Any, TextIO

import typer

import rsdet
from rsdet.cli import calibrate, change, count, detect, ensemble, eval, models, split, train
from rsdet.cli.help import PlainCommand
from rsdet.errors import RsdetError
from rsdet.support.redaction import redact

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    detect.detect,
    count.count,
    change.change,
    split.split,
    train.train,
    eval.eval,
    calibrate.calibrate,
    ensemble.ensemble,
):
    app.command(cls=PlainCommand, no_args_is_help=True)(command)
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


class _Redacted:
    """Wraps stderr, where usage errors, libraries' warnings and tracebacks may all quote a signed address."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(redact(text) if isinstance(text, str) else text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # training loads it, and it reports each object that is left as a leak
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours. Collecting among the libraries' objects takes a fifth of a short run
        gc.set_threshold(100_000)
        atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not crash a terminal that lacks its letters
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("rsdet")
    logger.setLevel(logging.INFO)
    logger.handlers = [_AboveProgressBars()]
    with redirect_stderr(_Redacted(sys.stderr)):  # type: ignore[type-var]
        try:
            app(arguments, prog_name="rsdet")
        except RsdetError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(1)
        except Exception:
            traceback.print_exc()
            sys.exit(1)
