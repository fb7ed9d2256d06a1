"""Names sources, and repeats libraries' errors, without the password or signature that an address may carry."""

import logging
import os
import re
from urllib.parse import parse_qs

LAYER_MARK = "|layername="  # as QGIS writes one layer of a file

_LAYER_OPTION = re.compile(r"\|(layername|layerid|subset|geometrytype)=")

# `Path` leaves one slash after the scheme, and on Windows turns it round.
_ADDRESS = r"(?:\b[a-z][a-z0-9+]+://|\b(?:https?|ftps?|s3|gs|az):[/\\]|(?<![\w.])[/\\]vsi[a-z0-9_]+[/\\?])"
_REST = r"""(?:[^\s"'`<>|]*[^\s"'`<>|.,:;)])"""  # up to the end of the word, less the sentence's own punctuation
_SECRETS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (rf"({_ADDRESS})(?:[^\s/\\?@]*:[^\s/\\]*|[^\s/\\?]*)@", r"\1"),  # user:password@
        (rf"({_ADDRESS}[^\s?]*)\?{_REST}", r"\1"),
        (rf"(?:\?|%3F)(?=[\w.%&-]+(?:=|%3D)){_REST}", ""),  # GDAL and requests also quote just the end of an address
        (r"""\b(password|pwd|api_?key|token)=(?:'[^']*'|"[^"]*"|[^\s"']+)""", r"\1=***"),  # connection strings
        (r"<(UserPwd|ServerUrl)>[^<]*", r"<\1>***"),  # a tile service, described in XML
    )
]


def is_remote(source: str | os.PathLike[str]) -> bool:
    """Whether this is a URL or one of GDAL's virtual paths, and so no path for `open`."""
    return bool(re.match(_ADDRESS, os.fspath(source), re.IGNORECASE))


def split_layer_options(source: str) -> tuple[str, dict[str, str]]:
    """A file or address, and the options that QGIS writes after it, as in a.gpkg|layername=boats."""
    name, *options = _LAYER_OPTION.split(source)
    return name, dict(zip(options[::2], options[1::2], strict=True))


def display_name(source: object) -> str:
    """A path as it was given, or an address without its secret. All that rsdet prints or writes names a source so."""
    text = split_layer_options(str(source))[0]
    layer_options = str(source)[len(text) :]
    if options := re.search(r"/vsicurl\?(.*)", text):  # the address is one option among headers and cookies
        text = text[: options.start()] + "/vsicurl/" + parse_qs(options[1]).get("url", [""])[0]
    if re.search(_ADDRESS, text, re.IGNORECASE):
        text = redact(text.partition("?")[0])
    elif re.match(r"\w\w+:|<", text):
        text = redact(text)
    return text + layer_options


def redact(text: object) -> str:
    """Free text, such as a library's error, without the secrets of the addresses in it."""
    redacted = str(text)
    for pattern, replacement in _SECRETS:
        redacted = pattern.sub(replacement, redacted)
    return redacted


def redact_record(record: logging.LogRecord) -> bool:
    """A filter for another library's logger."""
    if (redacted := redact(message := record.getMessage())) != message:
        record.msg, record.args = redacted, ()
    return True


def cause_of(error: BaseException) -> str:
    """An error's own words, on one line and without secrets, to be quoted within a message."""
    return redact(" ".join(str(getattr(error, "strerror", None) or error).split())).rstrip(".")
