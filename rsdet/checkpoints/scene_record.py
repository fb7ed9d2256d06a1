"""What a model file keeps of each scene that it was trained on."""

from typing import NamedTuple


class SceneRecord(NamedTuple):
    name: str
    split: str | None
    sketch: str | None  # a 64-bit hash of the picture, in hexadecimal
    area: str | None = None  # the part trained on, if not all: WKT, in shares of the width and height
    # Only format 2 wrote these, for a raster on the map: a short hash of its position, and one of its middle pixels.
    place: str | None = None
    digest: str | None = None
    landmarks: str | None = None  # by which clips and copies are recognised; see `datasets.landmarks`
