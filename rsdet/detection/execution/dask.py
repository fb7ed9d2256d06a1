"""Tiles looked at by the workers of a Dask cluster. They get pixels, so they need no access to the rasters."""

import concurrent.futures
import contextlib
import functools
import logging
import pickle
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import rsdet
from rsdet.detection.execution.local import Pool
from rsdet.detection.panel import Panel
from rsdet.errors import ClusterError
from rsdet.support.image_ops import Pixels

log = logging.getLogger(__name__)

_CONNECT_S, _RECOUNT_S = 10, 2
_CALLS_PER_THREAD = 2  # one to work on, and one on its way
_unpacking = threading.Lock()


class ClusterPool:
    batch = 1

    def __init__(self, client: Any, panel: Panel) -> None:
        self.client = client
        # A task, where scattered data would be lost with its worker. As bytes, it is unpacked once on each.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self._packed = client.submit(bytes, pickle.dumps(panel), pure=False)
        self._threads, self._counted = 0, -float(_RECOUNT_S)

    @property
    def calls_at_once(self) -> int:
        """Workers may come and go."""
        if time.monotonic() - self._counted > _RECOUNT_S:
            self._threads, self._counted = sum(self.client.nthreads().values()), time.monotonic()
        return _CALLS_PER_THREAD * max(self._threads, 1)

    def submit(self, tiles: Sequence[Pixels], min_score: float) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(_look, self._packed, rsdet.__version__, list(tiles), min_score, pure=False)


@contextlib.contextmanager
def cluster_pool(panel: Panel, address: str) -> Iterator[Pool]:
    try:
        import distributed
    except ImportError as error:
        raise ClusterError("--scheduler needs Dask; install it with `pip install distributed`.") from error
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {address}; give the address that `dask scheduler` prints."
        ) from error
    with client:
        workers = len(client.nthreads())
        log.info("Using %s.", f"{workers} Dask workers" if workers else f"{address}, which has no worker yet")
        try:
            client.run_on_scheduler(_check_version, rsdet.__version__)
            yield ClusterPool(client, panel)
        except distributed.KilledWorker as error:
            raise ClusterError(
                f"One tile killed several workers of {address}; give them more memory, or use a smaller --tile."
            ) from error
        except (
            concurrent.futures.CancelledError,
            distributed.comm.CommClosedError,
            distributed.client.ClosedClientError,
        ) as error:
            raise ClusterError(f"The scheduler at {address} was lost; start it again and rerun, to resume.") from error
        except ModuleNotFoundError as error:
            raise ClusterError(f"{address} or a worker lacks {error.name}; install rsdet on each.") from error


def _check_version(version: str) -> None:
    if version != rsdet.__version__:
        raise ClusterError(f"The cluster has rsdet {rsdet.__version__} and this machine {version}; install the same.")


def _look(packed: bytes, version: str, tiles: Sequence[Pixels], min_score: float) -> list[Tensor]:
    """Runs on a worker, whose threads each take a tile."""
    _check_version(version)
    torch.set_num_threads(1)
    with _unpacking:
        panel = _unpacked(packed)
    return panel.look(tiles, min_score)


@functools.lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> Panel:
    return pickle.loads(packed)
