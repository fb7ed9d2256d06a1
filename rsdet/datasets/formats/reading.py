"""The interface of a label format, and what every reader is given."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from rsdet.datasets.formats.folders import DatasetFolder, image_key, split_in
from rsdet.datasets.formats.listings import DatasetYaml
from rsdet.datasets.labelled import LabelledObject, LabelledScene
from rsdet.errors import LabelError
from rsdet.imagery.orientation import stored_to_shown
from rsdet.imagery.sources import is_placed, open_dataset, open_raster, scene_stem
from rsdet.support.redaction import cause_of
from rsdet.support.skipped import Skipped
from rsdet.support.text import read_bytes

log = logging.getLogger(__name__)

NOT_AREAS = "shapes that are not boxes or outlines"
_SIZE_TOLERANCE_PX = 2

type Size = tuple[float, float]  # width and height


class ReadScene(NamedTuple):
    scene: LabelledScene
    source: Path
    split: str | None


class LabelFormat(NamedTuple):
    title: str
    ending: str
    recognise: Callable[[bytes], str | None]  # the layout of a file with this content, or None if it is not ours
    read: Callable[[Sequence[Path], Reading], Iterable[ReadScene]]
    per_image: bool = True  # and not one file for many images
    unlabelled_is_empty: bool = False  # an image without a label file has no objects


@dataclass
class Reading:
    """One pass over label files. A reader parses them, and calls `scene` for each image."""

    folder: DatasetFolder
    layout: str
    per_image: bool
    conventions: frozenset[str]  # those that the user stated
    config: DatasetYaml | None
    listed_classes: list[str]  # from classes.txt or its like
    skipped: Skipped = field(default_factory=Skipped)
    classes: list[str] = field(default_factory=list)  # a reader adds those that its files declare

    def scene(
        self,
        source: Path,
        objects: Sequence[LabelledObject],
        reference: str | None = None,
        size: Size | None = None,
        gsd_m: float | None = None,
    ) -> ReadScene:
        """`reference` and `size` are what the file says of its image. By default, the image has the file's name."""
        split = self.folder.split_of_labels(source, per_image=self.per_image)
        stated = PureWindowsPath(reference or source.stem)
        image = self.find_image(source, reference)
        scene = LabelledScene.of(image.stem if image else scene_stem(stated.name), image, objects, gsd_m)
        if image and objects:
            scene = replace(scene, quads=self._onto_image(scene, source, size))
        return ReadScene(scene, source, split or (image and self.folder.split_of(image)) or _subset(stated))

    def find_image(self, source: Path, reference: str | None = None) -> Path | None:
        split = self.folder.split_of_labels(source, per_image=self.per_image)
        return self.folder.find_image(reference or source.stem, source, split)

    def stated_image(self, source: Path, reference: str | None) -> str | None:
        """What a file for one image says of it. People rename both files, so an image of the file's own name wins."""
        name = PureWindowsPath((reference or "").strip()).name
        if image_key(name) == image_key(source.stem):
            return name  # whose ending tells a.jpg from its mask a.png
        return name if name and not self.find_image(source) and self.find_image(source, name) else None

    def size_of(self, image: Path | str) -> Size:
        """Of the picture that was labelled."""
        with open_raster(str(image)) as raster:
            width, height = raster.width, raster.height
        turn = _exif_turn(str(image)) if "as-stored" in self.conventions else None
        return (height, width) if turn and not turn[1] else (width, height)

    def clockwise_radians(self, unit: str, direction: str = "clockwise") -> float:
        """What one unit of a file's angles is. The arguments hold where the user stated nothing."""
        degrees = "degrees" in self.conventions or (unit == "degrees" and "radians" not in self.conventions)
        stated = self.conventions & {"clockwise", "anticlockwise"} or {direction}
        return (math.pi / 180 if degrees else 1) * (1 if "clockwise" in stated else -1)

    def doubt(self, place: object, doubt: str, *choices: str) -> LabelError:
        ways = " or ".join(f"--dataset {','.join([self.layout, *sorted(self.conventions), way])}" for way in choices)
        return LabelError(f"{place} {doubt}; say which with {ways}.")

    def _onto_image(self, scene: LabelledScene, source: Path, stated: Size | None) -> np.ndarray:
        """Labels may have been drawn before the image was resized, or by a tool that ignores EXIF."""
        image, quads, as_stored = str(scene.image), scene.quads, "as-stored" in self.conventions
        if stated and min(stated) > 0 and not self.conventions & {"as-shown", "as-stored"}:
            shown, reach = np.array(self.size_of(image)), quads.mean(1).max(0)
            if "resized" in self.conventions:
                return np.asarray(quads * shown / stated)
            # A size that the labels themselves overrun is merely wrong.
            if np.abs(shown - stated).max() > _SIZE_TOLERANCE_PX and (reach <= stated).all():
                as_stored = bool(tuple(shown[::-1]) == stated and _exif_turn(image))
                sizes = f"is for {stated[0]:g} x {stated[1]:g} pixels, but {image} shows as {shown[0]} x {shown[1]}"
                if not as_stored:
                    doubt = f"{sizes}, so either the image was resized or the size is wrong"
                    raise self.doubt(source, doubt, "resized", "as-shown")
                if (reach <= shown).all():
                    doubt = f"{sizes}, so the labels may or may not follow its EXIF orientation"
                    raise self.doubt(source, doubt, "as-shown", "as-stored")
                log.info("%s was labelled without its EXIF orientation, so its labels are turned with it.", image)
        if as_stored and (turn := _exif_turn(image)):
            matrix = np.reshape(turn, (2, 3))
            return np.asarray(quads @ matrix[:, 1:].T + matrix[:, 0])
        return quads


def _exif_turn(source: str) -> tuple[int, ...] | None:
    """The geotransform that a picture's EXIF orientation applies, if any."""
    with open_dataset(source) as raster:
        return None if is_placed(raster) else stored_to_shown(raster)


def _subset(reference: PureWindowsPath) -> str | None:
    """Only a short relative path can name a split; a long one names the folders of the machine that wrote it."""
    return None if reference.anchor else split_in(("", *reference.parent.parts[-2:]))


@contextmanager
def parsing(place: object) -> Iterator[None]:
    """Turns a missing or malformed value into a sentence that says where it is."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else cause_of(error)
        raise LabelError(f"{place} has a missing or wrong value ({cause}); correct or delete it.") from error


def class_name(value: object) -> str:
    if value is None or not (name := str(value).strip()):
        raise ValueError("a class has no name")
    return name


def read_xml(path: Path) -> ElementTree.Element:
    """With tags in lower case, and without namespaces."""
    try:
        root = ElementTree.fromstring(read_bytes(path).removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise LabelError(f"{path} is not well-formed XML ({error}); correct it, or save it as UTF-8.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
