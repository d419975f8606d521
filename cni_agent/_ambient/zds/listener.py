"""The socket that ztunnel connects to, and its file."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cni_agent._base.errors import AgentError, describe

_MODE = 0o600  # ztunnel runs as root, and whoever connects is given every pod's namespace
_BACKLOG = 16
_MAX_ADDRESS_BYTES = 107


class Listener:
    """Binds and listens, replacing whatever file is at the path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.socket, self._file = _listen(path)
        except OSError as error:
            raise AgentError(f"cannot listen for ztunnel on {path}: {describe(error)}") from error

    def is_lost(self) -> bool:
        """Whether the path leads to no server. One that has taken it over, such as our successor, keeps it."""
        if self._is_ours():
            return False
        try:
            # A socket of another type learns whether anyone is bound there, and never reaches them.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker, _address(self._path) as address:
                asker.connect(address)
        except OSError as error:
            return isinstance(error, FileNotFoundError | ConnectionRefusedError)
        return False

    def close(self) -> None:
        if self._is_ours():
            with suppress(OSError):
                self._path.unlink()
        self.socket.close()

    def _is_ours(self) -> bool:
        try:
            return os.path.samestat(self._path.lstat(), self._file)
        except OSError:
            return False


def _listen(path: Path) -> tuple[socket.socket, os.stat_result]:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        os.fchmod(listener.fileno(), _MODE)  # Linux creates the file with the socket's own mode
        with _address(path) as address:
            listener.bind(address)
        listener.listen(_BACKLOG)
        return listener, path.lstat()
    except OSError:
        listener.close()
        raise


@contextmanager
def _address(path: Path) -> Iterator[str]:
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
