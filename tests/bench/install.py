"""The installer and the plugin with no cluster. Needs no root."""

import json
import os
import subprocess
import time
from statistics import median

from tests.bench import agents, timing, usage
from tests.bench.results import BASELINE, OURS, Row, each, p99
from tests.bench.timing import Command
from tests.lab import needs
from tests.lab.agent import clean_env

_IMPORTS = "import asyncio, click, structlog, watchfiles"
# The agent slows its repairs down after 30 in quick succession.
REPAIRS_PER_PROCESS = 25


def measure(run):
    with agents.MeasuredAgent(run, run.directory()) as agent:
        yield from _start(run, agent)
        yield from _drift(run, agent)
        yield from _idle(run, agent)
        yield from _pass_through(run, agent)
        yield Row("Resident memory, after all of the above", "MiB", {OURS: usage.resident_mib(agent)}, at_most=35)


def _start(run, agent):
    run.step("start to ready")
    count, imports = run.size(15, 1), Command([run.programs / "python", "-c", _IMPORTS], clean_env())

    def start():
        agent.start()
        agents.wipe(agent)
        return agent.start_ms

    work = {OURS: start, BASELINE: lambda: timing.time_one(imports)}
    medians = each(median, timing.interleave(each(lambda one: [one] * count, work), lambda one: one()))
    yield Row("Start to ready, median (baseline: Python and four imports)", "ms", medians, samples=count)
    yield Row("Start to ready, over the baseline", "x", {OURS: medians[OURS] / medians[BASELINE]}, at_most=2)


def _drift(run, agent):
    run.step("drift to repair")
    samples = []
    for _ in range(run.size(2, 1)):
        agents.wipe(agent)
        agent.start()
        samples += [agents.time_to_repair(agent) for _ in range(run.size(REPAIRS_PER_PROCESS, 2))]
    yield Row("Drift to repair, median", "ms", {OURS: median(samples)}, at_most=25, samples=len(samples))
    yield Row("Drift to repair, slowest", "ms", {OURS: max(samples)}, samples=len(samples))


def _idle(run, agent):
    run.step("idle")
    time.sleep(0.5)  # The last repair is still to be logged.
    seconds, writes = run.size(20, 0.2), usage.Writes(agent)
    yield Row(f"Idle CPU over {seconds} s, of one core", "%", usage.idle_cpu_percent({OURS: agent}, seconds), at_most=1)
    yield Row("Files written and lines logged meanwhile", "", {OURS: writes.count()}, at_most=0)


def _pass_through(run, agent):
    run.step("pass-through ADD")
    if not (netns := _private_netns(run)):
        run.skip("pass-through ADD", "needs root, or user namespaces")
        return
    count, add = run.size(500, 3), _add(agent, netns)
    samples = timing.interleave({OURS: [add] * count, BASELINE: [timing.idle_portmap(add)] * count})
    agent.until(lambda: agent.metric("cni_agent_plugin_calls_total") == count, "every call to have reached the agent")
    medians = each(median, samples)
    yield Row("Pass-through ADD, median (baseline: idle portmap)", "ms", medians, samples=count)
    yield Row("Pass-through ADD, p99", "ms", each(p99, samples), samples=count)
    yield Row("Pass-through ADD, times faster than portmap", "x", {OURS: medians[BASELINE] / medians[OURS]}, at_least=3)


def _private_netns(run):
    """Its path, or None. It lasts until its holder's input is closed."""
    command = [
        needs.program("unshare"),
        *["--map-root-user"] * (os.geteuid() != 0),
        "--net",
        "sh",
        "-c",
        "echo; read _",
    ]
    holder = run.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    return f"/proc/{holder.pid}/ns/net" if holder.stdout.readline() else None


def _add(agent, netns):
    """With no annotations to go by, the plugin asks the agent."""
    env = clean_env(
        CNI_COMMAND="ADD",
        CNI_CONTAINERID="sandbox",
        CNI_NETNS=netns,
        CNI_IFNAME="eth0",
        CNI_PATH=agent.bin,
        CNI_ARGS="IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web",
    )
    entry = json.loads(next(agent.net.glob("*.conflist")).read_text())["plugins"][-1]
    result = {"cniVersion": "1.0.0", "ips": [{"address": "10.244.0.2/24"}]}
    return Command([agent.plugin], env, json.dumps({**entry, "cniVersion": "1.0.0", "prevResult": result}))
