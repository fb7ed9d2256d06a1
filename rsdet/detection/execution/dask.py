"""Runs tiles on the workers of a Dask cluster. They get pixels, so they need no access to the rasters."""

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

import rsdet
from rsdet.detection.execution.local import TileExecutor
from rsdet.detection.tta import TileDetections, TTAEnsemble
from rsdet.errors import ClusterError
from rsdet.support.hardware import prepare_cpu
from rsdet.support.image_ops import Pixels

log = logging.getLogger(__name__)

_CONNECT_S, _RECOUNT_S = 10, 2
_CALLS_PER_THREAD = 2  # one to work on, and one on its way
_unpacking = threading.Lock()


def _executor(client: Any, ensemble: TTAEnsemble) -> TileExecutor:
    def submit(*call: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "Sending large graph"
            return client.submit(*call, pure=False)

    @functools.lru_cache(maxsize=1)
    def threads(_period: float) -> int:
        return max(sum(client.nthreads().values()), 1)

    # A task, where scattered data would be lost with its worker. As bytes, it is unpacked once on each.
    packed = submit(bytes, pickle.dumps(ensemble))
    return TileExecutor(
        functools.partial(submit, _predict, packed, rsdet.__version__),
        lambda: _CALLS_PER_THREAD * threads(time.monotonic() // _RECOUNT_S),
    )


@contextlib.contextmanager
def cluster_executor(ensemble: TTAEnsemble, address: str) -> Iterator[TileExecutor]:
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
            yield _executor(client, ensemble)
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


def _predict(packed: bytes, version: str, tiles: Sequence[Pixels], min_score: float) -> list[TileDetections]:
    """Runs on a worker, whose threads each take a tile."""
    _check_version(version)
    torch.set_num_threads(1)
    with _unpacking:
        ensemble = _unpacked(packed)
    return ensemble.predict(tiles, min_score)


@functools.lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> TTAEnsemble:
    prepare_cpu()
    return pickle.loads(packed)
