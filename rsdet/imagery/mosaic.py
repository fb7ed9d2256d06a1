"""Sheets that adjoin, read as one raster, so that an object across their edge is seen whole."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import ColorInterp, MaskFlags

from rsdet.imagery.ground import Points
from rsdet.imagery.scene import Scene
from rsdet.imagery.sources import is_remote
from rsdet.support.components import connected_components

_LARGEST_SIDE_PX = 100_000  # bounds the tiles and GDAL's cache, however far the sheets reach
_SHARED_PX = 2  # which rounding may give to both of two neighbours
_CORNER = np.array([0, 1, 0, 1])


@dataclass(frozen=True)
class Mosaic:
    """One raster, or several sheets."""

    source: str
    names: list[str]
    frames: NDArray[np.object_] | None = None  # the sheets' outlines, in the mosaic's pixels

    def open(
        self,
        bands: Sequence[int] | None = None,
        crs: str | None = None,
        *,
        pixel_size: float | None = None,
        radar: bool = False,
    ) -> Scene:
        name = None if self.frames is None else f"{len(self.names):,} sheets from {self.names[0]}"
        return Scene(self.source, bands=bands, crs=crs, pixel_size=pixel_size, radar=radar, name=name)

    def sheet_at(self, pixels: Points) -> NDArray[np.object_]:
        """The name of the sheet under each point, or nearest to it."""
        own = (
            np.zeros(len(pixels), int)
            if self.frames is None
            else shapely.STRtree(self.frames).nearest(shapely.points(pixels))
        )
        return np.array(self.names, object)[own]


class _Sheet(NamedTuple):
    name: str
    source: str
    grid: Affine
    size: tuple[int, int]
    kind: Hashable  # equal where the pixels are of one size and mean the same


def join_sheets(sources: Mapping[str, str], bands: Sequence[int] | None, crs: str | None, folder: Path) -> list[Mosaic]:
    """Every raster in one mosaic, in the order given. The joined ones are VRT files in `folder`."""
    mosaics = {name: Mosaic(source, [name]) for name, source in sources.items()}
    if len(sources) == 1:
        return list(mosaics.values())
    sheets = filter(None, (_as_sheet(name, source, bands, crs) for name, source in sources.items()))
    for alike in _sorted_by((sheet.kind, sheet) for sheet in sheets):
        for group in _adjoining(alike):
            frames = _frames(group).round()
            frames -= frames.min(0)[_CORNER]
            path = folder / f"{len(mosaics)}.vrt"
            _write_vrt(path, group, frames.astype(int), bands, crs)
            mosaics[group[0].name] = Mosaic(str(path), [sheet.name for sheet in group], shapely.box(*frames.T))
            for sheet in group[1:]:
                del mosaics[sheet.name]
    return list(mosaics.values())


def _as_sheet(name: str, source: str, bands: Sequence[int] | None, crs: str | None) -> _Sheet | None:
    if is_remote(source):
        return None
    with Scene(source, bands=bands, crs=crs) as scene:
        raster, grid = scene.raster, scene.raster.transform
        if scene.ground.method != "geotransform" or grid.is_degenerate or ColorInterp.palette in raster.colorinterp:
            return None
        steps = tuple(float(f"{step:.7g}") for step in (grid.a, grid.b, grid.d, grid.e))
        meaning = str((raster.dtypes, raster.colorinterp, raster.descriptions, raster.nodata, raster.mask_flag_enums))
        return _Sheet(name, source, grid, (scene.width, scene.height), (scene.ground.crs, steps, meaning))


def _sorted_by(keyed: Iterable[tuple[Hashable, _Sheet]]) -> list[list[_Sheet]]:
    """The sheets that share each key, where there are several."""
    by_key = defaultdict(list)
    for key, sheet in keyed:
        by_key[key].append(sheet)
    return [sheets for sheets in by_key.values() if len(sheets) > 1]


def _frames(sheets: Sequence[_Sheet]) -> NDArray[np.float64]:
    """Left, top, right and bottom, in the first sheet's pixels."""
    corners = np.array([~sheets[0].grid @ (sheet.grid.c, sheet.grid.f) for sheet in sheets])
    return np.hstack([corners, corners + [sheet.size for sheet in sheets]])


def _adjoining(sheets: Sequence[_Sheet]) -> Iterator[list[_Sheet]]:
    tenths = (_frames(sheets)[:, :2] * 10).round() % 10  # only sheets on one grid join without resampling
    for aligned in _sorted_by(zip(map(tuple, tenths), sheets, strict=True)):
        outlines = shapely.box(*_frames(aligned).round().T)
        for members in connected_components(len(aligned), shapely.STRtree(outlines).query(outlines, "intersects").T):
            group, inner = [aligned[at] for at in members], shapely.buffer(outlines[members], -_SHARED_PX / 2 - 0.1)
            if np.diff(shapely.STRtree(inner).query(inner, "intersects"), axis=0).any():
                # Sheets that overlap may be of several dates, which people keep in folders of their own.
                folders = _sorted_by((Path(sheet.source).parent, sheet) for sheet in group)
                yield from (part for own in folders if len(own) < len(group) for part in _adjoining(own))
            else:
                corners = _frames(group)[:, :2].round()
                blocks = (corners - corners.min(0)) // _LARGEST_SIDE_PX
                yield from _sorted_by(zip(map(tuple, blocks), group, strict=True))


def _write_vrt(
    path: Path, sheets: Sequence[_Sheet], frames: NDArray[np.int64], bands: Sequence[int] | None, crs: str | None
) -> None:
    def add_band(parent: Element, number: str, dtype: str) -> Element:
        band = SubElement(parent, "VRTRasterBand", dataType=typename_fwd[dtype_rev[dtype]])
        for sheet, (x, y, _, _) in zip(sheets, frames, strict=True):
            source = SubElement(band, "SimpleSource")
            SubElement(source, "SourceFilename").text = os.path.abspath(sheet.source)
            SubElement(source, "SourceBand").text = number
            size = {"xSize": str(sheet.size[0]), "ySize": str(sheet.size[1])}
            SubElement(source, "SrcRect", size, xOff="0", yOff="0")
            SubElement(source, "DstRect", size, xOff=str(x), yOff=str(y))
        return band

    root = Element("VRTDataset", rasterXSize=str(frames[:, 2].max()), rasterYSize=str(frames[:, 3].max()))
    grid = sheets[0].grid @ Affine.translation(*(-frames[0, :2]).tolist())
    SubElement(root, "GeoTransform").text = ",".join(map(repr, grid.to_gdal()))
    with Scene(sheets[0].source, bands=bands, crs=crs) as scene:
        raster = scene.raster
        if scene.ground.crs:
            SubElement(root, "SRS").text = scene.ground.crs.to_wkt()
        for index, dtype in enumerate(raster.dtypes):
            band = add_band(root, str(index + 1), dtype)
            SubElement(band, "ColorInterp").text = raster.colorinterp[index].name
            SubElement(band, "Description").text = raster.descriptions[index]
            if raster.nodata is not None or dtype.startswith("float"):  # what fills the gaps between sheets
                SubElement(band, "NoDataValue").text = "nan" if raster.nodata is None else repr(raster.nodata)
        if raster.mask_flag_enums[0] == [MaskFlags.per_dataset]:
            add_band(SubElement(root, "MaskBand"), "mask,1", "uint8")
    ElementTree(root).write(path, "utf-8")
