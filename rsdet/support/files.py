"""Output that appears whole or not at all."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rsdet.errors import OutputError

PathLike = str | os.PathLike[str]
LAYER_MARK = "|layername="  # as QGIS writes one layer of a file
PREVIEW_MARK = "rsdet preview"  # in the header of our pictures, which are no scenes


def as_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


@contextmanager
def writing(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turns the system's failures, and those in `also`, into one sentence about `path`."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
        raise OutputError(f"{path} cannot be written ({cause}); free some space or choose another place.") from error


@contextmanager
def staged(path: Path, *also: type[Exception]) -> Iterator[Path]:
    """Yields a path to write to. On success it, and any file written beside it, moves into place."""
    with writing(path, *also), tempfile.TemporaryDirectory(prefix=".rsdet-", dir=path.parent) as folder:
        yield Path(folder, path.name)
        written = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)
        for file in filter(Path.is_file, written):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        for file in written:
            file.replace(path.with_name(file.name))


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """`staged` for all the content of a folder, which may be the working directory or a link."""
    is_new = not folder.exists()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with staged(folder / "*") as draft:
            yield draft.parent
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def check_writable(path: Path, inputs: Iterable[PathLike | None] = ()) -> None:
    """Fails before the work is done and not after it, and makes the folder if need be."""
    with writing(path):
        if path.is_dir():
            raise OutputError(f"{path} is a folder; name a file.")
        if path.exists() and any(_would_replace(path, source) for source in inputs if source):
            raise OutputError(f"{path} is one of the inputs; choose another name for the output.")
        if path.exists() and not os.access(path, os.W_OK):
            raise OutputError(f"{path} is read-only; choose another name, or allow writing to it.")
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def _would_replace(path: Path, source: PathLike) -> bool:
    """In a GeoPackage, only the layer that is named like the file is written."""
    file, _, layer = os.fspath(source).partition(LAYER_MARK)
    other_layer = layer and path.suffix.lower() == ".gpkg" and layer.casefold() != path.stem.casefold()
    return os.path.exists(file) and path.samefile(file) and not other_layer


def file_name_part(text: str) -> str:
    """Users' text as part of a file name on any system; `urllib.parse.unquote` gives it back."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*%]|^\.', lambda match: f"%{ord(match[0]):02X}", text)
