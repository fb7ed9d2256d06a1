"""Things that belong together because a chain of pairs links them."""

import numpy as np
from numpy.typing import ArrayLike


def connected_components(count: int, pairs: ArrayLike) -> list[list[int]]:
    """The items 0 to `count` - 1, in groups that are in the order of their first members. `pairs` is (N, 2)."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    first, second = np.reshape(pairs, (-1, 2)).T
    links = coo_array((np.ones(len(first)), (first, second)), (count, count))
    groups: dict[int, list[int]] = {}
    for item, group in enumerate(csgraph.connected_components(links, directed=False)[1].tolist()):
        groups.setdefault(group, []).append(item)
    return list(groups.values())
