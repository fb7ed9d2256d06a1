"""Tells which ground of a scene a model was trained on."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from rasterio import Affine
from rasterio.windows import Window

from rsdet.checkpoints.scene_record import SceneRecord, name_digest
from rsdet.datasets.labelled import LabelledScene, TilePlace, source_scene, tile_place
from rsdet.datasets.landmarks import LandmarkIndex, Landmarks
from rsdet.imagery.ground import Geodesy
from rsdet.imagery.scene import Scene

_LARGEST_SKETCHED_PIXELS = 1 << 25
_DIGESTED_PX = 1024
_SKETCH_BITS_APART = 14  # of 64; unrelated pictures differ in about half
# An exact size would give away the projection's scale factor, and with that a line on the map.
_PIXEL_SIZES_IN_AN_OCTAVE = 16
_MOST_PIXEL_SIZES = 4  # each costs a pass over every scene that has another
_ZOOMS, _SAME_SIZE = (1 / 16, 3.2), 0.025  # a coarser copy has lost the landmarks
_LANDMARKS_IN_A_MODEL, _LANDMARKS_IN_A_SCENE = 40_000, (12, 4096)  # each takes 16 bytes of the file

# For each record whose landmarks are in a scene, by its number, the ways from its pixels to the scene's.
type Placings = dict[int, list[Affine]]


def record(scene: LabelledScene, split: str | None, among: int = 20) -> SceneRecord:
    """`among` is the number of training scenes, which share the room for landmarks."""
    with Scene(str(scene.image)) as raster:
        landmarks, sides = Landmarks.of(raster, scene.area, _room(among)).to_text(), _pixel_sides_m(raster)
    pixel_m = None
    if sides is not None:
        steps = round(_PIXEL_SIZES_IN_AN_OCTAVE * math.log2(sides.prod()) / 2)
        pixel_m = float(f"{2 ** (steps / _PIXEL_SIZES_IN_AN_OCTAVE):.4g}")
    return SceneRecord(scene.name, split, _sketch(scene), recorded_area(scene), landmarks=landmarks, pixel_m=pixel_m)


def sharing_ground(scenes: Sequence[LabelledScene]) -> list[tuple[int, int]]:
    """Pairs of indexes of pictures that overlap, as many datasets' crops of one large scene do."""
    pictures = []
    for scene in scenes:
        with Scene(str(scene.image)) as raster:
            pictures.append(Landmarks.of(raster, scene.area))
    index = LandmarkIndex([picture.spread(_room(len(scenes))) for picture in pictures])
    return [(number, other) for number, picture in enumerate(pictures) for other in index.locate(picture)]


def _room(among: int) -> int:
    return int(np.clip(_LANDMARKS_IN_A_MODEL // among, *_LANDMARKS_IN_A_SCENE))


def _pixel_sides_m(raster: Scene) -> NDArray[np.float64] | None:
    axes = raster.ground.pixel_axes_m
    sides = None if axes is None else np.linalg.norm(axes, axis=0)
    return sides if sides is not None and 0 < sides.prod() < math.inf else None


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
        sizes = Counter(known.pixel_m for known, _ in self._with_landmarks if known.pixel_m)
        self._pixel_sizes_m = [size for size, _ in sizes.most_common(_MOST_PIXEL_SIZES)]

    def unseen_parts(self, scenes: Sequence[LabelledScene], split: str | None) -> list[LabelledScene | None]:
        """For each: all of a new scene; of one that was trained on in part, the rest, if it has objects; or nothing."""
        located = [self._locate(scene) for scene in scenes]
        # Many a tile holds no landmark, but the others from its scene show which training scene that is.
        tiles = [(tile, placings) for s, placings in zip(scenes, located, strict=True) if (tile := tile_place(s.name))]
        parents = defaultdict[tuple[str, float], set[int]](set)
        for tile, placings in tiles:
            parents[tile.scene, tile.scale] |= {number for number in placings if _cutting(tile) in placings[number]}
        for tile, placings in tiles:
            placings.update({number: [_cutting(tile)] for number in parents[tile.scene, tile.scale]})
        return [self._unseen_part(scene, placings, split) for scene, placings in zip(scenes, located, strict=True)]

    def _unseen_part(self, scene: LabelledScene, placings: Placings, split: str | None) -> LabelledScene | None:
        located = [(*self._with_landmarks[number], placing) for number in placings for placing in placings[number]]
        exact = {known.name for known, *_ in located}  # a name says less than landmarks do of which ground is shared
        named = [known for known in self._records_of(scene, split) if known.name not in exact]
        if not located and not named:
            return scene
        size = _size(scene)
        seen = shapely.union_all(
            [_trained_ground(known, landmarks.size, placing) for known, landmarks, placing in located]
            + [_trained_ground(known, size, Affine.identity()) for known in named]
        )
        labelled = shapely.box(0, 0, *size) if scene.area is None else scene.area
        if not (seen & shapely.box(0, 0, *size)).area:
            return scene
        rest = scene.within(labelled - seen)
        return rest if (rest.difficult == 0).any() else None

    def _locate(self, scene: LabelledScene) -> Placings:
        if self._index is None:
            return {}
        located, tile = defaultdict[int, list[Affine]](list), tile_place(scene.name)
        # A little around the labelled area too, or a narrow one would hold too few landmarks.
        area = scene.area and scene.area.buffer(128, quad_segs=1)
        with Scene(str(scene.image)) as raster:
            for zoom in self._zooms(scene, raster):
                query = Landmarks.of(raster, area, zoom=zoom)
                unzoom = Affine.scale(*(raster.width, raster.height) / query.size)
                for number, placings in self._index.locate(query, np.negative(tile.origin) if tile else None).items():
                    located[number] += [unzoom @ placing for placing in placings]
        return located

    def _zooms(self, scene: LabelledScene, raster: Scene) -> list[NDArray[np.float64]]:
        """What may undo a resampling: to a training scene's pixel size, or to the size of one that looks alike."""
        sides, size = _pixel_sides_m(raster), np.array([raster.width, raster.height])
        wanted = [] if sides is None else [sides / pixel_m for pixel_m in self._pixel_sizes_m]
        ratios = [(known, landmarks.size / size) for known, landmarks in self._with_landmarks if known.sketch]
        resized = [(known, ratio) for known, ratio in ratios if abs(ratio[0] / ratio[1] - 1) < 0.01 and ratio[0] != 1]
        sketch = _sketch(scene) if resized else None
        wanted += [ratio for known, ratio in resized if _alike(sketch, known)][:_MOST_PIXEL_SIZES]
        zooms = [np.ones(2)]
        for zoom in wanted:
            is_new = all(np.abs(zoom / earlier - 1).max() > _SAME_SIZE for earlier in zooms)
            if is_new and _ZOOMS[0] <= zoom.min() and zoom.max() <= _ZOOMS[1]:
                zooms.append(zoom)
        return zooms

    def _records_of(self, scene: LabelledScene, split: str | None) -> Iterator[SceneRecord]:
        """By name, which also finds resized copies; and by the place that format 2 recorded."""
        source, is_number = _key(scene.name), source_scene(scene.name).rpartition("/")[2].isdigit()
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
                same = not is_number or split is None or known.split in (split, None, "trainval")
            if same:  # an area means nothing on a tile of its scene, or on the scene of its tile
                yield known if _window(known.name) == _window(scene.name) else known._replace(area=None)


def _cutting(tile: TilePlace) -> Affine:
    """From its scene's pixels to a tile's."""
    return ~Affine.translation(*tile.origin)


def _alike(sketch: str | None, known: SceneRecord) -> bool:
    if not sketch or not known.sketch:
        return False
    return (int(sketch, 16) ^ int(known.sketch, 16)).bit_count() <= _SKETCH_BITS_APART


def _trained_ground(known: SceneRecord, size: ArrayLike, placing: Affine) -> shapely.Geometry:
    """In the pixels of a scene in which the record's picture, of that size, is so placed."""
    shares = shapely.box(0, 0, 1, 1) if known.area is None else shapely.make_valid(shapely.from_wkt(known.area))
    return shapely.make_valid(
        shapely.transform(shares, lambda points: np.column_stack(placing @ tuple((points * size).T)))
    )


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


def _window(name: str) -> object:
    """Which part of its scene a tile is; None for a whole scene."""
    return (tile := tile_place(name)) and tile[1:]


def _key(name: str) -> str:
    return name_digest(source_scene(name))


def _sketch(labelled: LabelledScene) -> str | None:
    """Which parts of a picture are brighter than their neighbours: this survives resizing and JPEG."""
    with Scene(str(labelled.image)) as scene:
        if tile_place(labelled.name) or scene.width * scene.height > _LARGEST_SKETCHED_PIXELS:
            return None
        rgb = scene.read_rgb(Window(0, 0, scene.width, scene.height), scene.height, scene.width)
    grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (9, 8), interpolation=cv2.INTER_AREA)
    return np.packbits(grey[:, 1:] > grey[:, :-1]).tobytes().hex()
