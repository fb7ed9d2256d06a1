"""The values of --dataset: each one's classes, and the rules by which its benchmark is scored."""

from dataclasses import dataclass

from rsdet.classes import DIOR_CLASSES, DOTA_15_CLASSES, DOTA_20_CLASSES, DOTA_CLASSES, FAIR1M_CLASSES, class_key
from rsdet.errors import SettingsError


@dataclass(frozen=True)
class Layout:
    name: str
    classes: tuple[str, ...] = ()
    version: str | None = None  # of DOTA, whose downloads hold several sets of labels
    # The DOTA devkit takes quadrilaterals as drawn, needs an IoU above the threshold, and ignores
    # difficult objects. mmrotate fits rectangles, accepts an equal IoU, and counts every object.
    devkit_rules: bool = True
    fit_px: int | None = None  # images are resized so that their longer side is this


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("dota", DOTA_CLASSES),
        Layout("dota1.0", DOTA_CLASSES, "1.0"),
        Layout("dota1.5", DOTA_15_CLASSES, "1.5"),
        Layout("dota2.0", DOTA_20_CLASSES, "2.0"),
        Layout("fair1m", FAIR1M_CLASSES),
        Layout("hrsc2016", ("ship",), devkit_rules=False, fit_px=800),
        Layout("hrsc2016-fine", devkit_rules=False, fit_px=800),
        Layout("dior-r", DIOR_CLASSES, devkit_rules=False, fit_px=800),
        Layout("yolo"),
        Layout("coco"),
        Layout("rolabelimg"),
        Layout("layer"),
    )
}
_OTHER_NAMES = {"hrsc": "hrsc2016", "dior": "dior-r", "yoloobb": "yolo", "dota1": "dota1.0", "dota2": "dota2.0"}


def layout_named(name: str) -> Layout:
    key = class_key(name).replace("dotav", "dota")
    known = {class_key(layout): layout for layout in LAYOUTS} | _OTHER_NAMES
    if key not in known:
        raise SettingsError(f"--dataset cannot be {name!r}; choose from {', '.join(LAYOUTS)}.")
    return LAYOUTS[known[key]]
