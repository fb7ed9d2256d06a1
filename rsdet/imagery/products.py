"""One acquisition that came as several files, which their names tell apart: its bands, its versions and its masks."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import shapely

from rsdet.errors import RasterError
from rsdet.imagery.scene import Scene
from rsdet.imagery.sheets import outline_in_degrees
from rsdet.imagery.stack import BandFile, stack_bands

log = logging.getLogger(__name__)

PREVIEW_WORDS = r"browse|preview|thumb|thumbnail|quicklook|ql|overview|layout|icon"
_COLOURS = {"red": "red", "r": "red", "green": "green", "g": "green", "blue": "blue", "b": "blue", "nir": "nir"}
_NUMBERED_BAND = r"(?:b|band)(\d\d?)"
_ANCILLARY = r"udm\d?|mask|masks|clouds?|qa|scl|aot|wvp|dem|dsm|dtm|ndvi|vh|hv"
_TRUE_COLOUR = r"rgb|visual|tci"
_VERSIONS = r"ned|pan|ms|mss|mul|multi|psh|pms|analytic|analyticms|sr|[mps][123][a-z]s|r?\d\dm|b8a|vv|hh|pixel"
_ROLE = re.compile("|".join([*_COLOURS, _NUMBERED_BAND, _ANCILLARY, _TRUE_COLOUR, _VERSIONS, PREVIEW_WORDS]))


class _File(NamedTuple):
    name: str
    source: str
    roles: list[str]
    outline: shapely.Geometry
    size: tuple[int, int]
    band_count: int

    def has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, role) for role in self.roles)


def one_raster_per_acquisition(sources: Mapping[str, str], bands: Sequence[int] | None = None) -> dict[str, str]:
    """Stacks the files of single bands, and of each acquisition keeps the finest picture that has `bands`."""
    by_key = defaultdict(list)
    for name in sources:
        words = re.findall(r"[^\W_]+", re.sub(r"\.\w{2,4}$", "", name).lower())
        roles = [word for word in words if _ROLE.fullmatch(word)]
        by_key[tuple(word for word in words if word not in roles)].append((name, roles))
    rasters = dict(sources)
    for named in by_key.values():
        if len({tuple(roles) for _, roles in named}) < 2:
            continue
        files = [file for name, roles in named if (file := _described(name, sources[name], roles))]
        while files:
            same_ground = [file for file in files if _coincide(file, files[0])]
            files = [file for file in files if file not in same_ground]
            _keep_the_best(same_ground, bands, rasters)
    return rasters


def _described(name: str, source: str, roles: list[str]) -> _File | None:
    try:
        with Scene(source) as scene:
            outline = outline_in_degrees(scene)
            return _File(name, source, roles, outline, (scene.width, scene.height), scene.raster.count)
    except RasterError:  # whoever reads it will say what is wrong
        return None


def _coincide(first: _File, second: _File) -> bool:
    if first.outline.is_empty or second.outline.is_empty:
        return first.outline.is_empty == second.outline.is_empty and first.size == second.size
    return bool((first.outline & second.outline).area > 0.9 * (first.outline | second.outline).area)


def _keep_the_best(files: list[_File], bands: Sequence[int] | None, rasters: dict[str, str]) -> None:
    def merit(file: _File) -> tuple[int, ...]:
        is_picture = not _is_companion(file)
        return is_picture, file.band_count >= max(bands or [1]), file.size[0], file.has(_TRUE_COLOUR), file.band_count

    if stacked := _band_files(files):
        first, names = stacked[0][0], [file.name for file, _ in stacked]
        rasters[first.name] = stack_bands(first.name, [BandFile(file.source, facts) for file, facts in stacked])
        for name in names[1:]:
            del rasters[name]
        log.info("Reading %s as the bands of one raster.", ", ".join(names))
        whole = first._replace(roles=["rgb"], band_count=sum(file.band_count for file, _ in stacked))
        files = [*(file for file in files if file.name not in names), whole]
    if not files[0].outline.is_empty:  # plain pictures of one size need have nothing in common
        best = max(files, key=merit)
        others = [file.name for file in files if file is not best and _is_version(file, best)]
        for name in others:
            del rasters[name]
        if others:
            log.info("Left out %s, of the same acquisition as %s.", ", ".join(others), best.name)


def _is_version(file: _File, best: _File) -> bool:
    """Files that are alike in all but a letter of their names may be two dates, which only their pixels can tell."""
    is_alike = (file.size, file.band_count) == (best.size, best.band_count)
    return not is_alike or _is_companion(file) or any(both.has(f"{_TRUE_COLOUR}|{_VERSIONS}") for both in (file, best))


def _is_companion(file: _File) -> bool:
    return file.has(PREVIEW_WORDS) or (file.has(_ANCILLARY) and (file.band_count == 1 or file.has(r"udm\d?")))


def _band_files(files: list[_File]) -> list[tuple[_File, list[dict[str, str]]]]:
    """The files that together make a colour picture, in order, each with the names of its bands."""

    def named(*names: str) -> list[dict[str, str]]:
        return [{"Description": name, "ColorInterp": "undefined"} for name in names]

    for size in sorted({file.size for file in files}, reverse=True):
        alike = [file for file in files if file.size == size]
        rgb, ned = ([file for file in alike if file.has(role) and file.band_count == 3] for role in ("rgb", "ned"))
        if rgb and ned:  # Pléiades Neo
            return [(rgb[0], named("red", "green", "blue")), (ned[0], named("nir", "red edge", "deep blue"))]
        roles = [(role, file) for file in alike if file.band_count == 1 for role in file.roles]
        colours = {_COLOURS[role]: file for role, file in roles if role in _COLOURS}
        if {"red", "green", "blue"} <= colours.keys():
            return [(colours[name], named(name)) for name in ("red", "green", "blue", "nir") if name in colours]
        numbered = {int(match[1]): file for role, file in roles if (match := re.fullmatch(_NUMBERED_BAND, role))}
        if len({file.name for file in numbered.values()}) == len(numbered) >= 3:
            # Sentinel-2 and Landsat number blue, green and red 2, 3 and 4. Bands 1 to 3 or 4 could be any.
            is_satellite = {2, 3, 4} <= numbered.keys() and numbered.keys() != {1, 2, 3, 4}
            names = {2: "blue", 3: "green", 4: "red"} if is_satellite else {}
            return [(numbered[number], named(names.get(number, f"band {number}"))) for number in sorted(numbered)]
    return []
