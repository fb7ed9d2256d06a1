"""The processes that share a run: this one alone, or those that torchrun started."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rsdet.support.hardware import choose_device

_LONGEST_PACKING = timedelta(hours=12)


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the first process writes and reports."""
        return self.rank == 0

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """Has the backward pass average gradients over the processes."""
        if self.size == 1:
            return module
        # A crop without objects leaves the box layers unused.
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values / self.size

    def from_main[T](self, work: Callable[[], T]) -> T:
        """Only the first process does the work. The others wait, and all get its result."""
        result = [work() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(result, device=self.device)
        return cast(T, result[0])


@contextlib.contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=_LONGEST_PACKING)
    try:
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
