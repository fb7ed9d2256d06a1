"""The colours of classes and of changes, which previews, KML and QGIS styles share."""

import itertools
from collections.abc import Iterable

from pandas import DataFrame

from rsdet.outputs.provenance import Provenance

type Colour = tuple[int, int, int]

# Bright, to stand out on imagery.
_PALETTE = (
    (0, 230, 255), (255, 225, 0), (255, 60, 200), (255, 130, 0), (80, 255, 80), (255, 70, 70),
    (120, 150, 255), (190, 255, 190), (200, 120, 255), (255, 190, 190), (0, 190, 150), (255, 255, 255),
    (190, 220, 0), (210, 160, 90), (60, 110, 255), (255, 245, 170),
)  # fmt: skip
# Not red against green, which many people cannot tell apart.
CHANGE_COLOURS = {"arrived": (0, 230, 255), "left": (255, 130, 0), "stayed": (255, 255, 255), "unseen": (200, 120, 255)}


def class_colours(names: Iterable[str]) -> dict[str, Colour]:
    return dict(zip(dict.fromkeys(names), itertools.cycle(_PALETTE), strict=False))


def layer_colours(layer: DataFrame) -> tuple[str, dict[str, Colour]]:
    """The field to colour a layer by, and the colour of each of its values."""
    if "change" in layer:
        return "change", CHANGE_COLOURS
    provenance = Provenance.of(layer)
    present = layer["class"].dropna().unique() if "class" in layer else ()
    return "class", class_colours([*(provenance.classes if provenance else ()), *present])
