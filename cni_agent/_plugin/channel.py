"""The agent's Unix socket: where it is, who is at the other end, and reading one message."""

import array
import os
import socket
import struct
import time

from cni_agent._plugin.protocol import DECODING_FAILURE, MAX_MESSAGE_BYTES, CallError

SOCKET_NAME = "agent.sock"

_CHUNK_BYTES = 1 << 14
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)
_CREDENTIALS = struct.Struct("iII")  # PID, UID, GID
_ROOM_FOR_ONE_FD = socket.CMSG_LEN(array.array("i").itemsize)


def peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def trusted(uid: int) -> bool:
    return uid == 0 or uid == os.geteuid()


def receive(connection: socket.socket, deadline: float, fds: list[int] | None = None) -> bytes:
    """Read until the peer stops writing. The first descriptor joins `fds`, for the caller to close."""
    chunks: list[bytes] = []
    size = 0
    while True:
        room = _ROOM_FOR_ONE_FD if fds == [] else 0  # the kernel closes those that find no room
        try:  # On a blocking socket this spares a call whose bytes are there already the cost of a timeout.
            chunk, controls, _, _ = connection.recvmsg(_CHUNK_BYTES, room, _RECEIVE_FLAGS)
        except BlockingIOError:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            continue
        for level, kind, data in controls:
            if fds is not None and (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                fds.extend(array.array("i", data))
        if not chunk:
            return b"".join(chunks)
        if connection.timeout is not None:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_MESSAGE_BYTES:
            raise CallError(f"the message is larger than {MAX_MESSAGE_BYTES >> 20} MiB", code=DECODING_FAILURE)
