"""The daemon's role when it has a cluster. The heavy imports wait until the entry has been restored."""

import gc
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cni_agent._base.errors import Problem, UsageError
from cni_agent._cli.mesh_setup import build_judge, build_repair_options
from cni_agent._cli.settings import Settings
from cni_agent._health.state import STARTING, Beat, Health
from cni_agent._install.loop import InstallLoop
from cni_agent._plugin import protocol
from cni_agent._plugin.protocol import Call, CallError

if TYPE_CHECKING:
    from cni_agent._cli.cluster_parts import Connection, Mesh

_SOURCES = ("cluster", "capture", "ambient", "start")
_FIRST_CHAIN_WAITS = Problem(
    "FirstChainWaits",
    "This node was never chained, and stays so until the agent can serve pods",
    "Pods start as before meanwhile. If this lasts, see the other problem.",
    expected=True,
)
_START_SECONDS = 2.0


class WithCluster:
    def __init__(self, settings: Settings, health: Health) -> None:
        self._judge = build_judge(settings)
        self._repair = build_repair_options(settings)
        # A template together with a source directory is someone else's plugin, which never calls us.
        self._captures = settings.plugin_template is None or settings.cni_bin_source_dir is None
        if not settings.node and (self._captures or settings.node_readiness):
            raise UsageError("--node-name: with a cluster, the node's name is needed; set it, or NODE_NAME")
        self._settings = settings
        self._health = health
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._mesh: Mesh | None = None
        self._started = threading.Event()
        self.first_chain_barrier: Callable[[], Problem | None] | None = self._barrier if self._captures else None
        if self._captures:
            for source in _SOURCES:  # in the order in which their problems are shown
                is_pending = source in ("cluster", "start") or (source == "ambient" and settings.ambient_enabled)
                health.report(source, [STARTING] if is_pending else [])

    def start(self, install: InstallLoop) -> None:
        self._health.on_change(install.look_again)
        self._health.spawn("audit", lambda beat: self._run(install, beat), stuck_after=120)

    def handle(self, call: Call) -> None:
        if not self._captures:
            raise CallError("this cni-agent installs another plugin, and captures no pod")
        if self._mesh is None and call.command in protocol.NEED_NETNS:
            self._started.wait(_START_SECONDS)
        if self._mesh is not None:
            self._mesh.calls.handle(call)
        elif call.command in protocol.NEED_NETNS:
            cause = next(iter(self._health.blockers()), STARTING).message
            raise CallError(f"cni-agent cannot serve pods yet: {cause}", code=protocol.TRY_AGAIN_LATER, retry=True)

    def view(self) -> dict[str, Any]:
        return self._mesh.view() if self._mesh else {"cluster": f"node {self._settings.node or 'unnamed'}"}

    def will_return(self) -> tuple[bool, str]:
        return self._connect().will_return()

    def stop(self, *, unchained: bool) -> None:
        if self._mesh is not None:
            self._mesh.stop(unchained=unchained)
        if unchained:
            self._connect().withdraw()

    def _barrier(self) -> Problem | None:
        is_blocked = any(problem.blocking for source in _SOURCES for problem in self._health.problems(source))
        return _FIRST_CHAIN_WAITS if is_blocked else None

    def _connect(self) -> "Connection":
        with self._connecting:
            if self._connection is None:
                from cni_agent._cli.cluster_parts import Connection

                self._connection = Connection(self._settings, self._health)
            return self._connection

    def _run(self, install: InstallLoop, beat: Beat) -> None:
        install.first_pass_done.wait(_START_SECONDS)
        gc.disable()  # Imports make many objects and no garbage,
        connection = self._connect()
        gc.freeze()  # and later collections need not walk them while a pod waits.
        gc.enable()
        if not self._captures:
            while not self._started.wait(30):
                beat()
        from cni_agent._cli.cluster_parts import Mesh

        self._mesh = Mesh(self._settings, self._health, connection, self._judge, self._repair, beat)
        self._started.set()
        self._health.report("start", [])
        self._mesh.audit.run(beat)
