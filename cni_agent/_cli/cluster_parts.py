"""Builds and starts the parts of the daemon that need a cluster. Importing this takes most of a second."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import structlog

from cni_agent._base.errors import AgentError, Problem
from cni_agent._base.pacing import backoff
from cni_agent._capture.capturer import Capturer, Choice
from cni_agent._capture.netns import Guard, Netns
from cni_agent._cli.api_setup import build_api
from cni_agent._cli.settings import Settings
from cni_agent._cluster import daemonset
from cni_agent._cluster.cache import Cache
from cni_agent._cluster.node import NodeReadiness
from cni_agent._cluster.outbox import Outbox
from cni_agent._cluster.writes import Writes
from cni_agent._health.state import Beat, Health
from cni_agent._mesh.audit import Audit
from cni_agent._mesh.calls import Calls
from cni_agent._mesh.judge import Judge
from cni_agent._mesh.ledger import Ledger
from cni_agent._mesh.parts import Parts
from cni_agent._mesh.upkeep import Upkeep
from cni_agent._repair.escalation import Escalation
from cni_agent._repair.finder import Finder
from cni_agent._repair.options import RepairOptions

if TYPE_CHECKING:
    from cni_agent._ambient.enrolment import Enrolment

_T = TypeVar("_T")
_CAPABILITIES_FIX = "The agent needs NET_ADMIN, NET_RAW, SYS_ADMIN and SYS_PTRACE, and a kernel with netfilter NAT."

log = structlog.get_logger()


class Connection:
    """What every agent with a cluster has, also one that installs someone else's plugin."""

    def __init__(self, settings: Settings, health: Health) -> None:
        self._settings = settings
        self.api = build_api(settings)
        outbox = Outbox(self.api)
        self.writes = Writes(outbox, settings.node)
        health.spawn("API writer", outbox.run, stuck_after=120)
        self._node = None
        if settings.node_readiness:
            taint, retaint = settings.startup_taint, settings.taint_when_not_ready
            self._node = NodeReadiness(self.api, health, self.writes, settings.node, taint=taint, retaint=retaint)
            self._node.start()

    def will_return(self) -> tuple[bool, str]:
        return daemonset.will_return(self.api, self._settings.pod_namespace, self._settings.node)

    def withdraw(self) -> None:
        if self._node is not None:
            self._node.withdraw()


class Mesh:
    """The pod cache, the plugin's calls and the audit. Construction lasts until the node lets them work."""

    def __init__(
        self,
        settings: Settings,
        health: Health,
        connection: Connection,
        judge: Judge,
        repair: RepairOptions,
        beat: Beat,
    ) -> None:
        self._settings = settings
        self._health = health
        self._beat = beat
        keys = judge.eligibility.namespace_keys if judge.eligibility else ()
        cache = Cache(
            connection.api, health, settings.node, namespace_keys=keys, also_keep_annotation=repair.sidecar_annotation
        )
        cache.start()
        guard = Guard(settings.host_proc_dir)
        if guard.blind_spot:
            log.warning("agent.host_netns_unknown", cause=guard.blind_spot)
        ambient, choice = None, _backend_choice(settings)
        if settings.ambient_enabled:
            ambient, choice = self._insist("ambient", "AmbientUnavailable", lambda: self._start_ambient(connection))
        capturer = Capturer(choice, guard)
        self._backend = self._warm_up(capturer)
        ledger = Ledger(settings.cni_agent_run_dir)
        ledger.load()
        self._parts = Parts(judge, cache, capturer, ledger, connection.writes, ambient)
        self.audit = Audit(
            self._parts,
            Upkeep(self._parts, repair, Escalation(repair, connection.writes, health)),
            Finder(settings.host_proc_dir, settings.host_netns_dir, guard),
            health,
            interval=settings.audit_interval,
            refresh_ambient=settings.ambient_reconcile_pod_rules_on_startup,
        )
        self.calls = Calls(self._parts, self.audit.recheck)
        self.audit.stand_back = self.calls.wait_until_idle
        cache.on_pod, cache.on_namespace = self.audit.on_pod, self.audit.on_namespace

    def view(self) -> dict[str, Any]:
        ambient = self._parts.ambient
        return {
            "cluster": f"node {self._settings.node}, {len(self._parts.cache.pods())} pods",
            "backend": self._backend,
            "pods": self.audit.view(),
            **({"ztunnels": ambient.zds.connected} if ambient else {}),
        }

    def stop(self, *, unchained: bool) -> None:
        if (ambient := self._parts.ambient) is None:
            return
        ambient.zds.close()
        try:
            if unchained:
                ambient.probes.uninstall()
        except AgentError as error:
            log.error("probes.not_removed", cause=str(error))

    def _warm_up(self, capturer: Capturer) -> str:
        if not self._settings.local:
            return self._insist("capture", "CaptureUnavailable", capturer.warm_up)
        try:
            return capturer.warm_up()
        except AgentError as error:  # A local run need not be root.
            self._health.report(
                "capture", [Problem("CaptureUnavailable", str(error), _CAPABILITIES_FIX, blocking=False)]
            )
            return "none that works"

    def _insist(self, source: str, reason: str, step: Callable[[], _T]) -> _T:
        """Stay up and not ready until the step succeeds."""
        before, failures = self._health.problems(source), 0
        while True:
            self._beat()
            try:
                result = step()
            except AgentError as error:
                failures += 1
                self._health.report(source, [Problem(reason, str(error), _CAPABILITIES_FIX)])
                time.sleep(backoff(failures, first=0.5, most=15.0))
            else:
                self._health.report(source, before)
                return result

    def _start_ambient(self, connection: Connection) -> tuple["Enrolment", Choice]:
        from cni_agent._ambient.enrolment import Enrolment
        from cni_agent._ambient.probes import HostProbes, backend_on_node
        from cni_agent._ambient.zds.server import ZdsServer

        settings = self._settings
        process = settings.host_proc_dir / "1" if settings.allow_switch_to_host_ns else Path("/proc/self")
        host = Netns.open(process / "ns/net")
        try:
            choice = (settings.rules_backend == "auto" and backend_on_node(host)) or _backend_choice(settings)
            probes = HostProbes(
                host,
                choice=choice,
                ipv6=settings.ambient_ipv6,
                probe_ipv4=settings.host_probe_snat_ip,
                probe_ipv6=settings.host_probe_snat_ipv6,
                host_proc=settings.host_proc_dir,
                aws_branch_eni=settings.ambient_enable_aws_branch_eni_probe,
            )
            probes.start()
            zds = ZdsServer(settings.ztunnel_uds_address, lambda uid: self.audit.on_ztunnel(uid))
        except AgentError:
            host.close()
            raise
        return Enrolment(zds, probes, connection.writes, self._health), choice


def _backend_choice(settings: Settings) -> Choice:
    family = settings.rules_backend
    if family == "auto" and settings.native_nftables is not None:
        family = "nftables" if settings.native_nftables else "iptables"
    if family != "iptables":
        return "nftables" if family == "nftables" else "auto"
    variants: dict[str, Choice] = {"legacy": "iptables-legacy", "nft": "iptables-nft", "": "iptables"}
    return variants[settings.force_iptables_binary]
