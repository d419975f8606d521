"""What the daemon does besides installing, which depends on whether it has a cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import structlog

from cni_agent._base.errors import Problem
from cni_agent._base.log import PLUGIN_SCOPE
from cni_agent._cli.settings import Settings
from cni_agent._health.state import Health
from cni_agent._install.loop import InstallLoop
from cni_agent._plugin.protocol import Call

if TYPE_CHECKING:
    from cni_agent._cli.cluster_role import WithCluster

log = structlog.get_logger()


class NoCluster:
    """With no cluster there is nothing to know about a pod, so each one passes."""

    first_chain_barrier: Callable[[], Problem | None] | None = None

    def start(self, install: InstallLoop) -> None:
        log.info("agent.no_cluster", effect="every pod passes uncaptured")

    def handle(self, call: Call) -> None:
        if call.command == "ADD":
            log.debug("pod.passed", scope=PLUGIN_SCOPE, pod=f"{call.namespace}/{call.name}", why="no cluster")

    def view(self) -> dict[str, Any]:
        return {"cluster": "none configured; every pod passes uncaptured"}

    def will_return(self) -> tuple[bool, str]:
        return False, "there is no cluster"

    def stop(self, *, unchained: bool) -> None:
        """Nothing was started."""


def choose_role(settings: Settings, health: Health) -> "NoCluster | WithCluster":
    """Raises UsageError for a bad setting, whether or not the role would use it."""
    if settings.has_cluster:
        from cni_agent._cli.cluster_role import WithCluster

        return WithCluster(settings, health)
    if any(name.startswith(("ambient_", "repair_", "istio_outbound_")) for name in settings.given):
        from cni_agent._cli.mesh_setup import build_judge, build_repair_options

        build_judge(settings)
        build_repair_options(settings)
    return NoCluster()
