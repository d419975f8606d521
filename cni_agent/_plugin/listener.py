"""The listening socket and its file in the run directory."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from cni_agent._base.errors import AgentError, describe
from cni_agent._plugin.channel import SOCKET_NAME, socket_address

_MODE = 0o600
_BACKLOG = 4096


class Listener:
    """Binds and listens, replacing whatever file has the socket's name."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / SOCKET_NAME
        try:
            self.socket = _listen(self.path)
            self._file = self.path.lstat()
        except OSError as error:
            raise AgentError(f"cannot listen on {self.path}: {describe(error)}") from error

    def reachable(self) -> bool:
        """Whether the path still leads to this socket."""
        try:
            return os.path.samestat(self.path.lstat(), self._file)
        except OSError:
            return False

    def close(self) -> None:
        if self.reachable():  # a file that has replaced ours is not ours to remove
            with suppress(OSError):
                self.path.unlink()
        self.socket.close()


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        os.fchmod(listener.fileno(), _MODE)  # Linux creates the file with the socket's own mode
        with socket_address(path.parent) as address:
            listener.bind(address)
        path.chmod(_MODE)  # the umask may have taken more away
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener
