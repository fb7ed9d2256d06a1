"""Where tiles are looked at: on this machine's cores or GPUs. `cluster` has the same for many machines."""

import contextlib
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from rsdet.detection.panel import Panel
from rsdet.support.hardware import each_device
from rsdet.support.image_ops import Pixels

_MOST_CPU_LANES, _LANES_PER_GPU = 4, 2
_TILES_PER_LANE = 2  # with fewer, a lane would sit idle for much of the job
_CPU_PIXELS_AT_ONCE, _GPU_BATCH_PIXELS = 8 << 20, 8 << 20


class Pool(Protocol):
    batch: int  # tiles in one call

    @property
    def calls_at_once(self) -> int: ...

    def submit(self, tiles: Sequence[Pixels], min_score: float) -> Future[list[Tensor]]:
        """Each tile's `Detections.rows`."""


class LocalPool:
    """Several tiles at once, a thread each.

    Choosing and merging boxes is many small steps that keep one core busy at most, and no GPU.
    Another lane's dense layers fill that time.
    """

    def __init__(self, panel: Panel, threads: ThreadPoolExecutor, lanes: int, batch: int) -> None:
        self.panel, self.threads, self.calls_at_once, self.batch = panel, threads, lanes, batch

    def submit(self, tiles: Sequence[Pixels], min_score: float) -> Future[list[Tensor]]:
        return self.threads.submit(self.panel.look, tiles, min_score)


@contextlib.contextmanager
def local_pool(panel: Panel, tiles: int, tile_px: int) -> Iterator[Pool]:
    """For a job of about that many tiles."""
    device, cores, batch = panel.device, torch.get_num_threads(), 1
    if device and device.type == "cuda":
        lanes, batch = each_device(device) * _LANES_PER_GPU, max(_GPU_BATCH_PIXELS // tile_px**2, 1)
    elif device and device.type == "cpu":
        most = max(min(_MOST_CPU_LANES, tiles // _TILES_PER_LANE, _CPU_PIXELS_AT_ONCE // tile_px**2), 1)
        lanes = [device] * max(range(1, min(most, cores) + 1), key=lambda count: (cores // count * count, count))
    else:  # another's detector may not be safe on several threads
        lanes = [torch.device("cpu")]
    unclaimed: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
    for lane in lanes:
        unclaimed.put(lane)

    def claim() -> None:
        torch.set_num_threads(max(cores // len(lanes), 1))
        if (own := unclaimed.get()).type == "cuda":
            torch.cuda.set_device(own)

    threads = ThreadPoolExecutor(len(lanes), initializer=claim)
    try:
        yield LocalPool(panel, threads, len(lanes), batch)
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
