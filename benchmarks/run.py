"""Speed and memory beside peers, in one run. Usage: run.py [NAME]...; docs/benchmarks.md has the method."""

import sys
import tempfile
from pathlib import Path

from commands import commands, export, start_up
from growth import growth
from labelled_data import scoring, splitting
from new_class import new_class
from operators import operators
from runtimes import runtimes
from scenes import against_release, cluster, memory, papers_scene, sahi
from tiles import bundled, crowded_training, papers, training_rate, training_step

TILES = (papers, bundled, runtimes, operators)
SCENES = (papers_scene, sahi, against_release, memory, growth, cluster, start_up)
TRAINING = (training_step, training_rate, crowded_training, new_class)
BENCHMARKS = {run.__name__: run for run in (*TILES, *SCENES, commands, export, scoring, splitting, *TRAINING)}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](Path(scratch))
