"""Score thresholds, one for all classes or one for each."""

from collections.abc import Mapping, Sequence

from rsdet.classes import ClassAliases, ClassList
from rsdet.errors import SettingsError

type MinScore = float | str | Mapping[str, float] | None

OTHER_CLASSES = "*"


def parse_min_score(min_score: MinScore) -> dict[str, float]:
    """From a number, a mapping, or text such as `0.4,ship=0.6`. A bare number is under `OTHER_CLASSES`."""
    entries: Sequence[tuple[str, float | str]]
    if isinstance(min_score, str):
        entries = [entry.rpartition("=")[::2] for entry in min_score.split(",") if entry.strip()]
    else:
        entries = list(min_score.items()) if isinstance(min_score, Mapping) else [("", min_score or 0)]
    try:
        scores = {name.strip() or OTHER_CLASSES: float(score) for name, score in entries}
    except ValueError:
        scores = {}
    if len(ClassList(scores).names) < len(entries) or not all(0 <= score <= 1 for score in scores.values()):
        raise SettingsError(
            f"--min-score is {min_score}; give a number from 0 to 1, or one for each class, as in 0.4,ship=0.6."
        )
    return {} if min_score is None else scores


def class_thresholds(
    stated: Mapping[str, float], classes: ClassList, aliases: ClassAliases, defaults: Sequence[float]
) -> list[float]:
    """For each class: its stated threshold, or else the one stated for all, or else its default."""
    thresholds = [stated.get(OTHER_CLASSES, default) for default in defaults]
    for name, score in stated.items():
        if name != OTHER_CLASSES:
            thresholds[find_class(name, classes, aliases)] = score
    return thresholds


def find_class(name: str, classes: ClassList, aliases: ClassAliases) -> int:
    """A user may call a class by its name before or after an alias."""
    if (index := classes.find(name if name in classes else aliases(name))) < 0:
        raise SettingsError(f"The model does not know {name!r}; its classes are {', '.join(classes.names)}.")
    return index
