"""What a model file keeps of each scene that it was trained on."""

import hashlib
import re
from typing import NamedTuple, Self
from urllib.parse import unquote

_DIGEST = re.compile(r"#[0-9a-f]{12}")
_SCENE_AND_WINDOW = re.compile(r"(.+?)((?:__\d*\.?\d+__\d+___\d+)*)", re.DOTALL)


class SceneRecord(NamedTuple):
    name: str
    split: str | None
    sketch: str | None  # a 64-bit hash of the picture, in hexadecimal
    area: str | None = None  # the part trained on, if not all: WKT, in shares of the width and height
    # Only format 2 wrote these, for a raster on the map: a short hash of its position, and one of its middle pixels.
    place: str | None = None
    digest: str | None = None
    landmarks: str | None = None  # by which clips and copies are recognised; see `datasets.landmarks`
    pixel_m: float | None = None  # roughly, for a raster that states it

    def concealed(self) -> Self:
        """Without its name, which often says where it is.

        Map sheets are named by a grid, so even a digest of the name would give way to trying every sheet. Only a plain
        picture keeps one, with the window if it is a tile.
        """
        if self.pixel_m or not (parts := _SCENE_AND_WINDOW.fullmatch(self.name)):
            return self._replace(name="")
        return self._replace(name=name_digest(parts[1]) + parts[2])


def name_digest(name: str) -> str:
    """Without the folders, which a name has only where another scene of its run shared it. A digest is its own."""
    if _DIGEST.fullmatch(name):
        return name
    plain = unquote(name).rpartition("/")[2].casefold()
    return "#" + hashlib.sha256(plain.encode(errors="replace")).hexdigest()[:12]
