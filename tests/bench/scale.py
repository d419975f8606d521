"""Ten times the usual sizes, and what a fleet of agents asks of the API server."""

import json
import time
from contextlib import closing
from statistics import median

from tests.bench import agents, ambient, contest, crowd, nodes, timing, usage, ztunnels
from tests.bench.results import BASELINE, OURS, Row, each

_GROWTH = 10
_FLEET = 5000


def measure(run):
    usual, total, namespaces = run.size(250, 2), run.size(50_000, 200), run.size(5000, 5)
    yield from _config_files(run)
    with run.site() as site, nodes.Contender(run, site, OURS) as small:
        run.step(f"starting {usual} pods on one node")
        small.start(nodes.NO_AUDITS)
        small.populate(usual)
        small.start(nodes.NO_AUDITS)
        small.wait_all_captured()
        alone = usage.resident_mib(small.agent)
        with nodes.Contender(run, site, OURS) as large:
            run.step(f"starting {usual * _GROWTH:,} pods on another")
            large.start(nodes.NO_AUDITS)
            large.populate(usual * _GROWTH)
            run.step(f"filling the cluster up to {total:,} pods")
            crowd.add_pods(site.api, total - crowd.count_pods(site.api))
            assert crowd.count_pods(site.api) == total
            yield from _pods(run, {OURS: large, BASELINE: small}, (usual, "pods"))
        small.start(nodes.NO_AUDITS)
        small.wait_all_captured()
        memory = {OURS: usage.resident_mib(small.agent), BASELINE: alone}
        yield Row(f"Resident memory, {usual} pods of {total:,} (baseline: no others)", "MiB", memory, at_most=70)
        ambient.add_namespaces(run, site, namespaces)
        with nodes.Contender(run, site, OURS, ambient=True) as enrolling:
            enrolling.start()
            with closing(ztunnels.StandIn(enrolling.node)):
                enrolling.populate(usual)
                modes = {
                    f"Sidecar, {usual} pods": small,
                    f"Ambient, {usual} pods, {namespaces:,} namespaces": enrolling,
                }
                yield from _api_traffic(run, site.api, modes)


def _growth(name, size, unit, values, samples):
    usual, things = size
    yield Row(f"{name}, {usual * _GROWTH:,} {things} (baseline: {usual})", unit, values, samples=samples)
    yield Row(
        f"{name}, growth for {_GROWTH} times the {things}",
        "x",
        {OURS: values[OURS] / values[BASELINE]},
        at_most=_GROWTH,
    )


def _medians(samples, index):
    return each(lambda rows: median(row[index] for row in rows), samples)


def _config_files(run):
    """The other files are valid configs that sort after the primary."""
    usual, rounds = run.size(100, 2), run.size(5, 1)
    run.step(f"{usual} and {usual * _GROWTH:,} files in the config directory")

    def sample(files):
        with agents.MeasuredAgent(run, run.directory()) as agent:
            for number in range(files - 1):
                config = {"cniVersion": "1.0.0", "name": f"net-{number}", "plugins": [{"type": "bridge"}]}
                (agent.net / f"50-net-{number}.conflist").write_text(json.dumps(config))
            agent.start()
            repair = median(agents.time_to_repair(agent) for _ in range(run.size(5, 1)))
            return agent.start_ms, repair, usage.resident_mib(agent)

    samples = timing.interleave({OURS: [usual * _GROWTH] * rounds, BASELINE: [usual] * rounds}, sample)
    size = (usual, "files")
    for index, (name, unit) in enumerate(
        [("Start to ready", "ms"), ("Drift to repair", "ms"), ("Resident memory", "MiB")]
    ):
        yield from _growth(name, size, unit, _medians(samples, index), rounds)


def _pods(run, field, size):
    run.step("restarts with those pods")
    rounds, adds = run.size(3, 1), run.size(50, 2)

    def sample(contender):
        agent = contender.agent
        contender.start(nodes.NO_AUDITS)
        contender.wait_all_captured()
        agent.until(lambda: agent.metric("cni_agent_audit_cpu_seconds_count"), "the first audit")
        return agent.start_ms, 1000 * agent.metric("cni_agent_audit_cpu_seconds_sum"), usage.resident_mib(agent)

    samples = timing.interleave(each(lambda contender: [contender] * rounds, field), sample)
    names = [("Restart to ready", "ms"), ("CPU of the first audit", "ms"), ("Resident memory", "MiB")]
    for index, (name, unit) in enumerate(names):
        yield from _growth(name, size, unit, _medians(samples, index), rounds)
    yield from _growth("Median ADD", size, "ms", each(median, contest.passing_adds(field, count=adds)), adds)


def _stir(api, seconds):
    """Change another node and its pod now and then. The server sends bookmarks only for kinds that change."""
    api.request("POST", "/api/v1/nodes", {"metadata": {"name": "busy"}})
    api.create_pod("busy", node="busy")
    for step in range(15):
        for path in ("/api/v1/nodes/busy", "/api/v1/namespaces/default/pods/busy"):
            api.request("PATCH", path, {"metadata": {"labels": {"step": str(step)}}})
        time.sleep(seconds / 15)


def _api_traffic(run, api, modes):
    """Bytes are HTTP answers with their headers, as sent. At rest, nothing of the agent's own node changes."""
    seconds = run.size(75, 0.5)  # enough for a bookmark, and for the agent to give up a watch that gets none
    run.step(f"API traffic at a restart, and for {seconds} s at rest")

    def totals(contender):
        requests = contender.node.proxy.requests
        return len(requests), sum(request.bytes_answered for request in requests)

    for contender in modes.values():
        contender.start(proxied=True)
        contender.wait_all_captured()
    time.sleep(run.size(5, 0.5))
    at_start = each(totals, modes)
    _stir(api, seconds)
    for mode, contender in modes.items():
        requests, size = at_start[mode]
        more_requests, more_bytes = (now - then for now, then in zip(totals(contender), at_start[mode], strict=True))
        watches = contender.node.proxy.open_requests(lambda request: request.is_watch)
        renewals = sum(1 / int(watch.query["timeoutSeconds"]) for watch in watches)
        fleet = f"  {_FLEET:,} nodes"
        for name, unit, value in [
            (f"{mode}: requests at a restart", "", requests),
            ("  received at a restart", "MiB", size / 2**20),
            (f"  requests in {seconds} s at rest", "", more_requests),
            (f"  received in {seconds} s at rest", "B", more_bytes),
            (f"{fleet} restarting together, worked out: requests", "", requests * _FLEET),
            (f"{fleet} restarting together, worked out: received", "GiB", size * _FLEET / 2**30),
            (f"{fleet} at rest, worked out: open watches", "", len(watches) * _FLEET),
            (
                f"{fleet} at rest, worked out: requests, with watch renewals",
                "/s",
                (more_requests / seconds + renewals) * _FLEET,
            ),
            (f"{fleet} at rest, worked out: received", "KiB/s", more_bytes / seconds * _FLEET / 2**10),
        ]:
            yield Row(name, unit, {OURS: value})
