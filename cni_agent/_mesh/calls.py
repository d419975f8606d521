"""Answers the plugin: ADD captures a pod or fails it, CHECK reads the kernel, DEL lets go."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator

import structlog

from cni_agent._base.errors import AgentError
from cni_agent._base.log import PLUGIN_SCOPE
from cni_agent._base.pod import Pod
from cni_agent._capture.capturer import Applied
from cni_agent._capture.decision import Skip, ignored_values
from cni_agent._capture.errors import InvalidAnnotation, NetnsRefused, NotANetns
from cni_agent._capture.netns import Netns
from cni_agent._capture.policy import AmbientPolicy
from cni_agent._cluster.api import ApiError
from cni_agent._health import metrics
from cni_agent._mesh.judge import PodPolicy
from cni_agent._mesh.ledger import Entry
from cni_agent._mesh.parts import Parts
from cni_agent._plugin import protocol
from cni_agent._plugin.protocol import Call, CallError

_CHECK_ACK_SECONDS = 1.0

log = structlog.get_logger()


class Calls:
    """`recheck` asks the audit to look at a pod, by its key and UID."""

    def __init__(self, parts: Parts, recheck: Callable[[str, str], None]) -> None:
        self._parts = parts
        self._recheck = recheck
        self._in_flight = 0
        self._idle = threading.Condition()

    def wait_until_idle(self, timeout: float) -> None:
        """Lets background work stand back while a pod is waiting to start."""
        if self._in_flight:
            with self._idle:
                self._idle.wait_for(lambda: not self._in_flight, timeout)

    def handle(self, call: Call) -> None:
        """Raises CallError."""
        with self._idle:
            self._in_flight += 1
        try:
            if call.command == "ADD":
                self._add(call)
            elif call.command == "CHECK":
                self._check(call)
            elif call.command == "DEL":
                self._delete(call)
        except AgentError as error:
            failure = error if isinstance(error, CallError) else _explain(error, call)
            if not failure.retry:
                log.warning("pod.call_failed", scope=PLUGIN_SCOPE, command=call.command, cause=failure.message)
            raise failure from None
        finally:
            with self._idle:
                self._in_flight -= 1
                self._idle.notify_all()

    def _add(self, call: Call) -> None:
        parts = self._parts
        pod = parts.cache.pod_of_sandbox(call.namespace, call.name, call.uid)
        with parts.ledger.turn(pod.uid):
            known = parts.ledger.get(pod.uid)
            is_repeat = known is not None and known.container_id == call.container_id
            verdict = self._verdict(pod, known if is_repeat else None)
            if known is not None and is_repeat and known.interface not in ("", call.interface):
                call = dataclasses.replace(call, interface=known.interface, ips=known.ips)
            if known is not None and not is_repeat:
                self._recheck(pod.key, pod.uid)  # The call may be a late one, for a sandbox that is gone.
                if type(verdict) is not type(known.policy):
                    parts.release(known)
            if isinstance(verdict, Skip):
                if pod.proxy is not None:  # so that an edit of its annotations does not capture it later
                    parts.ledger.put(Entry(pod.uid, pod.key, None, call.container_id))
                log.debug("pod.passed", scope=PLUGIN_SCOPE, pod=pod.key, why=verdict.rule)
                return
            if isinstance(verdict, AmbientPolicy):
                applied = self._enrol(call, pod, verdict, is_repeat=is_repeat)
            else:
                _, applied = self._capture(call, pod, verdict)
        log.info(
            "pod.captured", scope=PLUGIN_SCOPE, pod=pod.key, mode=verdict.kind.value, backend=applied.backend.value
        )
        for remark in ignored_values(pod):
            log.warning("pod.value_ignored", scope=PLUGIN_SCOPE, pod=pod.key, remark=remark)

    def _verdict(self, pod: Pod, entry: Entry | None) -> Skip | PodPolicy:
        """A sandbox keeps the policy that it was given."""
        if entry is not None and entry.policy is not None and not entry.invalid:
            return entry.policy
        return self._parts.judge.verdict(pod, self._parts.cache.current_namespace_labels)

    def _capture(self, call: Call, pod: Pod, policy: PodPolicy) -> tuple[Entry, Applied]:
        with contextlib.ExitStack() as unless_kept:
            netns = unless_kept.enter_context(_netns_of(call))
            applied = self._parts.capturer.apply(netns, policy)
            unless_kept.pop_all()
        mount_name = call.netns_path.rpartition("/")[2]
        entry = Entry(pod.uid, pod.key, policy, call.container_id, mount_name, call.ips, call.interface, netns=netns)
        entry.outdated_ips = pod.ips
        entry.state, entry.detail = entry.standing(applied.uncaptured)
        entry.verified = time.time()
        return self._parts.ledger.put(entry), applied

    def _enrol(self, call: Call, pod: Pod, policy: AmbientPolicy, *, is_repeat: bool) -> Applied:
        ambient = self._parts.ambient
        if ambient is None or not ambient.is_serving:
            raise CallError("cni-agent is not yet serving ambient pods", code=protocol.TRY_AGAIN_LATER, retry=True)
        with _counting_request():
            entry, applied = self._capture(call, pod, policy)
            try:
                ambient.attach(pod, entry.netns, call.ips)
                ambient.wait_for_ztunnel(pod)
            except AgentError as error:
                if not is_repeat:
                    with contextlib.suppress(AgentError):  # The audit finishes this if it fails.
                        self._parts.release(entry)
                raise CallError(f"cannot enrol the pod {pod.key}: {error}", code=protocol.TRY_AGAIN_LATER) from None
        ambient.mark_enrolled(pod, acknowledged=True)
        return applied

    def _check(self, call: Call) -> None:
        parts = self._parts
        if entry := parts.ledger.of_sandbox(call.container_id):
            uid, policy = entry.uid, entry.policy
        else:
            pod = parts.cache.pod_of_sandbox(call.namespace, call.name, call.uid)
            verdict = self._verdict(pod, parts.ledger.get(pod.uid))
            uid, policy = pod.uid, None if isinstance(verdict, Skip) else verdict
        if policy is None:
            return
        with _netns_of(call) as netns:
            found = parts.capturer.inspect(netns, policy)
        if not found.ok:
            self._recheck(f"{call.namespace}/{call.name}", uid)
            raise CallError(f"the pod {call.namespace}/{call.name} is not captured: {found.detail}")
        if isinstance(policy, AmbientPolicy) and parts.ambient is not None:
            parts.ambient.zds.wait_acknowledged(uid, _CHECK_ACK_SECONDS)

    def _delete(self, call: Call) -> None:
        """Only the sandbox that we know is let go: a late DEL may be for the pod's previous one."""
        ledger = self._parts.ledger
        if (entry := ledger.of_sandbox(call.container_id)) and entry.interface in ("", call.interface):
            with ledger.turn(entry.uid):
                if ledger.get(entry.uid) is entry:
                    ledger.note_ended(entry.uid)
                    self._parts.release(entry)


def _netns_of(call: Call) -> Netns:
    assert call.netns_fd is not None  # The protocol requires it for ADD and CHECK.
    try:
        return Netns(os.dup(call.netns_fd), call.netns_path)
    except OSError as error:
        raise CallError(f"cannot keep the pod's netns: {error}", code=protocol.TRY_AGAIN_LATER, retry=True) from None


@contextlib.contextmanager
def _counting_request() -> Iterator[None]:
    code = "500"
    try:
        yield
        code = "200"
    finally:
        metrics.AMBIENT_REQUESTS.labels(code).inc()


def _explain(error: AgentError, call: Call) -> CallError:
    pod = f"{call.namespace}/{call.name}"
    if isinstance(error, ApiError):
        return CallError(f"cannot tell whether the pod {pod} is in the mesh: {error}", code=protocol.TRY_AGAIN_LATER)
    code = protocol.INTERNAL
    if isinstance(error, InvalidAnnotation):
        code = protocol.INVALID_CONFIG
    elif isinstance(error, NetnsRefused | NotANetns):
        code = protocol.INVALID_NETNS
    return CallError(f"pod {pod}: {error}", code=code)
