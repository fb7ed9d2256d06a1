"""Opens rasters, and turns GDAL's failures into one sentence."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from rsdet.errors import RasterError
from rsdet.imagery.memory import source_name
from rsdet.imagery.orientation import upright_vrt
from rsdet.support.files import exists
from rsdet.support.redaction import cause_of, display_name, is_remote

# Plain pictures are ordinary input here. `catch_warnings` would not be safe among threads.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)

RASTER_ENDINGS = frozenset(
    {".tif", ".tiff", ".jp2", ".j2k", ".vrt", ".png", ".jpg", ".jpeg", ".bmp", ".webp", ".img", ".ntf", ".nitf"}
)
_LAYER_ENDINGS = (".geojson", ".shp", ".kml", ".fgb", ".parquet", ".gpkg")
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


@contextmanager
def reading(source: str, *, whole: bool = False) -> Iterator[None]:
    """Surrounds every call into GDAL about `source`. `whole` announces a read of all its pixels at once."""
    options = {name: value for name, value in _GDAL_DEFAULTS.items() if name not in os.environ}
    if whole and source.lower().endswith(".png") and os.path.isfile(source):
        with open(source, "rb") as file:
            file.seek(-8, os.SEEK_END)
            if file.read(4) == b"IEND":  # not cut short, so the decoder that is twice as fast is safe
                options.pop("GDAL_PNG_WHOLE_IMAGE_OPTIM", None)
    try:
        with rasterio.Env(**options):
            yield
    except (RasterioError, CPLE_BaseError) as error:
        cause = cause_of(error.__cause__ or error)
        if "Range downloading not supported" in cause:
            advice = "its server cannot send parts of a file, so download it and name the copy"
        elif "Permission denied" in cause:
            advice = "allow reading it"
        elif source.lower().endswith(_LAYER_ENDINGS) and "not recognized" in cause:
            advice = "it is a map layer, so name the imagery itself"
        elif (is_remote(source) and not source.startswith("/vsimem/")) or "HTTP" in cause:
            advice = "check the address and the connection, then run the same command again"
        else:
            advice = "it may be cut short or not an image, so copy or export it again"
        # GDAL's own error may quote a signed address, which a traceback would show.
        raise RasterError(f"{source_name(source)} cannot be read as a raster ({cause}); {advice}.") from None


def scene_stem(name: str) -> str:
    """A scene's name as labels have it: without a raster's ending."""
    stem, dot, ending = unquote(name).rpartition(".")
    return stem if f"{dot}{ending}".lower() in RASTER_ENDINGS else unquote(name)


def limit_block_cache(size_bytes: int) -> rasterio.Env:
    """Left alone, GDAL fills a twentieth of the machine's memory with blocks that nobody will read again."""
    wanted = {"GDAL_CACHEMAX": min(max(size_bytes, 32 << 20), 4 << 30)}
    return rasterio.Env(**{} if "GDAL_CACHEMAX" in os.environ else wanted)


def is_placed(raster: DatasetReader) -> bool:
    """Whether a raster has georeferencing of any kind."""
    return bool(not raster.transform.is_identity or len(raster.gcps[0]) >= 3 or raster.rpcs)


def is_connection_string(source: str) -> bool:
    """Such as NETCDF:"a.nc":Band1, or a tile service's XML: GDAL's names for rasters that are not one file."""
    return bool(re.match(r"[A-Za-z]\w+:|<\w", source)) and not is_remote(source) and not os.path.lexists(source)


def open_dataset(source: str) -> DatasetReader:
    """As GDAL has it, which may be a container with no bands of its own."""
    if not is_remote(source) and not is_connection_string(source) and not exists(source, RasterError):
        raise RasterError(f"{source} does not exist; check the path.")
    with reading(source):
        if not is_remote(source) or source.startswith("/vsimem/") or "GDAL_DISABLE_READDIR_ON_OPEN" in os.environ:
            return rasterio.open(source)
        # Listing a server's folder and asking for side files take dozens of requests, and a COG needs none of them.
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), suppress(RasterioError):
            raster = rasterio.open(source)
            if raster.crs and raster.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG":
                return raster
            raster.close()
        return rasterio.open(source)


def open_raster(source: str) -> DatasetReader:
    """A picture is turned as viewers show it. A georeferenced raster is left as stored, as a GIS leaves it."""
    raster = open_dataset(source)
    if raster.count and "complex" not in raster.dtypes[0]:
        with reading(source):
            if is_placed(raster) or (upright := upright_vrt(raster)) is None:
                return raster
            raster.close()
            return rasterio.open(upright)
    problem = "holds complex radar values; convert it to amplitude first"
    if not raster.count:
        example = f", such as {display_name(raster.subdatasets[0])}" if raster.subdatasets else ""
        problem = f"has no bands of its own; name one of its subdatasets{example}"
    raster.close()
    raise RasterError(f"{source_name(source)} {problem}.")
