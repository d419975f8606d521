"""The server that answers the plugin: accepts connections, and keeps its socket in place."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import structlog

from cni_agent._base.errors import AgentError, describe
from cni_agent._base.unix_socket import Listener
from cni_agent._plugin.channel import SOCKET_NAME
from cni_agent._plugin.protocol import Call
from cni_agent._plugin.responder import Responder
from cni_agent._plugin.workers import Workers

log = structlog.get_logger()

BEAT_SECONDS = 2.0
_SHORTAGE_PAUSE_SECONDS = 0.05


class PluginServer:
    """Listens from construction on; calls wait in the backlog until `serve` runs.

    `handle` returns for success or raises CallError. It may block, runs on many threads at once, and
    must leave its thread in the network namespace where it found it.
    `observe` gets each handled call's command, result ("success", "error" or "retry") and seconds.
    """

    def __init__(
        self,
        run_dir: Path,
        *,
        handle: Callable[[Call], None],
        report: Callable[[], dict[str, Any]],
        observe: Callable[[str, str, float], None],
    ) -> None:
        self._listener = Listener(run_dir / SOCKET_NAME, socket.SOCK_STREAM, backlog=4096)
        self._workers = Workers(Responder(handle, report, observe).respond)
        self._wake = os.eventfd(0)
        self._closing = threading.Event()
        self._close_once = threading.Lock()
        self._serving = threading.Lock()
        self._last_trouble = ""
        self.trouble = ""
        """Why the plugin cannot reach us, as of the last beat."""

    def serve(self, beat: Callable[[], None]) -> None:
        """Accept connections until `close`. `beat` is called every few seconds, busy or idle."""
        with self._serving:
            while not self._closing.is_set():
                self._stay_reachable()
                beat()
                self._accept_until(time.monotonic() + BEAT_SECONDS)

    def close(self) -> None:
        """Stop `serve`, from another thread, and remove the socket. Calls in progress still get a reply."""
        with self._close_once:
            if self._closing.is_set():
                return
            self._closing.set()
            os.eventfd_write(self._wake, 1)
            with self._serving:
                self._listener.close()
                self._workers.close()
                os.close(self._wake)

    def _stay_reachable(self) -> None:
        if self._listener.is_reachable():
            self.trouble = ""
            return
        try:
            if not self._listener.is_lost():
                raise AgentError(f"another process listens on {self._listener.path}")
            self._listener.renew()
        except AgentError as error:
            self.trouble = str(error)
            self._log_once("plugin.socket_lost", self.trouble)
            return
        self.trouble = ""
        log.warning("plugin.socket_restored", path=str(self._listener.path))

    def _accept_until(self, deadline: float) -> None:
        poller = select.poll()
        poller.register(self._listener.socket, select.POLLIN)
        poller.register(self._wake, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if not poller.poll(left * 1000) or self._closing.is_set():
                return
            try:
                self._accept()
            except (BlockingIOError, ConnectionError):
                continue
            except (OSError, RuntimeError) as error:  # out of descriptors or threads; the plugin waits
                self._log_once("plugin.accept_failed", describe(error))
                self._closing.wait(_SHORTAGE_PAUSE_SECONDS)

    def _accept(self) -> None:
        connection, _ = self._listener.socket.accept()
        try:
            self._workers.submit(connection)
        except RuntimeError:
            connection.close()
            raise
        self._last_trouble = ""

    def _log_once(self, event: str, cause: str) -> None:
        if cause != self._last_trouble:
            self._last_trouble = cause
            log.error(event, cause=cause)
