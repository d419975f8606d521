"""System calls that Python 3.11's `os` module lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

_AT_FDCWD = -100
_CLONE_NEWNET = 0x40000000
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2


def _check(result: int) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def renameat2(source: os.PathLike[str], target: os.PathLike[str], flags: int) -> None:
    _check(_libc.renameat2(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), flags))


def enter_netns(fd: int) -> None:
    """Move the calling thread, and no other, into a network namespace."""
    _check(_libc.setns(fd, _CLONE_NEWNET))
