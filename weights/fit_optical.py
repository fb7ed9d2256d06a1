"""Trains the optical model from a run that `rsdet train --pack-only` prepared. Usage: fit_optical.py RUN

It is `python -m rsdet.training.fit` with some scenes repeated.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from rsdet.models.architectures import build_detector
from rsdet.support.hardware import prepare_cpu
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.data.object_sampler import ObjectSampler
from rsdet.training.data.pack import open_pack
from rsdet.training.distributed import init_distributed
from rsdet.training.trainer import Trainer

TOWN_REPEATS, HRSC_REPEATS = 4, 4


def as_ground(town):
    """The same scene with its objects ignored, so that a repeat adds to the background alone."""
    own = town.targets
    ignored = torch.cat([own.boxes, own.ignore_boxes])
    return replace(town, targets=replace(own, boxes=own.boxes[:0], labels=own.labels[:0], ignore_boxes=ignored))


def mixed(scenes):
    ships, towns = ([scene for scene in scenes if scene.source.endswith(name)] for name in ("hrsc2016", "naip"))
    return scenes + ships * (HRSC_REPEATS - 1) + [*map(as_ground, towns)] * (TOWN_REPEATS - 1)


def main(run):
    folder = RunFolder(Path(run))
    settings, info = folder.read_settings()
    with init_distributed("auto") as world, folder.locked(world.is_main):
        trainer = Trainer(build_detector(info.architecture, len(info.classes)), info, settings, folder, world)
        trainer.restore()
        trainer.fit(ObjectSampler(mixed(open_pack(folder.pack)), settings), world.is_main)


if __name__ == "__main__":
    prepare_cpu()
    main(*sys.argv[1:])
