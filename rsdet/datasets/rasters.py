"""Rasters as scenes that await their labels, joined into the mosaics that `detect` sees."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rsdet.datasets.labelled import LabelledScene
from rsdet.imagery.memory import original_sources
from rsdet.imagery.mosaic import Mosaic, join_sheets


def unlabelled_scenes(rasters: dict[str, str], *, join: bool = True) -> list[LabelledScene]:
    """Each is named for its first sheet, without the ending unless two differ only in that."""
    mosaics = join_sheets(rasters) if join else [Mosaic(source, [name]) for name, source in rasters.items()]
    stems = Counter(os.path.splitext(name)[0] for name in rasters)
    scenes = []
    for mosaic in mosaics:
        stem, source = os.path.splitext(mosaic.names[0])[0], mosaic.source
        scene = LabelledScene.of(
            stem if stems[stem] == 1 else mosaic.names[0], Path(source) if os.path.exists(source) else source, []
        )
        if mosaic.frames is not None:
            scene = replace(scene, sheets=dict(zip(mosaic.names, mosaic.frames, strict=True)))
        scenes.append(scene)
    return scenes


def raster_files_of(rasters: dict[str, str]) -> list[str]:
    return [file for source in rasters.values() for file in original_sources(source)]
