"""The whole plugin on bad input, under AddressSanitizer and UBSan."""

import os
import random
import subprocess

import pytest

from tests.plugin import documents
from tests.plugin.rig import BRIEFLY, SIDECAR, Agent, Runtime, answer, environment, finish, line, listen

LIMIT = 4 << 20
UNREADABLE = {
    "is empty": b"",
    "unexpected end of input at byte 15": b'{"cniVersion":',
    "not a JSON object": b"[]",
    "expected a value at byte 1": b"\xff\0\xfe",
    "nested deeper than 64": b'{"a":' + b"[" * 100_000,
    "larger than 4 MiB": b" " * LIMIT + b"{}",
}


@pytest.fixture(scope="module")
def program(sanitize):
    """Its default run directory is the working directory, so that damaged input reaches no other agent."""
    return sanitize("main.c", '-DDEFAULT_RUN_DIR="."')


@pytest.fixture
def plugin(program, run_dir):
    return Runtime(None, [program], cwd=run_dir)


@pytest.mark.parametrize("cause", UNREADABLE)
def test_unreadable_input_fails_add_and_check_and_nothing_else(plugin, cause):
    stdin = UNREADABLE[cause]
    assert cause in plugin("ADD", stdin=stdin).error(6)
    assert cause in plugin("CHECK", stdin=stdin).error(6)
    assert [plugin(command, stdin=stdin).quiet for command in ("DEL", "GC", "STATUS")] == [True] * 3
    assert plugin("VERSION", stdin=stdin).status == 0


def test_input_at_both_limits_reaches_the_agent(plugin, agent):
    deep = plugin.netconf()[:-1] + b',"deep":' + b"[" * 63 + b"]" * 63
    assert plugin("ADD", stdin=deep.ljust(LIMIT - 1) + b"}").passed
    assert len(agent.calls) == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cniVersion", 1.0),
        ("prevResult", []),
        ("cni_agent_run_dir", 7),
        ("cni_agent_run_dir", "a\0b"),
        ("pod_namespace", []),
        ("exclude_namespaces", "shop"),
        ("exclude_namespaces", ["shop", 1]),
        ("pass_when_away", {}),
        ("ambient_enabled", "true"),
        ("agent_wait_seconds", -1),
        ("agent_wait_seconds", "1"),
    ],
)
def test_a_key_of_the_wrong_type_is_named(plugin, key, value):
    assert f'"{key}" in the network config must be' in plugin("ADD", **{key: value}).error(7)
    assert plugin("DEL", **{key: value}).quiet


def test_the_agents_pod_starts_under_a_damaged_entry(plugin):
    assert plugin("ADD", "istio-system/istio-cni-node-x7k2p", exclude_namespaces=1, cni_agent_run_dir=2).passed


@pytest.mark.parametrize("version", ["0.5.0", "1.2.0", "1.0", "1.0.0\0", "é" * 100 + "x"])
def test_an_unsupported_version_fails_add_but_not_del(plugin, agent, version):
    assert "is not supported" in plugin("ADD", cniVersion=version).error(1)
    assert plugin("DEL", cniVersion=version).quiet
    assert [call.command for call in agent.calls] == ["DEL"]


@pytest.mark.parametrize(
    "env",
    [
        {"CNI_CONTAINERID": None, "CNI_NETNS": "", "CNI_IFNAME": None},
        {"CNI_CONTAINERID": "-a"},
        {"CNI_CONTAINERID": 'a"\n\udcff'},
        {"CNI_IFNAME": "x" * 16},
        {"CNI_IFNAME": "a/b"},
        {"CNI_ARGS": "K8S_POD_NAMESPACE=shop;K8S_POD_NAME"},
    ],
)
def test_bad_variables_are_named_and_do_not_fail_del(plugin, agent, env):
    message = plugin("ADD", env=env).error(4)
    assert [name for name in env if name not in message] == []
    assert plugin("DEL", env=env).quiet
    assert [call.command for call in agent.calls] == ["DEL"]


def test_odd_pod_names_reach_the_agent_as_text(plugin, agent):
    name = '","command":"DEL\\\t' + "\x01" * 100_000
    assert plugin("ADD", f"shop/{name}\udcff").passed
    assert [(call.command, call.name) for call in agent.calls] == [("ADD", f"{name}\ufffd")]


def test_a_missing_netns_and_a_wrong_one_are_different_errors(plugin, run_dir, agent):
    (run_dir / "file").touch()
    os.mkfifo(run_dir / "fifo")
    assert plugin("ADD", env={"CNI_NETNS": "gone"}).error(4) == 'CNI_NETNS "gone" does not exist'
    for path in ("file", "fifo", ".", "/proc/self/ns/uts"):
        assert plugin("ADD", env={"CNI_NETNS": path}).error(8) == f'CNI_NETNS "{path}" is not a network namespace'
    assert agent.calls == []


@pytest.mark.parametrize(
    "reply", [b"\n", b"HTTP/1.1 200 OK\r\n", b"[]\n", line(ok=True), line(min_version=1), line(min_version=1, ok=1)]
)
def test_a_reply_that_is_not_understood_is_never_a_success(plugin, run_dir, reply):
    with listen(run_dir) as listener:
        process = plugin.start("ADD")
        answer(listener, reply)
        assert "its reply" in finish(process).error(11)


@pytest.mark.parametrize("code", [0, -1, 0.5, 1e300, "7", None])
def test_a_refusal_without_a_usable_code_is_still_a_refusal(plugin, run_dir, code):
    with listen(run_dir) as listener:
        process = plugin.start("ADD")
        answer(listener, line(min_version=1, ok=False, code=code))
        assert "gave no reason" in finish(process).error(999)


def test_a_closed_stdout_is_a_failure_and_not_a_signal(plugin, program):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as stdout:
        done = subprocess.run([program], env=environment("ADD", "/"), input=plugin.netconf(), stdout=stdout)
    assert done.returncode == 1


def test_a_mutated_netconf_gives_a_result_or_an_error(plugin, run_dir):
    rng = random.Random(0)
    whole = plugin.netconf(cni_agent_run_dir=..., pass_when_away=["a"], ambient_enabled=False, **SIDECAR, **BRIEFLY)
    statuses = set()
    with Agent(run_dir):
        for _ in range(60):
            stdin = documents.mutated(rng, whole)
            add, delete = plugin.start("ADD", stdin=stdin), plugin.start("DEL", stdin=stdin)
            outcome = finish(add)
            assert finish(delete).quiet, stdin
            if documents.parse(stdin) is documents.REJECTED:
                assert "cannot decode" in outcome.error(6), stdin
            elif outcome.status:
                assert (outcome.status, outcome.json["code"]) in [(1, 1), (1, 7)], stdin
            else:
                assert isinstance(documents.parse(outcome.stdout), dict), stdin
            statuses.add(outcome.status)
    assert statuses == {0, 1}
