"""Reads the tensors and plain data in a file that `torch.save` wrote, and runs none of its code.

PyTorch's own restricted loader refuses the format from before version 1.6, in which OpenMMLab publishes, and any
class that it does not know. This unpickler imports nothing: each name in the file gets a stand-in from this module.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from rsdet.errors import ModelError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_UNPACKED_BYTES = 8 << 30
_DTYPES = {
    "FloatStorage": torch.float32, "HalfStorage": torch.float16, "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64, "LongStorage": torch.int64, "IntStorage": torch.int32, "ShortStorage": torch.int16,
    "CharStorage": torch.int8, "ByteStorage": torch.uint8, "BoolStorage": torch.bool,
}  # fmt: skip
# These would not run here either, but the user should learn what such a file is before another tool opens it.
_HOSTILE_MODULES = ("os", "posix", "nt", "subprocess", "socket", "shutil", "runpy", "pty", "sys", "importlib")
_HOSTILE_BUILTINS = ("eval", "exec", "compile", "open", "__import__")


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]
    meta: dict[str, Any]


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class _TensorView(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert(dict[Any, Any]):
    """Stands for any other class or function, such as a log, a path or an array. Only a mapping's items are kept."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object, **_: object) -> None:
        super().__init__(arguments[0] if arguments and isinstance(arguments[0], dict) else {})

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    def _ignore(self, _: object) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _Unpickler(pickle._Unpickler):
    """Python's implementation: the one in C lets a damaged index reserve gigabytes."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8")
        self.path = path
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        is_builtin = module in ("builtins", "__builtin__")
        if module in _HOSTILE_MODULES or (is_builtin and name in _HOSTILE_BUILTINS):
            raise ModelError(
                f"{self.path} would run code ({module}.{name}) if opened; ask its source for plain weights."
            )
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _TensorView(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return _DTYPES.get(name, _Inert) if module.startswith("torch") else _Inert

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":  # the legacy format names a pickled module's class so
            return _Inert
        dtype = saved[1] if isinstance(saved[1], torch.dtype) else torch.uint8
        self.dtypes[saved[2]] = dtype
        return _Storage(saved[2], dtype)


def read_checkpoint(path: Path) -> Checkpoint:
    """Raises ValueError for a file that is damaged, or that `torch.save` did not write."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            content, storages = _read_zip(file, path) if is_zip else _read_legacy(file, path)
            state = content.get("state_dict", content.get("model", content))
            views = {name: view for name, view in state.items() if isinstance(view, _TensorView)}
            # Views may overlap, so a few bytes could claim any amount of memory.
            _check_size(sum(abs(math.prod(view.shape)) * view.storage.dtype.itemsize for view in views.values()), path)
            tensors = {name: _tensor(view, storages) for name, view in views.items()}
        except ModelError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise ValueError("it is no whole PyTorch checkpoint") from error
    if not tensors:
        raise ModelError(f"{path} holds no plain weights; save the model's state_dict, and not the model itself.")
    meta = content.get("meta")
    return Checkpoint(tensors, meta if isinstance(meta, dict) else {})


def _check_size(size_bytes: int, path: Path) -> None:
    if size_bytes > _MAX_UNPACKED_BYTES:
        raise ModelError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GB; use a supported model's file.")


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, bytearray]]:
    with zipfile.ZipFile(file) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()), path)
        folder = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")), path)
        return unpickler.load(), {key: bytearray(archive.read(f"{folder}/data/{key}")) for key in unpickler.dtypes}


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, bytearray]]:
    """Five pickles, and then each storage's length and bytes."""
    if _Unpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError
    _version, _system = (_Unpickler(file, path).load() for _ in range(2))
    content = (unpickler := _Unpickler(file, path)).load()
    storages, file_size = {}, path.stat().st_size
    for key in _Unpickler(file, path).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        if file.tell() + size > file_size:
            raise EOFError
        storages[key] = bytearray(file.read(size))
    return content, storages


def _tensor(view: _TensorView, storages: dict[str, bytearray]) -> Tensor:
    data, dtype = storages[view.storage.key], view.storage.dtype
    values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    # A copy, as RTMDet's levels share their kernels and safetensors cannot save tensors that share memory.
    return values.as_strided(view.shape, view.strides, view.offset).clone(memory_format=torch.contiguous_format)
