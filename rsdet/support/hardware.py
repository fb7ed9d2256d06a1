"""Which device and precision to compute in, and the CPU made ready for it."""

import ctypes
import logging
import platform
import re

import torch

from rsdet.errors import SettingsError
from rsdet.support.threads import usable_cores

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
_FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def choose_device(name: str = "auto") -> torch.device:
    """`auto` takes the GPUs that this build of PyTorch can compute on, and the CPU if there are none."""
    name = name.strip().lower()
    if (name == "auto" or name.startswith("cuda")) and torch.cuda.is_available():
        gpus = range(torch.cuda.device_count())
        wanted = [index for index in gpus if name in ("auto", "cuda", f"cuda:{index}")]
        if usable := list(filter(_has_kernels, wanted)):
            return torch.device("cuda" if len(usable) == len(gpus) and ":" not in name else f"cuda:{usable[0]}")
        if wanted:
            problem = f"This build of PyTorch has no kernels for the {torch.cuda.get_device_name(wanted[0])}"
            if name != "auto":
                raise SettingsError(f"{problem}; install one from pytorch.org that has, or use --device cpu.")
            log.warning("%s, so the CPU is used; pytorch.org may have a build that does.", problem)
    if name == "auto":
        return torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingsError(f"The device {name!r} is not available here; use --device auto or cpu.") from error
    return torch.device(name)


def _has_kernels(index: int) -> bool:
    """Read from the build's list, as a trial run would leave a CUDA context of some 500 MB on every GPU."""
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(index)
    # Machine code serves the later GPUs of its own generation, and PTX all later ones. ROCm lists neither.
    return not builds or any(
        int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major)
        for kind, number in builds
    )


def each_device(device: torch.device) -> list[torch.device]:
    """`cuda` without a number is every visible GPU."""
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def is_out_of_memory(error: BaseException) -> bool:
    """Apple's GPUs report a full memory as a plain RuntimeError."""
    is_plain = isinstance(error, RuntimeError) and "out of memory" in str(error)
    return is_plain or isinstance(error, torch.OutOfMemoryError)


def check_precision(name: str) -> str:
    if name.strip().lower() not in PRECISIONS:
        raise SettingsError(f"--precision cannot be {name!r}; choose from {', '.join(PRECISIONS)}.")
    return name.strip().lower()


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` takes bf16 where the hardware has it. Emulated, it is slower than fp32, and fp16 can overflow."""
    name = check_precision(name)
    if name == "int8" and (device.type != "cpu" or platform.machine().lower() not in ("x86_64", "amd64")):
        raise SettingsError("--precision int8 runs on x86 CPUs only; leave it out or, on one, add --device cpu.")
    if name != "auto":
        return name
    return "bf16" if has_bf16(device) else "fp32"


def float_type(precision: str, device: torch.device) -> torch.dtype:
    """Under int8, the layers that are left run as they would by default."""
    return _FLOATS[choose_precision("auto", device) if precision == "int8" else precision]


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def prepare_cpu() -> None:
    """Changes the whole process, so only the command line and a cluster's workers call it."""
    # PyTorch counts the host's cores, though a container may be allowed only a few.
    if torch.get_num_threads() > 1 and (allowed := usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(allowed)
    # Left alone, glibc hands freed tensors back to the kernel, which must clear fresh pages for the next.
    # Those over 128 MB, which is more than any map of a usual tile, still go back: kept, they fragment the heap.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_ARENA_MAX, 1)  # other threads' arenas obey neither
