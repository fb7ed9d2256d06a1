"""The reference in docs/python.md is made from the code. Run this file to rewrite it."""

import dataclasses
import inspect
import textwrap
from pathlib import Path

import typer

import rsdet
from rsdet.cli import app
from rsdet.detection.settings import InferenceSettings

PAGE = Path(__file__).parents[2] / "docs/python.md"
MARK = "<!-- The rest is written from the code by `python tests/end_to_end/test_python_reference.py`. -->\n"
FUNCTIONS = {name: value for name in rsdet.__all__ if inspect.isfunction(value := getattr(rsdet, name))}


def function_section(name, function):
    signature = inspect.signature(function, annotation_format=inspect.Format.STRING)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    call = textwrap.fill(f"rsdet.{name}{inspect.Signature(bare)}", 110, subsequent_indent="    ")
    return f"\n### {name}\n\n```text\n{call}\n```\n\n{inspect.getdoc(function)}\n"


def inference_section():
    flags = {option.name: option.help for option in typer.main.get_command(app).commands["detect"].params}
    rows = [
        f"| `{field.name}` | `{field.default!r}` | {flags[field.name].partition(' [default')[0]} |\n"
        for field in dataclasses.fields(InferenceSettings)
        if field.name in flags
    ]
    header = "These are the keywords of `**inference`.\n\n| keyword | default | meaning |\n|---|---|---|\n"
    return f"\n## Inference settings\n\n{header}{''.join(rows)}"


def current_page():
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    functions = "".join(function_section(*item) for item in FUNCTIONS.items())
    return f"{introduction}{MARK}\n## Functions\n{functions}{inference_section()}"


def test_the_reference_matches_the_code():
    assert PAGE.read_text("utf-8") == current_page(), f"run `python {__file__}`"


def test_dir_and_help_show_the_public_functions():
    assert {"detect", "train", "eval"} < FUNCTIONS.keys()
    assert set(dir(rsdet)) == {*rsdet.__all__, "__version__"}
    assert [name for name, function in FUNCTIONS.items() if not function.__doc__] == []


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
