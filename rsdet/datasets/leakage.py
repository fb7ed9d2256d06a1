"""Tells which ground of a scene a model was trained on."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike
from rasterio.windows import Window

from rsdet.checkpoints.scene_record import SceneRecord
from rsdet.datasets.labelled import LabelledScene, source_scene, tile_place
from rsdet.datasets.landmarks import LandmarkIndex, Landmarks
from rsdet.imagery.ground import Geodesy
from rsdet.imagery.scene import Scene

_LARGEST_SKETCHED_PIXELS = 1 << 25
_DIGESTED_PX = 1024
_SKETCH_BITS_APART = 14  # of 64; unrelated pictures differ in about half
_LANDMARKS_IN_A_MODEL, _LANDMARKS_IN_A_SCENE = 40_000, (12, 4096)  # each takes 16 bytes of the file


def record(scene: LabelledScene, split: str | None, among: int = 20) -> SceneRecord:
    """`among` is the number of training scenes, which share the room for landmarks."""
    most = int(np.clip(_LANDMARKS_IN_A_MODEL // among, *_LANDMARKS_IN_A_SCENE))
    with Scene(str(scene.image)) as raster:
        landmarks = Landmarks.of(raster, scene.area, most).to_text()
    return SceneRecord(scene.name, split, _sketch(scene), recorded_area(scene), landmarks=landmarks)


def recorded_area(scene: LabelledScene) -> str | None:
    if scene.area is None:
        return None
    size = _size(scene)
    return str(shapely.to_wkt(shapely.transform(scene.area.simplify(0.5), lambda points: points / size), 7))


class TrainingScenes:
    """Names alone mislead: FAIR1M numbers each split from the start, and every drone survey has an ortho.tif."""

    def __init__(self, records: Iterable[SceneRecord]) -> None:
        self._by_source, self._by_place = defaultdict(list), defaultdict(list)
        self._with_landmarks: list[tuple[SceneRecord, Landmarks]] = []
        for known in records:
            self._by_source[_key(known.name)].append(known)
            if known.place:
                self._by_place[known.place].append(known)
            if known.landmarks:
                self._with_landmarks.append((known, Landmarks.from_text(known.landmarks)))
        self._index = LandmarkIndex([pair[1] for pair in self._with_landmarks]) if self._with_landmarks else None

    def unseen_part(self, scene: LabelledScene, split: str | None) -> LabelledScene | None:
        """All of a new scene; of one that was trained on in part, the rest, if it has objects; or nothing."""
        located = self._locate(scene)
        exact = {known.name for known in located}  # a name says less than landmarks do of which ground is shared
        named = [known for known in self._records_of(scene, split) if known.name not in exact]
        if not located and not named:
            return scene
        size = _size(scene)
        seen = [*itertools.chain(*located.values()), *(_trained_ground(known, size, (0, 0)) for known in named)]
        labelled = shapely.box(0, 0, *size) if scene.area is None else scene.area
        rest = scene.within(labelled - shapely.union_all(seen))
        return rest if (rest.difficult == 0).any() else None

    def _locate(self, scene: LabelledScene) -> dict[SceneRecord, list[shapely.Geometry]]:
        """The records whose landmarks are in the scene, with the ground that each was trained on there."""
        if self._index is None:
            return {}
        with Scene(str(scene.image)) as raster:
            # A little around the labelled area too, or a narrow one would hold too few landmarks.
            offsets = self._index.locate(Landmarks.of(raster, scene.area and scene.area.buffer(128, quad_segs=1)))
        located = {}
        for number, corners in offsets.items():
            known, landmarks = self._with_landmarks[number]
            located[known] = [_trained_ground(known, landmarks.size, corner) for corner in corners]
        return located

    def _records_of(self, scene: LabelledScene, split: str | None) -> Iterator[SceneRecord]:
        """By name, which also finds resized copies; and by the place that format 2 recorded."""
        source = _key(scene.name)
        place = _place(scene) if self._by_place else None
        if place and place in self._by_place:  # a copy, under any name; its digest changes with the exposure
            digest, sketch = _digest(scene), _sketch(scene)
            yield from (known for known in self._by_place[place] if known.digest == digest or _alike(sketch, known))
        namesakes = [
            known for known in self._by_source.get(source, []) if None in (place, known.place) or place == known.place
        ]
        sketch = _sketch(scene) if any(known.sketch for known in namesakes) else None
        for known in namesakes:
            if sketch and known.sketch:
                same = _alike(sketch, known)
            elif known.landmarks and not tile_place(known.name) and not tile_place(scene.name):
                same = False  # too large for a sketch, and its landmarks decide
            else:
                same = not source.isdigit() or split is None or known.split in (split, None, "trainval")
            if same:  # an area means nothing on a tile of its scene, or on the scene of its tile
                yield known if tile_place(known.name) == tile_place(scene.name) else known._replace(area=None)


def _alike(sketch: str | None, known: SceneRecord) -> bool:
    if not sketch or not known.sketch:
        return False
    return (int(sketch, 16) ^ int(known.sketch, 16)).bit_count() <= _SKETCH_BITS_APART


def _trained_ground(known: SceneRecord, size: ArrayLike, corner: ArrayLike) -> shapely.Geometry:
    """In the pixels of a scene in which the record's picture has that size and that top left corner."""
    shares = shapely.box(0, 0, 1, 1) if known.area is None else shapely.make_valid(shapely.from_wkt(known.area))
    return shapely.make_valid(shapely.transform(shares, lambda points: points * size + corner))


def _place(labelled: LabelledScene) -> str | None:
    """None for a tile, which is known by the scene that it was cut from."""
    with Scene(str(labelled.image)) as scene:
        if scene.ground.crs is None or tile_place(labelled.name):
            return None
        degrees = Geodesy(scene.ground.crs).degrees(scene.ground.to_map(np.array([scene.width, scene.height]) / 2))
    return hashlib.sha256(f"{degrees[0]:.3f} {degrees[1]:.3f}".encode()).hexdigest()[:4]


def _digest(labelled: LabelledScene) -> str:
    with Scene(str(labelled.image)) as scene:
        width, height = min(scene.width, _DIGESTED_PX), min(scene.height, _DIGESTED_PX)
        middle = scene.read_rgb(
            Window((scene.width - width) // 2, (scene.height - height) // 2, width, height), height, width
        )
    return hashlib.sha256(middle.tobytes()).hexdigest()[:16]


def _size(labelled: LabelledScene) -> tuple[int, int]:
    with Scene(str(labelled.image)) as scene:
        return scene.width, scene.height


def _key(name: str) -> str:
    """Without the folders, which a name has only where another scene of its run shared it."""
    return unquote(source_scene(name)).rpartition("/")[2].casefold()


def _sketch(labelled: LabelledScene) -> str | None:
    """Which parts of a picture are brighter than their neighbours: this survives resizing and JPEG."""
    with Scene(str(labelled.image)) as scene:
        if tile_place(labelled.name) or scene.width * scene.height > _LARGEST_SKETCHED_PIXELS:
            return None
        rgb = scene.read_rgb(Window(0, 0, scene.width, scene.height), scene.height, scene.width)
    grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (9, 8), interpolation=cv2.INTER_AREA)
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes().hex()
