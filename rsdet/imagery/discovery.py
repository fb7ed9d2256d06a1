"""From what users name as imagery to the rasters to read, each under a name of its own."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from rsdet.errors import RasterError
from rsdet.imagery.arrays import ArrayRaster, from_array, from_data_array, from_dataset, is_data_array, is_dataset
from rsdet.imagery.folders import is_zarr, rasters_in_file, rasters_in_folder
from rsdet.imagery.memory import MemorySource, source_name
from rsdet.imagery.products import one_raster_per_acquisition
from rsdet.imagery.sources import is_connection_string
from rsdet.imagery.stac import is_stac, stac_rasters
from rsdet.imagery.tile_services import is_tile_template, tile_service
from rsdet.support.redaction import display_name, is_remote

# A path, a URL or another of GDAL's names; an array, an ArrayRaster, a DataArray or an open rasterio dataset;
# a pystac item or item collection; or a list of any of these. The libraries of some are optional.
type Scenes = Any


def find_rasters(scenes: Scenes, bands: Sequence[int] | None = None) -> dict[str, str]:
    """Each raster's source, by its file name, with folders where two would share one.

    `bands` helps to choose among the files of one acquisition.
    """
    paths = {}  # by source
    for source, path in _sources(scenes, bands):
        paths[path if os.path.isfile(source) else source] = source, PurePosixPath(path).parts
    sources, parts = [source for source, _ in paths.values()], [path for _, path in paths.values()]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        names = ["/".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            break
    else:
        names = [f"{path[-1]} ({number})" for number, path in enumerate(parts, 1)]
    return one_raster_per_acquisition(dict(zip(names, sources, strict=True)), bands)


def _sources(scene: Any, bands: Sequence[int] | None) -> Iterator[tuple[str, str]]:
    """Each source, with a path to take its name from."""
    if is_stac(scene):
        yield from ((source, item) for item, source in stac_rasters(scene, bands))
    elif isinstance(scene, str | os.PathLike):
        yield from ((source, _path_of(source)) for source in _named_by(os.fspath(scene)))
    elif source := _held_in_memory(scene):
        yield source, _path_of(source)
    elif isinstance(scene, Iterable) and not isinstance(scene, bytes):
        for member in scene:
            yield from _sources(member, bands)
    else:
        raise RasterError(f"A {type(scene).__name__} is no imagery; give a path, an array or an open raster.")


def _held_in_memory(scene: Any) -> str | None:
    if is_dataset(scene):
        return from_dataset(scene)
    if is_data_array(scene):
        return from_data_array(scene)
    if isinstance(scene, np.ndarray) and scene.dtype.kind not in "OUT":
        scene = ArrayRaster(scene)
    return from_array(scene) if isinstance(scene, ArrayRaster) else None


def _named_by(name: str) -> list[str]:
    if is_tile_template(name):
        return [tile_service(name)]
    if is_remote(name) or is_connection_string(name):
        return [name]
    path = Path(name)
    if not path.is_dir() or is_zarr(path):
        return rasters_in_file(path)
    if not (sources := rasters_in_folder(path)):
        raise RasterError(f"{name} holds no raster; name a file, or a folder of GeoTIFF, JPEG 2000, PNG or JPEG.")
    return sources


def _path_of(source: str) -> str:
    if isinstance(source, MemorySource):
        return source_name(source)
    if is_remote(source):
        address = urlsplit(display_name(source))
        return address.netloc + address.path
    if is_connection_string(source):  # NETCDF:"/data/a.nc":Band1 is named a.nc:Band1
        return re.sub(r'^[A-Za-z]\w+:(?=")|"', "", display_name(source)).replace(":/", ":")
    return Path(os.path.abspath(source)).as_posix()
