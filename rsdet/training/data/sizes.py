"""What the training scenes say about sizes: the pixels that the model is for, and each class's length."""

from collections.abc import Sequence

import numpy as np
import shapely
import torch

from rsdet.datasets.labelled import Dataset, LabelledScene
from rsdet.imagery.scene import Scene
from rsdet.imagery.view import MAX_ENLARGEMENT, SceneView
from rsdet.training.data.scene import TrainingScene

_GOOD_LENGTHS_PX = (20, 200)  # of the median object
_MOST_ENLARGEMENT = 3
_FEWEST_LENGTHS = 30
# Wide, since a box outside the range is dropped. The shortest labels are often slips, so they do not set it.
_SHORT_PERCENTILE, _SHORTER, _LONGER = 2, 0.5, 2.5

type GsdRange = tuple[float, float]


def coarsest_gsd(datasets: Sequence[Dataset]) -> float:
    """In metres; 0 if no scene has a known pixel size."""
    coarsest = 0.0
    for labelled in (scene for dataset in datasets for scene in dataset.scenes):
        with Scene(str(labelled.image), pixel_size=labelled.gsd_m) as scene:
            coarsest = max(coarsest, SceneView(scene).gsd_m or 0)
    return coarsest


def labelled_pixels(labelled: LabelledScene, gsd_range_m: GsdRange | None) -> float:
    """About how many pixels a model must look at to cover a scene's labelled part."""
    with Scene(str(labelled.image), pixel_size=labelled.gsd_m) as scene:
        view = SceneView(scene, gsd_range_m=gsd_range_m)
        whole = view.width * view.height
        if labelled.area is None:
            return whole
        return float(min(shapely.transform(labelled.area, view.from_raster).buffer(400).area, whole))


def native_gsd_range(scenes: Sequence[TrainingScene], coarsest_elsewhere_m: float, zoom: float = 1) -> GsdRange | None:
    """The middle of the scenes' pixel sizes, unless most have none. No scene of the run is too coarse for it."""
    known = [scene.gsd_m for scene in scenes if scene.gsd_m]
    if len(known) * 2 <= len(scenes):
        return None
    finest, coarsest = np.percentile(known, (10, 90)) * (0.9, 1.1) / zoom
    needed = max(coarsest_elsewhere_m, *known) / MAX_ENLARGEMENT * 1.02
    return float(f"{finest:.3g}"), float(f"{max(coarsest, needed):.3g}")


def better_gsd_range(scenes: Sequence[TrainingScene], coarsest_elsewhere_m: float) -> GsdRange | None:
    """Where the objects are very small or very large in the rasters' own pixels, pixels that suit them."""
    lengths = torch.cat([scene.targets.boxes[:, 2] for scene in scenes])
    if not (all(scene.gsd_m for scene in scenes) and len(lengths)):
        return None
    usual = float(lengths.median())
    zoom = min(float(np.clip(usual, *_GOOD_LENGTHS_PX)) / usual, _MOST_ENLARGEMENT)
    return None if 0.8 < zoom < 1.25 else native_gsd_range(scenes, coarsest_elsewhere_m, zoom)


def class_lengths(scenes: Sequence[TrainingScene], classes: Sequence[str]) -> dict[str, tuple[float, float]]:
    """The shortest and longest plausible object in metres, for each class with enough objects of known size."""
    lengths = torch.cat([scene.targets.boxes[:, 2] * (scene.gsd_m or np.nan) for scene in scenes]).numpy()
    labels = torch.cat([scene.targets.labels for scene in scenes]).numpy()
    ranges = {}
    for label, name in enumerate(classes):
        known = lengths[(labels == label) & np.isfinite(lengths)]
        if len(known) >= _FEWEST_LENGTHS:
            shortest, longest = np.percentile(known, (_SHORT_PERCENTILE, 100)) * (_SHORTER, _LONGER)
            ranges[name] = float(f"{shortest:.2g}"), float(f"{longest:.2g}")
    return ranges
