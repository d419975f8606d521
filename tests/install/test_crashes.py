"""The agent is killed at seeded points in its writes, while a primary rewrites its file beside it."""

import json
import os
import random
import signal
import sys
import time

import pytest

from cni_agent._plugin import PLUGIN_PATH
from tests.lab.agent import chain, replace_file

NAME = "10-a.conflist"

# The real agent, but it pauses a little around each step of a write, and dies at the numbered one.
DOOMED = """
import os, random, signal, sys, time
from cni_agent._base import libc
from cni_agent._cli.main import main

steps_left, rng = int(sys.argv[1]), random.Random(sys.argv[1])

def step():
    global steps_left
    steps_left -= 1
    if steps_left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(rng.random() / 1000)

def doomed(real):
    def call(*args, **options):
        step()
        result = real(*args, **options)
        step()
        return result
    return call

for owner, names in ((os, "fchmod fsync rename replace unlink"), (libc, "renameat2")):
    for name in names.split():
        setattr(owner, name, doomed(getattr(owner, name)))
main(sys.argv[2:])
"""


def config(serial):
    return json.dumps({"cniVersion": "1.0.0", "name": "n", "serial": serial, "plugins": [{"type": "a"}]}, indent=2)


@pytest.mark.parametrize("seed", [1, 2])
def test_no_invalid_config_no_entry_without_its_plugin_and_no_lost_update(agent, seed):
    rng, path, serial = random.Random(seed), agent.net / NAME, 0
    replace_file(path, config(serial))

    def assert_sound():
        kinds = chain(path)
        assert kinds in (["a"], ["a", "istio-cni"])
        assert kinds == ["a"] or (agent.plugin.read_bytes() == PLUGIN_PATH.read_bytes() and os.access(agent.plugin, 1))
        assert [p.name for p in agent.net.iterdir() if p.suffix in (".conf", ".conflist", ".json")] == [NAME]

    for _ in range(12):
        if rng.random() < 0.4:
            agent.plugin.unlink(missing_ok=True)
        agent.launch(command=[sys.executable, "-c", DOOMED, rng.randint(1, 70)])
        deadline = time.monotonic() + 60
        while agent.process.poll() is None:
            assert time.monotonic() < deadline, agent.log()
            serial += 1
            replace_file(path, config(serial)) if rng.random() < 0.5 else path.write_text(config(serial))
            time.sleep(rng.random() / 50)  # the primary's pace, not a wait
            assert_sound()
        assert agent.process.returncode == -signal.SIGKILL, agent.log()
        assert_sound()

        assert agent.cli("uninstall").returncode == 0  # recovers as a restart does
        assert [(p.name, p.read_text()) for p in agent.net.iterdir()] == [(NAME, config(serial))]

    agent.start()
    assert (json.loads(path.read_text())["serial"], chain(path)) == (serial, ["a", "istio-cni"])
