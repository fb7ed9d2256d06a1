"""The virtual rasters that lay sheets side by side, and that bring a sheet onto another's grid."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.enums import ColorInterp, Resampling
from rasterio.vrt import WarpedVRT

from rsdet.imagery import vrt
from rsdet.imagery.memory import MemorySource
from rsdet.imagery.scene import Scene
from rsdet.imagery.sheets import Sheet
from rsdet.imagery.sources import reading

_WARP_TOLERANCE_PX = 0.02


def frames_of(sheets: Sequence[Sheet]) -> NDArray[np.int64]:
    """Left, top, right and bottom, to the nearest of the first sheet's pixels."""
    grids = [sheet.grid for sheet in sheets if sheet.grid]
    to_pixels = ~grids[0]
    corners = np.floor(np.array([to_pixels @ (grid.c, grid.f) for grid in grids]) + 0.499).astype(np.int64)
    return np.hstack([corners, corners + [sheet.size for sheet in sheets]])


def mosaic_vrt(sheets: Sequence[Sheet], frames: NDArray[np.int64], first: Scene) -> Element:
    raster, crs = first.raster, first.ground.crs
    grid = raster.transform @ Affine.translation(*(-frames[0, :2]).tolist())
    width, height = frames[:, 2:].max(0).tolist()
    root = vrt.new_vrt(width, height, grid, crs.to_wkt() if crs else None)
    dates = [sheet.date for sheet in sheets if sheet.date]
    vrt.add_tags(root, {"ACQUISITION_DATE": dates[0] if dates else None})
    placed = [(sheet, tuple(frame)) for sheet, frame in zip(sheets, frames.tolist(), strict=True)]
    shared_parts = _shared_parts(frames)
    has_one_nodata = len({str(sheet.nodata) for sheet in sheets}) == 1
    with reading(first.source):
        for number in range(1, min(sheet.band_count for sheet in sheets) + 1):
            band = vrt.add_band_like(root, raster, number)
            if raster.colorinterp[number - 1] == ColorInterp.alpha:
                vrt.add_text(band, ColorInterp="undefined")
            nodata = sheets[0].nodata if has_one_nodata else None  # which also fills the gaps between sheets
            vrt.add_text(band, NoDataValue="nan" if nodata is None and "float" in raster.dtypes[number - 1] else nodata)
            for sheet, frame in reversed(placed):
                vrt.add_source(band, sheet.gdal_name, number, frame)
            # Painted again where they overlap, so that one sheet's collar does not hide another's ground.
            for index, part in shared_parts:
                sheet, frame = placed[index]
                if sheet.has_mask_band or sheet.alpha_band:
                    vrt.add_source(band, sheet.gdal_name, number, frame, part, UseMaskBand="true")
                else:
                    gap = sheet.collar if sheet.nodata is None else sheet.nodata
                    vrt.add_source(band, sheet.gdal_name, number, frame, part, NODATA=gap)
        is_palette = raster.colorinterp[0] == ColorInterp.palette
    if is_palette or not has_one_nodata or any(sheet.has_mask_band or sheet.alpha_band for sheet in sheets):
        mask = vrt.add_mask_band(root)
        for sheet, frame in placed:
            if sheet.alpha_band:
                vrt.add_source(mask, sheet.gdal_name, sheet.alpha_band, frame, NODATA=0)
            elif sheet.has_mask_band or sheet.nodata is not None:
                for number in first.bands.indexes[: 1 if sheet.has_mask_band else None]:
                    vrt.add_source(mask, sheet.gdal_name, f"mask,{number}", frame, NODATA=0)
            else:
                vrt.add_source(mask, sheet.gdal_name, 1, frame, ScaleOffset=255, ScaleRatio=0)
    return root


def _shared_parts(frames: NDArray[np.int64]) -> list[tuple[int, vrt.Rectangle]]:
    """Each sheet's index with each part that it shares with another, from the last sheet to the first."""
    outlines = shapely.box(*frames.T)
    ours, theirs = shapely.STRtree(outlines).query(outlines)
    starts, ends = np.maximum(frames[ours, :2], frames[theirs, :2]), np.minimum(frames[ours, 2:], frames[theirs, 2:])
    shared = (ours != theirs) & (ends > starts).all(1)
    parts = zip(ours[shared].tolist(), map(tuple, np.hstack([starts, ends])[shared].tolist()), strict=True)
    return sorted(parts, reverse=True)


def warped_vrt(sheet: Sheet, scene: Scene, onto: Sheet, frame: vrt.Rectangle) -> bytes:
    """A sheet's scene, resampled to a frame on another sheet's grid. The rest of the frame is nodata."""
    assert onto.grid
    left, top, right, bottom = frame
    gap = sheet.collar if sheet.nodata is None else sheet.nodata
    with (
        reading(sheet.source),
        WarpedVRT(
            scene.raster,
            crs=onto.crs,
            transform=onto.grid @ Affine.translation(left, top),
            width=right - left,
            height=bottom - top,
            src_nodata=None if vrt.has_mask_band(scene.raster) else gap,  # GDAL heeds only one of the two
            nodata=gap,
            resampling=Resampling.nearest if scene.raster.colorinterp[0] == ColorInterp.palette else Resampling.cubic,
            tolerance=_WARP_TOLERANCE_PX,
        ) as warped,
    ):
        return str(warped.tags(ns="xml:VRT")["xml:VRT"]).encode()


def is_resampled(source: str) -> bool:
    """Whether a mosaic has a part that `warped_vrt` made."""
    parts = source.parts if isinstance(source, MemorySource) else ()
    return any(isinstance(part, MemorySource) and b"VRTWarped" in bytes(part.file.getbuffer()[:200]) for part in parts)
