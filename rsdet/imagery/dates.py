"""The day on which a raster was taken, where its metadata or its name says so."""

import re
from contextlib import suppress
from datetime import date
from pathlib import PurePath

from rasterio.io import DatasetReader

from rsdet.support.redaction import is_remote

# TIFFTAG_DATETIME is left out: it says when the file was written.
_DATE_TAGS = (
    *("acquisitiondatetime", "acquisition_datetime", "acquisition_date", "acquisitiondate", "acquisition_time"),
    *("acquired", "date_acquired", "sensing_time", "product_start_time", "imaging_date", "datetime", "start_datetime"),
    *("nitf_idatim", "exif_datetimeoriginal"),
)
_GDAL_NITF_DEFAULT = "20021216151629"  # which GDAL writes when it is given no date
_DAY = r"(?<!\d)((?:19|20)\d\d)([-_:./]?)(\d\d)\2(\d\d)(?:\d{6,7})?(?!\d)"


def acquisition_date(raster: DatasetReader, name: str) -> date | None:
    # Vendors keep the date in side files, and asking a server for every kind would take dozens of requests.
    beside = {} if is_remote(raster.name) else raster.tags(ns="IMAGERY")
    tags = {key.lower(): value for key, value in (raster.tags() | beside).items()}
    stated = [tags[key] for key in _DATE_TAGS if tags.get(key, _GDAL_NITF_DEFAULT) != _GDAL_NITF_DEFAULT]
    for text in (*stated, PurePath(name).name):
        for year, _, month, day in re.findall(_DAY, text):
            with suppress(ValueError):
                return date(int(year), int(month), int(day))
    return None
