"""STAC items as rasters: the right assets, with the bands, scale and date that the item states."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urljoin, urlsplit
from urllib.request import urlopen

from rsdet.errors import RasterError
from rsdet.imagery.sources import RASTER_ENDINGS
from rsdet.imagery.stack import BandFile, stack_bands
from rsdet.support.redaction import cause_of, display_name, is_remote

if TYPE_CHECKING:
    import pystac

_RGB = ("red", "green", "blue")
_NOT_IMAGERY = {"thumbnail", "overview", "metadata", "data-mask", "cloud", "cloud-shadow", "snow-ice", "water-mask"}
_TIMEOUT_S = 60
_MOST_PAGES = 100


class _Asset(NamedTuple):
    source: str
    names: list[str]  # of its bands
    facts: list[dict[str, Any]]
    is_visual: bool
    gsd: float | None


def is_stac(scene: object) -> bool:
    """A pystac object, a JSON file, or an address in a STAC API."""
    if not isinstance(scene, str | os.PathLike):
        return type(scene).__module__.startswith("pystac.")
    name = os.fspath(scene)
    path = Path((urlsplit(name).path if is_remote(name) else name).lower())
    is_in_api = name.lower().startswith("http") and not {"items", "search"}.isdisjoint(path.parts[-2:])
    return path.suffix in (".json", ".geojson") or (is_in_api and path.suffix not in RASTER_ENDINGS)


def stac_rasters(scene: Any, bands: Sequence[int] | None = None) -> Iterator[tuple[str, str]]:
    """Each item's id and its source."""
    try:
        import pystac
    except ImportError:
        raise RasterError(
            f"{display_name(scene)} needs pystac, if it is STAC; run pip install 'rsdet[stac]'."
        ) from None
    if isinstance(scene, str | os.PathLike):
        base = os.fspath(scene) if is_remote(scene) else os.path.abspath(scene)
        items = list(_read_items(base))
    else:
        base, items = "", [(item, "") for item in (scene if isinstance(scene, pystac.ItemCollection) else [scene])]
    if not items or not all(isinstance(item, pystac.Item) for item, _ in items):
        raise RasterError(f"{display_name(scene)} holds no STAC item; give an item or an item collection.")
    for item, page in items:
        assets = [
            _describe(key, asset, _located(asset.href, page or item.get_self_href() or ""))
            for key, asset in item.assets.items()
            if _is_imagery(key, asset)
        ]
        if not (chosen := _choose(assets, max(bands or [1]))):
            raise RasterError(
                f"The STAC item {item.id} has no picture among its assets ({', '.join(item.assets)}); "
                "name the address of the one to run."
            )
        taken = item.datetime or item.properties.get("start_datetime")
        files = [BandFile(asset.source, asset.facts) for asset in chosen]
        yield item.id, stack_bands(item.id, files, taken and str(taken), [base] if base else [])


def _read_items(address: str) -> Iterator[tuple[pystac.Item, str]]:
    """Each item with the address of its page, through all the pages of a search."""
    import pystac

    for _ in range(_MOST_PAGES):
        try:
            with urlopen(address, timeout=_TIMEOUT_S) if is_remote(address) else open(address, "rb") as file:
                document = json.load(file)
            features = document["features"] if document["type"] == "FeatureCollection" else [document]
            items = [pystac.Item.from_dict(feature, migrate=False) for feature in features]
            following = [link for link in document.get("links", []) if link["rel"] == "next" and "features" in document]
        except (OSError, HTTPException) as error:
            raise RasterError(f"{display_name(address)} cannot be read ({cause_of(error)}); check its name.") from None
        except ValueError, LookupError, TypeError, AttributeError, pystac.STACError, pystac.STACTypeError:
            raise RasterError(
                f"{display_name(address)} is not a STAC item or item collection; give one of those, or a raster."
            ) from None
        yield from ((item, address) for item in items)
        if not following:
            return
        if following[0].get("method", "GET") != "GET":
            break
        address = _located(following[0]["href"], address)
    raise RasterError(f"{display_name(address)} has more pages than rsdet can follow; save all its items in one file.")


def _located(href: str, base: str) -> str:
    if is_remote(href):
        return href
    return urljoin(base, href) if is_remote(base) else os.path.join(os.path.dirname(base), href)


def _is_imagery(key: str, asset: pystac.Asset) -> bool:
    roles = set(asset.roles or [key])
    ending = Path(urlsplit(asset.href).path).suffix.lower()
    is_raster = ending in RASTER_ENDINGS or (asset.media_type or "").startswith("image/")
    return is_raster and (roles.isdisjoint(_NOT_IMAGERY) or "visual" in roles)


def _describe(key: str, asset: pystac.Asset, source: str) -> _Asset:
    """STAC 1.1 has `bands`, and 1.0 has `eo:bands` and `raster:bands`. An asset's own fields serve all its bands."""
    fields = asset.extra_fields
    listed = itertools.zip_longest(
        *(fields.get(name, []) for name in ("bands", "eo:bands", "raster:bands")), fillvalue={}
    )
    names, facts = [], []
    for parts in list(listed) or [()]:
        band = {name.rpartition(":")[2]: value for part in (fields, *parts) for name, value in part.items()}
        names.append(str(band.get("common_name") or band.get("name") or key).lower())
        meaning = {"Scale": "scale", "Offset": "offset", "NoDataValue": "nodata", "UnitType": "unit"}
        facts.append({tag: band.get(name) for tag, name in meaning.items()})
        facts[-1]["Description"] = names[-1] if parts or key.lower() in _RGB else None
    return _Asset(source, names, facts, "visual" in (asset.roles or []) or key == "visual", fields.get("gsd"))


def _choose(assets: list[_Asset], band_count: int) -> list[_Asset]:
    """The picture made for the eye, else one in colour, else single bands that make one, else the only one."""
    assets = sorted(assets, key=lambda asset: asset.gsd or 0) if all(asset.gsd for asset in assets) else assets
    singles = {asset.names[0]: asset for asset in reversed(assets) if len(asset.names) == 1}
    if band_count <= 3 and (visual := [asset for asset in assets if asset.is_visual]):
        return visual[:1]
    for asset in assets:
        if set(_RGB) <= set(asset.names) and len(asset.names) >= band_count:
            return [asset]
    if set(_RGB) <= singles.keys():
        return [singles[name] for name in (*_RGB, "nir")[: max(band_count, 3)] if name in singles]
    if preferred := [singles[name] for name in ("pan", "vv", "hh", "image", "data", "analytic") if name in singles]:
        return preferred[:1]
    return assets if len(assets) == 1 else []
