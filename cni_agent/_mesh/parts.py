"""The parts that the plugin's calls and the audit both work with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cni_agent._capture.capturer import Capturer
from cni_agent._cluster.cache import Cache
from cni_agent._cluster.writes import Writes
from cni_agent._mesh.judge import Judge
from cni_agent._mesh.ledger import Entry, Ledger

if TYPE_CHECKING:  # It brings in protobuf, which a sidecar-only node does without.
    from cni_agent._ambient.enrolment import Enrolment


@dataclass(frozen=True, slots=True)
class Parts:
    judge: Judge
    cache: Cache
    capturer: Capturer
    ledger: Ledger
    writes: Writes
    ambient: "Enrolment | None"

    def release(self, entry: Entry) -> None:
        """Let go of a pod, leaving whatever rules it has. The caller holds its turn."""
        if self.ambient is not None and entry.is_ambient:
            self.ambient.detach(entry.uid)
        self.ledger.forget(entry.uid)
