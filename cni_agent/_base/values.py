"""Text formats that flags, variables and annotations share."""

_TRUE = frozenset({"1", "t", "T", "true", "TRUE", "True"})
_FALSE = frozenset({"0", "f", "F", "false", "FALSE", "False"})


def parse_bool(text: str) -> bool | None:
    """A boolean as Istio spells it, or None for any other text."""
    text = text.strip()
    if text in _TRUE:
        return True
    return False if text in _FALSE else None


def split_list(text: str) -> tuple[str, ...]:
    """The items of a comma-separated list, trimmed, without the blank ones."""
    return tuple(item for part in text.split(",") if (item := part.strip()))
