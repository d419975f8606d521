"""What we know of each mesh pod. Its policy is kept in the run directory, so that it outlives the agent."""

import contextlib
import enum
import functools
import json
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import structlog

from cni_agent._base.errors import AgentError, describe
from cni_agent._base.pacing import Bucket
from cni_agent._capture import policy as policies
from cni_agent._capture.netns import Netns
from cni_agent._mesh.judge import PodPolicy

FORMAT_VERSION = 1
REPAIR_BURST = 5
_SECONDS_PER_REPAIR = 120.0
_TEARDOWN_SECONDS = 10.0

log = structlog.get_logger()


class State(enum.StrEnum):
    CAPTURED = "captured"
    PARTIAL = "partial"
    """The rules are whole, but an IP family or an older connection escapes them."""
    PENDING = "pending"
    """The ambient rules are whole, and no ztunnel has the pod."""
    UNCAPTURED = "uncaptured"
    UNVERIFIED = "unverified"
    """Its network namespace was not found, or could not be read."""


@dataclass(slots=True)
class Entry:
    uid: str
    key: str
    policy: PodPolicy | None
    """None for a pod with a proxy that is not to be captured."""
    container_id: str = ""
    mount_name: str = ""
    ips: tuple[str, ...] = ()
    interface: str = ""
    """That of the first ADD. Under Multus a sandbox may have more, which come and go."""
    older_connections: frozenset[int] = frozenset()
    # The rest is not stored.
    netns: Netns | None = None
    outdated_ips: tuple[str, ...] = ()
    """What the pod's status said at its last ADD, and so belongs to an earlier sandbox."""
    invalid: str = ""
    """Why the pod's annotations give no policy. `policy` is then a stand-in, which is never applied."""
    state: State = State.UNVERIFIED
    detail: str = ""
    verified: float | None = None
    misses: int = 0
    repairs: Bucket = field(default_factory=lambda: Bucket(REPAIR_BURST, _SECONDS_PER_REPAIR))

    @property
    def is_ambient(self) -> bool:
        return isinstance(self.policy, policies.AmbientPolicy)

    @property
    def is_skipped(self) -> bool:
        return self.policy is None

    def standing(self, uncaptured_families: Sequence[str]) -> tuple[State, str]:
        """The state and its detail, for a pod whose rules are whole."""
        gaps = [f"{family} is not captured, because its proxy does not listen there" for family in uncaptured_families]
        if count := len(self.older_connections):
            gaps.append(f"connections that predate its capture are still open: {count}")
        return State.PARTIAL if gaps else State.CAPTURED, "; ".join(gaps)

    def hold(self, netns: Netns | None) -> None:
        if self.netns is not None:
            self.netns.close()
        self.netns = netns
        if netns is None:  # With its sandbox gone, the ADD no longer knows better than the status.
            self.outdated_ips = ()


class Ledger:
    """An entry is changed only by the thread whose turn it is."""

    def __init__(self, run_dir: Path) -> None:
        self._directory = run_dir / "pods"
        self._entries: dict[str, Entry] = {}
        self._ended: dict[str, float] = {}
        self._busy: set[str] = set()
        self._freed = threading.Condition()
        self._last_trouble = ""

    def load(self) -> None:
        for path in self._directory.glob("*"):
            try:
                entry = _decode(path.read_bytes())
                self._entries[entry.uid] = entry
            except (OSError, AgentError, ValueError, KeyError, TypeError) as error:
                log.warning("pod.record_dropped", path=str(path), cause=describe(error))
                with contextlib.suppress(OSError):
                    path.unlink()

    @contextlib.contextmanager
    def turn(self, uid: str, *, wait: bool = True) -> Iterator[bool]:
        """Yields whether the turn was had, which is always so with `wait`."""
        with self._freed:
            is_ours = self._freed.wait_for(lambda: uid not in self._busy, None if wait else 0)
            self._busy.add(uid)
        try:
            yield is_ours
        finally:
            if is_ours:
                with self._freed:
                    self._busy.remove(uid)
                    self._freed.notify_all()

    def get(self, uid: str) -> Entry | None:
        return self._entries.get(uid)

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def of_sandbox(self, container_id: str) -> Entry | None:
        return next((entry for entry in self.entries() if container_id and entry.container_id == container_id), None)

    def put(self, entry: Entry, *, store: bool = True) -> Entry:
        """Add the entry, or store it again after a change."""
        previous = self._entries.get(entry.uid)
        self._entries[entry.uid] = entry
        if previous is not None and previous is not entry:
            previous.hold(None)
        if store:
            self._store(entry)
        return entry

    def forget(self, uid: str) -> None:
        if entry := self._entries.pop(uid, None):
            entry.hold(None)
            with contextlib.suppress(OSError):
                os.unlink(self._path(uid))  # noqa: PTH108

    def note_ended(self, uid: str) -> None:
        """Record that the runtime is taking the pod's sandbox down."""
        now = time.monotonic()
        with self._freed:
            self._ended = {each: at for each, at in self._ended.copy().items() if now - at < _TEARDOWN_SECONDS}
            self._ended[uid] = now

    def has_just_ended(self, uid: str) -> bool:
        return uid not in self._entries and time.monotonic() - self._ended.get(uid, -math.inf) < _TEARDOWN_SECONDS

    def _path(self, uid: str) -> str:
        return f"{self._directory}/{quote(uid, safe='')}.json"  # Text: a Path costs more than the write.

    def _store(self, entry: Entry) -> None:
        """Not synced: a power cut ends the pods too. A failure costs only what a restart would have kept."""
        path = self._path(entry.uid)
        try:
            try:
                _write(path, _encode(entry))
            except FileNotFoundError:
                self._directory.mkdir(mode=0o700, exist_ok=True)
                _write(path, _encode(entry))
        except OSError as error:
            if describe(error) != self._last_trouble:
                self._last_trouble = describe(error)
                log.warning("pod.record_not_stored", path=path, cause=self._last_trouble)


def _write(path: str, data: bytes) -> None:
    with os.fdopen(os.open(f"{path}.tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    os.replace(f"{path}.tmp", path)  # noqa: PTH105


def _encode(entry: Entry) -> bytes:
    record = {
        "version": FORMAT_VERSION,
        "uid": entry.uid,
        "pod": entry.key,
        "container_id": entry.container_id,
        "mount_name": entry.mount_name,
        "ips": entry.ips,
        "interface": entry.interface,
        "older_connections": sorted(entry.older_connections),
    }
    return f'{json.dumps(record)[:-1]}, "policy": {_policy_json(entry.policy)}}}\n'.encode()


@functools.lru_cache(maxsize=8)
def _policy_json(policy: PodPolicy | None) -> str:
    """Most pods of a node share a few policies, and encoding one costs more than the rest of the record."""
    return "null" if policy is None else policies.to_json(policy)


def _decode(data: bytes) -> Entry:
    record = json.loads(data)
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is {record['version']!r:.20}, and this agent reads {FORMAT_VERSION}")
    policy = None if record["policy"] is None else policies.from_json(json.dumps(record["policy"]))
    if isinstance(policy, policies.HostPolicy):
        raise ValueError("its policy is not a pod's")
    return Entry(
        uid=str(record["uid"]),
        key=str(record["pod"]),
        policy=policy,
        container_id=str(record["container_id"]),
        mount_name=str(record["mount_name"]),
        ips=tuple(map(str, record["ips"])),
        interface=str(record["interface"]),
        older_connections=frozenset(map(int, record["older_connections"])),
    )
