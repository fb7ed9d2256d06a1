"""A dataset in a folder: recognises its format and its splits, and reads one split."""

import functools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rsdet.datasets.formats import FORMATS
from rsdet.datasets.formats.folders import SPLITS, DatasetFolder, image_key, split_name
from rsdet.datasets.formats.listings import (
    YAML_ENDINGS,
    find_class_list,
    find_yaml,
    is_description,
    listed_splits,
    read_class_list,
)
from rsdet.datasets.formats.reading import Reading, ReadScene
from rsdet.datasets.labelled import Dataset, LabelledScene
from rsdet.datasets.layouts import LAYOUTS, parse_dataset
from rsdet.errors import LabelError
from rsdet.support.files import is_preview
from rsdet.support.text import read_bytes

log = logging.getLogger(__name__)

_ENDINGS = {label_format.ending for label_format in FORMATS.values()} | {".csv", ".jsonl"}
# Tell the labels of a tool that is not known from the metadata in a vendor's delivery.
_LABEL_MARKS = re.compile(rb'"(annotations|objects|regions|label)"|<object[ >]|xmin[,;]|region_shape|\d\.jpe?g \d')
_SAMPLED_FILES = 20  # of each folder and ending, to recognise the format by


class LabelFolder:
    def __init__(self, path: Path, dataset: str | None) -> None:
        stated, self._conventions = parse_dataset(dataset)
        self.folder = folder = DatasetFolder(path, _ENDINGS)
        self._one_file = folder.named if path.suffix.lower() in (".json", ".xml") else None
        self._config = None if self._one_file else find_yaml(folder)
        # The user may have named one split, by its folder or its file.
        self._is_one_split = bool(folder.only or self._one_file)
        self._listings = {} if self._is_one_split else listed_splits(folder, self._config)
        candidates = [file for file in folder.label_files if not is_description(folder, file)]
        if any(map(folder.is_under_labels, candidates)):  # then text elsewhere is something else, such as results
            loose = {file for file in candidates if not (folder.is_under_labels(file) or folder.has_namesake(file))}
            candidates = [file for file in candidates if file not in loose or file.suffix.lower() != ".txt"]
        self.layout, self._label_files = self._recognise(
            [self._one_file] if self._one_file else candidates, stated.name if stated else None
        )
        self._format = FORMATS[LAYOUTS[self.layout].format]

    @functools.cached_property
    def splits(self) -> list[str]:
        if self._is_one_split:
            return []
        if self._listings:
            return sorted(self._listings)
        labelled = set(map(self._split_of, self._label_files))
        pictured = set(map(self.folder.split_of, self.folder.images))
        if None in labelled and labelled.isdisjoint(SPLITS) and (any(pictured) or not self._format.per_image):
            labelled = {item.split for item in self._whole[1]}
            # A folder such as `test` or `train station` is no split.
            if None in labelled and labelled.isdisjoint(SPLITS):
                return []
        return sorted(filter(None, labelled | pictured))

    def choose(self, wanted: Sequence[str], *, exact: bool) -> str | None:
        """The first of `wanted` that there is, or else the only one, unless that is kept for scoring."""
        wanted = [split_name(name) or name.lower() for name in wanted]
        if any("imagesets" in str(listing.source).lower() for listing in self._listings.values()):
            wanted.sort(key=lambda name: name not in ("trainval", "test"))  # as HRSC2016 and DIOR-R are used
        if split := next((name for name in wanted if name in self.splits), None):
            return split
        # A YAML must name a `val` split, so there a lone one says nothing of what the images are kept for.
        is_reserved = self.splits == ["test"] or (self.splits == ["val"] and wanted[0] == "train" and not self._config)
        if len(self.splits) == 1 and not exact and not is_reserved:
            log.warning(
                "%s has no %s split, so its only split, %s, is used.", self.folder.root, wanted[0], *self.splits
            )
            return self.splits[0]
        if self.splits or (exact and self._own_split != wanted[0]):
            has = f"its splits are {', '.join(self.splits)}" if self.splits else "it has no splits"
            raise LabelError(
                f"{self.folder.root} has no {wanted[0]} split ({has}); name one split's folder, or another --split."
            )
        return None

    def read(self, split: str | None) -> Dataset:
        """With the classes that the files declare, if they do."""
        root, paths = self.folder.root, self._label_files_of(split)
        reading, items = self._whole if paths == self._label_files else self._read(paths)
        scenes = self._one_for_each_image([item for item in items if self._is_in(split, item)])
        if split and not self._listings:
            reading.skipped.add("labelled images in no split", *(item.scene.name for item in items if not item.split))
        reading.skipped.add("label files in no split", *self._in_no_split)
        unlabelled = self._unlabelled_images(split, scenes)
        has_labels = bool(scenes) and (split != "test" or any(len(scene.quads) for scene in scenes))
        if not scenes and paths and "label files without an image" in reading.skipped.places:
            raise LabelError(f"{root} has no image for any of its labels; put images of the same names with them.")
        if scenes and not self._format.unlabelled_is_empty:
            reading.skipped.add(
                "images without a label file" if self._format.per_image else "images without labels", *unlabelled
            )
        else:
            if scenes and unlabelled:
                log.info("%s images of %s have no label file, which in YOLO means no objects.", len(unlabelled), root)
            scenes += [LabelledScene.of(image.stem, image, []) for image in unlabelled]
        if not scenes:
            raise LabelError(f"{root} holds no labels or images in a known layout; see docs/datasets.md.")
        if listing := self._listings.get(split or ""):
            absent = (
                listing.names - {image_key(scene.name) for scene in scenes} - {image_key(p.name) for p in unlabelled}
            )
            reading.skipped.add(f"names in {listing.source} without files", *sorted(absent))
        config, listed_in = self._config.path if self._config else None, listing.source if listing else None
        described = [config, listed_in, find_class_list(self.folder, paths)]
        return Dataset(
            self._one_file or root,
            self.layout,
            split or self._own_split,
            _named_apart(scenes),
            (reading.listed_classes or reading.classes) if has_labels else [],
            has_labels,
            reading.skipped,
            files=[*filter(None, described), *self._label_files, *self.folder.images],
        )

    def _recognise(self, candidates: list[Path], stated: str | None) -> tuple[str, list[Path]]:
        """The layout, and its label files."""
        batches: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in candidates:
            batches[path.parent, path.suffix.lower()].append(path)
        kinds: dict[Path, str | None] = {}
        by_format: dict[str, list[Path]] = defaultdict(list)
        for paths in batches.values():
            # A file that is named for an image is of its neighbours' format, even if it is empty or damaged.
            paired = {path for path in paths if self.folder.has_namesake(path)}
            seen: Counter[str] = Counter()
            for path in paths:
                if (path not in paired or seen.total() < _SAMPLED_FILES) and (kind := _kind(path)) is not None:
                    kinds[path] = kind
                    seen.update([LAYOUTS[kind].format] if kind else [])
            usual = next((name for name, _ in seen.most_common() if FORMATS[name].per_image), "")
            for path in paths:
                name = LAYOUTS[kind].format if (kind := kinds.get(path)) else None
                if name and not FORMATS[name].per_image:
                    by_format[name].append(path)
                elif path in kinds or (path in paired and usual):
                    by_format[usual].append(path)
                else:
                    by_format["unknown"].append(path)
        blank, self._unknown = by_format.pop("", []), by_format.pop("unknown", [])
        name = LAYOUTS[stated].format if stated else self._likeliest(by_format)
        if name not in FORMATS or (by_format and name not in by_format):
            found = " and ".join(by_format) or "no"
            raise LabelError(
                f"{self.folder.root} holds {found} labels, not {stated}; change --dataset, or leave it out."
            )
        paths = sorted(by_format[name] + [path for path in blank if path.suffix.lower() == FORMATS[name].ending])
        if not paths:
            self._refuse_unknown(blank)
        dialects = Counter(kind for path in paths if (kind := kinds.get(path)) and LAYOUTS[kind].format == name != kind)
        return stated or (dialects.most_common(1)[0][0] if dialects else name), paths

    def _likeliest(self, by_format: dict[str, list[Path]]) -> str:
        named = self.folder.named
        if not by_format or ("yolo" in by_format and named and named.suffix.lower() in YAML_ENDINGS):
            return "yolo" if self._config else "dota"
        # One file for all images is an export, which is newer than the working files that it was made from.
        order = sorted(
            by_format,
            key=lambda name: (
                not FORMATS[name].per_image,
                name == "yolo" and bool(self._config),
                sum(map(self.folder.has_namesake, by_format[name])),
                len(by_format[name]),
            ),
            reverse=True,
        )
        if len(order) > 1:
            log.warning(
                "%s also holds %s labels; to read those, give --dataset %s.", self.folder.root, order[1], order[1]
            )
        return order[0]

    def _refuse_unknown(self, blank: list[Path]) -> None:
        """Label files that are not understood must not pass for a folder of images alone."""
        for path in self._unknown + blank:
            content = read_bytes(path)[:100_000]
            looks_labelled = self.folder.is_under_labels(path) or _LABEL_MARKS.search(content) or not content.strip()
            if self._one_file or looks_labelled or not self.folder.images:
                raise LabelError(f"{path} holds no labels in a known format; see docs/datasets.md for those.")

    @functools.cached_property
    def _own_split(self) -> str | None:
        if self._one_file:
            return self._split_of(self._one_file) or split_name(self.folder.root.resolve().name)
        name = split_name(self.folder.only or self.folder.root.resolve().name)
        return name if name in SPLITS else None

    @functools.cached_property
    def _in_no_split(self) -> list[Path]:
        used = {path.stem for split in self.splits for path in self._label_files_of(split)}
        return [path for path in self._label_files if self.splits and path.stem not in used]

    @functools.cached_property
    def _whole(self) -> tuple[Reading, list[ReadScene]]:
        return self._read(self._label_files)

    def _read(self, paths: list[Path]) -> tuple[Reading, list[ReadScene]]:
        class_list = find_class_list(self.folder, paths)
        classes = read_class_list(class_list) if class_list else []
        reading = Reading(self.folder, self.layout, self._format.per_image, self._conventions, self._config, classes)
        unknown = (path for path in self._unknown if path.suffix.lower() == self._format.ending)
        reading.skipped.add("files that hold no labels in a known format", *unknown)
        return reading, list(self._format.read(paths, reading)) if paths else []

    def _split_of(self, label_file: Path) -> str | None:
        return self.folder.split_of_labels(label_file, per_image=self._format.per_image)

    def _label_files_of(self, split: str | None) -> list[Path]:
        """Those that may hold a split's labels, so that the others need not be read."""
        if not split:
            return self._label_files
        paths = [path for path in self._label_files if self._split_of(path) == split]
        listing = self._listings.get(split)
        if not listing or not self._format.per_image:
            return paths or [path for path in self._label_files if listing or not self._split_of(path)]
        if paths and not listing.images:  # SSDD has each label file twice, once in its split's folder
            return paths
        return [
            path
            for path in self._label_files
            if image_key(path.stem) in listing.names
            or self.folder.find_image(path.stem, path, self._split_of(path)) in listing.images
        ]

    def _is_in(self, split: str | None, item: ReadScene) -> bool:
        if listing := self._listings.get(split or ""):
            return item.scene.image in listing.images or not listing.names.isdisjoint(
                map(image_key, (item.scene.name, item.source.stem))
            )
        return not split or item.split == split

    def _one_for_each_image(self, items: list[ReadScene]) -> list[LabelledScene]:
        first: dict[Path | str, ReadScene] = {}
        for item in items:
            if item.scene.image and (other := first.setdefault(item.scene.image, item)) is not item:
                if other.source == item.source:
                    raise LabelError(
                        f"{item.source} has two entries for {item.scene.image}; add the missing image, or delete one."
                    )
                raise LabelError(
                    f"{other.source} and {item.source} both label {item.scene.image}; move one away, or if each labels "
                    "many images, name one in place of the folder."
                )
        return [item.scene for item in items]

    def _unlabelled_images(self, split: str | None, scenes: list[LabelledScene]) -> list[Path]:
        used = {Path(scene.image) for scene in scenes if scene.image}
        images = [image for image in self.folder.images if image not in used]
        if self._one_file or (
            used and not self._format.per_image and self.splits and not any(map(self.folder.split_of, used))
        ):
            return []  # the others are another file's
        if listing := self._listings.get(split or ""):
            names = listing.names - {image_key(scene.name) for scene in scenes}
            return [image for image in images if image in listing.images or image_key(image.name) in names]
        if split:
            images = [image for image in images if self.folder.split_of(image) == split]
        elif not self.folder.only:
            images = [image for image in images if self.folder.split_of(image) not in SPLITS]
        if used or any(map(self.folder.is_under_images, images)):
            folders = {image.parent for image in used}
            images = [image for image in images if image.parent in folders or self.folder.is_under_images(image)]
        return [image for image in images if not is_preview(image)]


def _kind(path: Path) -> str | None:
    """The layout of a label file, or "" if it is blank."""
    content = read_bytes(path).replace(b"\0", b"")  # so that UTF-16 is recognised, and then refused by name
    if not content.strip(b"\xef\xbb\xbf \t\r\n"):
        return ""
    formats = (label_format for label_format in FORMATS.values() if label_format.ending == path.suffix.lower())
    return next(filter(None, (label_format.recognise(content) for label_format in formats)), None)


def _named_apart(scenes: list[LabelledScene]) -> list[LabelledScene]:
    """Images that share a name get as many of their folders as tell them apart, as `detect` gives them."""
    namesakes = defaultdict(list)
    for index, scene in enumerate(scenes):
        if scene.image:
            namesakes[scene.name.casefold()].append(index)
    for indexes in (indexes for indexes in namesakes.values() if len(indexes) > 1):
        paths = [Path(scenes[index].image or "") for index in indexes]
        if len({path.with_suffix("") for path in paths}) == len(paths):
            paths = [path.with_suffix("") for path in paths]
        depth = next(depth for depth in range(1, 256) if len({path.parts[-depth:] for path in paths}) == len(paths))
        for index, path in zip(indexes, paths, strict=True):
            scenes[index] = replace(scenes[index], name="/".join(path.parts[-depth:]))
    return scenes
