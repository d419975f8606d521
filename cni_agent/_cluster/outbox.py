"""Writes to the API in the background, so that no pod and no audit waits for one."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import structlog

from cni_agent._base.pacing import backoff
from cni_agent._cluster.api import Api, ApiError, Request

_ATTEMPTS = 5
_MAX_WAITING = 5000
_IDLE_SECONDS = 10.0
_GONE = (404, 409)

log = structlog.get_logger()


@dataclass(slots=True)
class Write:
    """A newer write with the same key replaces this one. An equal one is dropped for `quiet_for` seconds."""

    key: Hashable
    variant: object
    request: Request
    quiet_for: float
    done: Callable[[ApiError | None], None] | None = None
    failures: int = 0


class Outbox:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, Write] = {}
        self._recent: dict[Hashable, tuple[object, float]] = {}
        self._tidied_at = time.monotonic()
        self._last_complaint = (0, "")

    def has_sent(self, key: Hashable, variant: object) -> bool:
        recent = self._recent.get(key)
        return recent is not None and recent[0] == variant and time.monotonic() < recent[1]

    def send(self, write: Write) -> None:
        with self._changed:
            if not self.has_sent(write.key, write.variant) and len(self._waiting) < _MAX_WAITING:
                self._recent[write.key] = (write.variant, time.monotonic() + write.quiet_for)
                self._waiting[write.key] = write
                self._changed.notify()

    def run(self, beat: Callable[[], None]) -> None:
        while True:
            beat()
            with self._changed:
                self._tidy()
                if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                    continue
                write = self._waiting.pop(next(iter(self._waiting)))
            self._attempt(write)

    def _tidy(self) -> None:
        if (now := time.monotonic()) - self._tidied_at >= _IDLE_SECONDS:
            self._recent = {key: recent for key, recent in self._recent.items() if now < recent[1]}
            self._tidied_at = now

    def _attempt(self, write: Write) -> None:
        failure = None
        try:
            self._api.call(write.request)
        except ApiError as error:
            failure = error
            write.failures += 1
            if error.may_pass and write.failures < _ATTEMPTS:
                with self._changed:
                    self._waiting.setdefault(write.key, write)
                time.sleep(min(30.0, error.retry_after) + backoff(write.failures, first=0.5, most=5.0))
                return
            self._complain(write.request, error)
        if write.done is not None:
            write.done(failure)

    def _complain(self, request: Request, error: ApiError) -> None:
        complaint = (error.status, request.method)
        if error.status not in _GONE and complaint != self._last_complaint:
            self._last_complaint = complaint
            log.warning("cluster.write_failed", method=request.method, path=request.path, cause=str(error))
