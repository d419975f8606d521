"""System calls that Python 3.11's `os` module lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

_AT_FDCWD = -100
CLONE_NEWNET = 0x40000000
_M_ARENA_MAX = -8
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
    _check(_libc.setns(fd, CLONE_NEWNET))


def enter_new_netns() -> None:
    """Move the calling thread, and no other, into a new and empty network namespace."""
    _check(_libc.unshare(CLONE_NEWNET))


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, which only costs memory where threads take turns anyway."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
