"""Writes a table with its provenance, in the format that a file's ending names, and reads the provenance back."""

import sqlite3
import warnings
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import ParseError

import msgspec
from pandas import DataFrame
from pyogrio.errors import DataLayerError, DataSourceError

from rsdet.datasets.layers import layer_file, layer_stem
from rsdet.errors import LabelError, OutputError
from rsdet.outputs import preview
from rsdet.outputs.formats import FORMATS, Format
from rsdet.outputs.provenance import FORMAT_VERSION, KEY, Provenance
from rsdet.support.files import PathLike, check_outputs, staged
from rsdet.support.redaction import cause_of, display_name, is_remote
from rsdet.support.side_files import shapefile_parts


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        *endings, last = FORMATS
        raise OutputError(f"{display_name(path)} does not end in a known format; use {', '.join(endings)} or {last}.")
    return FORMATS[path.suffix.lower()]


def check_layer_path(path: Path, inputs: Iterable[object] = (), other_outputs: Iterable[PathLike | None] = ()) -> None:
    """`check_outputs` for a command that writes a layer, with its side files and its format's own rules."""
    layer_format = format_of(path)
    side_file = None if layer_format.stored_provenance else _provenance_file(path)
    check_outputs([path, side_file, *other_outputs], inputs)
    if layer_format.check:
        layer_format.check(path)


def write_layer(layer: DataFrame, path: Path) -> None:
    """The provenance that is attached to the layer is stored too."""
    check_layer_path(path)
    layer_format = format_of(path)
    with staged(path, DataSourceError, DataLayerError, sqlite3.Error) as draft, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layer_format.write(layer, draft, path)
        if KEY in layer.attrs and not layer_format.stored_provenance:
            _provenance_file(draft).write_text(msgspec.json.format(layer.attrs[KEY]) + "\n", "utf-8")
        stale = [
            file for file, drafted in zip(_side_files(path), _side_files(draft), strict=True) if not drafted.exists()
        ]
    for file in stale:  # they describe the layer that was replaced
        file.unlink(missing_ok=True)


def read_provenance(result: PathLike | DataFrame) -> Provenance | None:
    """How a result was made: from a local layer, table or preview that rsdet wrote, or a table that it returned.

    The answer is None if the result records nothing, as with other programs' layers and those of rsdet 0.2.0.
    """
    if isinstance(result, DataFrame):
        return Provenance.of(result)
    if is_remote(result):
        return None
    path = Path(str(layer_file(result)))
    try:
        text = _stored_provenance(path, str(layer_stem(result)))
        if text and msgspec.json.decode(text, type=_Versioned).format > FORMAT_VERSION:
            raise LabelError(f"{path} was written by a later rsdet; upgrade rsdet to read it.")
        return Provenance.from_json(text) if text else None
    except (OSError, ValueError, msgspec.DecodeError, ParseError, DataSourceError, DataLayerError) as error:
        cause = cause_of(error).partition(";")[0]
        raise LabelError(
            f"The provenance of {display_name(path)} cannot be read ({cause}); check the file, or make it again."
        ) from None


class _Versioned(msgspec.Struct):
    format: int


def _stored_provenance(path: Path, layer_name: str) -> str | bytes | None:
    path.stat()  # a missing file is an error, and not a file without provenance
    if path.suffix.lower() in preview.PICTURE_ENDINGS:
        return preview.stored_provenance(path)
    if (layer_format := FORMATS.get(path.suffix.lower())) and layer_format.stored_provenance:
        return layer_format.stored_provenance(path, layer_name)
    return _provenance_file(path).read_bytes() if _provenance_file(path).exists() else None


def _provenance_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.{KEY}.json")


def _side_files(path: Path) -> list[Path]:
    return [*shapefile_parts(path), *([] if format_of(path).stored_provenance else [_provenance_file(path)])]
