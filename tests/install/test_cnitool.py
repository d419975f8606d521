"""A real CNI client runs the chain that the agent wrote."""

import json
import subprocess

import pytest

from tests.lab import needs
from tests.lab.agent import Agent
from tests.lab.netns import Namespace


@pytest.mark.parametrize(
    ("primary", "network", "address"), [("bridge", "pods", "10.244.0.2/24"), ("json-first", "site", "10.22.0.2/24")]
)
def test_cnitool_adds_checks_and_deletes_through_the_primary_and_our_plugin(tmp_path, primary, network, address):
    state = tmp_path / "state"
    state.mkdir()
    plugins = needs.reference_plugin("bridge").parent

    def cnitool(verb):
        # cnitool and host-local keep their state under /var/lib, so each call gets a private one.
        script = f'mount --bind {state} /var/lib && exec "$@"'
        command = [needs.program("unshare"), "--mount", "sh", "-c", script, "-", needs.program("cnitool")]
        env = {
            "PATH": needs.SEARCH_PATH,
            "NETCONFPATH": str(agent.net),
            "CNI_PATH": f"{agent.bin}:{plugins}",
            "CNI_ARGS": "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web",
        }
        done = subprocess.run([*command, verb, network, pod.path], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with Namespace() as host, Namespace() as pod, host.entered(), Agent(tmp_path / "node", primary) as agent:
        agent.start("--log_output_level=cni-plugin:debug")
        assert json.loads(cnitool("add"))["ips"][0]["address"] == address
        assert address in pod.ip("address show eth0")
        cnitool("check")
        cnitool("del")
        assert "eth0" not in pod.ip("link show")
        for command in ("ADD", "CHECK", "DEL"):
            agent.until(lambda c=command: agent.metric("cni_agent_plugin_calls_total", command=c) == 1, command)
        assert agent.metric("cni_agent_plugin_call_seconds_count", command="ADD") == 1
        assert agent.events("pod.passed", pod="default/web")
