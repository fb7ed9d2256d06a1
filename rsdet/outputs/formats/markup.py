"""Users' text in XML."""

import re


def xml_text(text: str) -> str:
    """Without the control characters that XML cannot hold, even escaped."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", text)
