"""Sheets of one picture, read as one raster, so that each piece of ground is seen once and each object whole."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, tostring

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS
from rasterio import Affine
from rasterio.enums import ColorInterp

from rsdet.imagery import vrt
from rsdet.imagery.ground import Points
from rsdet.imagery.grouping import group_sheets, name_different_years
from rsdet.imagery.memory import memory_source
from rsdet.imagery.scene import Scene
from rsdet.imagery.sheets import Overlap, SceneOpener, Sheet, outline_in_degrees
from rsdet.imagery.sources import reading

log = logging.getLogger(__name__)

_LARGEST_SIDE_PX = 400_000  # bounds the number of tiles, however far the sheets reach
_CORNER = np.array([0, 1, 0, 1])
_COVERED = 0.95
_MOST_VERSIONS = 3  # of the rasters that cover one, how many it is compared with


@dataclass(frozen=True)
class Mosaic:
    """One raster, or several sheets. Where sheets overlap, the first of them supplies the ground."""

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
        name = None if self.frames is None else _title(self.names)
        return Scene(self.source, bands=bands, crs=crs, pixel_size=pixel_size, radar=radar, name=name)

    def sheet_at(self, pixels: Points) -> NDArray[np.object_]:
        """The name of the first sheet under each point, or of the nearest."""
        sheets = np.full(len(pixels), len(self.names) - 1)
        if self.frames is not None:
            np.minimum.at(sheets, *shapely.STRtree(self.frames).query_nearest(shapely.points(pixels)))
        return np.array(self.names, object)[sheets]


def join_sheets(sources: Mapping[str, str], bands: Sequence[int] | None = None, crs: str | None = None) -> list[Mosaic]:
    """The rasters as mosaics, in the order given. One that only repeats another is left out, with a message."""
    if len(sources) < 2:
        return [Mosaic(source, [name]) for name, source in sources.items()]
    with SceneOpener(bands, crs) as open_scene:
        by_kind, crss = defaultdict[Hashable, list[Sheet]](list), list[CRS | None]()
        for name, source in sources.items():
            sheet = Sheet.of(name, open_scene(source))
            if sheet.crs not in crss:  # formats spell one CRS in different ways, so it cannot be a key
                crss.append(sheet.crs)
            by_kind[sheet.grid and (crss.index(sheet.crs), sheet.meaning)].append(sheet)
        mosaics = [[Mosaic(sheet.source, [sheet.name])] for sheet in by_kind.pop(None, [])]
        mosaics += [list(_joined(sheets, open_scene)) for sheets in by_kind.values()]
        kept = _without_versions(mosaics, open_scene)
    order = {name: place for place, name in enumerate(sources)}
    return sorted(kept, key=lambda mosaic: order[mosaic.names[0]])


def _title(names: Sequence[str]) -> str:
    return f"{len(names):,} sheets from {names[0]}"


def _joined(sheets: Sequence[Sheet], open_scene: SceneOpener) -> Iterator[Mosaic]:
    frames = _frames(sheets)
    for group in group_sheets(sheets, frames, open_scene):
        parts = defaultdict(list)
        areas = (frames[group, 2:] - frames[group, :2]).prod(1)
        blocks = (frames[group, :2] - frames[group, :2].min(0)) // _LARGEST_SIDE_PX
        for place in np.argsort(areas < areas.max() / 2, kind="stable"):  # a clip lies under the sheets
            parts[tuple(blocks[place])].append(sheets[group[place]])
        for part in parts.values():
            names = [sheet.name for sheet in part]
            if len(part) == 1:
                yield Mosaic(part[0].source, names)
                continue
            placed = _frames(part)
            placed -= placed.min(0)[_CORNER]
            xml = tostring(_mosaic_vrt(part, placed, open_scene(part[0].source)))
            source = memory_source(xml, f"{_title(names)}.vrt", [sheet.source for sheet in part])
            yield Mosaic(source, names, shapely.box(*placed.T))


def _frames(sheets: Sequence[Sheet]) -> NDArray[np.int64]:
    """Left, top, right and bottom, to the nearest of the first sheet's pixels."""
    grids = [sheet.grid for sheet in sheets if sheet.grid]
    to_pixels = ~grids[0]
    corners = np.floor(np.array([to_pixels @ (grid.c, grid.f) for grid in grids]) + 0.499).astype(np.int64)
    return np.hstack([corners, corners + [sheet.size for sheet in sheets]])


def _mosaic_vrt(sheets: Sequence[Sheet], frames: NDArray[np.int64], first: Scene) -> Element:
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


def _without_versions(by_kind: Sequence[Sequence[Mosaic]], open_scene: SceneOpener) -> list[Mosaic]:
    """Less those that another, at least as fine, shows already: a copy in another CRS, bit depth or resolution."""
    mosaics = [mosaic for alike in by_kind for mosaic in alike]
    if len(by_kind) < 2:
        return mosaics
    kinds = np.repeat(np.arange(len(by_kind)), [len(alike) for alike in by_kind])
    outlines, ranks = [], []
    for mosaic in mosaics:
        scene = open_scene(mosaic.source)
        outlines.append(outline_in_degrees(scene))
        pixel = 0 if outlines[-1].is_empty else outlines[-1].area / (scene.width * scene.height)
        ranks.append((pixel, len(scene.bands.indexes), scene.date))

    def repeats(index: int, other: int) -> bool:
        (pixel, bands, date), (other_pixel, other_bands, other_date) = ranks[index], ranks[other]
        names = mosaics[index].names[0], mosaics[other].names[0]
        is_as_fine, is_finer = other_pixel < 1.2 * pixel, other_pixel < pixel / 1.2
        is_same_ground = _covers(outlines[index], outlines[other])
        if not is_as_fine or (is_same_ground and not is_finer and (other_bands, -other) < (bands, -index)):
            return False
        if len({date, other_date} - {None}) > 1 or name_different_years(*names):
            return False
        if date and date == other_date and other_bands == 1 < bands and other_pixel < pixel / 3:
            return True  # the colour bands that came with a panchromatic one
        return Overlap(open_scene(mosaics[index].source), open_scene(mosaics[other].source)).is_same_picture()

    tree, repeated = shapely.STRtree(outlines), set[int]()
    for index, outline in enumerate(outlines):
        near = [other for other in sorted(tree.query(outline)) if kinds[other] != kinds[index]]
        covering = (other for other in near if other not in repeated and _covers(outlines[other], outline))
        for other in itertools.islice(covering, _MOST_VERSIONS):
            if repeats(index, other):
                repeated.add(index)
                log.info("Left out %s, which repeats %s.", ", ".join(mosaics[index].names), mosaics[other].names[0])
                break
    return [mosaic for index, mosaic in enumerate(mosaics) if index not in repeated]


def _covers(outline: shapely.Geometry, other: shapely.Geometry) -> bool:
    return bool((outline & other).area >= _COVERED * other.area)
