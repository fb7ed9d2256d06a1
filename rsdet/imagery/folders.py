"""The rasters in a folder or in a file that holds several. What is passed over is named."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rsdet.errors import RasterError
from rsdet.imagery.products import PREVIEW_WORDS
from rsdet.imagery.sources import RASTER_ENDINGS, is_placed, open_dataset, reading
from rsdet.support.files import SCRATCH_PREFIX, is_preview
from rsdet.support.redaction import cause_of

log = logging.getLogger(__name__)

_PICTURE_ENDINGS = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif"}
_CONTAINER_ENDINGS = {".gpkg", ".nc", ".nc4", ".h5", ".hdf", ".hdf5", ".he5", ".zarr"}
# Rasters, even if this build of GDAL has no driver for them, so failing to open one is an error.
_OTHER_RASTER_ENDINGS = {".ecw", ".sid", ".jxl", ".heic", ".avif", ".kea"}
_ARCHIVE_ENDINGS = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"}
# GDAL opens some of these as rasters, though they are side files, tables or documents.
_NOT_RASTERS = {
    *(".ovr", ".msk", ".aux", ".rrd", ".xml", ".til", ".dim", ".hdr", ".prj", ".wld", ".tfw", ".jgw", ".pgw", ".j2w"),
    *(".imd", ".rpb", ".txt", ".csv", ".xyz", ".json", ".geojson", ".yaml", ".yml", ".toml", ".md", ".html", ".pdf"),
    *(".kml", ".kmz", ".gml", ".shp", ".shx", ".dbf", ".cpg", ".fgb", ".parquet", ".py", ".safetensors"),
}
_MOST_NAMED = 10


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def rasters_in_file(path: Path) -> list[str]:
    """The file itself, or its subdatasets if it has no bands of its own."""
    if path.suffix.lower() in _CONTAINER_ENDINGS or path.is_dir():
        with suppress(RasterError), open_dataset(str(path)) as raster, reading(str(path)):
            if not raster.count:
                names = [name for key, name in raster.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
                return names or [str(path)]
    return [str(path)]


def rasters_in_folder(folder: Path) -> list[str]:
    """Without a VRT's members and pictures that only illustrate the rest, whose objects would be counted twice."""
    paths, hidden, archives = list[Path](), list[Path](), list[Path]()
    for path in _files_under(folder):
        ending = path.suffix.lower()
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            hidden += [path] * (ending in RASTER_ENDINGS and not path.name.startswith("._"))
        elif ending in _ARCHIVE_ENDINGS:
            archives.append(path)
        elif _is_raster(path, ending):
            paths.append(path)
    members: set[Path] = set()
    for mosaic in (path for path in paths if path.suffix.lower() == ".vrt"):
        with suppress(RasterError), open_dataset(str(mosaic)) as raster:
            members |= {Path(file).resolve() for file in raster.files} - {mosaic.resolve()}
    paths = [path for path in paths if not members or path.resolve() not in members]
    previews = {path for path in paths if path.suffix.lower() in _PICTURE_ENDINGS and is_preview(path)}
    illustrations = _illustrations([path for path in paths if path not in previews])
    _report(logging.INFO, folder, hidden, "hidden")
    _report(logging.INFO, folder, sorted(previews), "rsdet's previews")
    _report(logging.WARNING, folder, archives, "archives; unpack any that hold imagery")
    _report(
        logging.WARNING, folder, illustrations, "browse pictures, or not on the map like the rest; name one to run it"
    )
    passed_over = previews.union(illustrations)
    return [source for path in paths if path not in passed_over for source in rasters_in_file(path)]


def _files_under(folder: Path) -> Iterator[Path]:
    """Through links, once each. A Zarr store counts as a file."""

    def refuse(error: OSError) -> None:
        if not Path(error.filename).name.startswith("."):
            raise RasterError(f"{error.filename} cannot be read ({cause_of(error)}); allow reading it, or move it.")

    seen: set[str] = set()
    for parent, folders, names in folder.walk(on_error=refuse, follow_symlinks=True):
        is_new, is_store = (real := os.path.realpath(parent)) not in seen, is_zarr(parent)
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not is_store and not name.startswith(SCRATCH_PREFIX))
        if is_new:
            yield from [parent] if is_store else (parent / name for name in sorted(names))


def _is_raster(path: Path, ending: str) -> bool:
    if ending in RASTER_ENDINGS or ending in _OTHER_RASTER_ENDINGS:
        return True
    if ending in _NOT_RASTERS or not (path.is_file() or path.is_dir()):
        return False
    if not os.access(path, os.R_OK):
        return True  # so that reading it says why it cannot be read
    with suppress(RasterError), open_dataset(str(path)) as raster:
        return bool(raster.count or raster.subdatasets)
    return False


def _illustrations(paths: Sequence[Path]) -> list[Path]:
    """The browse pictures and logos that vendors put beside georeferenced imagery."""

    def is_on_the_map(path: Path) -> bool:
        with suppress(RasterError), open_dataset(str(path)) as raster, reading(str(path)):
            return not raster.count or is_placed(raster)
        return True  # a broken file is no illustration

    def is_named_so(path: Path) -> bool:
        return bool(re.search(rf"(?<![a-z])({PREVIEW_WORDS})(?![a-z])", path.stem.lower()))

    pictures = {path for path in paths if path.suffix.lower() in _PICTURE_ENDINGS}
    suspects = [path for path in paths if path in pictures or is_named_so(path)]
    others = set(paths).difference(suspects)
    if not any(map(is_on_the_map, others)):
        return []
    return [path for path in suspects if (path in pictures and is_named_so(path)) or not is_on_the_map(path)]


def _report(level: int, folder: Path, paths: Sequence[Path], why: str) -> None:
    if paths:
        names = ", ".join(path.relative_to(folder).as_posix() for path in paths[:_MOST_NAMED])
        more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
        log.log(level, "Passed over in %s: %s%s (%s).", folder, names, more, why)
