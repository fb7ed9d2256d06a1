"""Text files as people, Windows and spreadsheets save them."""

import re
from collections.abc import Iterator
from pathlib import Path

from rsdet.datasets.labelled import Skipped
from rsdet.errors import LabelError

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,\d+)?|\.\d+)(e[-+]?\d+)?|nan|-?inf", re.IGNORECASE | re.ASCII)
_NUMBERS_IN_A_RECORD = 4


def decode(data: bytes, source: object) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise LabelError(f"{source} is not UTF-8 text; save it again as UTF-8.")
    return text


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise LabelError(f"{path} cannot be read ({error.strerror}); check the path and its permissions.") from error


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def fields(line: str) -> list[str]:
    """Splits at semicolons, tabs, spaces or commas. Beside another separator, a comma is a decimal point."""
    if not ("," in line or ";" in line or '"' in line):
        return line.split()
    for separator in (";", "\t", " "):
        parts = _clean(line.split(separator))
        if sum(map(is_number, parts)) > _NUMBERS_IN_A_RECORD:
            points = any("." in part for part in parts if is_number(part))
            return [part.replace(",", ".") if is_number(part) and not points else part for part in parts]
    return _clean(re.split(r"[,;\s]", line))


def records(text: str, source: object, skipped: Skipped) -> Iterator[tuple[str, list[str]]]:
    """The place and fields of each line of numbers. Titles, headers and comments are reported."""
    for number, line in enumerate(text.splitlines(), 1):
        parts = fields(line)
        numeric = sum(map(is_number, parts[: 2 * _NUMBERS_IN_A_RECORD]))
        if not parts or parts[0].lower().startswith(("imagesource", "gsd", "acquisition")):
            continue
        if not parts[0].startswith("#") and (numeric >= _NUMBERS_IN_A_RECORD or numeric == len(parts)):
            yield f"{source}:{number}", parts
        else:
            skipped.add("lines that hold no object", f"{source}:{number}")


def read_names(path: Path) -> list[str]:
    """Names, one to a line or separated by commas, semicolons or tabs."""
    lines = [line for line in read_text(path).splitlines() if not line.lstrip().startswith("#")]
    return _clean(re.split(r"[,;\t\n]", "\n".join(lines)))


def _clean(parts: list[str]) -> list[str]:
    return [cleaned for part in parts if (cleaned := part.strip().strip('"').strip())]
