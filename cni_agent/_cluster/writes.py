"""What the agent writes about pods and its node. Each write to a pod names its UID, so it never hits a successor."""

from collections.abc import Callable

from cni_agent._base.pacing import Bucket
from cni_agent._base.pod import Pod
from cni_agent._base.values import timestamp
from cni_agent._cluster.api import MERGE_PATCH, ApiError, Json, Request, path_of
from cni_agent._cluster.outbox import Outbox, Write

_EVENT_QUIET_SECONDS = 600.0
_POD_QUIET_SECONDS = 10.0
_MAX_MESSAGE = 1000

Done = Callable[[ApiError | None], None]


class Writes:
    def __init__(self, outbox: Outbox, node: str) -> None:
        self._outbox = outbox
        self._node = node
        self._events = Bucket(burst=300, period=1.0)

    def pod_event(self, pod: Pod, reason: str, message: str, *, source: str = "cni-agent") -> None:
        subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        self._event(subject, reason, message, source)

    def node_event(self, reason: str, message: str) -> None:
        # The kubelet gives a node's name as its UID, and `kubectl describe` looks for that.
        self._event({"kind": "Node", "name": self._node, "uid": self._node}, reason, message, "cni-agent")

    def set_metadata(self, pod: Pod, section: str, key: str, value: str | None, done: Done | None = None) -> None:
        """Set a label or an annotation, or remove it with None. `pods/status` takes less privilege than `pods`."""
        patch = {"metadata": {"uid": pod.uid, section: {key: value}}}
        request = Request("PATCH", path_of("pods/status", pod.namespace, pod.name), patch, MERGE_PATCH)
        self._outbox.send(Write((pod.uid, key), value, request, _POD_QUIET_SECONDS, done))

    def is_deleting(self, pod: Pod) -> bool:
        return self._outbox.has_sent((pod.uid, "delete"), None)

    def delete(self, pod: Pod, done: Done) -> None:
        options = {"preconditions": {"uid": pod.uid, "resourceVersion": pod.resource_version}}
        request = Request("DELETE", path_of("pods", pod.namespace, pod.name), options)
        self._outbox.send(Write((pod.uid, "delete"), None, request, _POD_QUIET_SECONDS, done))

    def _event(self, subject: Json, reason: str, message: str, source: str) -> None:
        key, message, now = (subject["uid"], reason), message[:_MAX_MESSAGE], timestamp()
        if self._outbox.has_sent(key, message) or not self._events.take():
            return
        event = {
            "metadata": {"generateName": f"{subject['name'][:200].rstrip('.-')}-"},
            "involvedObject": {"apiVersion": "v1", **subject},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": source, "host": self._node},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        request = Request("POST", path_of("events", subject.get("namespace", "default")), event)
        self._outbox.send(Write(key, message, request, _EVENT_QUIET_SECONDS))
