"""The parts of GDAL's VRT format, with which rsdet turns, stacks and joins rasters without copying them."""

import os
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement

from rasterio import Affine
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom


def gdal_name(raster: DatasetReader) -> str:
    """The name by which GDAL itself opens a raster again, from any working directory."""
    if os.path.exists(raster.name):
        return os.path.abspath(raster.name)
    if raster.name.lower().startswith(("http://", "https://")):  # listing its files would take requests
        return f"/vsicurl/{raster.name}"
    return str(raster.files[0] if "://" in raster.name and raster.files else raster.name)


def has_mask_band(raster: DatasetReader, band: int = 1) -> bool:
    return bool(raster.mask_flag_enums[band - 1] == [MaskFlags.per_dataset])


def new_vrt(width: int, height: int, transform: Affine | None = None, crs_wkt: str | None = None) -> Element:
    root = Element("VRTDataset", rasterXSize=str(width), rasterYSize=str(height))
    if transform is not None and not transform.is_identity:
        add_text(root, GeoTransform=",".join(map(repr, transform.to_gdal())))
    add_text(root, SRS=crs_wkt)
    return root


def add_text(parent: Element, **children: object) -> None:
    """Sets each child that has a value."""
    for tag, value in children.items():
        if value is not None:
            child = parent.find(tag)
            (SubElement(parent, tag) if child is None else child).text = str(value)


def add_tags(parent: Element, tags: Mapping[str, object], domain: str = "") -> None:
    metadata = SubElement(parent, "Metadata", domain=domain)
    for key, value in tags.items():
        if value is not None and str(value).isprintable():
            SubElement(metadata, "MDI", key=key).text = str(value)


def add_band_like(root: Element, raster: DatasetReader, number: int) -> Element:
    """A band that means what one of `raster`'s means. It has no source and no nodata yet."""
    index, colour = number - 1, raster.colorinterp[number - 1]
    if root.find("VRTRasterBand") is None:
        add_tags(root, {"MINISWHITE": raster.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE")}, "IMAGE_STRUCTURE")
    band = SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[raster.dtypes[index]]])
    add_text(band, ColorInterp=colour.name, Description=raster.descriptions[index], UnitType=raster.units[index])
    add_text(band, Scale=raster.scales[index], Offset=raster.offsets[index])
    add_tags(band, {"NBITS": raster.tags(number, ns="IMAGE_STRUCTURE").get("NBITS")}, "IMAGE_STRUCTURE")
    if colour == ColorInterp.palette:
        table = SubElement(band, "ColorTable")
        for entry in raster.colormap(number).values():
            SubElement(table, "Entry", {f"c{place}": str(value) for place, value in enumerate(entry, 1)})
    return band


def add_mask_band(root: Element) -> Element:
    return SubElement(SubElement(root, "MaskBand"), "VRTRasterBand", dataType="Byte")


def add_source(
    band: Element, name: str, number: int | str, frame: Rectangle, part: Rectangle | None = None, **options: object
) -> None:
    """Paints a raster that lies at `frame`, or only a `part` of it. `options` are a ComplexSource's."""
    source = SubElement(band, "ComplexSource" if options else "SimpleSource")
    add_text(source, SourceFilename=name, SourceBand=number, **options)
    left, top, right, bottom = part or frame
    size = {"xSize": str(right - left), "ySize": str(bottom - top)}
    SubElement(source, "SrcRect", size, xOff=str(left - frame[0]), yOff=str(top - frame[1]))
    SubElement(source, "DstRect", size, xOff=str(left), yOff=str(top))
