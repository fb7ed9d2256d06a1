"""Runs tiles on this machine's cores or GPUs."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from rsdet.detection.tta import TileDetections, TTAEnsemble
from rsdet.support.hardware import each_device
from rsdet.support.image_ops import Pixels
from rsdet.support.threads import usable_cores

_MAX_CPU_WORKERS, _WORKERS_PER_GPU = 4, 2
_TILES_PER_WORKER = 2  # with fewer, a worker would sit idle for much of the job
_CPU_PIXELS_AT_ONCE, _GPU_BATCH_PIXELS = 8 << 20, 8 << 20


@dataclass(frozen=True)
class TileExecutor:
    submit: Callable[[Sequence[Pixels], float], Future[list[TileDetections]]]  # takes tiles and their lowest score
    calls_at_once: Callable[[], int]  # a cluster's workers may come and go
    batch: int = 1  # tiles in one call


@contextlib.contextmanager
def local_executor(ensemble: TTAEnsemble, tiles: int, tile_px: int) -> Iterator[TileExecutor]:
    """For a job of about that many tiles. Each worker is a thread with its share of the cores.

    Choosing and merging boxes is many small steps that keep one core busy at most, and no GPU.
    Another worker's dense layers fill that time.
    """
    devices, usual_threads, batch = {member.device for member in ensemble.members}, torch.get_num_threads(), 1
    # PyTorch counts the host's cores, though a container may be allowed only a few.
    device, cores = devices.pop() if len(devices) == 1 else None, min(usual_threads, usable_cores())
    if device and device.type == "cuda":
        workers, batch = each_device(device) * _WORKERS_PER_GPU, max(_GPU_BATCH_PIXELS // tile_px**2, 1)
    elif device and device.type == "cpu":
        most = max(min(_MAX_CPU_WORKERS, tiles // _TILES_PER_WORKER, _CPU_PIXELS_AT_ONCE // tile_px**2), 1)
        workers = [device] * max(range(1, min(most, cores) + 1), key=lambda count: (cores // count * count, count))
    else:  # a custom detector may not be safe on several threads
        workers = [torch.device("cpu")]
    unclaimed: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
    for worker in workers:
        unclaimed.put(worker)

    def claim_device() -> None:
        torch.set_num_threads(max(cores // len(workers), 1))
        if (claimed := unclaimed.get()).type == "cuda":
            torch.cuda.set_device(claimed)

    threads = ThreadPoolExecutor(len(workers), initializer=claim_device)
    try:
        yield TileExecutor(lambda *call: threads.submit(ensemble.predict, *call), lambda: len(workers), batch)
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(usual_threads)
