"""Models by name: finding, fetching, importing and describing them."""

import logging
import shutil
import sys
import tempfile
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from rsdet.checkpoints.catalogue import BUNDLED, Entry, bundled_path, catalogue
from rsdet.checkpoints.model_file import Model, open_model, read_weights, save_model
from rsdet.errors import ModelError, SettingsError
from rsdet.models.architectures import ARCHITECTURES, UNSHARED
from rsdet.support.files import PathLike, check_writable, staged, writing

log = logging.getLogger(__name__)

_TIMEOUT_S = 60


def model_path(source: PathLike | None) -> Path:
    """Of the bundled model, a published one (fetched if need be), a file, or a training run's model."""
    if source is None or source == BUNDLED:
        return bundled_path()
    if isinstance(source, str) and source in catalogue():
        return pull_model(source)
    if source in ARCHITECTURES and not Path(source).exists():
        raise ModelError(
            f"{source} is an architecture, not a trained model; give a file, or a name from `rsdet models list`."
        )
    return Path(source, "model.safetensors") if Path(source).is_dir() else Path(source)


def load_model(source: PathLike | None = None) -> Model:
    return replace(open_model(model_path(source)), name=BUNDLED if source is None else str(source))


def pull_model(name: str) -> Path:
    """Downloads a published model into the cache, unless it is there, and returns its path."""
    entry = _entry(name)
    if entry.path.exists():
        return entry.path
    if entry.architecture is None:
        raise ModelError(f"What {name} holds is unknown, so rsdet cannot use it; it is at {entry.browser_url}.")
    import pooch

    check_writable(entry.path)
    log.info("Downloading %s into %s. Terms: %s.", name, entry.path.parent, entry.terms)
    with writing(entry.path), tempfile.TemporaryDirectory(prefix=".rsdet-", dir=entry.path.parent) as folder:
        download = Path(folder, name)
        try:
            pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_TIMEOUT_S)(
                entry.download_url, download, None
            )
            return import_model(download, name=name)
        except (OSError, ModelError) as error:
            cause = (
                "what arrived is not that model"
                if isinstance(error, ModelError)
                else error.strerror or type(error).__name__
            )
            raise ModelError(
                f"{name} could not be downloaded ({cause}); fetch {entry.browser_url} in a browser, then run "
                f"`rsdet models import FILE --name {name}`."
            ) from error


def import_model(file: PathLike, out: PathLike | None = None, *, name: str | None = None) -> Path:
    """Converts an authors' file to a model file at `out`, or stores it as the published model `name`."""
    if (out is None) == (name is None):
        raise SettingsError("Give either --out, to convert the file, or --name, to store it as a published model.")
    entry = _entry(name) if name else None
    target = entry.path if entry else Path(out or "")
    check_writable(target, [file])
    if entry:
        architecture, info, _ = read_weights(Path(file))
        if architecture.removesuffix(UNSHARED) != entry.architecture or len(info.classes if info else ()) != len(
            entry.classes
        ):
            held = f"{architecture} with {len(info.classes)} classes" if info else f"a backbone for {architecture}"
            raise ModelError(f"{file} holds {held}, which is not {name}; check --name, or convert it with --out.")
        if info is None:
            with staged(target) as draft:
                shutil.copyfile(file, draft)
            return target
    model = open_model(Path(file))
    info = replace(model.info, terms=entry.terms, gsd_range_m=entry.gsd_range_m) if entry else model.info
    save_model(target, model.detector, info)
    return target


def model_info(model: PathLike | None = None) -> dict[str, Any]:
    """What a model's file says. A published model that is not here yet is described by the catalogue."""
    entry = catalogue().get(model) if isinstance(model, str) else None
    facts: dict[str, Any] = {}
    if entry:
        facts = {"name": entry.name, "architecture": entry.architecture, "classes": list(entry.classes)}
        facts |= {"terms": entry.terms, "gsd_range_m": entry.gsd_range_m, "source": entry.browser_url}
        facts |= {"accuracy": entry.accuracy, "measured_by": entry.accuracy and entry.publisher}
        facts |= {"size_mb": entry.megaparameters and round(4 * entry.megaparameters)}
        if not entry.path.exists():
            return facts | {"file": None}
    path = model_path(model)
    architecture, info, _ = read_weights(path)
    facts = {"name": str(model or BUNDLED)} | facts | {"architecture": architecture, "file": str(path)}
    facts["size_mb"] = round(path.stat().st_size / 1e6)
    if info:
        facts |= {
            "classes": list(info.classes),
            "terms": info.terms,
            "bands": list(info.band_numbers or info.bands),
            "gsd_range_m": info.gsd_range_m,
        }
        facts |= {
            "calibrated_on": info.calibration and info.calibration.fitted_on,
            "min_score": info.min_score,
            "training_scenes": len(info.training_scenes),
        }
    if path == bundled_path():
        facts |= tomllib.loads(path.with_suffix(".toml").read_text("utf-8"))
    return facts


def list_models() -> list[dict[str, Any]]:
    """`model_info` of the bundled model and of every published one."""
    return [model_info(name) for name in (BUNDLED, *catalogue())]


def _entry(name: str) -> Entry:
    if name not in catalogue():
        raise SettingsError(f"No published model is named {name!r}; `rsdet models list` shows the names.")
    return catalogue()[name]
