"""Private network namespaces that have no name on the machine and end with their last descriptor."""

import os
import subprocess
from contextlib import contextmanager

from cni_agent._base.libc import enter_netns, enter_new_netns
from tests.lab import needs

_CURRENT = "/proc/thread-self/ns/net"


@contextmanager
def _returning():
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        enter_netns(home)
        os.close(home)


class Namespace:
    """A new network namespace with `lo` up. Other processes reach it through `path`."""

    def __init__(self):
        needs.root()
        with _returning():
            enter_new_netns()
            self.fd = os.open(_CURRENT, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
        self.ip("link set lo up")

    @property
    def inode(self):
        return os.fstat(self.fd).st_ino

    @contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile belong to the namespace."""
        with _returning():
            enter_netns(self.fd)
            yield self

    def run(self, name, *args, check=True, **options):
        """Run a program inside, and return what it printed."""
        with self.entered():
            done = subprocess.run([needs.program(name), *args], capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, f"{name} {args}: {done.stdout}{done.stderr}"
        return done.stdout

    def ip(self, *commands):
        """Run `ip` commands inside, one per argument."""
        return self.run("ip", "-batch", "-", input="\n".join(commands) + "\n")

    def close(self):
        os.close(self.fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
