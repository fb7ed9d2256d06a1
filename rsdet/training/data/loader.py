"""Each step's crops, divided among processes and rendered ahead of the trainer."""

import itertools
import math
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from rsdet.support.threads import usable_cores
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.batches import Batch, CropSampler
from rsdet.training.distributed import DistributedContext

_MOST_WORKERS = 16
_CPU_CORES_PER_WORKER = 4


class MicroBatch(NamedTuple):
    """The part of a step that goes through the network at once."""

    batch: Batch
    weight: float
    seed: int


class _Steps(Dataset[list[MicroBatch]]):
    def __init__(self, sampler: CropSampler, settings: TrainingSettings, world: DistributedContext) -> None:
        self.sampler, self.settings, self.world = sampler, settings, world

    def __getitem__(self, step: int) -> list[MicroBatch]:
        """This process's share. The weighted losses, averaged over the processes, are the step's."""
        crops, world = self.sampler.plan(step), self.world
        size = min(self.settings.pass_size or len(crops), math.ceil(len(crops) / world.size))
        seed = hash((self.settings.seed, step))
        parts = {first: crops[first : first + size] for first in range(0, len(crops), size)[world.rank :: world.size]}
        shares = [
            MicroBatch(Batch.of(part), world.size * len(part) / len(crops), seed ^ first)
            for first, part in parts.items()
        ]
        return shares or [MicroBatch(Batch.of(crops[:1]), 0, seed)]  # the others wait for its gradient


def load_steps(
    sampler: CropSampler, settings: TrainingSettings, world: DistributedContext, first_step: int
) -> Iterator[list[MicroBatch]]:
    if world.device.type == "cpu":
        workers = min(torch.get_num_threads() // _CPU_CORES_PER_WORKER, _MOST_WORKERS)
    else:  # the trainer and its copying thread keep a core each
        workers = min(max(usable_cores() // world.size - 2, 2), _MOST_WORKERS)
    # Only a forked worker leaves alone a script that calls `rsdet.train` without a main guard.
    workers *= sys.platform == "linux"
    loader = DataLoader(
        _Steps(sampler, settings, world),
        batch_size=None,
        sampler=itertools.count(first_step),
        num_workers=workers,
        collate_fn=list,
        pin_memory=world.device.type == "cuda",
        worker_init_fn=_start_worker,
        multiprocessing_context="fork" if workers else None,
    )
    return iter(loader)


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the trainer finishes its step and saves
