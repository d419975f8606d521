"""Telling the server's owner about changes, from a thread that may block without delaying any ztunnel."""

import threading
from collections.abc import Callable, Iterable

import structlog

log = structlog.get_logger()


class Notifier:
    """A pod that changes again before its turn is reported once."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback
        self._news = threading.Condition()
        self._uids: dict[str, None] = {}
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._run, name="zds-changes", daemon=True).start()

    def post(self, uids: Iterable[str]) -> None:
        with self._news:
            self._uids.update(dict.fromkeys(uids))
            self._news.notify()

    def stop(self) -> None:
        with self._news:
            self._stopped = True
            self._news.notify()

    def _run(self) -> None:
        while (uid := self._take()) is not None:
            try:
                self._callback(uid)
            except Exception:
                log.exception("ztunnel.change_handler_failed", uid=uid)

    def _take(self) -> str | None:
        with self._news:
            self._news.wait_for(lambda: self._uids or self._stopped)
            if self._stopped:
                return None
            uid = next(iter(self._uids))
            del self._uids[uid]
            return uid
