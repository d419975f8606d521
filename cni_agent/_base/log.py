"""Log output: a fixed event name with fields, as readable text or as JSON."""

import contextlib
import logging
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict, Processor

from cni_agent._base.errors import UsageError, describe, quote
from cni_agent._base.values import split_list

AGENT_SCOPE = "cni-agent"
PLUGIN_SCOPE = "cni-plugin"
_LEVELS = {"debug": 10, "info": 20, "warn": 30, "warning": 30, "error": 40, "fatal": 50, "none": 60}


def parse_levels(text: str) -> dict[str, int]:
    """A level for each of our scopes, from `LEVEL` or `SCOPE:LEVEL,...`. Other Istio scopes are ignored."""
    given = {}
    for item in split_list(text):
        scope, _, level = (part.strip() for part in item.rpartition(":"))
        if level.lower() not in _LEVELS:
            raise ValueError(f"{quote(level)} is not one of debug, info, warn, error, fatal, none")
        given["default" if scope in ("", "all") else scope] = _LEVELS[level.lower()]
    return {scope: given.get(scope, given.get("default", logging.INFO)) for scope in (AGENT_SCOPE, PLUGIN_SCOPE)}


class _Sink:
    """Writes whole lines. A closed pipe or a full disk loses the line and stops nothing."""

    def __init__(self, streams: Sequence[TextIO]) -> None:
        self._streams = streams
        self._lock = threading.Lock()

    def write(self, line: str) -> None:
        text = line.encode(errors="backslashreplace").decode() + "\n"
        with self._lock:
            for stream in self._streams:
                with contextlib.suppress(OSError):
                    stream.write(text)
                    stream.flush()

    debug = info = warning = error = critical = write


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().error("library.error", library=record.name, detail=record.getMessage())


def _open(target: str) -> TextIO:
    if target in ("stdout", "stderr"):
        return sys.stdout if target == "stdout" else sys.stderr
    try:
        return Path(target).open("a", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--log_target: {target}: {describe(error)}") from None


def configure(levels: Mapping[str, int], *, as_json: bool, targets: Sequence[str]) -> None:
    streams = [_open(target) for target in targets or ["stdout"]]
    sink = _Sink(streams)

    def by_scope(_: Any, method: str, event: EventDict) -> EventDict:
        scope = event.pop("scope", AGENT_SCOPE)
        level = "error" if method == "exception" else method
        if _LEVELS[level] < levels[scope]:
            raise structlog.DropEvent
        if as_json:  # upstream's keys
            return {"level": level.removesuffix("ing"), "scope": scope, "msg": event.pop("event"), **event}
        return {"level": level, **event}

    processors: list[Processor] = [
        by_scope,
        structlog.processors.TimeStamper("iso", key="time" if as_json else "timestamp"),
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer()
        if as_json
        else structlog.dev.ConsoleRenderer(
            colors=all(stream.isatty() for stream in streams),
            sort_keys=False,
            pad_event_to=24,
            exception_formatter=structlog.dev.plain_traceback,
        ),
    ]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(min(*levels.values(), logging.CRITICAL)),
        logger_factory=lambda *_: sink,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.ERROR, handlers=[_LibraryHandler()], force=True)
