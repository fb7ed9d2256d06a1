"""The bundled and published models that rsdet knows by name, and where they are kept."""

import functools
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from rsdet.classes import DOTA_15_CLASSES, DOTA_CLASSES, FAIR1M_CLASSES

DEFAULT_MODEL = "strip-rcnn-n"
_CLASSES = {"dota": DOTA_CLASSES, "dota1.5": DOTA_15_CLASSES, "fair1m": FAIR1M_CLASSES}


@dataclass(frozen=True)
class Entry:
    name: str
    publisher: str
    licence: str
    architecture: str | None = None
    url: str | None = None
    drive: str | None = None  # a Google Drive file's ID, in place of `url`
    dataset: str | None = None
    gsd_range_m: tuple[float, float] | None = None
    megaparameters: float | None = None
    accuracy: str | None = None

    @property
    def sha256_prefix(self) -> str:
        """OpenMMLab ends a file's name with the first eight digits of its SHA-256. Drive's files have none."""
        return match[1] if (match := re.search(r"-([0-9a-f]{8})\.pth$", self.url or "")) else ""

    @property
    def browser_url(self) -> str:
        return self.url or f"https://drive.google.com/file/d/{self.drive}/view"

    @property
    def classes(self) -> tuple[str, ...]:
        return _CLASSES[self.dataset] if self.dataset else ()

    @property
    def terms(self) -> str:
        return self.licence + ("; data for academic use only" if self.dataset else "")

    @property
    def path(self) -> Path:
        """A detector is kept as an rsdet model file, and a backbone as it came."""
        folder = os.environ.get("RSDET_CACHE") or platformdirs.user_cache_dir("rsdet", appauthor=False)
        return Path(folder, f"{self.name}.{'safetensors' if self.dataset else 'pth'}")

    @property
    def download_path(self) -> Path:
        """Where the publisher's file stays until it has been imported."""
        return self.path.with_name(f"{self.name}.download.pth")


@functools.cache
def catalogue() -> dict[str, Entry]:
    content = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Entry(name, **values) for name, values in content.items()}


def bundled_models() -> dict[str, Path]:
    """Every model file in the weights folder, by name, with the default first."""
    package = Path(__file__).parents[1]
    # A wheel carries the weights inside the package; a checkout has them beside it.
    folder = package / "weights" if (package / "weights").is_dir() else package.parent / "weights"
    paths = [folder / f"{DEFAULT_MODEL}.safetensors", *sorted(folder.glob("[!.]*.safetensors"))]
    return {path.stem: path for path in paths}
