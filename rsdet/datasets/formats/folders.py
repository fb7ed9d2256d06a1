"""Finding things in a dataset's folders, in any letter case."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from rsdet.datasets.labelled import LabelledScene, Skipped
from rsdet.errors import LabelError
from rsdet.imagery.sources import RASTER_ENDINGS

SPLITS = ("train", "trainval", "val", "test")
_SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def split_name(name: str) -> str:
    return _SPLIT_SPELLINGS.get(name.lower(), name.lower())


def subfolders(folder: Path, pattern: str = ".*") -> list[Path]:
    """Those whose whole name matches a regular expression."""
    matching = (path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE))
    return sorted(path for path in matching if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def files(folder: Path, *endings: str, deep: bool = False) -> list[Path]:
    found = sorted(
        path for path in folder.iterdir() if path.suffix.lower() in endings and not path.name.startswith(".")
    )
    return (
        found + [path for inner in subfolders(folder) for path in files(inner, *endings, deep=True)] if deep else found
    )


def images_by_name(folders: Iterable[Path], *, deep: bool = True) -> dict[str, Path]:
    """Images under their file names, without ending and in lower case."""
    images: dict[str, Path] = {}
    for image in (image for folder in folders for image in files(folder, *RASTER_ENDINGS, deep=deep)):
        if (twin := images.setdefault(image.stem.casefold(), image)) != image:
            raise LabelError(f"{twin} and {image} share a name, so labels could be for either; rename or move one.")
    return images


def read_pairs(
    label_files: Iterable[Path],
    images: dict[str, Path],
    read: Callable[[Path, Path | None], LabelledScene],
    skipped: Skipped,
) -> list[LabelledScene]:
    """An image without a label file is reported, since nothing says that it is empty."""
    scenes = [read(path, images.get(path.stem.casefold())) for path in label_files]
    used = {scene.image for scene in scenes}
    skipped.add("images without a label file", *(image for image in images.values() if image not in used))
    return scenes
