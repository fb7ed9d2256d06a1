"""Rasters that rsdet makes in memory, named by a string like any other source."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, Self

from rasterio.io import MemoryFile

from rsdet.support.redaction import display_name


class MemorySource(str):
    """GDAL's path of a file in memory. The file lasts as long as this string, and goes with it to other processes."""

    file: MemoryFile
    parts: tuple[str, ...]  # the sources that it was made from

    def __new__(cls, file: MemoryFile, parts: Sequence[str] = ()) -> Self:
        source = super().__new__(cls, file.name)
        source.file, source.parts = file, tuple(parts)
        return source

    def __str__(self) -> str:
        return self  # a plain copy would not keep the file

    def __del__(self) -> None:
        self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _stored, (bytes(self.file.getbuffer()), PurePosixPath(self).name, self.parts)


def memory_source(content: bytes, name: str, parts: Sequence[str]) -> MemorySource:
    """A small file, such as a VRT. Unless it would keep an array alive, its path is valid until the process ends."""
    if any(isinstance(part, MemorySource) and not part.parts for part in parts):
        return MemorySource(MemoryFile(content, filename=_file_name(name)), parts)
    return _stored(content, _file_name(name), tuple(parts))


def source_name(source: str) -> str:
    """How messages name a source."""
    return display_name(re.sub(r"/vsimem/[^/]+/", "", source))


def original_sources(source: str) -> list[str]:
    """The files and addresses that a source stands for, which no output may replace."""
    if not isinstance(source, MemorySource):
        return [source]
    return [original for part in source.parts for original in original_sources(part)]


def _file_name(name: str) -> str:
    return re.sub(r"[/\\?#!]", "_", name)


@functools.cache
def _stored(content: bytes, name: str, parts: tuple[str, ...]) -> MemorySource:
    return MemorySource(MemoryFile(content, dirname=hashlib.sha256(content).hexdigest()[:16], filename=name), parts)
