"""The wire format between a plugin and an agent of different ages."""

import json
import socket
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from cni_agent._plugin import protocol
from tests.plugin.rig import answer, connect, finish, line, listen, read_all

VERSION_1_REQUEST = {
    "version": 1,
    "min_version": 1,
    "command": "ADD",
    "container_id": "c0ffee",
    "netns": "/proc/self/ns/net",
    "interface": "eth0",
    "namespace": "shop",
    "name": "web",
    "uid": "u-1",
}


def send(run_dir, request, descriptors=1):
    with connect(run_dir) as connection, Path("/proc/self/ns/net").open() as netns:
        socket.send_fds(connection, [request[:1]], [netns.fileno()] * descriptors)
        connection.sendall(request[1:])
        connection.shutdown(socket.SHUT_WR)
        return json.loads(read_all(connection))


def test_the_plugin_sends_version_1_with_the_netconf_untouched(plugin, run_dir):
    netconf = plugin.netconf(unknown="é").replace(b", ", b" ,\n")
    with listen(run_dir) as listener:
        process = plugin.start("ADD", stdin=netconf)
        request = answer(listener, line(version=1, min_version=1, ok=True))
    assert finish(process).passed
    assert netconf in request
    assert json.loads(request) == {**VERSION_1_REQUEST, "netconf": json.loads(netconf)}


def test_the_plugin_reads_a_newer_agents_reply(plugin, run_dir):
    with listen(run_dir) as listener:
        process = plugin.start("ADD")
        answer(listener, line(version=5, min_version=1, extra={"ok": False}, ok=True))
    assert finish(process).passed


@pytest.mark.parametrize("pod", ["shop/web", "istio-system/istiod"])
def test_an_agent_too_new_to_read_counts_as_away(plugin, run_dir, pod):
    with listen(run_dir) as listener:
        process = plugin.start("ADD", pod)
        answer(listener, line(version=5, min_version=2, ok=True))
    outcome = finish(process)
    assert "needs wire version 2" in outcome.error(11) if pod == "shop/web" else outcome.passed


@pytest.mark.parametrize("changes", [{}, {"version": 5, "extra": [1]}])
def test_the_agent_reads_version_1_and_newer_requests(agent, run_dir, changes):
    assert send(run_dir, line(**VERSION_1_REQUEST | changes)) == {"version": 1, "min_version": 1, "ok": True}
    assert [call.name for call in agent.calls] == ["web"]


@pytest.mark.parametrize(
    ("request_bytes", "descriptors", "words", "retry"),
    [
        (line(**VERSION_1_REQUEST | {"version": 5, "min_version": 2}), 1, "needs wire version 2", True),
        (line(**VERSION_1_REQUEST), 0, "did not receive the pod's network namespace", True),
        (line(**VERSION_1_REQUEST | {"command": "RESIZE"}), 1, "'RESIZE'", False),
        (line(**VERSION_1_REQUEST | {"name": 7}), 1, '"name"', False),
        (line(command="ADD"), 1, "no wire version", False),
        (b"[]", 1, "no wire version", False),
        (b'{"version":', 1, "not JSON", False),
        (b"[" * 100_000, 1, "not JSON", False),
        (b" " * (protocol.MAX_MESSAGE_BYTES + 1), 1, "larger than 8 MiB", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_agent_refuses_what_it_cannot_act_on(agent, run_dir, request_bytes, descriptors, words, retry):
    with capture_logs() as logs:
        reply = send(run_dir, request_bytes, descriptors)
    assert (reply["ok"], reply["retry"], agent.calls) == (False, retry, [])
    assert words in reply["msg"]
    assert [entry["event"] for entry in logs] == ["plugin.request_refused"]
