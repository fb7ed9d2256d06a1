"""How a result was made, and which ground it covers. Every output stores this as JSON."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import msgspec
import numpy as np
import shapely
from pandas import DataFrame
from pyproj import CRS

import rsdet
from rsdet.classes import ClassList
from rsdet.imagery.sources import scene_stem
from rsdet.outputs.reprojection import Shapes, reproject
from rsdet.support.redaction import display_name

KEY = "rsdet"  # in a table's `attrs`, and in each format's metadata
FORMAT_VERSION = 1
BOX_COMMANDS = ("detect", "ensemble", "change")  # whose results are reviewed and counted

type Role = Literal["before", "after"]


class ModelEntry(msgspec.Struct, frozen=True):
    name: str
    sha256: str | None = None
    terms: str | None = None


class SceneEntry(msgspec.Struct, frozen=True):
    name: str  # as in the layer's `scene` field
    date: str | None = None
    pixel_size_m: float | None = None
    crs: str | None = None
    metres_per_unit: float | None = None  # for a scene without a CRS whose pixel size was given
    extent: str | None = None  # the whole raster, as WKT in `crs`
    seen: str | None = None  # the valid pixels within the area of interest, likewise
    role: Role | None = None  # in a change


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    version: str = rsdet.__version__
    command: str
    models: Sequence[ModelEntry] = ()
    classes: Sequence[str] = ()  # those that were looked for, so that finding none is an answer too
    settings: Mapping[str, Any] = {}
    scenes: Sequence[SceneEntry] = ()
    inputs: Sequence[Provenance] = ()  # of the results that this one was made from, without their scenes

    def with_scenes(self, scenes: Iterable[SceneEntry]) -> Self:
        return msgspec.structs.replace(self, scenes=list(scenes))

    def to_json(self) -> str:
        return msgspec.json.encode(self, enc_hook=display_name).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return msgspec.json.decode(text, type=cls)

    def attach[Table: DataFrame](self, table: Table) -> Table:
        """As text, because pandas copies `attrs` in depth at every operation."""
        table.attrs[KEY] = self.to_json()
        return table

    @classmethod
    def of(cls, table: DataFrame) -> Self | None:
        return cls.from_json(table.attrs[KEY]) if KEY in table.attrs else None


def derived_provenance(
    inputs: Iterable[Provenance | None],
    command: str,
    settings: Mapping[str, Any],
    classes: Sequence[str],
    scenes: Sequence[SceneEntry],
) -> Provenance:
    """For a result made from other results. It names all their models, whose terms still apply."""
    known = [provenance for provenance in inputs if provenance]
    return Provenance(
        command=command,
        models=list(dict.fromkeys(model for provenance in known for model in provenance.models)),
        classes=classes,
        settings=settings,
        scenes=scenes,
        inputs=[provenance.with_scenes([]) for provenance in known],
    )


def merge_provenance(
    members: Sequence[Provenance | None],
    command: str,
    settings: Mapping[str, Any],
    classes: Sequence[str],
    scene_names: Sequence[str],
) -> Provenance:
    """For results of the same scenes that were fused. Ground counts as seen if any member saw it.

    `classes` and `scene_names` are spelled as in the fused layer. The members add those in which nothing was found.
    """
    known = [member for member in members if member]
    views: dict[str, list[SceneEntry]] = {}
    # Members of one scene each are fused whatever they call it.
    one_scene = len(scene_names) == 1 and all(len(member.scenes) == 1 for member in known)
    spelling = {scene_stem(name).casefold(): name for name in scene_names}
    for scene in (scene for member in known for scene in member.scenes):
        name = scene_names[0] if one_scene else spelling.setdefault(scene_stem(scene.name).casefold(), scene.name)
        views.setdefault(name, []).append(scene)
    looked_for = ClassList([*classes, *(name for member in known for name in member.classes)]).names
    scenes = [_united(name, entries) for name, entries in views.items()]
    return derived_provenance(known, command, settings, looked_for, scenes)


def _united(name: str, entries: Sequence[SceneEntry]) -> SceneEntry:
    seen = shapely.union_all(outlines_in(entries, as_crs(entries[0].crs)))
    return msgspec.structs.replace(
        entries[0], name=name, seen=seen.wkt if any(entry.seen for entry in entries) else None
    )


def outlines_in(scenes: Sequence[SceneEntry], crs: CRS | None, outline: str = "seen") -> Shapes:
    """Each scene's `seen` or `extent` in one CRS; None where it was not recorded."""
    shapes = shapely.from_wkt(np.array([getattr(scene, outline) for scene in scenes], object))
    systems = np.array([scene.crs or "" for scene in scenes], object)
    for system in set(systems):
        shapes[systems == system] = reproject(shapes[systems == system], as_crs(system), crs)
    return np.asarray(shapes)


@functools.cache
def as_crs(text: str | None) -> CRS | None:
    return CRS(text) if text else None


@functools.cache
def crs_text(crs: CRS | None) -> str | None:
    """A code such as EPSG:32631 where there is one. Looking it up is slow, and scenes mostly share a CRS."""
    return crs.to_string() if crs else None
