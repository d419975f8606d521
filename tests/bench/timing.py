"""Timing programs from exec to exit, in milliseconds."""

import json
import os
import random
import select
import signal
import time
from dataclasses import dataclass

from tests.lab import needs

_LIMIT_SECONDS = 120
_PAUSE_SECONDS = 0.005


@dataclass(frozen=True)
class Command:
    args: list
    env: dict
    input: str = ""

    def is_answered_by(self, output):
        """A chained plugin's answer to ADD has the addresses of the result before it."""
        if self.env.get("CNI_COMMAND") != "ADD":
            return True
        return json.loads(output)["ips"] == json.loads(self.input)["prevResult"]["ips"]


class _Child:
    """Everything that is not the program's own work is done before `spawn` or after `wait`."""

    def __init__(self, command):
        self._command = command
        self._args = [str(arg) for arg in command.args]
        self._stdin, self._feed = os.pipe()
        self._stdout, self._stderr = os.memfd_create("stdout"), os.memfd_create("stderr")
        self._streams = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate((self._stdin, self._stdout, self._stderr))]

    def feed(self):
        os.write(self._feed, self._command.input.encode())
        os.close(self._feed)

    def spawn(self):
        self._pid = os.posix_spawn(self._args[0], self._args, self._command.env, file_actions=self._streams)

    def wait(self, deadline):
        handle, poll = os.pidfd_open(self._pid), select.poll()
        poll.register(handle, select.POLLIN)
        if not poll.poll(max(0, deadline - time.perf_counter()) * 1000):
            os.kill(self._pid, signal.SIGKILL)
        self._status = os.waitpid(self._pid, 0)[1]
        os.close(handle)

    def failure(self):
        """None if the program succeeded."""
        output, errors = (os.pread(fd, 1 << 16, 0).decode(errors="replace") for fd in (self._stdout, self._stderr))
        for fd in (self._stdin, self._stdout, self._stderr):
            os.close(fd)
        if self._status == 0 and self._command.is_answered_by(output):
            return None
        return f"{self._args[0]} gave {os.waitstatus_to_exitcode(self._status)}: {output or errors[-2000:]}"


def time_one(command):
    """The program must succeed."""
    child = _Child(command)
    child.feed()
    began = time.perf_counter()
    child.spawn()
    child.wait(began + _LIMIT_SECONDS)
    elapsed = time.perf_counter() - began
    failure = child.failure()
    assert failure is None, failure
    return elapsed * 1000


def time_together(commands):
    """From the first exec to the last exit, and each one's failure or None. None gets its input until all run."""
    children = [_Child(command) for command in commands]
    began = time.perf_counter()
    for child in children:
        child.spawn()
    for child in children:
        child.feed()
    for child in children:
        child.wait(began + _LIMIT_SECONDS)
    return (time.perf_counter() - began) * 1000, [child.failure() for child in children]


def interleave(work, measure=time_one):
    """`work` has an equally long list for each column. Each round takes one of each, in a seeded random order."""
    order, chance = list(work), random.Random(0)
    samples = {column: [] for column in work}
    for items in zip(*work.values(), strict=True):
        of_column = dict(zip(work, items, strict=True))
        chance.shuffle(order)
        for column in order:
            time.sleep(_PAUSE_SECONDS)  # for what the previous one left the kernel to do
            samples[column].append(measure(of_column[column]))
    return samples


def idle_portmap(add):
    """The same ADD for the reference `portmap`. With no port to map it only prints the previous result."""
    given = json.loads(add.input)
    config = {"type": "portmap", **{key: given[key] for key in ("name", "cniVersion", "prevResult")}}
    return Command([needs.reference_plugin("portmap")], add.env, json.dumps(config))
