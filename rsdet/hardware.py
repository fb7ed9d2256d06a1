"""Which device and precision to compute in."""

import contextlib
import ctypes
import platform
from contextlib import AbstractContextManager

import torch

from rsdet.errors import SettingsError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingsError(f"The device {name!r} is not available here; use --device auto or cpu.") from error
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` takes 16 bits only where the hardware has them: emulated, they are slower than fp32."""
    if name == "auto" and device.type == "cuda":
        return "fp16"
    if name == "auto":
        native = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
        return "bf16" if native else "fp32"
    if name not in PRECISIONS:
        raise SettingsError(f"--precision cannot be {name!r}; choose from auto, {', '.join(PRECISIONS)}.")
    return name


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """For training, where fp16's range would need loss scaling and bf16's does not."""
    native = (
        torch.cuda.is_bf16_supported(False) if device.type == "cuda" else choose_precision("auto", device) == "bf16"
    )
    return torch.autocast(device.type, torch.bfloat16) if native else contextlib.nullcontext()


def reuse_freed_memory() -> None:
    """Left alone, glibc hands freed tensors back to the kernel, which must clear fresh pages for the next.

    Those over 128 MB, which is more than any map of a usual tile, still go back: kept, they fragment the heap.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
