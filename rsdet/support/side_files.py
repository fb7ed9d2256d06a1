"""The files on this machine that make up one source: side files, a mosaic's members, a folder's content."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SHAPEFILE_ENDINGS = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx")
_SIDE_ENDINGS = (
    *_SHAPEFILE_ENDINGS,
    *(".tfw", ".tifw", ".jgw", ".jpgw", ".pgw", ".pngw", ".j2w", ".bpw", ".wld", ".tab", ".hdr", ".ige", ".rrd"),
    *(".aux", ".aux.xml", ".xml", ".ovr", ".msk", ".imd", ".rpb", "_rpc.txt", "-wal"),
)
_INDEX_ENDINGS = (".vrt", ".til", ".dim", ".xml")  # of rasters whose pixels are in other files


def shapefile_parts(path: Path) -> list[Path]:
    """The other files that writing `path` replaces, if it is a Shapefile."""
    return [path.with_suffix(ending) for ending in _SHAPEFILE_ENDINGS] if path.suffix.lower() == ".shp" else []


def files_of(source: str, seen: set[str] | None = None) -> Iterator[Path]:
    """Every file that may be read for `source`. Some of them need not exist."""
    seen = set() if seen is None else seen
    for path in _local_files(source):
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        yield path
        for ending in _SIDE_ENDINGS:
            for start in (path.stem, path.name):
                yield from (path.with_name(start + ending), path.with_name(start + ending.upper()))
        for member in _members(path):
            yield from files_of(member, seen)


def files_under(folder: Path) -> Iterator[Path]:
    """Every file in a folder, through links, with the members of its mosaics."""
    seen: set[str] = set()
    for parent, folders, names in folder.walk(follow_symlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        for name in names:
            yield from files_of(str(parent / name), seen) if name.lower().endswith(".vrt") else [parent / name]


def _local_files(source: str) -> list[Path]:
    """The file itself, or the one inside a name such as NETCDF:"a.nc":Band1 or /vsizip/a.zip/b.tif."""
    if os.path.isfile(source):
        return [Path(source)]
    inner = re.sub(r"^(/vsi(zip|tar|gzip|7z)/|(file|zip|tar|vrt)://)+", "", source)
    pieces = [Path(piece) for piece in re.findall(r'(?:\b[A-Za-z]:(?=[/\\]))?[^:"!{}?]+', inner)]
    return [path for piece in pieces for path in (piece, *piece.parents) if os.path.isfile(path)]


def _members(path: Path) -> list[str]:
    if path.suffix.lower() not in _INDEX_ENDINGS:
        return []
    import rasterio  # not needed, and perhaps not installed, where only models are handled

    # Whoever reads a damaged mosaic will say what is wrong with it.
    with suppress(rasterio.RasterioIOError), warnings.catch_warnings(action="ignore"), rasterio.open(path) as raster:
        return list(raster.files)
    return []
