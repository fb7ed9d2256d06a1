"""A picture turned as its EXIF orientation says, which is how viewers and labelling tools show it."""

import struct
from pathlib import Path
from xml.etree.ElementTree import SubElement, tostring

from PIL import ExifTags, Image, PngImagePlugin, WebPImagePlugin
from rasterio.io import DatasetReader

from rsdet.imagery import vrt

# The step on screen, as (x, y), for one stored column and for one stored row.
_STEPS = {
    2: ((-1, 0), (0, 1)),
    3: ((-1, 0), (0, -1)),
    4: ((1, 0), (0, -1)),
    5: ((0, 1), (1, 0)),
    6: ((0, 1), (-1, 0)),
    7: ((0, -1), (-1, 0)),
    8: ((0, -1), (1, 0)),
}


def stored_to_shown(raster: DatasetReader) -> tuple[int, ...] | None:
    """From stored pixels to shown ones, in the order of a GDAL geotransform. None if the picture is stored upright."""
    if (steps := _STEPS.get(_orientation(raster))) is None:
        return None
    (a, d), (b, e) = steps
    width, height = (raster.width, raster.height) if a else (raster.height, raster.width)
    return width * (a + b < 0), a, b, height * (d + e < 0), d, e


def upright_vrt(raster: DatasetReader) -> str | None:
    """The XML of a VRT that shows the picture upright, or None if it is stored so."""
    if (to_screen := stored_to_shown(raster)) is None:
        return None
    width, height = (raster.width, raster.height) if to_screen[1] else (raster.height, raster.width)
    root = vrt.new_vrt(width, height)
    root.set("subClass", "VRTWarpedDataset")
    vrt.add_tags(root, {key: value for key, value in raster.tags().items() if key.startswith("EXIF_Date")})
    options = SubElement(root, "GDALWarpOptions")
    vrt.add_text(options, SourceDataset=vrt.gdal_name(raster))
    SubElement(options, "Option", name="INIT_DEST").text = "0"
    transformer = SubElement(SubElement(options, "Transformer"), "GenImgProjTransformer")
    vrt.add_text(transformer, SrcGeoTransform=",".join(map(str, to_screen)), DstGeoTransform="0,1,0,0,0,1")
    mappings = SubElement(options, "BandList")
    for number in raster.indexes:
        SubElement(mappings, "BandMapping", src=str(number), dst=str(number))
        band = vrt.add_band_like(root, raster, number)
        band.set("subClass", "VRTWarpedRasterBand")
        vrt.add_text(band, NoDataValue=raster.nodata)
    return tostring(root, "unicode")


def _orientation(raster: DatasetReader) -> int:
    if raster.driver == "JPEG":
        stated = raster.tags().get("EXIF_Orientation", "")
        return int(stated) if stated.isdecimal() else 1
    if raster.driver not in ("GTiff", "PNG", "WEBP") or not Path(raster.name).is_file():
        return 1
    exif = Image.Exif()
    try:
        with open(raster.name, "rb") as file:
            if raster.driver == "GTiff":
                exif.load_from_fp(file)
            else:  # `Image.open` refuses large pictures, and `getexif` decodes a PNG
                reader = PngImagePlugin.PngImageFile if raster.driver == "PNG" else WebPImagePlugin.WebPImageFile
                exif.load(reader(file).info.get("exif", b""))
            return int(exif.get(ExifTags.Base.Orientation, 1))
    except OSError, SyntaxError, ValueError, struct.error:  # viewers pass over damaged EXIF too
        return 1
