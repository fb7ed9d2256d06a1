"""Models by name: finding, fetching, importing and describing them."""

import logging
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from rsdet.checkpoints.catalogue import DEFAULT_MODEL, Entry, bundled_models, catalogue
from rsdet.checkpoints.model_file import Model, open_model, read_weights, save_model
from rsdet.errors import ModelError, SettingsError
from rsdet.models.architectures import ARCHITECTURES, UNSHARED
from rsdet.support.files import PathLike, check_writable, staged

log = logging.getLogger(__name__)


def model_path(source: PathLike | None) -> Path:
    """Of a bundled model, a published one (fetched if need be), a file, or a training run's model."""
    source = DEFAULT_MODEL if source is None else source
    if isinstance(source, str) and source in bundled_models():
        return bundled_models()[source]
    if isinstance(source, str) and source in catalogue():
        return pull_model(source)
    if source in ARCHITECTURES and not Path(source).exists():
        raise ModelError(
            f"{source} is an architecture, not a trained model; give a file, or a name from `rsdet models list`."
        )
    return Path(source, "model.safetensors") if Path(source).is_dir() else Path(source)


def load_model(source: PathLike | None = None) -> Model:
    return replace(open_model(model_path(source)), name=DEFAULT_MODEL if source is None else str(source))


def pull_model(name: str) -> Path:
    """Downloads a published model into the cache, unless it is there, and returns its path."""
    if name in bundled_models():
        return bundled_models()[name]
    entry = _entry(name)
    if entry.path.exists():
        return entry.path
    if entry.architecture is None:
        raise ModelError(f"What {name} holds is unknown, so rsdet cannot use it; it is at {entry.browser_url}.")
    from rsdet.checkpoints.download import download  # its libraries are needed for nothing else

    file = download(entry)
    try:
        _store_as(entry, file)
    except ModelError as error:
        problem = str(error).rpartition("; ")[0]
        raise ModelError(
            f"{name} was downloaded whole, but {problem}; the file is kept until you delete it, and rsdet's "
            "developers would like to see this message."
        ) from error
    file.unlink(missing_ok=True)
    return entry.path


def import_model(file: PathLike, out: PathLike | None = None, *, name: str | None = None) -> Path:
    """Converts an authors' `.pth` to a model file at `out`, or stores it as the published model `name`.

    Returns the path of the file that it wrote.
    """
    if out and not name:
        check_writable(Path(out), [file])
        model = open_model(Path(file))
        save_model(Path(out), model.detector, model.info)
        return Path(out)
    if out or not name:
        raise SettingsError("Give either --out, to convert the file, or --name, to store it as a published model.")
    from rsdet.checkpoints.download import has_checksum

    _store_as(entry := _entry(name), Path(file))
    if not has_checksum(Path(file), entry):
        log.warning("%s fits %s, but its SHA-256 is not that of the published file.", file, name)
    return entry.path


def _store_as(entry: Entry, file: Path) -> None:
    check_writable(entry.path, [file])
    architecture, info, _ = read_weights(file)
    class_count = len(info.classes) if info else 0
    if architecture.removesuffix(UNSHARED) != entry.architecture or class_count != len(entry.classes):
        held = f"{architecture} with {class_count} classes" if info else f"a backbone for {architecture}"
        raise ModelError(f"{file} holds {held}, which is not {entry.name}; check --name, or convert it with --out.")
    if info is None:
        with staged(entry.path) as draft:
            shutil.copyfile(file, draft)
    else:
        model = open_model(file)
        save_model(entry.path, model.detector, replace(model.info, terms=entry.terms, gsd_range_m=entry.gsd_range_m))


def model_info(model: PathLike | None = None) -> dict[str, Any]:
    """Describes a model's classes, terms and input. It does not download a published model to do so."""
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
    facts = {"name": str(model or DEFAULT_MODEL)} | facts | {"architecture": architecture, "file": str(path)}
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
            "class_min_scores": info.class_min_scores,
            "class_lengths_m": info.class_lengths_m,
            "radar": info.radar,
            "training_scenes": len(info.training_scenes),
        }
    if path in bundled_models().values() and (figures := path.with_suffix(".toml")).exists():
        facts |= tomllib.loads(figures.read_text("utf-8"))
    return facts


def list_models() -> list[dict[str, Any]]:
    """Returns `model_info` for every bundled model and every published one."""
    return [model_info(name) for name in (*bundled_models(), *catalogue())]


def _entry(name: str) -> Entry:
    if name not in catalogue():
        raise SettingsError(f"No published model is named {name!r}; `rsdet models list` shows the names.")
    return catalogue()[name]
