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
_CALLS_PER_WORKER = 2  # with fewer, a worker would sit idle for much of the job
_CPU_PIXELS_AT_ONCE = 8 << 20
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 1 << 19, 8 << 20


@dataclass(frozen=True)
class TileExecutor:
    submit: Callable[[Sequence[Pixels], float], Future[list[TileDetections]]]  # takes tiles and their lowest score
    calls_at_once: Callable[[], int]  # a cluster's workers may come and go
    batch_pixels: int = 1  # a call takes as many tiles as fit, and at least one


@contextlib.contextmanager
def local_executor(ensemble: TTAEnsemble, pixels: int, tile_px: int) -> Iterator[TileExecutor]:
    """For a job of about that many pixels. Each worker is a thread with its share of the cores.

    Choosing and merging boxes is many small steps that keep one core busy at most, and no GPU.
    Another worker's dense layers fill that time.
    """
    devices, usual_threads = {member.device for member in ensemble.members}, torch.get_num_threads()
    # PyTorch counts the host's cores, though a container may be allowed only a few.
    device, cores = devices.pop() if len(devices) == 1 else None, min(usual_threads, usable_cores())
    if device and device.type == "cuda":
        workers, batch_pixels = each_device(device) * _WORKERS_PER_GPU, _GPU_BATCH_PIXELS
    elif device and device.type == "cpu":
        calls, batch_pixels = pixels // max(tile_px**2, _CPU_BATCH_PIXELS), _CPU_BATCH_PIXELS
        most = max(min(_MAX_CPU_WORKERS, calls // _CALLS_PER_WORKER, _CPU_PIXELS_AT_ONCE // tile_px**2), 1)
        workers = [device] * max(range(1, min(most, cores) + 1), key=lambda count: (cores // count * count, count))
    else:  # a custom detector may not be safe on several threads
        workers, batch_pixels = [torch.device("cpu")], 1
    unclaimed: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
    for worker in workers:
        unclaimed.put(worker)

    def claim_device() -> None:
        torch.set_num_threads(max(cores // len(workers), 1))
        if (claimed := unclaimed.get()).type == "cuda":
            torch.cuda.set_device(claimed)

    threads = ThreadPoolExecutor(len(workers), initializer=claim_device)
    try:
        yield TileExecutor(lambda *call: threads.submit(ensemble.predict, *call), lambda: len(workers), batch_pixels)
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(usual_threads)
