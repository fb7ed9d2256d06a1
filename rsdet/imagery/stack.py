"""Files that each hold some bands of one picture, read as one raster."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from xml.etree.ElementTree import SubElement, tostring

from rsdet.errors import RasterError
from rsdet.imagery import vrt
from rsdet.imagery.dates import acquisition_date
from rsdet.imagery.memory import memory_source, source_name
from rsdet.imagery.sources import open_raster, reading


class BandFile(NamedTuple):
    """`facts` overrule the file's own, band by band. Their keys are a VRT band's, such as Description and Scale."""

    source: str
    facts: Sequence[Mapping[str, Any]] = ()


def stack_bands(name: str, files: Sequence[BandFile], date: str | None = None, also_from: Sequence[str] = ()) -> str:
    """A source with the bands of all the files, in order. They must be of one size, and the first places them."""
    with ExitStack() as opened, reading(files[0].source):
        rasters = [opened.enter_context(open_raster(file.source)) for file in files]
        first = rasters[0]
        root = vrt.new_vrt(first.width, first.height, first.transform, first.crs.to_wkt() if first.crs else None)
        vrt.add_tags(root, {"ACQUISITION_DATE": date or acquisition_date(first, source_name(files[0].source))})
        vrt.add_tags(root, first.tags(ns="RPC"), "RPC")
        gcps, gcp_crs = first.gcps
        if gcps:
            points = SubElement(root, "GCPList", Projection=gcp_crs.to_wkt() if gcp_crs else "")
            for point in gcps:
                SubElement(points, "GCP", Pixel=str(point.col), Line=str(point.row), X=str(point.x), Y=str(point.y))
        frame = (0, 0, first.width, first.height)
        for file, raster in zip(files, rasters, strict=True):
            if raster.shape != first.shape:
                raise RasterError(f"The bands of {name} are of different sizes; name one of its files instead.")
            for index, number in enumerate(raster.indexes):
                band = vrt.add_band_like(root, raster, number)
                vrt.add_text(band, NoDataValue=raster.nodatavals[index])
                vrt.add_text(band, **(file.facts[index] if index < len(file.facts) else {}))
                vrt.add_source(band, vrt.gdal_name(raster), number, frame)
        if vrt.has_mask_band(first):
            vrt.add_source(vrt.add_mask_band(root), vrt.gdal_name(first), "mask,1", frame)
    return memory_source(tostring(root), f"{name}.vrt", [*(file.source for file in files), *also_from])
