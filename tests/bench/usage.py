"""What a running agent uses, read from outside it."""

import os
import re
import time
from pathlib import Path

_PROCESS_CPU_CLOCK = 2


def resident_mib(agent):
    return _status_mib(agent, "VmRSS")


def anonymous_mib(agent):
    """The resident memory that no file backs. The kernel may drop the rest at any time, and so hide growth."""
    return _status_mib(agent, "RssAnon")


def _status_mib(agent, key):
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return int(re.search(rf"{key}:\s*(\d+)", status)[1]) / 1024


def cpu_seconds(agent):
    """Of all its threads, and of the children that it has waited for."""
    pid = agent.process.pid
    children = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return time.clock_gettime(~pid << 3 | _PROCESS_CPU_CLOCK) + sum(map(int, children)) / os.sysconf("SC_CLK_TCK")


def idle_cpu_percent(agents, seconds):
    """Of one core, for each column's agent, over the same time."""
    began, before = time.monotonic(), {column: cpu_seconds(agent) for column, agent in agents.items()}
    time.sleep(seconds)
    elapsed = time.monotonic() - began
    return {column: 100 * (cpu_seconds(agent) - before[column]) / elapsed for column, agent in agents.items()}


def _host_paths(agent):
    return [path for top in (agent.net, agent.bin, agent.run) for path in (top, *top.rglob("*"))]


def host_bytes(agent):
    """In the config, plugin and run directories."""
    return sum(path.stat().st_size for path in _host_paths(agent) if path.is_file())


class Writes:
    """Counts the paths changed and the lines logged from now on. A file that came and went changes its directory."""

    def __init__(self, agent):
        self._agent = agent
        self._stamps, self._lines = self._look()

    def _look(self):
        stamps = {(path, path.stat().st_ctime_ns) for path in _host_paths(self._agent)}
        return stamps, self._agent.log().count("\n")

    def count(self):
        stamps, lines = self._look()
        return len({path for path, _ in stamps ^ self._stamps}) + lines - self._lines
