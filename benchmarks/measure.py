"""Timing and peak memory, of calls, commands and peers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
SHARED = Path(os.environ.get("RSDET_TEST_DATA", HERE.parents[1] / "shared"))
RSDET = [sys.executable, "-m", "rsdet"]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command would compile its libraries anew
# Linux starts a child's peak memory at its parent's, so a small process stands in between.
_METER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def peer_python(variable):
    if variable not in os.environ:
        sys.exit(f"Set {variable} to the Python of that peer's environment; see docs/benchmarks.md.")
    return os.environ[variable]


def command(*arguments, environment=None):
    """Seconds and peak MB."""
    with tempfile.TemporaryFile("w+") as log:
        done = subprocess.run(
            [sys.executable, "-c", _METER, *map(str, arguments)], stdout=subprocess.PIPE, stderr=log, env=environment
        )
        if done.returncode:
            log.seek(0)
            sys.exit(log.read())
    return tuple(map(float, done.stdout.split()))


def commands_in_turns(commands, rounds=3):
    """Each command's median seconds and peak MB. The median leaves out a first run's cold caches."""
    results = [[command(*arguments) for arguments in commands.values()] for _ in range(rounds)]
    by_command = (zip(*own, strict=True) for own in zip(*results, strict=True))
    return {name: [*map(statistics.median, own)] for name, own in zip(commands, by_command, strict=True)}


def seconds(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def in_turns(runs, rounds, warm_up=0):
    """Each run's median seconds. Taking turns shares out the machine's slow moments."""
    times = [[run() for run in runs.values()] for _ in range(warm_up + rounds)][warm_up:]
    return dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))


@contextmanager
def peer(variable, script, *arguments):
    """Yields a function that has the peer do one run, and gives its seconds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([peer_python(variable), HERE / script, *arguments], text=True, **pipes) as process:

        def run():
            print(file=process.stdin, flush=True)
            said = []
            for line in process.stdout:
                if line.startswith("seconds"):
                    return float(line.split()[1])
                said.append(line)
            sys.exit(f"{script} stopped:\n{''.join(said)}")

        yield run
