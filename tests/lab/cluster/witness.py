"""A listener that probe.c can tell from any proxy by the handshake alone: it asks for small segments."""

import socket
import threading

PORT = 7
_SEGMENT_BYTES = 600


class Witness:
    """Listens in the caller's network namespace, and hangs up on everyone."""

    def __init__(self, address):
        self._listener = socket.socket()
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        self._listener.bind((address, PORT))
        self._listener.listen(4096)
        self._thread = threading.Thread(target=self._serve, name="witness", daemon=True)
        self._thread.start()

    def _serve(self):
        with self._listener:
            while self._listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                try:
                    self._listener.accept()[0].close()
                except OSError:
                    continue

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
