import os
import sys
from pathlib import Path

import pytest

from rsdet.cli import main

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Random weights and inputs are the same in every run, whichever tests came before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """Reference outputs and real data, whose terms keep them out of this repository."""
    folder = Path(os.environ.get("RSDET_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "reference").is_dir():
        message = f"{folder} lacks the reference outputs and real data; set RSDET_TEST_DATA"
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command line, and gives its exit code, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run
