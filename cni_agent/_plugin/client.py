"""Asking a running agent for its report."""

import socket
import struct
import time
from pathlib import Path
from typing import Any

from cni_agent._base.errors import AgentError, describe
from cni_agent._base.unix_socket import address_of
from cni_agent._plugin import channel, protocol


class AgentAway(AgentError):
    """No agent listens in the run directory."""


def ask_report(run_dir: Path, timeout: float = 5.0) -> dict[str, Any]:
    """What the agent's `report` gave. Raises AgentAway if nobody listens, and AgentError for other faults."""
    path = run_dir / channel.SOCKET_NAME
    try:
        reply = protocol.decode(_exchange(run_dir, protocol.encode(command=protocol.REPORT), timeout))
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise AgentAway(f"no agent listens on {path}") from None
    except (TimeoutError, BlockingIOError):
        raise AgentError(f"the agent on {path} did not reply within {timeout:g} s") from None
    except (OSError, AgentError) as error:
        raise AgentError(f"cannot ask the agent on {path}: {describe(error)}") from None
    report = reply.get("report")
    if reply.get("ok") is not True or not isinstance(report, dict):
        raise AgentError(f"the agent on {path} gave no report: {reply.get('msg') or 'it did not say why'}")
    return report


def _exchange(run_dir: Path, request: bytes, timeout: float) -> bytes:
    deadline = time.monotonic() + timeout
    with socket.socket(socket.AF_UNIX) as connection:
        # Under `settimeout`, connecting to a full backlog fails at once; under this option it waits.
        timeval = struct.pack("ll", *divmod(max(int(timeout * 1e6), 1), 1_000_000))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        with address_of(run_dir / channel.SOCKET_NAME) as address:
            connection.connect(address)
        if not channel.trusted(uid := channel.peer_uid(connection)):
            raise AgentError(f"the listener has UID {uid}, which is neither root nor ours")
        connection.sendall(request, socket.MSG_NOSIGNAL)
        connection.shutdown(socket.SHUT_WR)
        if reply := channel.receive(connection, deadline):
            return reply
    raise AgentError("it closed the connection without a reply")
