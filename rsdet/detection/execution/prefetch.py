"""The tiles of any number of scenes as one stream: read here, looked at in a pool, and handed back in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from rsdet.detection.execution.local import Pool
from rsdet.detection.execution.tile_cache import Journal
from rsdet.detection.tiling import Sweep
from rsdet.geometry.detections import Detections
from rsdet.imagery.sources import limit_block_cache
from rsdet.imagery.tiles import Tile
from rsdet.support.image_ops import Pixels

Tag = TypeVar("Tag")


@dataclass(frozen=True)
class Job[Tag]:
    """One scene. It need stay open only until the next job is asked for."""

    tag: Tag
    sweeps: Sequence[Sweep]
    on_tile: Callable[[Sweep, Tile, Pixels | None], object] | None = None


@dataclass
class _Work[Tag]:
    job: Job[Tag]
    place: tuple[Sweep, Tile] | None = None  # None after a job's last tile
    pixels: Pixels | None = None  # None where there is nothing to see
    key: bytes = b""
    rows: Tensor | None = None
    call: tuple[Future[list[Tensor]], int] | None = None


def run_jobs[Tag](
    jobs: Iterable[Job[Tag]], pool: Pool, min_score: float, journal: Journal | None
) -> Generator[tuple[Job[Tag], list[Detections]], None, None]:
    """Each job, with the merged objects of each of its sweeps."""
    seen: dict[Sweep, dict[Tile, Tensor]] = {}
    with closing(_read(jobs, journal)) as reads:
        for work in _looked_at(reads, pool, min_score):
            if work.place is None:
                yield work.job, [sweep.merge(seen.pop(sweep, {})) for sweep in work.job.sweeps]
                continue
            if work.call:
                work.rows = work.call[0].result()[work.call[1]]
                if journal:
                    journal.put(work.key, work.rows)
            sweep, tile = work.place
            if work.rows is not None:
                seen.setdefault(sweep, {})[tile] = work.rows
            if work.job.on_tile:
                work.job.on_tile(sweep, tile, work.pixels)


def _read[Tag](jobs: Iterable[Job[Tag]], journal: Journal | None) -> Generator[_Work[Tag], None, None]:
    for job in jobs:
        for sweep in job.sweeps:
            with limit_block_cache(sweep.view.cache_bytes(sweep.settings.tile, sweep.settings.tile)):
                for tile in sweep.tiles:
                    work = _Work(job, (sweep, tile), sweep.read(tile))
                    if journal and work.pixels is not None:
                        work.key = journal.key(f"{sweep.view.scene.name} {tile}", work.pixels)
                        work.rows = journal.get(work.key)
                    yield work
        yield _Work(job)


def _looked_at[Tag](reads: Iterable[_Work[Tag]], pool: Pool, min_score: float) -> Generator[_Work[Tag], None, None]:
    """Keeps the pool busy, and the pixels in memory few."""
    waiting, batch, held = deque[_Work[Tag]](), list[_Work[Tag]](), 0

    def send() -> None:
        if batch:
            call = pool.submit([work.pixels for work in batch if work.pixels is not None], min_score)
            for index, work in enumerate(batch):
                work.call = call, index
            batch.clear()

    try:
        for work in reads:
            waiting.append(work)
            held += work.pixels is not None
            batch += [work] * (work.pixels is not None and work.rows is None)
            full = held > (pool.calls_at_once + 1) * pool.batch
            if len(batch) == pool.batch or (full and batch and waiting[0] is batch[0]):
                send()
            while waiting and (waiting[0].pixels is None or full):
                held -= waiting[0].pixels is not None
                full = False
                yield waiting.popleft()
    except Exception:  # what was read before a raster failed is still finished, and so kept for the next run
        send()
        yield from waiting
        raise
    send()
    yield from waiting
