"""A cluster's directory and cgroup, which are removed however their owner ends.

A janitor process waits on a pipe from the owner. When the pipe closes, it kills what is in the cgroup and
removes both. If the janitor is killed too, the next enclosure removes what was left.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.lab import needs
from tests.lab.wait import until

_PREFIX = "cni-agent-cluster-"
_PARENT = Path("/tmp")  # not TMPDIR: a node covers /var, /opt and /run, and socket paths must stay short
_NOTE = "cgroup-path"


class Enclosure:
    def __init__(self):
        needs.root()
        parent_cgroup = _own_cgroup()
        _remove_abandoned()
        self.directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_PARENT))
        self.cgroup = parent_cgroup / self.directory.name
        lock = os.open(self.directory, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        (self.directory / _NOTE).write_text(str(self.cgroup))
        self._janitor = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as enclosure; enclosure.janitor()", self.directory],
            cwd=needs.REPO,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock],
            start_new_session=True,
        )
        os.close(lock)
        try:
            self.cgroup.mkdir()
        except OSError as error:
            self.close()
            needs.lacking(f"needs to make a cgroup: {error}")

    def launcher(self, group):
        """The start of a command line that runs the rest in the named child cgroup."""
        (self.cgroup / group).mkdir(exist_ok=True)
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.cgroup / group / "cgroup.procs")]

    def kill(self, group):
        """Kill everything in a child cgroup at one stroke."""
        _remove_cgroup(self.cgroup / group)

    def close(self):
        self._janitor.stdin.close()
        assert self._janitor.wait(120) == 0, f"could not remove {self.directory}"


def _own_cgroup():
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    root = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    if not root:
        needs.lacking("needs a cgroup2 hierarchy")
    own = next(line for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::"))
    return Path(root + own.removeprefix("0::"))


def _remove_cgroup(cgroup):
    def gone():
        with suppress(OSError):
            (cgroup / "cgroup.kill").write_text("1")
            for directory, _, _ in os.walk(cgroup, topdown=False):
                Path(directory).rmdir()
        return not cgroup.exists()

    until(gone, f"the processes of {cgroup} to end", 60, 0.05)


def _remove(directory):
    cgroup = Path((directory / _NOTE).read_text())
    assert cgroup.name == directory.name
    _remove_cgroup(cgroup)
    shutil.rmtree(directory)


def _remove_abandoned():
    for note in _PARENT.glob(f"{_PREFIX}*/{_NOTE}"):
        with suppress(OSError):  # in use, or another process was first
            lock = os.open(note.parent, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.geteuid():
                    _remove(note.parent)
            finally:
                os.close(lock)


def janitor():
    sys.stdin.read()
    _remove(Path(sys.argv[1]))
