"""Text formats that flags, variables, annotations and reports share."""

import time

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


def timestamp(seconds: float | None = None) -> str:
    """A time, by default the present, as Kubernetes writes it."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
