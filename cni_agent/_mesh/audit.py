"""Decides when each pod is looked at: all of them at start and at each interval, and one when it changes."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import structlog

from cni_agent._ambient.eligibility import is_marked_enrolled
from cni_agent._base import libc
from cni_agent._base.errors import AgentError, Problem
from cni_agent._base.pod import Pod
from cni_agent._base.values import timestamp
from cni_agent._health import metrics
from cni_agent._health.state import Health
from cni_agent._mesh.ledger import Entry, State
from cni_agent._mesh.parts import Parts
from cni_agent._mesh.upkeep import Upkeep
from cni_agent._repair.finder import Finder, Scan

_SOURCE = "audit"
_BEAT_SECONDS = 15.0
_FIRST_RETRY_SECONDS = 0.25
_STAND_BACK_SECONDS = 0.02
_NAMES_SHOWN = 3

log = structlog.get_logger()


class Audit:
    def __init__(
        self, parts: Parts, upkeep: Upkeep, finder: Finder, health: Health, *, interval: float, refresh_ambient: bool
    ) -> None:
        self.stand_back: Callable[[float], None] = lambda timeout: None
        """Waits, for at most so long, until no plugin call is in progress."""
        self._parts = parts
        self._upkeep = upkeep
        self._finder = finder
        self._health = health
        self._interval = interval
        self._refresh_ambient = refresh_ambient
        self._wake = threading.Event()
        self._asked: collections.deque[tuple[str, str]] = collections.deque()
        self._retries: dict[str, tuple[str, float, float]] = {}
        """By UID: the pod's key, when to look again, and how long this wait is."""
        self._gone: set[str] = set()
        """Pods known to be deleted. One that is merely not in the cache may be newer than it."""
        self._crashed_on: set[str] = set()
        metrics.count_pods_with(self._count)

    def recheck(self, key: str, uid: str) -> None:
        self._asked.append((uid, key))
        self._wake.set()

    def on_ztunnel(self, uid: str) -> None:
        entry, ambient = self._parts.ledger.get(uid), self._parts.ambient
        if not entry or not ambient or entry.state in (State.UNCAPTURED, State.UNVERIFIED):
            return  # ztunnel's answer cannot change these states.
        if bool(ambient.zds.trouble(uid)) != (entry.state is State.PENDING):
            self.recheck(entry.key, uid)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is not None and (new is None or new.uid != old.uid):
            self._gone.add(old.uid)
            self.recheck(old.key, old.uid)
        if new is not None and (old is None or _bearing(old) != _bearing(new)):
            self.recheck(new.key, new.uid)

    def on_namespace(self, name: str) -> None:
        for pod in self._parts.cache.pods():
            if pod.namespace == name:
                self.recheck(pod.key, pod.uid)

    def view(self) -> list[dict[str, Any]]:
        return [
            {
                "pod": entry.key,
                "uid": entry.uid,
                "mode": _mode(entry),
                "state": entry.state,
                "detail": entry.detail,
                "verified": entry.verified and timestamp(entry.verified),
            }
            for entry in self._mesh_entries()
        ]

    def run(self, beat: Callable[[], None]) -> None:
        while not self._parts.cache.wait_synced(_BEAT_SECONDS):
            beat()
        self._take_over(beat)
        next_pass = time.monotonic() + self._interval
        while not self._health.is_stopping:
            beat()
            self._wake.clear()
            if time.monotonic() >= next_pass:
                self._full_pass(beat)
                next_pass = time.monotonic() + self._interval
            else:
                self._visit(self._due(), beat, thorough=False)
            wake_at = min([next_pass, *(due for _, due, _ in self._retries.values())])
            self._wake.wait(min(_BEAT_SECONDS, wake_at - time.monotonic()))

    def _take_over(self, beat: Callable[[], None]) -> None:
        parts = self._parts
        for entry in parts.ledger.entries() if parts.ambient and self._refresh_ambient else ():
            if entry.is_ambient and (pod := parts.cache.cached_pod(entry.key)) and pod.uid == entry.uid:
                with parts.ledger.turn(entry.uid), contextlib.suppress(AgentError):  # Then its old policy stays.
                    self._upkeep.refresh_policy(pod, entry)
        self._full_pass(beat)
        if parts.ambient is not None:
            marked = {pod.uid for pod in parts.cache.pods() if is_marked_enrolled(pod) and not pod.terminal}
            parts.ambient.begin_serving(marked | {entry.uid for entry in parts.ledger.entries() if entry.is_ambient})

    def _full_pass(self, beat: Callable[[], None]) -> None:
        parts, started = self._parts, time.thread_time()
        due = self._due() | {pod.uid: pod.key for pod in parts.cache.pods()}
        due |= self._orphans(due, beat)
        if parts.ambient is not None:
            parts.ambient.audit_host()
        self._visit(due, beat, thorough=True)
        self._crashed_on &= due.keys()
        libc.return_free_memory()
        metrics.AUDIT_CPU.observe(time.thread_time() - started)

    def _orphans(self, cached: dict[str, str], beat: Callable[[], None]) -> dict[str, str]:
        """Entries whose pods went unseen. The API is asked, since a new pod may only be late for the cache."""
        cache, orphans = self._parts.cache, {}
        with contextlib.suppress(AgentError):  # The next pass asks again.
            for entry in self._parts.ledger.entries():
                beat()
                if entry.uid not in cached and cache.is_current and not cache.exists(entry.key, entry.uid):
                    self._gone.add(entry.uid)
                    orphans[entry.uid] = entry.key
        return orphans

    def _due(self) -> dict[str, str]:
        now = time.monotonic()
        due = {uid: key for uid, (key, at, _) in self._retries.items() if at <= now}
        while self._asked:
            uid, key = self._asked.popleft()
            due[uid] = key
        return due

    def _visit(self, due: dict[str, str], beat: Callable[[], None], *, thorough: bool) -> None:
        if not due and not thorough:
            return
        ledger = self._parts.ledger
        held = [netns.identity for entry in ledger.entries() if (netns := entry.netns)]
        scan = self._finder.scan(self._parts.cache.pods(), held)
        for uid, key in due.items():
            beat()
            self.stand_back(_STAND_BACK_SECONDS)
            with ledger.turn(uid, wait=False) as has_turn:
                is_done = has_turn and self._look_at(uid, key, scan, thorough)
            _, _, waited = self._retries.pop(uid, (key, 0.0, 0.0))
            if not is_done:
                wait = min(2 * waited or _FIRST_RETRY_SECONDS, self._interval)
                self._retries[uid] = (key, time.monotonic() + wait, wait)
        self._report()

    def _look_at(self, uid: str, key: str, scan: Scan, thorough: bool) -> bool:
        parts = self._parts
        is_gone = uid in self._gone  # Read first: the watch may report the deletion while we work.
        pod = cached if (cached := parts.cache.cached_pod(key)) and cached.uid == uid else None
        try:
            if pod is not None and not pod.terminal:
                self._gone.discard(uid)  # A list from a lagging server had left it out.
                return self._upkeep.tend(pod, scan, thorough=thorough)
            if (pod is not None or is_gone) and (entry := parts.ledger.get(uid)):
                parts.release(entry)
            if is_gone:
                self._gone.remove(uid)
            if pod is not None and parts.ambient is not None:
                parts.ambient.mark_unenrolled(pod)
        except Exception:  # One pod must not end the audit of the others.
            if uid not in self._crashed_on:
                self._crashed_on.add(uid)
                log.exception("audit.pod_failed", pod=key)
            return False
        return True

    def _mesh_entries(self) -> list[Entry]:
        return [entry for entry in self._parts.ledger.entries() if not entry.is_skipped]

    def _count(self) -> dict[tuple[str, str], int]:
        counts = collections.Counter((_mode(entry), entry.state.value) for entry in self._mesh_entries())
        return {(mode, state.value): counts[mode, state] for mode in ("sidecar", "ambient") for state in State}

    def _report(self) -> None:
        names = sorted(entry.key for entry in self._mesh_entries() if entry.state is State.UNCAPTURED)
        shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        fix = "`cni-agent status` gives the cause for each. Restarting a pod captures it afresh."
        problem = Problem("PodsUncaptured", f"Mesh pods are running uncaptured: {shown}", fix, blocking=False)
        self._health.report(_SOURCE, [problem] if names else [])


def _mode(entry: Entry) -> str:
    return "ambient" if entry.is_ambient else "sidecar"


def _bearing(pod: Pod) -> object:
    """What a change must touch to matter."""
    return pod.uid, pod.ips, pod.terminal, pod.labels, pod.annotations, pod.init_failures
