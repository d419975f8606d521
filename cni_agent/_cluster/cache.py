"""This node's pods and, for ambient mode, the labels of every namespace."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from cni_agent._base.errors import Problem
from cni_agent._base.pod import Pod, read_pod
from cni_agent._cluster.api import Api, ApiError, Json, path_of
from cni_agent._cluster.watch import STUCK_AFTER, Watch
from cni_agent._health import metrics
from cni_agent._health.state import Health

SOURCE = "cluster"
_WAITING = Problem("WaitingForPods", "Waiting for the first list of this node's pods", "Wait.", expected=True)
_LOOKUP_SECONDS = 8.0
_WATCH_LAG_SECONDS = 3.0


class _Namespace(NamedTuple):
    name: str
    labels: tuple[tuple[str, str], ...]


class Cache:
    """`namespace_keys` are the labels to keep of a namespace; with none, namespaces are not watched."""

    def __init__(
        self, api: Api, health: Health, node: str, *, namespace_keys: Collection[str], also_keep_annotation: str
    ) -> None:
        self.on_pod: Callable[[Pod | None, Pod | None], None] = lambda old, new: None
        self.on_namespace: Callable[[str], None] = lambda name: None
        self._api = api
        self._health = health
        self._namespace_keys = tuple(map(sys.intern, sorted(namespace_keys)))
        self._also_keep = also_keep_annotation
        self._lag_check = threading.Lock()
        self._pods = Watch(
            api,
            "pods",
            self._read_pod,
            field_selector=f"spec.nodeName={node}",
            on_change=self._pod_changed,
            on_state=self._report,
        )
        self._namespaces = Watch(
            api,
            "namespaces",
            self._read_namespace,
            metadata_only=True,
            on_change=self._namespace_changed,
            on_state=self._report,
        )
        self._watches: list[Watch[Any]] = [self._pods, *([self._namespaces] if namespace_keys else [])]
        self._reporting = threading.Lock()

    def start(self) -> None:
        for watch in self._watches:
            self._health.spawn(f"{watch.resource} watch", watch.run, stuck_after=STUCK_AFTER)

    def wait_synced(self, timeout: float) -> bool:
        return all(watch.synced.wait(timeout) for watch in self._watches)

    @property
    def is_current(self) -> bool:
        return self._pods.synced.is_set() and self._pods.error is None

    def pods(self) -> list[Pod]:
        return list(self._pods.records.values())

    def cached_pod(self, key: str) -> Pod | None:
        return self._pods.records.get(key)

    def pod_of_sandbox(self, namespace: str, name: str, runtime_uid: str) -> Pod:
        """The pod that a runtime means, from the cache or else from the API. Raises ApiError."""
        pod = self.cached_pod(f"{namespace}/{name}")
        if pod is not None and (pod.runtime_uid == runtime_uid if runtime_uid else self._awaits_sandbox(pod)):
            return pod
        pod = self._read_pod(self._api.get(path_of("pods", namespace, name), within=_LOOKUP_SECONDS))
        if runtime_uid and runtime_uid not in (pod.runtime_uid, pod.uid):
            raise ApiError(f"the pod of that name has the UID {pod.uid}, not {runtime_uid}", 409)
        self._expect(self._pods, lambda: getattr(self.cached_pod(f"{namespace}/{name}"), "uid", None) == pod.uid)
        return pod

    def exists(self, key: str, uid: str) -> bool:
        """Asks the API. Raises ApiError."""
        try:
            return bool(self._api.get(path_of("pods", *key.split("/", 1)), within=0)["metadata"]["uid"] == uid)
        except ApiError as error:
            if error.status == 404:
                return False
            raise

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        """Raises ApiError."""
        namespace = self._namespaces.records.get(name)
        if namespace is None:
            namespace = self._fetch_namespace(name, _LOOKUP_SECONDS)
            self._expect(self._namespaces, lambda: name in self._namespaces.records)
        return dict(namespace.labels)

    def current_namespace_labels(self, name: str) -> Mapping[str, str]:
        """The same, but while the watch is failing the API is asked first."""
        if self._namespaces.error is not None and name in self._namespaces.records:
            with contextlib.suppress(ApiError):
                self._namespaces.records[name] = self._fetch_namespace(name, 0)
        return self.namespace_labels(name)

    def _fetch_namespace(self, name: str, within: float) -> _Namespace:
        return self._read_namespace(self._api.get(path_of("namespaces", name=name), within=within))

    def _awaits_sandbox(self, pod: Pod) -> bool:
        """With no UID to compare, a record is trusted only if it cannot be that of an earlier pod of this name."""
        return self.is_current and not (pod.ips or pod.deleting or pod.terminal)

    def _expect(self, watch: Watch[Any], has_arrived: Callable[[], bool]) -> None:
        """A watch that does not bring an object that we know to exist has died silently."""
        if watch.error is not None or not self._lag_check.acquire(blocking=False):
            return

        def check() -> None:
            time.sleep(_WATCH_LAG_SECONDS)
            self._lag_check.release()
            if not has_arrived():
                watch.reconnect()

        threading.Thread(target=check, name="watch lag", daemon=True).start()

    def _read_pod(self, raw: Json) -> Pod:
        return read_pod(raw, also_keep=self._also_keep)

    def _read_namespace(self, raw: Json) -> _Namespace:
        labels = raw["metadata"].get("labels") or {}
        kept = tuple((key, sys.intern(labels[key])) for key in self._namespace_keys if key in labels)
        return _Namespace(raw["metadata"]["name"], kept)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        _count(old, new)
        self.on_pod(old, new)

    def _namespace_changed(self, old: _Namespace | None, new: _Namespace | None) -> None:
        _count(old, new)
        if old is not None and new is not None:
            self.on_namespace(new.name)

    def _report(self) -> None:
        with self._reporting:
            self._health.report(SOURCE, [problem for watch in self._watches if (problem := _problem(watch))][:1])


def _count(old: object, new: object) -> None:
    metrics.RECONCILE_EVENTS.labels("add" if old is None else "delete" if new is None else "update").inc()


def _problem(watch: Watch[Any]) -> Problem | None:
    """Before its first list a watch blocks readiness; an outage after that is a warning."""
    is_synced = watch.synced.is_set()
    if watch.error is None:
        return None if is_synced else _WAITING
    message = f"Cannot {'watch' if is_synced else 'list'} {watch.resource}: {watch.error}"
    if watch.error.is_refusal:
        fix = f"Let the agent's service account get, list and watch {watch.resource}; `cni-agent precheck` tests it."
        return Problem("ApiRefused", message, fix, blocking=not is_synced)
    return Problem("ApiUnreachable", message, "Check the API server and the way to it.", blocking=not is_synced)
