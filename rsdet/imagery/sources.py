"""Finds and opens rasters, and turns GDAL's failures into one sentence."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsdet.errors import RasterError
from rsdet.support.files import PREVIEW_MARK

# Plain pictures are ordinary input here. `catch_warnings` would not be safe among threads.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)

RASTER_ENDINGS = frozenset(
    {".tif", ".tiff", ".jp2", ".j2k", ".vrt", ".png", ".jpg", ".jpeg", ".bmp", ".webp", ".img", ".ntf", ".nitf"}
)
_GDAL_DEFAULTS = {
    # Without these, the missing part of a cut-off file is read as blank ground.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",
    # Or what a dropped connection delivered would be served again to the next call in this process.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/",
    "GDAL_HTTP_MAX_RETRY": "2",
    "GDAL_HTTP_RETRY_DELAY": "1",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
}


def is_remote(source: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://|/vsi", source, re.IGNORECASE))


def display_name(source: str) -> str:
    """A path as given, or a URL without the password or signature that it may carry."""
    return re.sub(r"//[^/]*@", "//", source.partition("?")[0]) if is_remote(source) else source


def _rasters_under(folder: Path) -> list[Path]:
    """Without hidden copies, previews or a mosaic's members, whose objects would be counted twice."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in RASTER_ENDINGS and path.is_file())
    paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    paths = [path for path in paths if not _is_preview(path)]
    members: set[Path] = set()
    for mosaic in (path for path in paths if path.suffix.lower() == ".vrt"):
        with open_raster(str(mosaic)) as raster:
            members |= {Path(file).resolve() for file in raster.files} - {mosaic.resolve()}
    return [path for path in paths if path.resolve() not in members]


def _is_preview(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # opening it as a raster will say what is wrong
        return PREVIEW_MARK.encode() in file.read(128)
    return False


def find_rasters(sources: Iterable[str | os.PathLike[str]]) -> dict[str, str]:
    """Each raster under a name of its own: its file name, with folders where two would share one."""
    found: dict[str, str] = {}
    for source in (os.fspath(source) for source in sources):
        if is_remote(source):
            found[source] = source
            continue
        paths = _rasters_under(Path(source)) if Path(source).is_dir() else [Path(source)]
        if not paths:
            raise RasterError(f"{source} holds no raster; name a file, or a folder of GeoTIFF, JPEG 2000, PNG or JPEG.")
        found |= {Path(os.path.abspath(path)).as_posix(): str(path) for path in paths}
    parts = [PurePosixPath(urlsplit(key).path if is_remote(key) else key).parts for key in found]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        names = ["/".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            return dict(zip(names, found.values(), strict=True))
    return {f"{display_name(source)} ({number})": source for number, source in enumerate(found.values(), 1)}


@contextmanager
def reading(source: str, *, whole: bool = False) -> Iterator[None]:
    """Surrounds every call into GDAL about `source`. `whole` announces a read of all its pixels at once."""
    options = {name: value for name, value in _GDAL_DEFAULTS.items() if name not in os.environ}
    if whole and source.lower().endswith(".png") and not is_remote(source):
        with open(source, "rb") as file:
            file.seek(-8, os.SEEK_END)
            if file.read(4) == b"IEND":  # not cut short, so the decoder that is twice as fast is safe
                options.pop("GDAL_PNG_WHOLE_IMAGE_OPTIM", None)
    try:
        with rasterio.Env(**options):
            yield
    except (RasterioError, CPLE_BaseError) as error:
        cause = str(error.__cause__ or error).replace(source, display_name(source))
        cause = re.sub(r"\?\S+", "", " ".join(cause.split())).rstrip(".")
        if is_remote(source):
            advice = "check the address and the connection, then run the same command again"
        else:
            advice = "it may be cut short or not an image, so copy or export it again"
        raise RasterError(f"{display_name(source)} cannot be read as a raster ({cause}); {advice}.") from error


def scene_stem(name: str) -> str:
    """A scene's name as labels have it: without a raster's ending."""
    stem, dot, ending = unquote(name).rpartition(".")
    return stem if f"{dot}{ending}".lower() in RASTER_ENDINGS else unquote(name)


def limit_block_cache(size_bytes: int) -> rasterio.Env:
    """Left alone, GDAL fills a twentieth of the machine's memory with blocks that nobody will read again."""
    wanted = {"GDAL_CACHEMAX": min(max(size_bytes, 32 << 20), 4 << 30)}
    return rasterio.Env(**{} if "GDAL_CACHEMAX" in os.environ else wanted)


def open_raster(source: str) -> DatasetReader:
    if not is_remote(source) and not Path(source).exists():
        raise RasterError(f"{source} does not exist; check the path.")
    with reading(source):
        raster = rasterio.open(source)
    if raster.count and "complex" not in raster.dtypes[0]:
        return raster
    problem = "holds complex radar values; convert it to amplitude first"
    if not raster.count:
        problem = "has no bands of its own; export one of its subdatasets with gdal_translate"
    raster.close()
    raise RasterError(f"{display_name(source)} {problem}.")
