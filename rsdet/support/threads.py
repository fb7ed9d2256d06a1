"""How many threads can work at once."""

import functools


@functools.cache
def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())
