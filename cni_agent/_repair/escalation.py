"""The repair modes that leave the pod's rules alone: delete it, or label it."""

from functools import partial

import structlog

from cni_agent._base.pacing import Bucket
from cni_agent._base.pod import Pod
from cni_agent._cluster.api import ApiError
from cni_agent._cluster.writes import Writes
from cni_agent._health import metrics
from cni_agent._health.state import Health
from cni_agent._repair.options import Mode, RepairOptions

DELETION_BURST = 5
_SECONDS_PER_DELETION = 10.0
_REASONS = {Mode.DELETE: "DeleteBrokenPod", Mode.LABEL: "LabelBrokenPod"}

log = structlog.get_logger()


class Escalation:
    def __init__(self, options: RepairOptions, writes: Writes, health: Health) -> None:
        self._options = options
        self._writes = writes
        self._health = health
        self._deletions = Bucket(DELETION_BURST, _SECONDS_PER_DELETION)

    def act(self, pod: Pod, why: str) -> bool:
        """Apply the mode to a broken pod. Returns False if that has to wait."""
        mode = self._options.mode_for(pod)
        done = partial(self._report, pod, mode, why)
        if mode is Mode.LABEL and self._options.label_key in pod.labels:
            metrics.PODS_REPAIRED.labels(mode, "skip").inc()
        elif mode is Mode.LABEL:
            self._writes.set_metadata(pod, "labels", self._options.label_key, self._options.label_value, done)
        elif mode is Mode.DELETE and not pod.deleting:
            # While the install is unhealthy, the pod's replacement would be broken too.
            if self._health.blockers() or self._writes.is_deleting(pod) or not self._deletions.take():
                return False
            self._writes.delete(pod, done)
        return True

    def _report(self, pod: Pod, mode: Mode, why: str, error: ApiError | None) -> None:
        if error is not None and error.status in (404, 409):  # It went or changed meanwhile, and is judged anew.
            metrics.PODS_REPAIRED.labels(mode, "skip").inc()
            return
        metrics.PODS_REPAIRED.labels(mode, "fail" if error else "success").inc()
        outcome = f"could not {mode} it: {error}" if error else f"{mode.removesuffix('e')}ed it"
        log.warning("pod.escalated", pod=pod.key, why=why, outcome=outcome)
        self._writes.pod_event(pod, _REASONS[mode], f"The pod is broken ({why}); {outcome}", source="cni-repair")
