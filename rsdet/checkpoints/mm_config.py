"""The normalisation stated by the configuration in an OpenMMLab checkpoint. Its text is parsed, and never run."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

# From what the model really saw down to a variable that it may only have inherited.
_PLACES = ("model.data_preprocessor", "data.test", "test_pipeline", "data.val", "data_preprocessor", "img_norm_cfg")


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_rgb: bool  # otherwise the model takes OpenCV's order: blue, green, red


def stated_normalisation(meta: dict[str, Any]) -> Normalisation | None:
    """mmcv keeps the configuration under `config`, and mmengine under `cfg`."""
    config = meta.get("config") or meta.get("cfg")
    if isinstance(config, str):
        config = _assignments(config)
    for place in _PLACES:
        section = config
        for key in place.split("."):
            section = section.get(key) if isinstance(section, dict) else None
        for step in _mappings(section):
            if step.get("mean") and step.get("std"):
                # mmcv's Normalize turns the channels round by default, and mmengine's preprocessor does not.
                is_rgb = step.get("to_rgb", step.get("bgr_to_rgb", "preprocessor" not in place))
                return Normalisation(_three(step["mean"]), _three(step["std"]), bool(is_rgb))
    return None


def _three(values: list[float]) -> tuple[float, ...]:
    return tuple(map(float, values)) * (3 if len(values) == 1 else 1)


def _mappings(value: Any) -> Iterator[dict[str, Any]]:
    pending, seen = [value], set()
    while pending:
        value = pending.pop(0)
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
            if isinstance(value, dict):
                yield value


def _assignments(text: str) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    with suppress(SyntaxError, RecursionError):
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    variables[name] = _data(value, variables)
    return variables


def _data(node: ast.expr, variables: dict[str, Any]) -> Any:
    """None for whatever is not plain data."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
            items: dict[Any, Any] = {}
            for keyword in keywords:
                value = _data(keyword.value, variables)
                items |= value if keyword.arg is None and isinstance(value, dict) else {keyword.arg: value}
            return items
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return [_data(element, variables) for element in elements]
        case ast.Name(id=name):
            return variables.get(name)
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None
