"""Input that was passed over, so that nothing is dropped in silence."""

import logging
from collections import defaultdict

log = logging.getLogger(__name__)

_PLACES_SHOWN = 10


class Skipped:
    """Everything that was passed over, by reason."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = defaultdict(dict)  # in order, and each once

    @property
    def places(self) -> dict[str, list[str]]:
        return {reason: list(places) for reason, places in self._places.items()}

    def add(self, reason: str, *places: object) -> None:
        if places:
            self._places[reason] |= dict.fromkeys(map(str, places))

    def report(self) -> None:
        for reason, places in self.places.items():
            more = f", and {len(places) - _PLACES_SHOWN:,} more" if len(places) > _PLACES_SHOWN else ""
            log.warning("Skipped %s (%s): %s%s.", reason, f"{len(places):,}", ", ".join(places[:_PLACES_SHOWN]), more)

    def as_text(self) -> str:
        return "".join(f"{place}: {reason}\n" for reason, places in self.places.items() for place in places)
