"""The manual's examples run, and the code is laid out as it says."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pyogrio
from helpers import EXAMPLES

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_examples_run_as_written(cli, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    first_run = blocks("README.md", "sh")[0].partition(".venv/bin/rsdet")[2]
    for line in ("rsdet" + first_run, *blocks("examples/README.md", "sh")[0].splitlines()):
        code, _, err = cli(*shlex.split(line)[1:])
        assert code == 0, err
    assert min(len(pyogrio.read_dataframe(name)) for name in ("boxes.geojson", "both.gpkg")) > 100


def test_the_mixture_of_parts_builds():
    exec(blocks("docs/models.md", "python")[0], names := {})
    assert names["detector"].head.oriented.class_logits.out_features == 16


def test_imports_point_one_way():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)
    assert set(order) == {path.parent.name for path in ROOT.glob("rsdet/*/__init__.py")}
    for path in ROOT.glob("rsdet/*/*.py"):
        modules = [
            node.module for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        imported = {module.split(".")[1] for module in modules if module.startswith("rsdet.")}
        assert not imported & set(order[order.index(path.parent.name) + 1 :]), path
