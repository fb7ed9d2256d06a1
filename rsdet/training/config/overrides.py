"""Settings from their sources: the defaults, then a recipe, then a file, then flags."""

import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rsdet.errors import SettingsError
from rsdet.models.architectures import ARCHITECTURES
from rsdet.support.files import PathLike
from rsdet.support.text import read_text
from rsdet.training.config.recipes import recipe_named, recipe_settings
from rsdet.training.config.settings import FIELDS, USER_NAMES, TrainingSettings, user_name

LENGTHS = ("epochs", "steps", "seconds")
_LISTS = ("bands", "gsd_range_m", "scales", "rate_drops")


def gather(file: PathLike | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """What the user asked for, by field. A schedule's length replaces any from an earlier source."""
    asked: dict[str, Any] = {}
    sources = [(str(file), _read_toml(Path(file)))] if file else []
    for source, values in (*sources, ("the flags", flags)):
        own = _by_field(source, values)
        if sum(name in own for name in LENGTHS) > 1:
            raise SettingsError("--epochs, --steps and --time each set the schedule's length; give only one.")
        asked = _overlaid(asked, own)
    return asked


def resolve(asked: Mapping[str, Any], architecture: str) -> TrainingSettings:
    record, recipe = ARCHITECTURES[architecture], asked.get("recipe")
    base = recipe_settings(recipe, record.recipe_family) if recipe else {}
    settings = _typed(_overlaid(base, asked) | {"architecture": architecture})
    if recipe or "learning_rate" in asked:
        return settings
    # At the full rate, the noise of a small batch makes a short run lose objects that it had found.
    share = min(math.sqrt(settings.batch / TrainingSettings.batch), 1)
    return replace(settings, learning_rate=record.learning_rate * share)


def _typed(values: Mapping[str, Any]) -> TrainingSettings:
    try:
        return msgspec.convert(values, TrainingSettings, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"\W", place)[0]
        raise SettingsError(
            f"The setting {USER_NAMES.get(name, name)} cannot be {values.get(name)!r} ({problem.replace('`', '')}); "
            "see docs/training.md."
        ) from error


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    replaced = LENGTHS if any(name in over for name in LENGTHS) else ()
    return {name: value for name, value in under.items() if name not in replaced} | dict(over)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(read_text(path).splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f'{path} is not TOML: {error}; write lines such as crop = 512 or time = "2h".') from error


def _by_field(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    by_field: dict[str, Any] = {}
    for key, value in values.items():
        if value is None:
            continue
        if isinstance(value, dict):
            raise SettingsError(f"{source} has a table, [{key}], but settings are flat; delete that line.")
        name = user_name(key, source)
        if FIELDS[name] in by_field:
            raise SettingsError(f"{name} is set twice in {source}; keep one.")
        by_field[FIELDS[name]] = _parsed(FIELDS[name], value)
    return by_field


def _parsed(name: str, value: Any) -> Any:
    if name in _LISTS:
        if isinstance(value, str):
            return re.findall(r"[^\s,;\[\]]+", value)
        return list(value) if isinstance(value, Sequence) else [value]
    if name in ("architecture", "recipe") and not isinstance(value, str):
        raise SettingsError(f"The setting {USER_NAMES.get(name, name)} cannot be {value!r}; give a name, in quotes.")
    if not isinstance(value, str):
        return value
    if name == "seconds":
        return _seconds(value)
    return recipe_named(value) if name == "recipe" else value.strip().lower()


def _seconds(time: str) -> float:
    match = re.fullmatch(r"(?:(\d*\.?\d+)h)?(?:(\d*\.?\d+)m(?:in)?)?(?:(\d*\.?\d+)s)?", time.lower().replace(" ", ""))
    if not match:
        raise SettingsError(f"--time is {time!r}; give a length with its unit, such as 90s, 30m or 1h30m.")
    return sum(float(amount or 0) * unit for amount, unit in zip(match.groups(), (3600, 60, 1), strict=True))
