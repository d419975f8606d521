"""The ZDS server: it keeps every connected ztunnel in step with the pods that are enrolled."""

import itertools
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import structlog

from cni_agent._ambient.zds import messages
from cni_agent._ambient.zds.connection import Connection, Hangup, Unasked
from cni_agent._ambient.zds.messages import PeerFault, Workload
from cni_agent._ambient.zds.notifier import Notifier
from cni_agent._ambient.zds.progress import Progress, Wish
from cni_agent._base.errors import AgentError, describe, quote
from cni_agent._base.unix_socket import Listener
from cni_agent._capture.netns import Netns
from cni_agent._health import metrics
from cni_agent._health.state import Beat

__all__ = ["Workload", "ZdsServer"]

log = structlog.get_logger()


class ZdsServer:
    """Safe to call from any thread. No socket blocks, so the one lock is only ever held for a moment.

    `on_change` is called from a thread of its own, which begins with `serve`.
    """

    def __init__(
        self,
        path: Path,
        on_change: Callable[[str], None],
        *,
        hello_timeout: float = 5.0,
        ack_timeout: float = 5.0,
        first_retry: float = 0.1,
        longest_retry: float = 30.0,
        check_interval: float = 2.0,
        accept_interval: float = 0.2,
        max_connections: int = 8,
    ) -> None:
        self._path = path
        self._hello_timeout, self._ack_timeout = hello_timeout, ack_timeout
        self._first_retry, self._longest_retry = first_retry, longest_retry
        self._check_interval, self._accept_interval = check_interval, accept_interval
        self._max_connections = max_connections
        self._state = threading.Condition(threading.Lock())
        self._serving = threading.Lock()
        self._wishes: dict[str, Wish] = {}
        self._connections: list[Connection] = []
        self._numbers = itertools.count(1)
        self._notifier = Notifier(on_change)
        self._accept_at = 0.0
        self._bind_failure = ""
        self._closed = False
        self._listener = Listener(path, socket.SOCK_SEQPACKET, backlog=16)
        self._alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def put(self, workload: Workload, netns: Netns | None) -> None:
        """Have every ztunnel serve a pod. Without a namespace, one that already serves it is told to go on."""
        uid = workload.uid
        messages.add(workload)  # only to refuse, here, a pod that cannot be sent
        with self._state:
            if self._closed:
                raise AgentError("the agent is stopping")
            old = self._wishes.get(uid)
            held = old.netns if old else None
            is_held = held and netns and held.identity == netns.identity
            netns = _duplicate(netns) if netns and not is_held else held
            if old and old.workload == workload and netns is held:
                for progress in self._greeted():
                    progress.retry(uid)
            else:
                self._wishes[uid] = Wish(workload, netns)
                for progress in self._greeted():
                    if held and netns is held:
                        progress.removed(uid)  # ztunnel ignores new names for a namespace that it has
                    progress.changed(uid)
                if held and netns is not held:
                    held.close()
                self._announce([uid])
            self._send_now()

    def remove(self, uid: str) -> None:
        with self._state:
            if wish := self._wishes.pop(uid, None):
                if wish.netns:
                    wish.netns.close()
                for progress in self._greeted():
                    progress.removed(uid)
                self._announce([uid])
                self._send_now()

    def wait_acknowledged(self, uid: str, timeout: float) -> None:
        """Wait until the newest ztunnel serves the pod. A refusal ends the wait; an absent ztunnel may yet come."""

        def is_settled() -> bool:
            if uid not in self._wishes:
                return True
            newest = self._newest()
            return newest is not None and (newest.has(uid) or newest.has_given_up(uid))

        with self._state:
            for progress in self._greeted():
                progress.hurry(uid)
            self._state.wait_for(is_settled, timeout)
            if trouble := self._trouble(uid):
                raise AgentError(trouble)

    def trouble(self, uid: str) -> str:
        """Why the newest ztunnel is not known to serve the pod. Empty if it is."""
        with self._state:
            return self._trouble(uid)

    @property
    def connected(self) -> int:
        """How many ztunnels have said hello and are still there."""
        with self._state:
            return sum(1 for _ in self._greeted())

    def serve(self, beat: Beat) -> None:
        """Run until `close`. A ztunnel stops serving any pod that has not been `put` by the end of its snapshot."""
        with self._serving:
            if self._closed:
                return
            self._notifier.start()
            check_at = 0.0
            while not self._closed:
                if time.monotonic() >= check_at:
                    beat()
                    self._keep_listening()
                    check_at = time.monotonic() + self._check_interval
                self._turn(self._wait(check_at))

    def close(self) -> None:
        """ztunnel goes on serving its pods, and connects to the next agent."""
        with self._state:
            if self._closed:
                return
            self._closed = True
            os.eventfd_write(self._alarm, 1)
        self._notifier.stop()
        with self._serving, self._state:
            self._listener.close()
            os.close(self._alarm)
            for connection in self._connections:
                connection.socket.close()
            for wish in self._wishes.values():
                if wish.netns:
                    wish.netns.close()
            self._connections.clear()
            self._wishes.clear()
            metrics.ZTUNNEL_CONNECTED.set(0)
            self._state.notify_all()

    def _greeted(self) -> Iterator[Progress]:
        """The newest comes first."""
        return (each.progress for each in reversed(self._connections) if each.progress)

    def _newest(self) -> Progress | None:
        return next(self._greeted(), None)

    def _trouble(self, uid: str) -> str:
        if self._closed:
            return "the agent is stopping"
        if uid not in self._wishes:
            return "the pod has not been handed to ztunnel"
        if (newest := self._newest()) is None:
            return f"no ztunnel is connected to {self._path}"
        if newest.has(uid):
            return ""
        if refusal := newest.refusal(uid):
            return f"ztunnel refused the pod: {quote(refusal, 300)}"
        if self._wishes[uid].netns is None:
            return "the pod's network namespace has not been found, so ztunnel serves it only if it did before"
        return "ztunnel has not answered in time"

    def _announce(self, uids: Iterable[str]) -> None:
        self._state.notify_all()
        self._notifier.post(uids)

    def _send_now(self) -> None:
        """Spare the request a switch to the serving thread, which never sleeps past a new deadline."""
        for connection in self._connections:
            connection.advance(time.monotonic(), self._ack_timeout)
            if connection.fault:
                os.eventfd_write(self._alarm, 1)

    def _wait(self, check_at: float) -> set[int]:
        """The descriptors that can be read."""
        poll = select.poll()
        poll.register(self._alarm, select.POLLIN)
        with self._state:
            now = time.monotonic()
            moments = [check_at, now + self._ack_timeout]
            for connection in self._connections:
                poll.register(connection.socket, select.POLLIN)
                moments.append(connection.wake_at())
        if now >= self._accept_at:
            poll.register(self._listener.socket, select.POLLIN)
        else:
            moments.append(self._accept_at)
        return {fd for fd, _ in poll.poll(max(min(moments) - now, 0) * 1000)}

    def _turn(self, readable: set[int]) -> None:
        with self._state:
            now = time.monotonic()
            if self._alarm in readable:
                os.eventfd_read(self._alarm)
            for connection in list(self._connections):
                try:
                    if not connection.fault:
                        self._listen_to(connection, now)
                except PeerFault as fault:
                    connection.fault = fault
                connection.advance(now, self._ack_timeout)
                if connection.fault:
                    self._drop(connection)
            if self._listener.socket.fileno() in readable:
                self._accept(now)

    def _listen_to(self, connection: Connection, now: float) -> None:
        """Reading comes before the deadline: the delay may have been ours."""
        progress = connection.progress
        if (packet := connection.receive()) is None:
            if now < connection.deadline:
                return
            if progress and progress.in_flight:
                raise PeerFault(f"it did not answer {progress.in_flight.kind} within {self._ack_timeout:g} s")
            raise PeerFault(f"it did not say hello within {self._hello_timeout:g} s")
        connection.deadline = math.inf
        if progress is None:
            messages.check_hello(packet)
            connection.progress = Progress(
                self._wishes, first_retry=self._first_retry, longest_retry=self._longest_retry
            )
            log.info("ztunnel.connected", connection=connection.number, pods=len(self._wishes))
            self._recount()
        elif (request := progress.in_flight) is None:
            raise Unasked
        else:
            error = messages.read_ack(packet)
            is_news = error != progress.refusal(request.uid)
            progress.finish_request(request, error, now)
            if error and is_news:
                fields = {"request": request.kind, "uid": request.uid, "error": quote(error, 300)}
                log.warning("ztunnel.refused", connection=connection.number, **fields)
            if request.kind == "add":
                self._announce([request.uid])

    def _drop(self, connection: Connection) -> None:
        self._connections.remove(connection)
        if isinstance(connection.fault, Hangup) and connection.stage == "updates":
            log.info("ztunnel.disconnected", connection=connection.number)
        else:
            fields = {"during": connection.stage, "cause": str(connection.fault)}
            log.warning("ztunnel.dropped", connection=connection.number, **fields)
        connection.socket.close()
        if connection.progress:
            self._recount()

    def _recount(self) -> None:
        metrics.ZTUNNEL_CONNECTED.set(sum(1 for _ in self._greeted()))
        self._announce(self._wishes)

    def _accept(self, now: float) -> None:
        self._accept_at = now + self._accept_interval  # a ztunnel that we drop comes back at once
        try:
            accepted, _ = self._listener.socket.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.warning("ztunnel.accept_failed", cause=describe(error))
            self._accept_at = now + self._check_interval
            return
        accepted.setblocking(False)
        self._connections.append(Connection(accepted, next(self._numbers), now + self._hello_timeout))
        if len(self._connections) > self._max_connections:
            # The oldest that has not said hello goes, which is the newcomer if all the others have.
            surplus = next(each for each in self._connections if not each.progress)
            surplus.fault = PeerFault(f"there are already {self._max_connections} connections")
            self._drop(surplus)

    def _keep_listening(self) -> None:
        if not self._listener.is_lost():
            return
        try:
            self._listener.renew()
        except AgentError as error:
            if self._bind_failure != str(error):
                log.warning("ztunnel.socket_lost", cause=str(error))
            self._bind_failure = str(error)
            return
        self._bind_failure = ""
        log.warning("ztunnel.socket_restored", path=str(self._path))


def _duplicate(netns: Netns) -> Netns:
    try:
        return Netns(os.dup(netns.fileno()))
    except OSError as error:
        raise AgentError(f"cannot keep the pod's network namespace open: {describe(error)}") from error
