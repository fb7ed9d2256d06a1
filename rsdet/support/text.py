"""Text files as people, Windows and spreadsheets save them."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rsdet.errors import LabelError
from rsdet.support.redaction import cause_of
from rsdet.support.skipped import Skipped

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
        raise LabelError(f"{path} cannot be read ({error.strerror}); check the path and its permissions.") from None


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def read_json[T](path: Path, schema: type[T], kind: str) -> T:
    """Numbers may be written as text. `kind` names the format in a message."""
    try:
        return msgspec.json.decode(read_text(path), type=schema, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise LabelError(f"{path} is not valid {kind} ({cause_of(error)}); correct it, or export it again.") from error


def is_yes(value: object) -> bool:
    """A flag, however a tool or a person wrote it."""
    return str(value).strip().lower() in ("1", "1.0", "2", "true", "yes", "y")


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


def first_record(content: bytes) -> list[str]:
    """The fields of the first line of numbers, by which a format is recognised."""
    text = content[: 1 << 16].decode("utf-8-sig", "ignore")
    return next((parts for _, parts in records(text, "", Skipped()) if len(parts) >= _NUMBERS_IN_A_RECORD), [])


def read_names(path: Path) -> list[str]:
    """Names, one to a line, or all on one line between commas, semicolons or tabs. `# ` starts a comment."""
    lines = _clean([line.strip(",; \t") for line in read_text(path).splitlines() if not re.match(r"\s*#+(\s|$)", line)])
    return _clean(re.split(r"[,;\t]", lines[0])) if len(lines) == 1 else lines


def _clean(parts: list[str]) -> list[str]:
    return [cleaned for part in parts if (cleaned := part.strip().strip('"').strip())]
