"""Tells whether a scene is one that a model was trained on."""

from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

import cv2
import numpy as np
from rasterio.windows import Window

from rsdet.checkpoints.info import SceneRecord
from rsdet.datasets.labelled import LabelledScene, source_scene
from rsdet.imagery.scene import Scene

_LARGEST_SKETCHED_PIXELS = 1 << 25
_SKETCH_BITS_APART = 14  # of 64; unrelated pictures differ in about half


def record(scene: LabelledScene, split: str | None) -> SceneRecord:
    return SceneRecord(scene.name, split, _sketch(scene) if source_scene(scene.name) == scene.name else None)


class TrainingScenes:
    """Names alone mislead: FAIR1M and many small datasets number each split from the start."""

    def __init__(self, records: Iterable[SceneRecord]) -> None:
        self._by_source = defaultdict(list)
        for known in records:
            self._by_source[_key(known.name)].append(known)

    def includes(self, scene: LabelledScene, split: str | None) -> bool:
        source = _key(scene.name)
        namesakes = self._by_source.get(source, [])
        sketch = record(scene, split).sketch if any(known.sketch for known in namesakes) else None
        for known in namesakes:
            if sketch and known.sketch:
                if (int(sketch, 16) ^ int(known.sketch, 16)).bit_count() <= _SKETCH_BITS_APART:
                    return True
            elif not source.isdigit() or split is None or known.split in (split, None, "trainval"):
                return True
        return False


def _key(name: str) -> str:
    """Without the folders, which a name has only where another scene of its run shared it."""
    return unquote(source_scene(name)).rpartition("/")[2].casefold()


def _sketch(labelled: LabelledScene) -> str | None:
    """Which parts of a picture are brighter than their neighbours: this survives resizing and JPEG."""
    with Scene(str(labelled.image)) as scene:
        if scene.width * scene.height > _LARGEST_SKETCHED_PIXELS:
            return None
        rgb = scene.read_rgb(Window(0, 0, scene.width, scene.height), scene.height, scene.width)
    grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (9, 8), interpolation=cv2.INTER_AREA)
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes().hex()
