"""Imagery that a Python program already holds: an array, an xarray DataArray or an open rasterio dataset."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio.shutil
from numpy.typing import ArrayLike
from rasterio import Affine
from rasterio.errors import CRSError
from rasterio.io import DatasetReader, MemoryFile
from rasterio.windows import Window

from rsdet.errors import RasterError, SettingsError
from rsdet.imagery.bands import MAX_BANDS
from rsdet.imagery.memory import MemorySource
from rsdet.imagery.sources import open_dataset, reading

_ROWS_AT_ONCE = 2048  # so that a lazy array is never computed whole
_X_NAMES, _Y_NAMES = ("x", "lon", "longitude"), ("y", "lat", "latitude")


@dataclass(frozen=True)
class ArrayRaster:
    """Pixels as (bands, height, width), (height, width, bands) or (height, width). Masked values are gaps."""

    pixels: ArrayLike
    transform: Affine | None = None
    crs: Any = None


def is_dataset(scene: object) -> bool:
    return isinstance(scene, rasterio._base.DatasetBase)


def is_data_array(scene: object) -> bool:
    return hasattr(scene, "dims") and hasattr(scene, "coords")


def from_array(array: ArrayRaster) -> str:
    pixels = np.asanyarray(array.pixels)
    if pixels.ndim == 3 and pixels.shape[2] < pixels.shape[0]:  # there are fewer bands than rows or columns
        pixels = pixels.transpose(2, 0, 1)
    if array.transform is not None and not isinstance(array.transform, Affine):
        raise SettingsError("transform is not an Affine; give rasterio's, or Affine.from_gdal(*geotransform).")
    return _written(pixels[None] if pixels.ndim == 2 else pixels, "array", array.transform, array.crs)


def from_data_array(array: Any) -> str:
    """Placed by its x and y coordinates, with the CRS, nodata and band names that rioxarray and odc-stac keep."""
    if not hasattr(array, "dtype"):
        raise RasterError("An xarray Dataset has several variables; give one of them, or dataset.to_dataarray().")
    y, x = (next((dim for dim in array.dims if str(dim).lower() in names), None) for names in (_Y_NAMES, _X_NAMES))
    if x is None or y is None:
        raise RasterError(f"The DataArray has the dimensions {array.dims}; name two of them y and x.")
    array = array.squeeze([dim for dim in array.dims if dim not in (y, x) and array.sizes[dim] == 1])
    others = [dim for dim in array.dims if dim not in (y, x)]
    if len(others) > 1 or "time" in others:
        raise RasterError(f"The DataArray has the dimensions {array.dims}; select one date, as with .isel(time=0).")
    array = array.transpose(*others, y, x) if others else array.transpose(y, x).expand_dims("_band")
    mapping: dict[str, str] = next((coord.attrs for coord in array.coords.values() if "crs_wkt" in coord.attrs), {})
    stated = mapping.get("GeoTransform")
    transform = Affine.from_gdal(*map(float, stated.split())) if stated else None
    # Slicing leaves the stated transform stale, and only a turned grid has no coordinates of its own.
    if all(dim in array.coords and array.sizes[dim] > 1 for dim in (x, y)):
        (left, width), (top, height) = (_start_and_step(array[dim].to_numpy(), dim) for dim in (x, y))
        transform = Affine(width, 0, left, 0, height, top)
    labels = array[others[0]].to_numpy() if others else np.zeros(0)
    names = labels.tolist() if labels.dtype.kind in "OUT" else array.attrs.get("long_name")
    time = array.coords.get("time")
    return _written(
        array.data,
        str(array.name or "array"),
        transform,
        mapping.get("crs_wkt") or array.attrs.get("crs"),
        array.attrs.get("_FillValue", array.attrs.get("nodata")),
        names if isinstance(names, list | tuple) and len(names) == array.shape[0] else None,
        None if time is None or time.ndim else str(time.to_numpy()),
    )


def from_dataset(dataset: Any) -> str:
    """Its own name, if opening that gives the same raster. Otherwise a copy in memory."""
    if dataset.closed:
        raise RasterError("The rasterio dataset is closed; call rsdet inside its `with` block.")
    if type(dataset) is DatasetReader and not dataset.name.startswith("/vsimem/") and not dataset.options:
        with suppress(RasterError), open_dataset(dataset.name) as again:
            if (again.shape, again.transform) == (dataset.shape, dataset.transform):  # not so for an overview
                return str(dataset.name)
    memory = MemoryFile(filename="dataset.tif" if "(" in dataset.name else os.path.basename(dataset.name.split("?")[0]))
    with reading(memory.name), rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        rasterio.shutil.copy(dataset, memory.name, "GTiff", tiled=True, sparse_ok=True)
    return MemorySource(memory)


def _start_and_step(centres: Any, dim: object) -> tuple[float, float]:
    step = float(centres[-1] - centres[0]) / (len(centres) - 1)
    if not step or np.abs(centres - centres[0] - step * np.arange(len(centres))).max() > abs(step) / 2:
        raise RasterError(f"The DataArray's {dim} coordinates are not evenly spaced; resample it to a regular grid.")
    return float(centres[0]) - step / 2, step


def _written(
    pixels: Any, name: str, transform: Affine | None, crs: Any, nodata: Any = None, names: Any = None, date: Any = None
) -> str:
    if pixels.ndim != 3 or not pixels.size or pixels.shape[0] > 8 * MAX_BANDS or pixels.dtype.kind not in "uif":
        raise RasterError(
            f"An array of {pixels.dtype} and shape {pixels.shape} is no picture; "
            "give numbers as (bands, height, width) or (height, width, bands)."
        )
    count, height, width = pixels.shape
    dtype = np.dtype("float32" if pixels.dtype == np.float16 else pixels.dtype.name)
    try:
        placing = {"crs": crs and rasterio.CRS.from_user_input(crs), "transform": transform, "nodata": nodata}
    except CRSError as error:
        raise SettingsError(f"{crs!r} is not a known CRS; give one such as EPSG:32631.") from error
    memory = MemoryFile(filename=name.replace("/", "_"), ext="")
    with (
        reading(memory.name),
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        memory.open(driver="GTiff", width=width, height=height, count=count, dtype=dtype, tiled=True, **placing) as out,
    ):
        out.descriptions = names or out.descriptions
        out.update_tags(**{"ACQUISITION_DATE": date} if date else {})
        for top in range(0, height, _ROWS_AT_ONCE):
            rows = np.asanyarray(pixels[:, top : top + _ROWS_AT_ONCE]).astype(dtype, copy=False)
            window = Window(0, top, width, rows.shape[1])
            out.write(np.ma.getdata(rows), window=window)
            if np.ma.isMaskedArray(pixels):
                out.write_mask(~np.ma.getmaskarray(rows).all(0), window=window)
    return MemorySource(memory)
