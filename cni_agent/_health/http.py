"""Serves /healthz, /readyz, /metrics and, to this machine only, /status."""

import asyncio
import contextlib
import ipaddress
import json
import socket
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from cni_agent._base.errors import Problem
from cni_agent._health import metrics
from cni_agent._health.state import Health

_CLIENT_SECONDS = 10.0
_MAX_CLIENTS = 128
_BACKLOG = 1024
_MAX_HEAD_BYTES = 16 << 10
_TEXT = "text/plain; charset=utf-8"

_Answer = tuple[HTTPStatus, str, bytes]


def listen(address: str, port: int) -> socket.socket:
    """A listening socket. An empty address means all of them, in both families where the node has both."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


class HealthServer:
    def __init__(self, health: Health, report: Callable[[], dict[str, Any]]) -> None:
        self._health = health
        self._report = report
        self._clients: dict[asyncio.StreamWriter, None] = {}
        metrics.READY.set_function(lambda: not health.blockers())

    async def start(self, listener: socket.socket) -> asyncio.Server:
        # asyncio takes one number for the kernel's queue and for how many it accepts at a time; we want two.
        server = await asyncio.start_server(
            self._serve, sock=listener, limit=_MAX_HEAD_BYTES, backlog=_MAX_CLIENTS // 4
        )

        listener.listen(_BACKLOG)
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest client makes room, so silent ones use up neither our descriptors nor a probe's turn.
        if len(self._clients) >= _MAX_CLIENTS:
            self._drop(next(iter(self._clients)))
        self._clients[writer] = None
        with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            async with asyncio.timeout(_CLIENT_SECONDS):
                request = await reader.readuntil(b"\n")
                while (await reader.readuntil(b"\n")).strip():
                    pass
                writer.write(self._respond(request, writer.get_extra_info("peername")))
                writer.close()
                await writer.wait_closed()
        self._drop(writer)

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._clients.pop(writer, None)
        writer.transport.abort()

    def _respond(self, request: bytes, peer: tuple[str, ...] | None) -> bytes:
        words = request.decode("latin-1").split()
        if len(words) != 3:
            status, kind, body = _plain(HTTPStatus.BAD_REQUEST)
        elif words[0] not in ("GET", "HEAD"):
            status, kind, body = _plain(HTTPStatus.METHOD_NOT_ALLOWED)
        else:
            status, kind, body = self._route(words[1].partition("?")[0], peer)
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if words[:1] == ["HEAD"] else body)

    def _route(self, path: str, peer: tuple[str, ...] | None) -> _Answer:
        if path == "/healthz":
            return _verdict(self._health.faults())
        if path == "/readyz":
            return _verdict(self._health.blockers())
        if path == "/metrics":
            return HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.render()
        if path == "/status" and peer and ipaddress.ip_address(peer[0].removeprefix("::ffff:")).is_loopback:
            return HTTPStatus.OK, "application/json", json.dumps(self._report()).encode()
        return _plain(HTTPStatus.NOT_FOUND)


def _plain(status: HTTPStatus) -> _Answer:
    return status, _TEXT, f"{status.phrase}\n".encode()


def _verdict(problems: Sequence[Problem]) -> _Answer:
    if not problems:
        return HTTPStatus.OK, _TEXT, b"ok\n"
    body = "".join(f"{problem.reason}: {problem}\n" for problem in problems)
    return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, body.encode(errors="backslashreplace")
