"""Vector layers, from files, addresses or memory, and areas of interest over rasters."""

import functools
import os
import re
import struct
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import geopandas
import msgspec
import numpy as np
import pandas as pd
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS, Transformer

from rsdet.datasets.labelled import LayerLike
from rsdet.errors import LabelError
from rsdet.imagery.ground import Georeference, on_earth
from rsdet.imagery.scene import Scene
from rsdet.support.files import exists
from rsdet.support.redaction import LAYER_MARK, cause_of, display_name, is_remote, split_layer_options
from rsdet.support.text import read_bytes

KML_FOLDER = "folder"  # the field that holds the name of a placemark's folder
_STRAIGHT_M = 500  # a shorter edge bends by under a centimetre in any usual projection


class _GeoJson(msgspec.Struct):
    class Feature(msgspec.Struct, gc=False):
        geometry: msgspec.Raw = msgspec.Raw(b"null")

    features: list[Feature]


def layer_title(source: LayerLike) -> str:
    """How messages name a layer."""
    return display_name(source) if isinstance(source, str | os.PathLike) else f"the given {type(source).__name__}"


def layer_file(source: LayerLike | None) -> str | None:
    return split_layer_options(os.fspath(source))[0] if isinstance(source, str | os.PathLike) else None


def layer_stem(source: LayerLike) -> str | None:
    """The layer's own name, or else its file's."""
    if (file := layer_file(source)) is None:
        return None
    return split_layer_options(str(source))[1].get("layername") or Path(display_name(file)).stem


def read_layer(source: LayerLike) -> geopandas.GeoDataFrame:
    """A table of features, numbered from 0. A bare geometry has no CRS."""
    if isinstance(source, str | os.PathLike):
        layer = _read_file(os.fspath(source))
    elif isinstance(source, geopandas.GeoDataFrame) and source.active_geometry_name:
        layer = source.reset_index(drop=True)
    elif isinstance(source, geopandas.GeoSeries):
        layer = geopandas.GeoDataFrame(geometry=source.reset_index(drop=True))
    elif np.ndim(source) < 2 and np.all(shapely.is_geometry(source)):
        layer = geopandas.GeoDataFrame(geometry=np.atleast_1d(source))
    else:
        raise LabelError(f"A {type(source).__name__} is no layer; give a file, a GeoDataFrame or a Shapely geometry.")
    points, feature = shapely.get_coordinates(layer.geometry.to_numpy(), return_index=True)
    for index in feature[~(np.abs(points) < 1e15).all(1)][:1]:
        raise LabelError(
            f"{layer_title(source)} feature {index + 1} has a coordinate that is no place; correct or delete it."
        )
    return layer.set_crs(on_earth(layer.crs), allow_override=True)


def _read_file(source: str) -> geopandas.GeoDataFrame:
    path, options = split_layer_options(source)
    name, subset = display_name(path), options.get("subset", "").strip()
    ending, is_local = Path(name).suffix.lower(), not is_remote(path)
    if is_local and not exists(path, LabelError):
        raise LabelError(f"{name} does not exist; check the path.")
    if is_local and not os.access(path, os.R_OK):
        raise LabelError(f"{name} cannot be read (Permission denied); check the path and its permissions.")
    try:
        if ending in (".parquet", ".geoparquet"):
            if subset:
                raise LabelError(f"{name} is GeoParquet, which cannot be filtered here; export the features you want.")
            return geopandas.read_parquet(path)
        if is_local and (";" in Path(path).name or "!" in path):
            raise LabelError(f"{name} has a ; or ! in its path, where the reader would cut it; rename it.")
        if is_local and ending == ".shp":
            _check_shapefile(Path(path))
        if is_local and ending in (".kml", ".kmz"):
            _check_kml(Path(path))
        with warnings.catch_warnings(action="ignore"):
            layer = _read_layers(re.sub("^(?=https?://)", "/vsicurl/", path), name, ending, options)
    except (DataSourceError, DataLayerError, ValueError, OSError, zipfile.BadZipFile) as error:
        cause = cause_of(error).partition(";")[0].rstrip(".")
        advice = "export it again as GeoPackage" if is_local else "check the address, or download the file"
        advice = "check its filter" if subset else advice
        raise LabelError(f"{name} cannot be read as a map layer ({cause}); {advice}.") from None
    if subset and not len(layer):
        raise LabelError(f"{name} has no feature where {subset}; check the filter.")
    if is_local and not subset and ending in (".geojson", ".json"):
        _check_geojson(Path(path), layer)
    return layer


def _read_layers(path: str, name: str, ending: str, options: dict[str, str]) -> geopandas.GeoDataFrame:
    listed = pyogrio.list_layers(path)
    layers, chosen = [layer for layer, geometry in listed if geometry], options.get("layername")
    if not layers:
        raise ValueError("it has no geometry")
    if number := options.get("layerid"):
        chosen = {str(index): layer for index, (layer, _) in enumerate(listed)}.get(number, number)
    subset, is_kml = options.get("subset", "").strip() or None, ending in (".kml", ".kmz")
    # Arrow is faster, but takes the other formats' text and types less patiently.
    read = functools.partial(pyogrio.read_dataframe, path, on_invalid="fix", use_arrow=ending in (".gpkg", ".fgb"))
    if subset and re.match(r"select\s", subset, re.IGNORECASE):
        return geopandas.GeoDataFrame(read(sql=subset))
    if chosen not in layers if chosen else len(layers) > 1 and not is_kml:
        raise LabelError(f'{name} has the layers {", ".join(layers)}; choose one as "{name}{LAYER_MARK}NAME".')
    if is_kml:  # each folder is a layer, and GDAL numbers those that share a name
        folders = [
            read(layer=layer, where=subset).assign(**{KML_FOLDER: re.sub(r" \(#\d+\)$", "", layer)})
            for layer in ([chosen] if chosen else layers)
        ]
        features = pd.concat([folder for folder in folders if len(folder)] or folders, ignore_index=True)
        return features[features["icon"].isna()].reset_index(drop=True)  # GDAL gives a picture's frame as a polygon
    if ending in (".shp", ".zip") and not any(os.path.exists(path[:-3] + tail) for tail in ("cpg", "CPG")):
        with suppress(UnicodeDecodeError):  # GDAL takes a Shapefile that states no encoding for Latin-1
            return read(layer=chosen or layers[0], where=subset, encoding="utf-8")
    features = read(layer=chosen or layers[0], where=subset)
    if ending == ".csv":  # a spreadsheet's empty rows
        return features[(features.drop(columns="geometry").apply(as_text) != "").any(axis=1)].reset_index(drop=True)
    return features


def _check_shapefile(path: Path) -> None:
    """GDAL reads a file that is cut short as far as it goes. Each part's header states its length."""
    for part in (path.with_suffix(ending) for ending in (".shp", ".shx", ".dbf", ".SHP", ".SHX", ".DBF")):
        if part.is_file():
            with part.open("rb") as file:
                header = file.read(28).ljust(28, b"\xff")
            records, start, record = struct.unpack_from("<IHH", header, 4)
            length = start + records * record if part.suffix.lower() == ".dbf" else 2 * int.from_bytes(header[24:])
            if part.stat().st_size < length:
                raise LabelError(f"{part} is cut short; copy or export it again.")


def _check_kml(path: Path) -> None:
    """Of a file with both placemarks and links to other files, GDAL reads only one or the other."""
    if path.suffix.lower() == ".kml":
        texts = [read_bytes(path)]
    else:
        with zipfile.ZipFile(path) as archive:
            texts = [archive.read(name) for name in archive.namelist() if name.lower().endswith(".kml")]
    if any(re.search(rb"<NetworkLink\b", text) and b"<Placemark" in text for text in texts):
        raise LabelError(f"{path} has network links; in Google Earth, save a folder that holds only the polygons.")


def _check_geojson(path: Path, layer: geopandas.GeoDataFrame) -> None:
    """GDAL passes over a feature or a geometry that it does not understand."""
    try:
        features = msgspec.json.decode(read_bytes(path).removeprefix(b"\xef\xbb\xbf"), type=_GeoJson).features
    except msgspec.DecodeError, RecursionError:  # GDAL takes more than a strict collection, such as one feature
        return
    stated = sum(bytes(feature.geometry) != b"null" for feature in features)
    if lost := max(len(features) - len(layer), stated - int(layer.geometry.notna().sum()), 0):
        raise LabelError(
            f"{path} has {lost:,} of {len(features):,} features that cannot be read; check each one's `type` and "
            "`coordinates`."
        )


def column(layer: geopandas.GeoDataFrame, *names: str) -> pd.Series | None:
    """The first of these fields that the layer has, in any letter case."""
    present = {str(name).strip().lower(): name for name in layer.columns}
    return next((layer[present[name.lower()]] for name in names if name.lower() in present), None)


def as_text(values: pd.Series) -> pd.Series:
    """With "" for gaps. Whole numbers come back from a field with gaps as floats, and must not end in .0."""
    if values.dtype == object:  # lists, or bytes, which are no text
        values = values.map(lambda value: None if isinstance(value, bytes) else str(value), na_action="ignore")
    return values.convert_dtypes().astype("string").fillna("").str.strip()


def verdicts(layer: geopandas.GeoDataFrame) -> np.ndarray:
    """Each feature's `review`: accepted, rejected, or "" if it has none."""
    if (stated := column(layer, "review")) is None:
        return np.full(len(layer), "", object)
    typed = as_text(stated).str.lower()
    words = typed.replace({"accept": "accepted", "reject": "rejected"}).to_numpy(object)
    judged = (words == "accepted") | (words == "rejected")
    if not judged.any() and column(layer, "score") is None:  # the field is about something else
        return np.full(len(layer), "", object)
    for index in np.flatnonzero(~judged & (words != ""))[:1]:
        raise LabelError(f"Feature {index + 1} has the review {words[index]!r}; write accepted, rejected or nothing.")
    return np.asarray(words)


@functools.lru_cache(64)
def _transformer(source: CRS, target: CRS) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


def to_raster_pixels(shapes: np.ndarray, crs: CRS | None, ground: Georeference) -> np.ndarray:
    """A layer without a CRS, or over a raster without one, is taken to be in the raster's coordinates."""
    reproject = _transformer(crs, ground.crs) if crs and ground.crs else None

    def move(points: np.ndarray) -> np.ndarray:
        if reproject:
            points = np.column_stack(reproject.transform(points[:, 0], points[:, 1]))
        # What the raster's projection cannot reach is certainly not on the raster.
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(ground.to_pixels(points), nan=1e12, posinf=1e12, neginf=-1e12)

    return np.asarray(shapely.transform(shapes, move))


def neighbourhood(scene: Scene, crs: CRS | None) -> shapely.Geometry | None:
    """A rectangle in a layer's CRS, well round a scene. None at the antimeridian or a pole, or out of its reach."""
    outline, own_crs = scene.ground.outline(), scene.ground.crs
    if crs and own_crs:
        outline = np.column_stack(_transformer(own_crs, crs).transform(*outline.T))
    in_degrees = own_crs and (crs or own_crs).is_geographic
    if not np.isfinite(outline).all() or (
        in_degrees and (np.abs(outline[:, 0]).max() > 179 or np.ptp(outline[:, 0]) > 180)
    ):
        return None
    margin = np.ptp(outline, axis=0).max() / 8
    return shapely.box(*outline.min(0) - margin, *outline.max(0) + margin)


class Area:
    """The polygons of an area-of-interest layer."""

    def __init__(self, source: LayerLike) -> None:
        self.source = source
        self.layer = read_layer(source)
        shapes = self.layer.geometry.to_numpy()
        shapes = shapely.make_valid(shapely.force_2d(shapes[~shapely.is_missing(shapes)]))
        if not len(shapes) or not (shapely.area(shapes) > 0).all():
            raise LabelError(
                f"{layer_title(source)} must hold polygons only, and at least one; buffer its points and lines."
            )
        # A long edge bends under reprojection.
        crs = self.layer.crs
        straight = _STRAIGHT_M / 111_000 if crs is None or crs.is_geographic else _STRAIGHT_M
        if crs is None and np.abs(shapely.total_bounds(shapes)).max() > 360:
            straight = _STRAIGHT_M
        self.shapes = shapely.segmentize(shapes, np.maximum(shapely.length(shapes) / 256, straight))
        self._tree = shapely.STRtree(self.shapes)

    def on(self, scene: Scene) -> shapely.Geometry:
        """The area in a scene's pixels; empty if it misses the scene."""
        shapes, crs = self.shapes, self.layer.crs
        if near := neighbourhood(scene, crs):  # a country may not fit the scene's projection
            shapes = shapes[np.sort(self._tree.query(near))]
            crossing = ~shapely.contains(near, shapes)
            shapes[crossing] = shapely.intersection(shapes[crossing], near)
        pixels = shapely.make_valid(to_raster_pixels(shapes, crs, scene.ground))
        frame = shapely.box(0, 0, scene.width, scene.height)
        crossing = ~shapely.contains(frame, pixels)
        pixels[crossing] = shapely.intersection(pixels[crossing], frame)
        parts = shapely.get_parts(shapely.get_parts(pixels))
        return shapely.disjoint_subset_union_all(parts[shapely.area(parts) > 0])


def missed_raster(source: LayerLike, layer: geopandas.GeoDataFrame, scene: Scene) -> LabelError:
    def extent(bounds: Sequence[float], crs: CRS | None) -> str:
        left, bottom, right, top = bounds
        return f"x {left:.8g} to {right:.8g}, y {bottom:.8g} to {top:.8g} in {crs.name if crs else 'no CRS'}"

    raster = extent(shapely.MultiPoint(scene.ground.outline()).bounds, scene.ground.crs)
    return LabelError(
        f"{layer_title(source)} ({extent(layer.total_bounds.tolist(), layer.crs)}) does not overlap {scene.name} "
        f"({raster}); check that they belong together, and the CRS of each."
    )
