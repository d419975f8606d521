"""Threads for connections, so that none waits for another."""

import queue
import socket
import threading
from collections.abc import Callable


class Workers:
    """One standing thread takes a connection if it is free; otherwise a new thread does, and then ends.

    Most calls come one at a time, and starting a thread would be a large part of their cost.
    """

    def __init__(self, work: Callable[[socket.socket], None]) -> None:
        self._work = work
        self._busy = threading.Lock()
        self._next: queue.SimpleQueue[socket.socket | None] = queue.SimpleQueue()
        threading.Thread(target=self._stand_by, name="plugin-standing", daemon=True).start()

    def submit(self, connection: socket.socket) -> None:
        """Raises RuntimeError if a thread is needed and cannot be started."""
        if self._busy.acquire(blocking=False):
            self._next.put(connection)
        else:
            threading.Thread(target=self._work, args=(connection,), name="plugin-call", daemon=True).start()

    def close(self) -> None:
        """Let the standing thread end once it has finished its work."""
        self._next.put(None)

    def _stand_by(self) -> None:
        while (connection := self._next.get()) is not None:
            self._work(connection)
            self._busy.release()  # skipped if the work raises, so nothing is queued for a dead thread
