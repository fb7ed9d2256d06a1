"""Which bands make the picture."""

from collections.abc import Sequence
from dataclasses import dataclass

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from rsdet.errors import SettingsError
from rsdet.imagery.memory import source_name

MAX_BANDS = 128
_RGB = ("red", "green", "blue")
_WORLDVIEW_RGB = (5, 3, 2)


@dataclass(frozen=True)
class BandChoice:
    indexes: tuple[int, ...]  # from 1: red, green and blue, a single grey or palette band, or a model's own
    reason: str

    def __str__(self) -> str:
        return f"band{'s' * (len(self.indexes) > 1)} {','.join(map(str, self.indexes))} ({self.reason})"


def choose_bands(raster: DatasetReader, wanted: Sequence[int] | None = None) -> BandChoice:
    if wanted is not None:
        if not 0 < len(wanted) <= MAX_BANDS or not all(1 <= band <= raster.count for band in wanted):
            raise SettingsError(
                f"{source_name(raster.name)} has bands 1 to {raster.count}, so it cannot show "
                f"{','.join(map(str, wanted))}; set --bands to one of them, or to three as red,green,blue."
            )
        return BandChoice(tuple(wanted), "by --bands, here or in training")
    colours = [colour.name for colour in raster.colorinterp]
    described = [(text or "").strip().lower() for text in raster.descriptions]
    # Names go first: GDAL tags any three 8-bit bands as RGB unasked, but never names them.
    for names, reason in ((described, "by their names"), (colours, "the file's red, green and blue")):
        if all(colour in names for colour in _RGB):
            return BandChoice(tuple(names.index(colour) + 1 for colour in _RGB), reason)
    if raster.colorinterp[0] == ColorInterp.palette:
        return BandChoice((1,), "palette")
    count = raster.count - colours.count("alpha")
    if count == 1:
        return BandChoice((1,), "grey")
    guess = "a guess, as the file does not say which are red, green and blue; set --bands if it is wrong"
    if raster.count == 8:
        return BandChoice(_WORLDVIEW_RGB, f"WorldView's order: {guess}")
    return BandChoice((1, 2, 3) if count >= 3 else (1,), guess)
