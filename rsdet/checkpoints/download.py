"""Fetches a published file, checks it, and says why if that fails."""

import hashlib
import logging
import re
from pathlib import Path

import gdown
import requests
from tqdm import tqdm

from rsdet.checkpoints.catalogue import Entry
from rsdet.checkpoints.pth import read_checkpoint
from rsdet.errors import ModelError
from rsdet.support.files import check_writable, staged
from rsdet.support.redaction import cause_of

log = logging.getLogger(__name__)

_TIMEOUT_S = 60


def download(entry: Entry) -> Path:
    """The publisher's file, whole. One that an earlier call fetched is used again."""
    path = entry.download_path
    if not (path.exists() and has_checksum(path, entry)):
        check_writable(path)
        log.info("Downloading %s into %s. Terms: %s.", entry.name, entry.path.parent, entry.terms)
        with staged(path) as draft:
            if cause := _fetch(entry, draft) or _damage(draft):
                raise ModelError(
                    f"{entry.name} could not be downloaded ({cause}); try again later, or fetch {entry.browser_url} "
                    f"in a browser and run `rsdet models import FILE --name {entry.name}`."
                )
    if not has_checksum(path, entry):
        raise ModelError(
            f"What arrived for {entry.name} is not the published file, as its SHA-256 does not begin with "
            f"{entry.sha256_prefix}; try again later, or, if you trust it, run "
            f'`rsdet models import "{path}" --name {entry.name}`.'
        )
    return path


def has_checksum(path: Path, entry: Entry) -> bool:
    """True also where the publisher gives none."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(entry.sha256_prefix)


def _fetch(entry: Entry, path: Path) -> str | None:
    """The cause of a failure, if any. gdown follows Drive's confirmation form, and takes plain URLs too."""
    with path.open("wb") as file, tqdm(unit="B", unit_scale=True, disable=None, leave=False) as bar:

        def show(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        try:
            gdown.download(entry.browser_url, file, quiet=True, use_cookies=False, progress=show, timeout=_TIMEOUT_S)
        except requests.HTTPError as error:
            assert error.response is not None
            return f"the server answered {error.response.status_code} {error.response.reason}"
        except gdown.FileURLRetrievalError as error:  # Drive's own words are its second paragraph
            return "Google Drive: " + " ".join(" ".join(str(error).split("\n\n")[:2][-1:]).split()).rstrip(".")
        except gdown.DownloadError as error:
            return cause_of(error)
        except requests.RequestException as error:
            return cause_of(_root_cause(error))
    return None


def _root_cause(error: BaseException) -> BaseException:
    """requests buries an expired certificate or an unknown host under several layers of retries."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def _damage(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(1 << 16).lstrip()
    if start.startswith(b"<"):
        title = re.search(r"<title[^>]*>([ -;=-~]{1,200})<", start.decode(errors="replace"), re.IGNORECASE)
        return "the server sent a web page" + (f' titled "{title[1].strip()}"' if title else "")
    try:
        read_checkpoint(path)
    except ValueError:
        return f"the {path.stat().st_size:,} bytes that arrived are no whole checkpoint"
    return None
