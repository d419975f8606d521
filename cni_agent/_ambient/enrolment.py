"""All that an ambient pod needs outside its own namespace: probe entries, a ztunnel, and its annotation."""

from collections.abc import Collection, Sequence

import structlog

from cni_agent._ambient.eligibility import ENABLED, PENDING, REDIRECTION
from cni_agent._ambient.probes import HostProbes
from cni_agent._ambient.zds.server import Workload, ZdsServer
from cni_agent._base.errors import AgentError, Problem
from cni_agent._base.pod import Pod
from cni_agent._capture.netns import Netns
from cni_agent._cluster.writes import Writes
from cni_agent._health import metrics
from cni_agent._health.state import Health

SOURCE = "ambient"
_ACK_SECONDS = 10.0  # long enough for a stalled ztunnel to be dropped, and another to answer

log = structlog.get_logger()


class Enrolment:
    """Methods raise AgentError."""

    def __init__(self, zds: ZdsServer, probes: HostProbes, writes: Writes, health: Health) -> None:
        self.zds = zds
        self.probes = probes
        self.is_serving = False
        self._writes = writes
        self._health = health

    def begin_serving(self, enrolled: Collection[str]) -> None:
        """Call once every pod that was enrolled before is attached: ztunnel drops those that a snapshot lacks."""
        try:
            self.probes.prune(enrolled)
        except AgentError as error:
            log.warning("probes.not_pruned", cause=str(error))
        self._health.spawn("ztunnel server", self.zds.serve)
        self.is_serving = True
        self._health.report(SOURCE, [])

    def attach(self, pod: Pod, netns: Netns | None, ips: Sequence[str]) -> None:
        """Without a netns, a ztunnel that has the pod keeps it. Without addresses, its probe entries stay."""
        self.zds.put(Workload(pod.uid, pod.name, pod.namespace, pod.service_account), netns)
        if ips:
            self.probes.set(pod.uid, ips)

    def detach(self, uid: str) -> None:
        self.zds.remove(uid)
        self.probes.remove(uid)

    def wait_for_ztunnel(self, pod: Pod) -> None:
        self.zds.wait_acknowledged(pod.uid, _ACK_SECONDS)

    def mark_enrolled(self, pod: Pod, *, acknowledged: bool) -> None:
        """`enabled` is not taken back while ztunnel is away, or peers would stop using mutual TLS with the pod."""
        if pod.annotations.get(REDIRECTION) not in (ENABLED, value := ENABLED if acknowledged else PENDING):
            self._writes.set_metadata(pod, "annotations", REDIRECTION, value)

    def mark_unenrolled(self, pod: Pod) -> None:
        if REDIRECTION in pod.annotations and not pod.deleting:
            self._writes.set_metadata(pod, "annotations", REDIRECTION, None)

    def audit_host(self) -> None:
        try:
            for restored in self.probes.audit():
                metrics.REPAIRS.labels("host_probe_rules").inc()
                log.warning("probes.drift_repaired", what=restored)
        except AgentError as error:
            fix = "Kubelet probes of ambient pods may fail. Check the host's firewall and the agent's capabilities."
            self._health.report("probes", [Problem("ProbeRulesBroken", str(error), fix, blocking=False)])
        else:
            self._health.report("probes", [])
