"""One list and watch, kept as small records."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import structlog

from cni_agent._base.pacing import backoff
from cni_agent._cluster import streams
from cni_agent._cluster.api import Answer, Api, ApiError, Json, Request, path_of

_T = TypeVar("_T")

STUCK_AFTER = 600.0
# While any object of the kind changes, the server sends a bookmark each minute. So a longer silence means a dead
# connection, or else that nothing changes, which is usual for namespaces even in the largest cluster.
_SILENCE_SECONDS = {"pods": 75.0, "nodes": 75.0, "namespaces": 300.0}
_LIST_SILENCE_SECONDS = 20.0
_WATCH_SECONDS = (600, 1200)
_SOUND_WATCH_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 20.0
_EXPIRED = 410
_TOO_NEW = "Too large resource version"  # Its status, 504, is also that of any time-out.

log = structlog.get_logger()


class Watch(Generic[_T]):
    """`on_change(old, new)` and `on_state()` run on the watch's thread and must not block."""

    def __init__(
        self,
        api: Api,
        resource: str,
        read: Callable[[Json], _T],
        *,
        field_selector: str = "",
        metadata_only: bool = False,
        on_change: Callable[[_T | None, _T | None], None],
        on_state: Callable[[], None],
    ) -> None:
        self.resource = resource
        self.synced = threading.Event()
        """Set for good by the first list."""
        self.error: ApiError | None = None
        """Why the records may be out of date now."""
        self.records: dict[str, _T] = {}
        """By `namespace/name`, or by name. Other threads may look one up or copy them all."""
        self._api = api
        self._read = read
        self._selector = {"fieldSelector": field_selector} if field_selector else {}
        self._metadata_only = metadata_only
        self._on_change = on_change
        self._on_state = on_state
        self._version = "0"  # Any will do, so the server answers from its cache.
        self._needs_list = True
        self._answer: Answer | None = None

    def reconnect(self) -> None:
        """Give up a watch that has died without a sign. A server that lacks our version is silent too, so list."""
        self._needs_list = True
        if answer := self._answer:
            answer.interrupt()

    def run(self, beat: Callable[[], None]) -> None:
        failures = 0
        while True:
            beat()
            started, pause = time.monotonic(), 0.0
            try:
                if self._needs_list:
                    self._list(beat)
                started = time.monotonic()
                self._watch(beat)
            except ApiError as error:
                pause = error.retry_after
                self._handle(error)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                self._handle(ApiError(f"the API server's answer cannot be read: {error!r:.200}"))
            was_sound = self.error is None and time.monotonic() - started >= _SOUND_WATCH_SECONDS
            failures = 1 if was_sound else failures + 1
            time.sleep(pause * random.uniform(1.0, 1.5) + backoff(failures, first=0.1, most=_MAX_BACKOFF_SECONDS))

    def _handle(self, error: ApiError) -> None:
        was_open, self._answer = self._answer is not None, None
        if error.status == _EXPIRED or _TOO_NEW in str(error):
            if self._needs_list and self._version != "0":  # The server lacks our version, as after a restore.
                self._version = ""
            self._needs_list = True
        if error.status == _EXPIRED or (was_open and error.status == 0):
            log.debug("cluster.watch_ended", resource=self.resource, cause=str(error))
        else:
            self._set_error(error)

    def _set_error(self, error: ApiError | None) -> None:
        previous, self.error = self.error, error
        if str(previous) != str(error):
            if error is None:
                log.info("cluster.reconnected", resource=self.resource)
            self._on_state()

    def _request(self, kind: str, query: Mapping[str, str]) -> Request:
        partial = f"application/json;as={kind};g=meta.k8s.io;v=v1," if self._metadata_only else ""
        query = {**self._selector, **query}
        return Request("GET", path_of(self.resource), query=query, accept=f"{partial}application/json")

    def _list(self, beat: Callable[[], None]) -> None:
        query = {"resourceVersion": self._version, "resourceVersionMatch": "NotOlderThan"} if self._version else {}
        fresh, version = {}, None
        request = self._request("PartialObjectMetadataList", query)
        with self._api.open(request, timeout=_LIST_SILENCE_SECONDS) as answer:
            for member, value in streams.list_members(answer.chunks()):
                beat()
                if member == "item":
                    fresh[_key(value)] = self._read(value)
                elif member == "metadata":
                    version = value["resourceVersion"]
        if not version:
            raise ValueError("the list has no version")
        stale, self.records = self.records, fresh
        self._version, self._needs_list = version, False
        for key in stale.keys() | fresh.keys():
            if stale.get(key) != fresh.get(key):
                self._on_change(stale.get(key), fresh.get(key))
        if not self.synced.is_set():
            self.error = None
            self.synced.set()
            self._on_state()

    def _watch(self, beat: Callable[[], None]) -> None:
        query = {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(random.randint(*_WATCH_SECONDS)),
        }
        request = self._request("PartialObjectMetadata", query)
        with self._api.open(request, timeout=_SILENCE_SECONDS[self.resource]) as answer:
            self._answer = answer
            self._set_error(None)
            for event in streams.watch_events(answer.chunks()):
                beat()
                self._apply(event["type"], event["object"])
        self._answer = None

    def _apply(self, kind: str, raw: Json) -> None:
        if kind == "ERROR":
            raise ApiError(f"the API server ended the watch: {raw.get('message')}", raw.get("code", 500))
        if kind == "DELETED":
            if (old := self.records.pop(_key(raw), None)) is not None:
                self._on_change(old, None)
        elif kind != "BOOKMARK":
            old, new = self.records.get(_key(raw)), self._read(raw)
            self.records[_key(raw)] = new
            if old != new:
                self._on_change(old, new)
        self._version = raw["metadata"]["resourceVersion"]


def _key(raw: Json) -> str:
    metadata = raw["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if metadata.get("namespace") else str(metadata["name"])
