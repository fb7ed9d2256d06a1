"""The files in a dataset's folder: which may be labels, which are images, and the split that a path names."""

import functools
import itertools
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from rsdet.errors import LabelError
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.support.redaction import cause_of

log = logging.getLogger(__name__)

SPLITS = ("train", "trainval", "val", "test")
_SPLIT_WORDS = {name: name for name in SPLITS} | {
    "training": "train", "valid": "val", "validation": "val", "testing": "test",
}  # fmt: skip
_IMAGE_WORDS = {"image", "images", "img", "imgs", "allimages", "jpegimage", "jpegimages", "pngimages"}
_LABEL_WORDS = {
    "label", "labels", "labeltxt", "labelxml", "annfiles", "annotation", "annotations", "xml", "xmls", "json", "jsons",
    "imagesets",
}  # fmt: skip
_FILLER_WORDS = {"obj", "data", "set", "autosplit", "list", "part", "fulldataset", "dota", "v"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_name(name: str) -> str | None:
    """`val` for Valid, val2017 or obj_valid_data, and `test-dev` for test_dev; None if it names no split."""
    first, *rest = [word for word in words(name) if word not in _IMAGE_WORDS | _LABEL_WORDS | _FILLER_WORDS] or [""]
    return "-".join([_SPLIT_WORDS[first], *rest]) if first in _SPLIT_WORDS else None


@functools.lru_cache(4096)
def split_in(folders: tuple[str, ...]) -> str | None:
    """The split that a relative path names. Only the top folder can have a name of its own, such as test-dev."""
    names = map(split_name, folders)
    return next((name for depth, name in enumerate(names) if name and (name in SPLITS or not depth)), None)


def role(name: str) -> str | None:
    """`images` or `labels` for a folder that is named for its content."""
    rest = set(words(name)) - _FILLER_WORDS - _SPLIT_WORDS.keys()
    if rest and rest <= _IMAGE_WORDS:
        return "images"
    return "labels" if (rest and rest <= _LABEL_WORDS) or name.lower().startswith("labeltxt") else None


def image_key(name: str) -> str:
    """A file's name without a raster's ending, in one letter case."""
    stem, ending = os.path.splitext(name)
    return unicodedata.normalize("NFC", stem if ending.lower() in RASTER_ENDINGS else name).casefold()


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """In order, and without hidden files. A folder that cannot be read is never taken for an empty one."""
    try:
        visible = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX", "lost+found"))]
    except OSError as error:
        raise LabelError(f"{folder} cannot be read ({cause_of(error)}); check the path and its permissions.") from error
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """Without a link that leads back up."""
    inner = [folder / entry.name for entry in entries(folder) if entry.is_dir()]
    return [path for path in inner if not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve()))]


def files(folder: Path, *endings: str, deep: bool = False) -> list[Path]:
    names = (entry.name for entry in entries(folder) if not entry.is_dir())
    here = [folder / name for name in names if os.path.splitext(name)[1].lower() in endings]
    return here + [path for inner in subfolders(folder) for path in files(inner, *endings, deep=True)] if deep else here


def _usual_files(folder: Path, *endings: str) -> Iterator[Path]:
    """Only in folders that are named as a dataset's are, so that a run or some tiles kept there stay out."""
    yield from files(folder, *endings)
    for inner in subfolders(folder):
        if role(inner.name):
            yield from files(inner, *endings, deep=True)
        elif split_name(inner.name) or (words(inner.name) and set(words(inner.name)) <= _FILLER_WORDS):
            yield from _usual_files(inner, *endings)


class DatasetFolder:
    """`named` is a label file or a YAML file that the user gave, and `only` a subfolder of images and labels."""

    def __init__(self, path: Path, label_endings: Collection[str]) -> None:
        path = path.resolve() if path.name in ("", "..") else path
        self.named = None if path.is_dir() else path
        self.root, self.only = _find_root(path.parent if self.named else path, label_endings)
        self._folders = functools.cache(self._relative_parts)
        self.images: dict[Path, None] = {}
        self.label_files: dict[Path, None] = {}
        self._image_splits: set[str | None] = set()
        self._by_key: dict[object, list[Path]] = defaultdict(list)
        paths = self._find_files((*label_endings, *RASTER_ENDINGS))
        self.add(path for path in paths if not self.only or self.only in (*self.folders(path), self.split_of(path)))

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if not _is_image(path):
                self.label_files[path] = None
            elif path not in self.images:
                self.images[path] = None
                self._image_splits.add(self.split_of(path))
                key = image_key(path.name)
                # One copy of FAIR1M calls the image of 7.xml t_7 or v_7.
                for alias in (key, (key, self._place(path)), ("uploaded", re.sub(r"^[tv]_(?=\d+$)", "", _safe(key)))):
                    self._by_key[alias].append(path)

    def folders(self, path: Path) -> tuple[str, ...]:
        """The names of the folders between the root and a file."""
        return self._folders(path.parent)

    def split_of(self, path: Path) -> str | None:
        return split_in(self.folders(path))

    def split_of_labels(self, label_file: Path, *, per_image: bool) -> str | None:
        """A file for many images may name its split, as instances_val2017.json does."""
        named = () if per_image else map(split_name, words(label_file.stem))
        return self.split_of(label_file) or next(filter(None, named), None)

    def is_under_images(self, path: Path) -> bool:
        return _is_image(path) and "images" in _roles(self.folders(path))

    def is_under_labels(self, path: Path) -> bool:
        return "labels" in _roles(self.folders(path))

    def has_namesake(self, label_file: Path) -> bool:
        return image_key(label_file.stem) in self._by_key

    def find_image(self, reference: str, label_file: Path, split: str | None) -> Path | None:
        """The image that a label file means by a name or a path, which may be another machine's."""
        stated = PureWindowsPath(reference)  # which takes either kind of slash
        key = image_key(stated.name)
        beside = self._by_key.get((key, self._place(label_file))) if len(stated.parts) == 1 else None
        uploaded = (("uploaded", _safe(name)) for name in (key, _UPLOAD_PREFIX.sub("", key)))
        candidates = beside or self._by_key.get(key) or next(filter(None, map(self._by_key.get, uploaded)), [])
        if split and split in self._image_splits:  # each split may number its images from the start
            candidates = [path for path in candidates if self.split_of(path) in (split, None)]
        if not candidates:
            path = self.root.joinpath(*stated.parts)
            return path if len(stated.parts) > 1 and _is_image(path) and os.path.isfile(path) else None
        if len(candidates) == 1:
            return candidates[0]

        def closeness(path: Path) -> tuple[object, ...]:
            pairs = zip(path.parent.parts[::-1], stated.parent.parts[::-1], strict=False)
            tail = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            shared = set(self.folders(path)) & set(self.folders(label_file))
            same_ending = path.suffix.lower() == stated.suffix.lower()
            return len(tail), self.split_of(path) == split, len(shared), same_ending, self.is_under_images(path)

        best, second, *_ = sorted(candidates, key=closeness, reverse=True)
        if closeness(best) == closeness(second):
            raise LabelError(f"{best} and {second} share a name, so {label_file} could mean either; move one away.")
        return best

    def _find_files(self, endings: tuple[str, ...]) -> list[Path]:
        """Looks further than the usual folders only for what those lack."""
        everywhere = functools.cache(lambda: files(self.root, *endings, deep=True))
        paths = list(_usual_files(self.root, *endings))
        if not any(map(self.is_under_images, paths)):
            # Images are sorted into folders of any name, and a label file there lies beside its image.
            beside = {(path.parent, path.stem) for path in everywhere() if _is_image(path)}
            paths += [path for path in everywhere() if (path.parent, path.stem) in beside]
        images = list(filter(_is_image, paths))
        stems, others = {image.stem for image in images}, [path for path in paths if not _is_image(path)]
        if not any(path.stem in stems or self.is_under_labels(path) or path.suffix != ".txt" for path in others):
            # The labels' folder has a name of its own, or several exports lie side by side.
            exports = {parent.parent for parent in {image.parent for image in images} if role(parent.name)}
            found = [
                path
                for path in everywhere()
                if not _is_image(path) and (path.stem in stems or self.is_under_labels(path) or path.parent in exports)
            ]
            if inner := sorted({self.folders(path)[0] for path in found if self.folders(path)}):
                log.info("%s: labels are looked for in %s.", self.root, ", ".join(inner))
            paths += found
        return paths

    def _relative_parts(self, folder: Path) -> tuple[str, ...]:
        return folder.relative_to(self.root).parts if folder.is_relative_to(self.root) else folder.parts[-2:]

    def _place(self, path: Path) -> tuple[str, ...]:
        """The same for images/train/north/a.png and labels/train/north/a.txt."""
        return _without_roles(self.folders(path))


@functools.lru_cache(4096)
def _without_roles(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(split_name(name) or name for name in folders if split_name(name) or not role(name))


@functools.lru_cache(4096)
def _roles(folders: tuple[str, ...]) -> set[str | None]:
    return set(map(role, folders))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in RASTER_ENDINGS


def _safe(name: str) -> str:
    """A name as a web server keeps an upload."""
    return re.sub(r"[^-\w.]", "", unquote(name).replace(" ", "_"))


def _find_root(folder: Path, endings: Collection[str]) -> tuple[Path, str | None]:
    """Steps out of a dataset's images or labels, or into the one folder that unpacking an archive leaves."""
    inner = subfolders(folder)
    if not any(role(path.name) for path in inner):
        outer = folder.resolve() if folder.parent.name in ("", "..") else folder
        if role(outer.parent.name):
            others = [path for path in subfolders(outer.parent.parent) if role(path.name) and path != outer.parent]
            if any((path / outer.name).is_dir() for path in others):
                return outer.parent.parent, outer.name
        if role(folder.name) and not (files(folder, *RASTER_ENDINGS) and files(folder, *endings)):
            others = [path for path in subfolders(outer.parent) if path != outer and role(path.name)]
            if others or role(folder.name) == "labels" or files(outer.parent, *endings):
                return outer.parent, split_name(folder.name)
    if len(inner) == len(entries(folder)) == 1 and not (role(inner[0].name) or split_name(inner[0].name)):
        return _find_root(inner[0], endings)
    return folder, None
