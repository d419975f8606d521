"""Reads the config directory as a runtime lists it."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from cni_agent._base.errors import describe
from cni_agent._install import netconf
from cni_agent._install.jsontext import MAX_BYTES, InvalidConfig, OpaqueConfig
from cni_agent._install.model import ConfigFile

_KINDS = {
    stat.S_IFIFO: "a FIFO",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
    stat.S_IFSOCK: "a socket",
    stat.S_IFDIR: "a directory",
}


def read_regular(path: Path) -> tuple[bytes, os.stat_result]:
    """A regular file, up to one byte past the limit. Anything else is refused unopened, since it may block."""
    _require_regular(path.stat())
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        status = os.fstat(file.fileno())
        _require_regular(status)
        data = file.read(min(status.st_size, MAX_BYTES) + 1)
        if status.st_size < len(data) <= MAX_BYTES:  # it is growing
            data += file.read(MAX_BYTES + 1 - len(data))
        return data, status


def _require_regular(status: os.stat_result) -> None:
    if kind := _KINDS.get(stat.S_IFMT(status.st_mode)):
        raise InvalidConfig(f"is {kind}, not a regular file")


def scan(directory: Path, earlier: Sequence[ConfigFile] = ()) -> list[ConfigFile]:
    """The candidates, in bytewise order. A file that is as in `earlier` is not parsed again."""
    known = {file.name: file for file in earlier}
    real_directory = Path(os.path.realpath(directory))
    with os.scandir(directory) as entries:
        names = [e.name for e in entries if netconf.is_candidate(e.name) and not e.is_dir(follow_symlinks=False)]
    files = (_read(real_directory / name, known.get(name)) for name in sorted(names, key=os.fsencode))
    return [file for file in files if file is not None]


def _drop_ins(directory: Path) -> list[Path]:
    try:
        return list(directory.glob("*.conf"))
    except (OSError, ValueError):
        return []


def _read(path: Path, known: ConfigFile | None) -> ConfigFile | None:
    real_path = str(path)
    data, mode, is_link = None, 0, False
    content: netconf.Config | InvalidConfig
    try:
        if is_link := path.is_symlink():
            real_path = os.path.realpath(path)
        data, status = read_regular(path)
        mode = stat.S_IMODE(status.st_mode)
        content = known.content if known and known.data == data else netconf.parse_named(path.name, data)
    except InvalidConfig as error:
        content = error.with_traceback(None)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not is_link:
            return None
        what = f"is a link to {real_path}, which cannot be followed here" if is_link else "cannot be read"
        content = OpaqueConfig(f"{what}: {describe(error)}")
    if isinstance(content, netconf.NoPlugins) and any(_drop_ins(path.parent / content.network)):
        content = OpaqueConfig(f"takes its plugins from the directory {content.network}, which the agent cannot chain")
    if data is not None and len(data) > MAX_BYTES:
        data = None
    return ConfigFile(path.name, real_path, data, mode, content)
