"""Files that describe a dataset and hold no labels: its YAML file, its list of classes, and its lists of images."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from rsdet.datasets.formats.folders import SPLITS, DatasetFolder, files, image_key, role, split_name, subfolders
from rsdet.errors import LabelError
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.support.files import exists
from rsdet.support.redaction import cause_of
from rsdet.support.text import read_bytes, read_names, read_text

YAML_ENDINGS = (".yaml", ".yml")
_CLASS_LIST = re.compile(r"_?classes\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_NOTES = re.compile(r"(?i)(readme|licen[cs]e).*|(_?classes|labels|labelmap|skipped|default)\.txt|notes\.\w+")


@dataclass(frozen=True)
class DatasetYaml:
    """Ultralytics' description of a dataset. Every value stays text, such as `no` or `1.10`."""

    path: Path
    content: dict[str, Any]

    @property
    def names(self) -> dict[int, str]:
        names = self.content.get("names") or []
        if isinstance(names, list):
            names = {str(number): name for number, name in enumerate(names)}
        if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
            raise LabelError(f"{self.path} has `names` that are not a list or numbered lines; write `0: ship`.")
        return {int(key): name.strip() for key, name in names.items()}


@dataclass
class Listing:
    """The members of a split."""

    source: Path
    images: set[Path] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # of images that are listed without a path, or were not found


def find_yaml(folder: DatasetFolder) -> DatasetYaml | None:
    """The one that was named, or the one in the root. One in the folder above counts if it mentions the root."""
    if folder.named and folder.named.suffix.lower() in YAML_ENDINGS:
        return _read_yaml(folder.named)
    name = folder.root.resolve().name
    for parent in [folder.root, *_above(folder.root)]:
        paths = [path for path in files(parent, *YAML_ENDINGS) if b"names" in read_bytes(path).lower()]
        if parent is not folder.root and split_name(name) not in SPLITS:
            mention = re.compile(rf"^\w+:.*[ /\\\[]{re.escape(name)}(?![\w-])", re.MULTILINE)
            paths = [path for path in paths if mention.search(read_text(path))]
        described = [config for config in map(_read_yaml, paths) if "names" in config.content]
        if any(config.content != described[0].content for config in described):
            raise LabelError(
                f"{parent} is described by {' and '.join(config.path.name for config in described)}, which differ; "
                "name one of them in place of the folder."
            )
        if described:
            return described[0]
    return None


def find_class_list(folder: DatasetFolder, label_files: Sequence[Path]) -> Path | None:
    """The nearest one above the labels. It must say the same for all of them."""

    @functools.cache
    def lists_in(parent: Path) -> list[Path]:
        return [path for path in files(parent, ".txt", ".names", ".labels") if _CLASS_LIST.fullmatch(path.name)]

    shared = [folder.root, *filter(lambda path: role(path.name) == "labels", subfolders(folder.root))]
    shared += _above(folder.root) if split_name(folder.root.resolve().name) else []
    ways_up = [path.parents[: len(folder.folders(path))] for path in {p.parent: p for p in label_files}.values()]
    nearest = (next(chain.from_iterable(map(lists_in, [*way, *shared])), None) for way in ways_up or [()])
    found = list(dict.fromkeys(filter(None, nearest)))
    for other in found[1:]:
        if read_names(other) != read_names(found[0]):
            raise LabelError(f"{found[0]} and {other} list different classes; name each one's folder on its own.")
    return found[0] if found else None


def read_class_list(path: Path) -> list[str]:
    """Without the number that may stand before every name."""
    if not (names := read_names(path)):
        raise LabelError(f"{path} is empty; list the classes that the folder labels, or delete it.")
    numbered = [re.fullmatch(rf"{number}[\s:,;]+(.+)", name) for number, name in enumerate(names)]
    return [match[1] for match in numbered if match] if all(numbered) else names


def is_description(folder: DatasetFolder, path: Path) -> bool:
    """Whether a file that could be labels is a list or a note."""
    if "imagesets" in map(str.lower, folder.folders(path)) or path.name.lower().endswith(".aux.xml"):
        return True
    return bool(_NOTES.fullmatch(path.name) or _is_image_list(folder, path)) and not folder.has_namesake(path)


def listed_splits(folder: DatasetFolder, config: DatasetYaml | None) -> dict[str, Listing]:
    """From the YAML file, else from ImageSets, else from lists such as train.txt."""
    if config and (config.path == folder.named or config.path.parent == folder.root):
        listings = dict(_yaml_splits(folder, config))
        if "train" in listings and "val" in listings and listings["train"].images == listings["val"].images:
            del listings["val"]  # Ultralytics demands one, so people name the training images again
        if listings:
            return listings
    texts = [path for path in folder.label_files if path.suffix.lower() == ".txt"]
    lists = [path for path in texts if "imagesets" in map(str.lower, folder.folders(path))]
    lists = [path for path in lists if path.parent.name.lower() == "main"] or lists
    if not lists and not any(map(folder.split_of, folder.images)):
        plain = [path for path in subfolders(folder.root) if not role(path.name)]
        texts = [path for parent in (*plain, folder.root) for path in files(parent, ".txt")]  # the root's come last
        lists = [path for path in texts if _is_image_list(folder, path) and not folder.has_namesake(path)]
    listings = {name: _read_list(path, [folder.root]) for path in lists if (name := split_name(path.stem))}
    return {name: listing for name, listing in listings.items() if listing.images or listing.names}


def _is_image_list(folder: DatasetFolder, path: Path) -> bool:
    """train.txt and val2017.txt are lists, but train_2.txt is an image's labels."""
    is_named_so = re.fullmatch(r"(?i)\D+(20\d\d)?\.txt", path.name) and split_name(path.stem) in SPLITS
    return bool(is_named_so) and not folder.is_under_labels(path)


def _above(folder: Path) -> list[Path]:
    parent = folder.resolve().parent
    return [parent] if os.access(parent, os.R_OK) else []


def _read_yaml(path: Path) -> DatasetYaml:
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise LabelError(f"{path} is not valid YAML ({cause_of(error)}); correct it.") from error
    return DatasetYaml(path, {key.lower(): content[key] for key in content} if isinstance(content, dict) else {})


def _yaml_splits(folder: DatasetFolder, config: DatasetYaml) -> Iterator[tuple[str, Listing]]:
    home = config.path.parent
    stated = str(config.content.get("path", "."))
    bases = [_locate(stated, [home, home.resolve().parent]) or home, home]
    if PureWindowsPath(stated).anchor:  # a copy of a dataset still names the original's folder
        bases.reverse()
    for key, value in config.content.items():
        if not (name := split_name(key)) or value in ("", "null", "~"):
            continue
        listing = Listing(config.path)
        for entry in map(str, value if isinstance(value, list) else [value]):
            if not (path := _locate(entry, bases)):
                listing.names.add(entry)
            elif path.is_dir():
                listing.images.update(files(path, *RASTER_ENDINGS, deep=True))
            else:
                listed = _read_list(path, [path.parent, *bases])
                listing = Listing(path, listing.images | listed.images, listing.names | listed.names)
        if listing.images:  # Roboflow names a test split whether or not there is one
            folder.add(path for image in sorted(listing.images) for path in (image, *_yolo_labels(image)))
            yield name, listing


def _yolo_labels(image: Path) -> list[Path]:
    """Ultralytics' rule, which also finds labels outside the usual folders."""
    head, found, tail = f"/{image.with_suffix('.txt').as_posix()}".rpartition("/images/")
    path = Path(f"{head}/labels/{tail}"[1:]) if found else image.with_suffix(".txt")
    return [path] if exists(path, LabelError) else []


def _read_list(path: Path, bases: Sequence[Path]) -> Listing:
    listing = Listing(path)
    for line in read_text(path).splitlines():
        if (entry := line.strip().strip('",;\t')) and not entry.startswith("# "):
            if os.path.splitext(entry)[1].lower() in RASTER_ENDINGS and (image := _locate(entry, bases)):
                listing.images.add(image)
            else:
                listing.names.add(image_key(PureWindowsPath(entry).name))
    return listing


def _locate(entry: str, bases: Sequence[Path]) -> Path | None:
    """A path that was written on another machine, or from another folder, is found by its end."""
    stated = PureWindowsPath(entry)
    parts = [part for part in stated.parts[bool(stated.anchor) :] if part != ".."]
    ends = [base.joinpath(*parts[start:]) for start in range(len(parts)) for base in bases]
    as_written = [Path(os.path.normpath(base / stated.as_posix())) for base in bases]
    # An end of one name is too little to go by, where the whole path leads somewhere.
    candidates = [*ends[: -len(bases)], *as_written, *ends[-len(bases) :]]
    return next((path for path in candidates if exists(path, LabelError)), None)
