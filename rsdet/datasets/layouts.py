"""The values of --dataset: a format, a benchmark's classes and rules of scoring, and conventions to read by."""

from dataclasses import dataclass
from itertools import chain

from rsdet.classes import DIOR_CLASSES, DOTA_15_CLASSES, DOTA_20_CLASSES, DOTA_CLASSES, FAIR1M_CLASSES, class_key
from rsdet.datasets.formats import FORMATS
from rsdet.errors import SettingsError


@dataclass(frozen=True)
class Layout:
    name: str
    format: str  # a key of `FORMATS`
    classes: tuple[str, ...] = ()
    version: str | None = None  # of DOTA, whose downloads hold several sets of labels
    # The DOTA devkit takes quadrilaterals as drawn, needs an IoU above the threshold, and ignores
    # difficult objects. mmrotate fits rectangles, accepts an equal IoU, and counts every object.
    devkit_rules: bool = True
    fit_px: int | None = None  # images are resized so that their longer side is this


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("dota", "dota", DOTA_CLASSES),
        Layout("dota1.0", "dota", DOTA_CLASSES, "1.0"),
        Layout("dota1.5", "dota", DOTA_15_CLASSES, "1.5"),
        Layout("dota2.0", "dota", DOTA_20_CLASSES, "2.0"),
        Layout("fair1m", "voc", FAIR1M_CLASSES),
        Layout("hrsc2016", "voc", ("ship",), devkit_rules=False, fit_px=800),
        Layout("hrsc2016-fine", "voc", devkit_rules=False, fit_px=800),
        Layout("dior-r", "voc", DIOR_CLASSES, devkit_rules=False, fit_px=800),
        Layout("rolabelimg", "voc"),
        *(Layout(name, name) for name in (*FORMATS, "layer") if name != "dota"),
    )
}
_OTHER_NAMES = {
    "hrsc": "hrsc2016", "dior": "dior-r", "yoloobb": "yolo", "dota1": "dota1.0", "dota2": "dota2.0",
    "pascalvoc": "voc", "xanylabeling": "labelme",
}  # fmt: skip
# What a file may leave open. The user can state one word of each group.
CONVENTIONS = (
    ("degrees", "radians"),
    ("clockwise", "anticlockwise"),
    ("centre", "corner"),
    ("as-shown", "as-stored", "resized"),
)
_OTHER_WORDS = {"center": "centre", "counterclockwise": "anticlockwise", "ccw": "anticlockwise", "cw": "clockwise"}


def parse_dataset(text: str | None) -> tuple[Layout | None, frozenset[str]]:
    """The layout and the conventions in a value of --dataset, such as `coco,corner,radians`. Each is optional."""
    names = {class_key(name): name for name in (*LAYOUTS, *chain(*CONVENTIONS))} | _OTHER_NAMES | _OTHER_WORDS
    words = set()
    for word in filter(str.strip, (text or "").split(",")):
        if (key := class_key(word).replace("dotav", "dota")) not in names:
            raise SettingsError(
                f"--dataset cannot be {word!r}; choose from {', '.join(LAYOUTS)}, and after commas, from "
                f"{', '.join(chain(*CONVENTIONS))}."
            )
        words.add(names[key])
    for group in (LAYOUTS, *CONVENTIONS):
        if len(rivals := sorted(words.intersection(group))) > 1:
            raise SettingsError(f"--dataset cannot be both {rivals[0]} and {rivals[1]}; keep one.")
    return next((LAYOUTS[word] for word in words if word in LAYOUTS), None), frozenset(words - LAYOUTS.keys())
