"""DOTA's layout: one text file of quadrilaterals for each image."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsdet.datasets.formats.reading import LabelFormat, Reading, ReadScene
from rsdet.datasets.labelled import LabelledObject
from rsdet.errors import LabelError
from rsdet.support.files import exists
from rsdet.support.text import first_record, is_number, read_text, records

METADATA_FOLDER = "meta"
_LINE = "x1 y1 x2 y2 x3 y3 x4 y4 class difficult"
_DIFFICULTY = {"false": 0, "true": 1} | {f"{level}{tail}": level for level in range(4) for tail in ("", ".0")}
_GSD = re.compile(r'(?:^|(?<=[\r\n]))[ \t"]*gsd[ \t",;]*:[ \t",;]*(\d*[.,]?\d+(?:e-?\d+)?)', re.IGNORECASE)


def recognise(content: bytes) -> str | None:
    return "dota" if first_record(content) or re.search(rb"(?i)(gsd|imagesource) *:", content) else None


def read(paths: Sequence[Path], reading: Reading) -> Iterator[ReadScene]:
    for path in _of_version(paths, reading):
        text = read_text(path)
        objects = [_parse(parts, place) for place, parts in records(text, path, reading.skipped)]
        gsd = _GSD.search(text, endpos=1000) or _GSD.search(_metadata(path, reading))
        yield reading.scene(path, objects, gsd_m=(float(gsd[1].replace(",", ".")) or None) if gsd else None)


def one_word(name: str) -> str:
    """Other tools split a line at every space, so a class's own separators become hyphens."""
    return re.sub(r"[\s,;]+", "-", name)


def format_lines(quads: NDArray[np.float64], names: Iterable[str], difficult: NDArray[np.int64]) -> str:
    rows = zip(quads.reshape(-1, 8).round(2).tolist(), names, difficult.tolist(), strict=True)
    return "".join(f"{'%.10g ' * 8 % tuple(corners)}{one_word(name)} {flag}\n" for corners, name, flag in rows)


def _metadata(label_file: Path, reading: Reading) -> str:
    """DOTA 2.0 keeps the header lines in a folder of their own, and so does `split`: mmrotate would fail on them."""
    parents = label_file.parents[1 : len(reading.folder.folders(label_file)) + 1]
    paths = (parent / METADATA_FOLDER / label_file.name for parent in parents)
    return next((read_text(path) for path in paths if exists(path, LabelError)), "")


def _of_version(paths: Sequence[Path], reading: Reading) -> list[Path]:
    """A download holds several sets of labels. These are the oriented ones of the version named, or of the oldest."""
    by_version: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        folders = "/".join(reading.folder.folders(path)).lower()
        if not re.search("hbb|task2|reclabel", folders):
            by_version[stated[1] if (stated := re.search(r"v(\d\.\d)", folders)) else ""].append(path)
    version = reading.layout.removeprefix("dota")
    if not by_version or not version:
        return by_version[min(by_version)] if by_version else list(paths)
    if version not in by_version and "" not in by_version:
        raise LabelError(
            f"{reading.folder.root} has labels for DOTA {' and '.join(by_version)}, not {version}; change --dataset."
        )
    return by_version.get(version) or by_version[""]


def _parse(parts: list[str], place: str) -> LabelledObject:
    if len(parts) == 9 and is_number(parts[8]):
        raise LabelError(
            f"{place} has a number where its class should be; DOTA lines are `{_LINE}`, and YOLO's corners run "
            "from 0 to 1."
        )
    if len(parts) < 9 or not all(is_number(part) and "," not in part for part in parts[:8]):
        raise LabelError(f"{place} is not of the form `{_LINE}`; correct or delete the line.")
    words, difficult = parts[8:], 0
    if len(words) > 1 and words[-1].lower() in _DIFFICULTY:
        difficult = _DIFFICULTY[words.pop().lower()]
    if len(words) > 1 and (sum(map(is_number, words)) > 1 or is_number(words[0]) or re.match(r"-?\d[.,]", words[-1])):
        raise LabelError(
            f"{place} has more numbers than `{_LINE}`; correct the line, or if this is another format, such as KITTI "
            "or VEDAI, convert it."
        )
    return LabelledObject([float(part) for part in parts[:8]], " ".join(words), difficult, place)


FORMAT = LabelFormat("DOTA", ".txt", recognise, read)
