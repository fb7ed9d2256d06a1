"""DOTA's layout: one text file of quadrilaterals for each image."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rsdet.datasets.formats.folders import files, images_by_name, read_pairs, subfolders
from rsdet.datasets.labelled import LabelledObject, LabelledScene, Skipped
from rsdet.errors import LabelError
from rsdet.support.text import is_number, read_text, records

_LINE = "x1 y1 x2 y2 x3 y3 x4 y4 class difficult"
_NOT_LABELS = re.compile(r"classes|readme.*|licen[cs]e.*|skipped|train|trainval|val|test", re.IGNORECASE)
_DIFFICULTY = {"0": 0, "1": 1, "2": 2, "0.0": 0, "1.0": 1, "2.0": 2, "false": 0, "true": 1}
_GSD = re.compile(r'^[\s"]*gsd\s*:\s*(\d*[.,]?\d+)', re.IGNORECASE | re.MULTILINE)


def label_files(folder: Path, version: str | None = None) -> list[Path]:
    """The oriented labels of a version; without one, the oldest there is."""
    outer = subfolders(folder, r"labeltxt.*|annfiles|labels|dota-v.*") or [folder]
    candidates = outer + [inner for parent in outer if parent != folder for inner in subfolders(parent)]
    by_version: dict[str, list[Path]] = {}
    for candidate in candidates:
        name = candidate.relative_to(folder).as_posix().lower()
        texts = [path for path in files(candidate, ".txt") if not _NOT_LABELS.fullmatch(path.stem)]
        if texts and not re.search("hbb|task2", name):
            stated = re.search(r"v(\d\.\d)", name)
            by_version.setdefault(stated[1] if stated else "", texts)
    if not by_version or version is None:
        return by_version[min(by_version)] if by_version else []
    if version not in by_version and "" not in by_version:
        raise LabelError(f"{folder} has labels for DOTA {' and '.join(by_version)}, not {version}; change --dataset.")
    return by_version.get(version) or by_version[""]


def find_images(folder: Path) -> dict[str, Path]:
    inner = subfolders(folder, "images?")
    return images_by_name(inner or [folder], deep=bool(inner))


def read(folder: Path, layout: str, split: str | None, skipped: Skipped) -> tuple[list[LabelledScene], list[str]]:
    def read_scene(path: Path, image: Path | None) -> LabelledScene:
        text = read_text(path)
        objects = [_parse(parts, place) for place, parts in records(text, path, skipped)]
        gsd = _GSD.search(text)
        gsd_m = float(gsd[1].replace(",", ".")) if gsd else None
        return LabelledScene.of((image or path).stem, image, objects, gsd_m or None)

    return read_pairs(label_files(folder, layout[4:] or None), find_images(folder), read_scene, skipped), []


def one_word(name: str) -> str:
    """Other tools split a line at every space, so a class's own separators become hyphens."""
    return re.sub(r"[\s,;]+", "-", name)


def format_lines(quads: NDArray[np.float64], names: Iterable[str], difficult: NDArray[np.int64]) -> str:
    rows = zip(quads.reshape(-1, 8).round(2).tolist(), names, difficult.tolist(), strict=True)
    return "".join(f"{'%.10g ' * 8 % tuple(corners)}{one_word(name)} {flag}\n" for corners, name, flag in rows)


def _parse(parts: list[str], place: str) -> LabelledObject:
    if len(parts) == 9 and is_number(parts[8]):
        raise LabelError(
            f"{place} has a number where its class should be; DOTA lines are `{_LINE}`, and YOLO labels need "
            "their dataset's YAML file."
        )
    if len(parts) < 9 or not all(is_number(part) and "," not in part for part in parts[:8]):
        raise LabelError(f"{place} is not of the form `{_LINE}`; correct or delete the line.")
    words, difficult = parts[8:], 0
    if len(words) > 1 and words[-1].lower() in _DIFFICULTY:
        difficult = _DIFFICULTY[words.pop().lower()]
    if len(words) > 1 and (sum(map(is_number, words)) > 1 or is_number(words[0]) or re.match(r"-?\d[.,]", words[-1])):
        raise LabelError(f"{place} has more numbers than `{_LINE}`; correct or delete the line.")
    return LabelledObject([float(part) for part in parts[:8]], " ".join(words), difficult, place)
