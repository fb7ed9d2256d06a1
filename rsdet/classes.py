"""Class names, which match across spellings."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

from rsdet.errors import SettingsError

type Aliases = str | Iterable[str] | Mapping[str, str] | None

# Objects without a direction: turning the picture does not turn their boxes.
ROUND_CLASSES = ("storage-tank", "roundabout")

DOTA_CLASSES = (
    "plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship",
    "tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor",
    "swimming-pool", "helicopter",
)  # fmt: skip
DOTA_15_CLASSES = (*DOTA_CLASSES, "container-crane")
DOTA_20_CLASSES = (*DOTA_15_CLASSES, "airport", "helipad")
DIOR_CLASSES = (
    "airplane", "airport", "baseballfield", "basketballcourt", "bridge", "chimney", "expressway-service-area",
    "expressway-toll-station", "dam", "golffield", "groundtrackfield", "harbor", "overpass", "ship", "stadium",
    "storagetank", "tenniscourt", "trainstation", "vehicle", "windmill",
)  # fmt: skip
FAIR1M_CLASSES = (
    "Boeing737", "Boeing777", "Boeing747", "Boeing787", "A321", "A220", "A330", "A350", "C919", "ARJ21",
    "other-airplane", "Passenger Ship", "Motorboat", "Fishing Boat", "Tugboat", "Engineering Ship",
    "Liquid Cargo Ship", "Dry Cargo Ship", "Warship", "other-ship", "Small Car", "Bus", "Cargo Truck", "Dump Truck",
    "Van", "Trailer", "Tractor", "Truck Tractor", "Excavator", "other-vehicle", "Baseball Field",
    "Basketball Court", "Football Field", "Tennis Court", "Roundabout", "Intersection", "Bridge",
)  # fmt: skip


def class_key(name: str) -> str:
    """Equal for `storage tank`, `Storage-Tank` and `storagetank`, but not for `1-11` and `11-1`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return (
        re.sub(r"(?<=\d)([-_,;\s])+(?=\d)|^(-)(?=\d)|[-_,;\s]", lambda gap: "-" * bool(gap.lastindex), folded) or folded
    )


class ClassList:
    """Names in order, each in the spelling that came first."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._by_key: dict[str, int] = {}
        self._by_spelling: dict[str, int] = {}
        for name in names:
            self.add(name)

    def add(self, name: str) -> int:
        if name not in self._by_spelling:
            index = self._by_spelling[name] = self._by_key.setdefault(class_key(name), len(self.names))
            if index == len(self.names):
                self.names.append(name)
        return self._by_spelling[name]

    def find(self, name: str) -> int:
        """The class's index, or -1."""
        return self._by_key.get(class_key(name), -1)

    def __contains__(self, name: str) -> bool:
        return self.find(name) >= 0


class ClassAliases:
    """Renames classes. Takes `boat=ship`, several of those in a list or between commas, or a mapping."""

    def __init__(self, aliases: Aliases = None) -> None:
        if isinstance(aliases, Mapping):
            pairs = [[str(old), str(new)] for old, new in aliases.items()]
        else:
            text = aliases if isinstance(aliases, str) else ",".join(aliases or ())
            pairs = [entry.split("=") for entry in text.split(",") if entry.strip()]
        self.renames: dict[str, str] = {}  # as typed
        self._by_key: dict[str, str] = {}
        for pair in pairs:
            if len(pair) != 2 or not all(name.strip() for name in pair):
                raise SettingsError(f"The class alias {'='.join(pair)!r} is not OLD=NEW; write it like boat=ship.")
            old, new = (name.strip() for name in pair)
            if class_key(self._by_key.setdefault(class_key(old), new)) != class_key(new):
                raise SettingsError(f"The class {old!r} has two aliases, {self(old)!r} and {new!r}; keep one.")
            self.renames[old] = new

    def __call__(self, name: str) -> str:
        """The class's new name. Aliases do not chain, so two classes can swap names."""
        return self._by_key.get(class_key(name), name)
