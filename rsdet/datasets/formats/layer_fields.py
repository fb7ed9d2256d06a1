"""What the fields of a layer of labels say: each feature's class, and whether it is an object."""

import logging
import re

import geopandas
import numpy as np
import pandas as pd
import shapely

from rsdet.datasets.labelled import UNREVIEWED, LayerLike
from rsdet.datasets.layers import KML_FOLDER, as_text, column, layer_stem, layer_title, verdicts
from rsdet.errors import LabelError
from rsdet.support.text import is_yes

log = logging.getLogger(__name__)

_CLASS_FIELDS = (
    "class", "class_name", "classname", "label", "category", "type", "class_id", "category_id", "type_id", "name",
)  # fmt: skip
_NOT_CLASSES = {"id", "difficult", "review", "scene", "image_id"}
_ONE_CLASS = "none"


def class_names(layer: geopandas.GeoDataFrame, class_field: str | None, source: LayerLike) -> np.ndarray:
    """A feature without a class has the empty name."""
    title, fields = layer_title(source), [name for name in layer.columns if name != layer.geometry.name]
    by_key = {str(name).strip().lower(): name for name in fields}

    def is_filled(key: str) -> bool:
        return key in by_key and bool((as_text(layer[by_key[key]]) != "").any())

    chosen = next(filter(is_filled, [class_field.strip().lower()] if class_field else _CLASS_FIELDS), None)
    if not class_field and chosen in (None, "name") and {KML_FOLDER, "tessellate"} <= by_key.keys():
        chosen = KML_FOLDER if not chosen or _has_class_folders(layer, title) else chosen
    # A field that differs for nearly every feature names the objects, not their kinds.
    if chosen and (class_field or layer[by_key[chosen]].nunique() <= max(10, 0.8 * len(layer)) or chosen == KML_FOLDER):
        log.info("%s: classes are from the field %r.", title, by_key[chosen])
        names = as_text(layer[by_key[chosen]])
        if chosen == KML_FOLDER:  # Google Earth shows an opened file as a folder
            names = names.str.replace(r"(?i)\.km[lz]$", "", regex=True)
        return np.asarray(names.to_numpy(object))
    filled = list(filter(is_filled, by_key))
    doubtful = chosen or any(_may_hold_classes(layer[by_key[key]]) for key in filled if key not in _NOT_CLASSES)
    if class_field.lower() != _ONE_CLASS if class_field else doubtful:
        raise LabelError(
            f"{title} has values in {', '.join(str(by_key[key]) for key in filled) or 'no field'}; name the field that "
            f"holds the class with --class-field, or give --class-field {_ONE_CLASS} if all are of one class."
        )
    name = layer_stem(source) or "object"
    log.info("%s: all features are of one class, %r.", title, name)
    return np.full(len(layer), name, object)


def review_states(layer: geopandas.GeoDataFrame, title: str) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's difficulty, and whether it was rejected."""
    flags, scores, verdict = column(layer, "difficult"), column(layer, "score"), verdicts(layer)
    difficult = np.zeros(len(layer), int) if flags is None else as_text(flags).map(is_yes).to_numpy(int)
    accepted, rejected = verdict == "accepted", verdict == "rejected"
    # A box that the user drew has no score.
    pending = (verdict == "") & (False if scores is None else (as_text(scores) != "").to_numpy(bool))
    if accepted.any() or rejected.any():
        log.info(
            "%s: %s accepted, %s drawn, %s rejected, and %s not reviewed, which %s.",
            title,
            *(f"{chosen.sum():,}" for chosen in (accepted, (verdict == "") & ~pending, rejected, pending)),
            "are ignored" if accepted.any() else "count as accepted, since the review only rejects",
        )
    return np.where(pending & accepted.any(), UNREVIEWED, difficult), rejected


def _has_class_folders(layer: geopandas.GeoDataFrame, title: str) -> bool:
    """In a KML file with one folder, the placemarks' names are the classes if they repeat or the folder is untitled."""
    polygons = layer[shapely.get_dimensions(layer.geometry.to_numpy()) == 2]
    names, folders = as_text(column(polygons, "name")), as_text(polygons[KML_FOLDER])
    if names.empty or names.str.match(r"(?i)untitled|$").any():
        return True
    if folders.nunique() == 1:
        return bool(names.is_unique and not re.search(r"(?i)untitled|places$|\.km[lz]$", folders.iloc[0]))
    if (folders.groupby(names).nunique() > 1).sum() > 1 and not names.str.contains(r"\d").any():
        raise LabelError(
            f"{title} has the same names in several folders, so either could be the classes; say which with "
            "--class-field folder or --class-field name."
        )
    return True


def _may_hold_classes(values: pd.Series) -> bool:
    """Text, or a few whole numbers that repeat."""
    values = values.dropna()
    codes = pd.api.types.is_integer_dtype(values.convert_dtypes()) and 1 < values.nunique() <= len(values) / 3
    return bool(codes or pd.api.types.is_string_dtype(values))
