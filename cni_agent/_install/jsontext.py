"""JSON as a container runtime reads it, with the place of each value in the text."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from cni_agent._base.errors import AgentError

MAX_BYTES = 4 << 20
MAX_DEPTH = 64

_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_BRACKET = re.compile(rf"{_STRING}|[\[\]{{}}]", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|[-+.\w]+", re.DOTALL)
_SPACE = re.compile(r"[ \t\r\n]*")
_BYTE_ORDER_MARKS = {b"\xef\xbb\xbf": "UTF-8", b"\xff\xfe": "UTF-16", b"\xfe\xff": "UTF-16"}


class InvalidConfig(AgentError):
    """A file that a runtime would not load."""

    def __init__(self, cause: str, text: str = "", offset: int | None = None) -> None:
        super().__init__(cause)
        self.position: tuple[int, int] | None = None
        if offset is not None:
            self.position = (text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))

    def located(self, name: str) -> str:
        place = f":{self.position[0]}:{self.position[1]}" if self.position else ""
        return f"{name}{place}: {self}"


class OpaqueConfig(InvalidConfig):
    """A file that we cannot judge. The runtime may well load it."""


class _BadNumber(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Span:
    """Where one member of an object, or one item of an array, has its value."""

    key: str | None
    start: int
    end: int


def _number(word: str) -> float:
    value = float(word)
    if not math.isfinite(value):
        raise _BadNumber(word)
    return value


def _integer(word: str) -> int:
    _number(word)
    return int(word)


_DECODER = json.JSONDecoder(parse_float=_number, parse_int=_integer, parse_constant=_number)


def decode(data: bytes) -> str:
    """The text of a file. Bytes that are not UTF-8 survive `encode`, since runtimes allow them in strings."""
    if len(data) > MAX_BYTES:
        raise OpaqueConfig(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            raise InvalidConfig(f"starts with a {encoding} byte order mark; save it as UTF-8 without one", "", 0)
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def load(text: str) -> Any:
    if not text.strip():
        raise InvalidConfig("the file is empty", text, 0)
    _check_depth(text)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InvalidConfig(f"not valid JSON: {_explain(error)}", text, error.pos) from None
    except _BadNumber as error:
        offset = next((m.start() for m in _WORD.finditer(text) if m.group().startswith(error.args[0])), 0)
        raise InvalidConfig("not valid JSON: not a finite number", text, offset) from None


def _check_depth(text: str) -> None:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    depth = 0
    for match in _BRACKET.finditer(text):
        first = text[match.start()]
        depth += (first in "[{") - (first in "]}")
        if depth > MAX_DEPTH:
            raise OpaqueConfig(f"nested deeper than the limit of {MAX_DEPTH}", text, match.start())


def _explain(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if not rest.strip():
        return "the file ends too early"
    if "\0" in rest[:2]:
        return "holds NUL bytes; save it as UTF-8"
    if rest.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if rest[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return f"a comma may not come before {rest[0]!r}"
    return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} (found {rest[0]!a})"


def _skip_space(text: str, offset: int) -> int:
    match = _SPACE.match(text, offset)
    assert match  # the pattern matches the empty string
    return match.end()


def spans(text: str, start: int = 0) -> list[Span]:
    """The members or items of the object or array at `start`, in text that `load` accepts."""
    offset = _skip_space(text, start)
    is_object = text[offset] == "{"
    offset = _skip_space(text, offset + 1)
    found = []
    while text[offset] not in "]}":
        key = None
        if is_object:
            key, offset = _DECODER.raw_decode(text, offset)
            offset = _skip_space(text, _skip_space(text, offset) + 1)
        _, end = _DECODER.raw_decode(text, offset)
        found.append(Span(key, offset, end))
        offset = _skip_space(text, end)
        if text[offset] == ",":
            offset = _skip_space(text, offset + 1)
    return found


def member_start(text: str, key: str, start: int = 0) -> int:
    """Where the value of `key` begins (the last, if it is repeated), or else where the object does."""
    return next((span.start for span in reversed(spans(text, start)) if span.key == key), _skip_space(text, start))
