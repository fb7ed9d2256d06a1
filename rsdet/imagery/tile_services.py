"""An XYZ tile service as a raster of the whole world, by GDAL's WMS driver."""

import re
from urllib.parse import urlsplit
from xml.etree.ElementTree import Element, SubElement, tostring

from rsdet.errors import RasterError
from rsdet.imagery.memory import memory_source
from rsdet.imagery.vrt import add_text
from rsdet.support.redaction import display_name

_HALF_WORLD_M = 20037508.342789244  # in Web Mercator
_DEEPEST_ZOOM = 22  # beyond it, the world is wider than GDAL can count


def is_tile_template(name: str) -> bool:
    return name.lower().startswith(("http://", "https://")) and "{x}" in name and "{y}" in name


def tile_service(template: str) -> str:
    """From an address such as https://example.com/{z}/{x}/{y}.png#zoom=19."""
    address, _, fragment = template.partition("#")
    zoom = re.fullmatch(r"zoom=(\d+)", fragment)
    if not zoom or int(zoom[1]) > _DEEPEST_ZOOM:
        raise RasterError(
            f"{display_name(address)} is a tile service; end its address with the level to read, "
            f"up to {_DEEPEST_ZOOM}, as in #zoom=19."
        )
    root = Element("GDAL_WMS")
    add_text(SubElement(root, "Service", name="TMS"), ServerUrl=re.sub(r"\{[xyz]\}", r"$\g<0>", address))
    window = SubElement(root, "DataWindow")
    add_text(window, UpperLeftX=-_HALF_WORLD_M, UpperLeftY=_HALF_WORLD_M, TileLevel=zoom[1], YOrigin="top")
    add_text(window, LowerRightX=_HALF_WORLD_M, LowerRightY=-_HALF_WORLD_M, TileCountX=1, TileCountY=1)
    add_text(root, Projection="EPSG:3857", BlockSizeX=256, BlockSizeY=256, BandsCount=4, ZeroBlockHttpCodes="204,404")
    add_text(root, OverviewCount=None if "{z}" in address else 0, UserAgent="rsdet")
    return memory_source(tostring(root), f"{urlsplit(address).hostname} at zoom {zoom[1]}", [address])
