"""Parts of messages."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as `1 scene` or `1,200 scenes`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
