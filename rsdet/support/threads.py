"""Work on other threads."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future


def read_ahead[Item, Result](
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """`pool.map` that runs only a few items ahead of its reader, so that memory stays bounded."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@functools.cache
def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())
