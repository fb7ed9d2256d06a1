"""Sheets of one picture, read as one raster, so that each piece of ground is seen once and each object whole."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from xml.etree.ElementTree import tostring

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS

from rsdet.imagery.ground import Points
from rsdet.imagery.grouping import group_across_grids, group_sheets, name_different_years
from rsdet.imagery.memory import memory_source
from rsdet.imagery.mosaic_vrt import frames_of, mosaic_vrt, warped_vrt
from rsdet.imagery.scene import Scene
from rsdet.imagery.sheets import Overlap, SceneOpener, Sheet, between_scenes, outline_in_degrees

log = logging.getLogger(__name__)

_LARGEST_SIDE_PX = 400_000  # bounds the number of tiles, however far the sheets reach
_CORNER = np.array([0, 1, 0, 1])
_STRAIGHT_PX = 2000  # a longer edge bends on another grid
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
            by_kind[sheet.grid and (crss.index(sheet.crs), sheet.steps, sheet.meaning)].append(sheet)
        mosaics = [[Mosaic(sheet.source, [sheet.name])] for sheet in by_kind.pop(None, [])]
        mosaics += [list(_joined(sheets, open_scene)) for sheets in by_kind.values()]
        kept = _without_versions(mosaics, open_scene)
        if len(by_kind) > 1:
            kept = list(_joined_across_grids(kept, open_scene))
    order = {name: place for place, name in enumerate(sources)}
    return sorted(kept, key=lambda mosaic: order[mosaic.names[0]])


def _title(names: Sequence[str]) -> str:
    return f"{len(names):,} sheets from {names[0]}"


def _joined(sheets: Sequence[Sheet], open_scene: SceneOpener) -> Iterator[Mosaic]:
    frames = frames_of(sheets)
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
            source, placed = _laid_out(part, _title(names), open_scene)
            yield Mosaic(source, names, shapely.box(*placed.T))


def _laid_out(sheets: Sequence[Sheet], title: str, open_scene: SceneOpener) -> tuple[str, NDArray[np.int64]]:
    """Sheets of one grid as one raster, and their frames in it."""
    placed = frames_of(sheets)
    placed -= placed.min(0)[_CORNER]
    xml = tostring(mosaic_vrt(sheets, placed, open_scene(sheets[0].source)))
    return memory_source(xml, f"{title}.vrt", [sheet.source for sheet in sheets]), placed


def _joined_across_grids(mosaics: Sequence[Mosaic], open_scene: SceneOpener) -> Iterator[Mosaic]:
    """One picture may be delivered in two UTM zones, or in two pixel sizes."""
    sheets = [Sheet.of(mosaic.names[0], open_scene(mosaic.source)) for mosaic in mosaics]
    for group in group_across_grids(sheets, open_scene):
        members = [(mosaics[index], sheets[index]) for index in group]
        if len(group) > 1 and (joined := _resampled_together(members, open_scene)):
            yield joined
        else:
            yield from (mosaic for mosaic, _ in members)


def _resampled_together(members: Sequence[tuple[Mosaic, Sheet]], open_scene: SceneOpener) -> Mosaic | None:
    """On the first member's grid. None if that would be too large."""
    first, outlines, sheets = members[0][1], [], []
    for mosaic, sheet in members:
        frames = np.array([shapely.box(0, 0, *sheet.size)]) if mosaic.frames is None else mosaic.frames
        move = between_scenes(open_scene(sheet.source), open_scene(first.source))
        outlines.append(shapely.transform(shapely.segmentize(frames, _STRAIGHT_PX), move))
    corner, far = shapely.total_bounds(np.concatenate(outlines)).round(3).reshape(2, 2)
    if not (far - corner).max() <= _LARGEST_SIDE_PX:
        return None
    for (mosaic, sheet), outline in zip(members, outlines, strict=True):
        if not sheet.is_on_grid_of(first):
            log.info("Resampled %s to the grid of %s, which it meets.", ", ".join(mosaic.names), first.name)
            # As a mosaic of one, it has its CRS, and no band of near infrared that GDAL would take for alpha.
            plain, _ = _laid_out([sheet], sheet.name, open_scene)
            frame = tuple(shapely.total_bounds(outline).round().astype(int).tolist())
            warped = memory_source(warped_vrt(sheet, open_scene(plain), first, frame), f"{sheet.name}.vrt", [plain])
            sheet = replace(Sheet.of(sheet.name, open_scene(warped)), date=sheet.date)
        sheets.append(sheet)
    names = [name for mosaic, _ in members for name in mosaic.names]
    source, placed = _laid_out(sheets, _title(names), open_scene)
    return Mosaic(source, names, shapely.transform(np.concatenate(outlines), lambda points: points + placed[0, :2]))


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
