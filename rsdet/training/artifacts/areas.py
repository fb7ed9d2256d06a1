"""Shows the user which ground a run trains and validates on."""

import logging
from pathlib import Path

import numpy as np
import shapely

from rsdet.datasets.labelled import LabelledScene
from rsdet.imagery.scene import Scene
from rsdet.training.data.splits import TrainingData

log = logging.getLogger(__name__)

_SCENES_DESCRIBED = 5


def show_areas(data: TrainingData, path: Path) -> None:
    """Says where training and validation use only part of a raster, and writes those parts as a layer."""
    parts = [
        (use, scene)
        for use, datasets in (("training", data.training), ("validation", data.validation))
        for dataset in datasets
        for scene in dataset.scenes
        if scene.area is not None
    ]
    if not parts:
        return
    import geopandas  # slow to import, and most datasets do without

    from rsdet.outputs.features import combine
    from rsdet.outputs.layers import write_layer

    layers, lines = [], []
    for use, scene in parts:
        with Scene(str(scene.image)) as raster:
            pieces = [piece for piece in shapely.get_parts(scene.area) if piece.area]
            table = {"use": use, "scene": scene.name, "geometry": shapely.transform(pieces, raster.ground.to_map)}
            layers.append(geopandas.GeoDataFrame(table, crs=raster.ground.crs))
            lines.append(f"{scene.name}: {use} area of {_extent(scene, raster)}.")
    for line in lines[: 2 * _SCENES_DESCRIBED]:
        log.info("%s", line)
    placed = [layer for layer in layers if layer.crs]
    write_layer(combine(placed or layers), path)
    log.info("The areas are in %s.", path)


def _extent(scene: LabelledScene, raster: Scene) -> str:
    assert scene.area is not None
    axes, pixels = raster.ground.pixel_axes_m, scene.area.area
    size = f"{pixels:,.0f} pixels" if axes is None else f"{pixels * abs(np.linalg.det(axes)) / 1e4:,.2f} ha"
    objects = shapely.intersects_xy(scene.area, *scene.quads.mean(1).T).sum()
    return f"{size}, {pixels / (raster.width * raster.height):.1%} of the raster, with {objects:,} objects"
