"""Output that appears whole or not at all, has one writer, and replaces nothing that the user still needs."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rsdet.errors import OutputError, RsdetError
from rsdet.support.redaction import cause_of, display_name, is_remote, split_layer_options
from rsdet.support.side_files import files_of, files_under, shapefile_parts

PathLike = str | os.PathLike[str]
PREVIEW_MARK = "rsdet preview"  # in the header of our pictures, which are no scenes
SCRATCH_PREFIX = ".rsdet-"  # of drafts and locks, which a killed process leaves behind
# A helper that was starting when its parent died, such as multiprocessing's resource tracker, shares the parent's lock
# until it closes the descriptors that it inherited. Windows, too, frees a dead process's locks only after a while.
_LOCK_WAIT_S = 5.0


def as_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def file_name_part(text: str) -> str:
    """Users' text as part of a file name on any system; `urllib.parse.unquote` gives it back."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*%]|^\.', lambda match: f"%{ord(match[0]):02X}", text)


def exists(path: PathLike, failure: type[RsdetError]) -> bool:
    """Unlike `Path.exists`, does not take a file that cannot be reached for one that is not there."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError) as error:
        raise failure(
            f"{display_name(path)} cannot be read ({cause_of(error)}); check the path and its permissions."
        ) from error
    return True


def is_preview(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return PREVIEW_MARK.encode() in file.read(128)
    return False


@contextmanager
def writing(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turns the system's failures, and those in `also`, into one sentence about `path`."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        advice = "free some space or choose another place"
        if isinstance(error, PermissionError):  # which is also how Windows reports a file that is in use
            advice = "close any program that shows it, or choose another place"
        raise OutputError(f"{display_name(path)} cannot be written ({cause_of(error)}); {advice}.") from error


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`.

    On Windows, `tempfile` would give the files in it owner-only permissions that they keep when they move, and would
    retry an unwritable place almost for ever.
    """
    folder = Path(f"{_scratch_stem(target)}-{uuid.uuid4().hex[:8]}")
    folder.mkdir(0o777 if os.name == "nt" else 0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(path: Path, *also: type[Exception]) -> Iterator[Path]:
    """Yields a path to write to. On success it, and any file written beside it, moves into place.

    A file that is replaced keeps its permissions, and a symbolic link is written through.
    """
    with writing(path, *also), scratch_folder(path) as folder:
        yield folder / path.name
        _move_into_place(sorted(folder.iterdir(), key=lambda draft: draft.name == path.name), path.parent)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """`staged` for all the content of a folder, which may be the working directory or a link."""
    with _created(folder), writing(folder), scratch_folder(folder / SCRATCH_PREFIX) as drafts:
        yield drafts
        _move_into_place(list(drafts.iterdir()), folder)


@contextmanager
def sole_writer(path: Path, *, is_folder: bool = False) -> Iterator[None]:
    """Refuses if another process is writing `path`. The system frees the lock even of a killed process."""
    stem = _scratch_stem(path / SCRATCH_PREFIX if is_folder else path)
    lock = FileLock(f"{stem}.lock", timeout=_LOCK_WAIT_S)
    with _created(path if is_folder else path.parent):
        with writing(path):
            try:
                lock.acquire()
            except Timeout:
                raise OutputError(
                    f"{path} is being written by another rsdet command; wait for it to end, or choose another name."
                ) from None
        try:
            for abandoned in stem.parent.glob(f"{stem.name}-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            yield
        finally:
            with suppress(OSError):  # while it is still held; Windows refuses this, and deletes it on release
                os.unlink(lock.lock_file)
            lock.release()


def check_outputs(
    outputs: Iterable[PathLike | None],
    inputs: Iterable[object] = (),
    is_earlier_output: Callable[[Path], bool] = is_preview,
) -> None:
    """Fails before the work is done if an output cannot be written, or would replace an input or another output.

    An input includes its side files and a mosaic's members. A folder includes every file in it, except those that
    `is_earlier_output` knows. Inputs that are no paths, such as None or a table, are passed over.
    """
    paths = [Path(output) for output in outputs if output]
    claimed: dict[str, Path] = {}
    replaced: dict[tuple[int, int], Path] = {}
    for path in paths:
        if is_remote(path):
            raise OutputError(f"{display_name(path)} is an address; name a file on this machine as the output.")
        for part in (path, *shapefile_parts(path)):
            if (other := claimed.setdefault(os.path.realpath(part).casefold(), path)) is not path:
                raise OutputError(f"{path} and {other} would be one file; give each output a name of its own.")
            if identity := _identity(part):
                replaced[identity] = path
    for source in inputs if replaced else ():
        if isinstance(source, str | os.PathLike):
            _check_spared(os.fspath(source), replaced, is_earlier_output)
    for path in paths:
        _check_can_write(path)


def check_writable(path: Path, inputs: Iterable[object] = ()) -> None:
    """`check_outputs` for a command that has one output."""
    check_outputs([path], inputs)


def _check_spared(source: str, replaced: dict[tuple[int, int], Path], is_earlier: Callable[[Path], bool]) -> None:
    name, options = split_layer_options(source)
    is_query = options.get("subset", "").lstrip().lower().startswith("select")  # which may read any layer
    layer = None if is_query else options.get("layername")
    is_folder = os.path.isdir(name)
    for file in files_under(Path(name)) if is_folder else files_of(name):
        if not (identity := _identity(file)) or not (output := replaced.get(identity)):
            continue
        # In a GeoPackage, only the layer that is named like the file is written.
        is_other_layer = layer and output.suffix.lower() == ".gpkg" and layer.casefold() != output.stem.casefold()
        if not is_other_layer and not (is_folder and is_earlier(file)):
            role = (
                "one of the inputs" if _identity(Path(name)) == identity else f"part of the input {display_name(name)}"
            )
            clash = "is" if _identity(output) == identity else f"would replace {file}, which is"
            raise OutputError(f"{output} {clash} {role}; choose another name for the output.")


def _check_can_write(path: Path) -> None:
    with writing(path):
        with suppress(FileNotFoundError):
            path.stat()  # raises for a name that is too long, which `exists` would hide
        if path.exists() and not path.is_file():
            raise OutputError(f"{path} is a {'folder' if path.is_dir() else 'device or a pipe'}; name a file.")
        for part in filter(Path.exists, (path, *shapefile_parts(path))):
            if not path.exists():
                raise OutputError(f"{path} would replace {part}, which is another file's; choose another name.")
            if not os.access(part, os.W_OK):
                raise OutputError(f"{part} is read-only; choose another name, or allow writing to it.")
            part.rename(part)  # fails on Windows while another program has the file open
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(path) as folder:
            (folder / path.name).touch()


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name and link of one file."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _scratch_stem(target: Path) -> Path:
    """The start of the names of a target's lock and drafts. It is short, as the target's may be as long as allowed."""
    target = Path(os.path.realpath(target))
    return target.parent / (SCRATCH_PREFIX + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8])


def _move_into_place(drafts: list[Path], folder: Path) -> None:
    targets = [Path(os.path.realpath(folder / draft.name)) for draft in drafts]
    for draft, target in zip(drafts, targets, strict=True):
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # the target may be new, or its file system may have no permissions
                shutil.copymode(target, draft)
                if os.name != "nt":
                    os.chown(draft, -1, target.stat().st_gid)
    for draft, target in zip(drafts, targets, strict=True):
        draft.replace(target)


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Makes a folder, and takes it away again if it was new and a failure leaves it empty."""
    is_new = not folder.exists()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
