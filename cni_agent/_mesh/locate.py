"""Keeps an entry's descriptor pointing at the network namespace that its pod has now."""

import structlog

from cni_agent._base.pod import Pod
from cni_agent._capture.netns import Netns
from cni_agent._mesh.ledger import Entry
from cni_agent._repair.finder import Scan, holds_address

log = structlog.get_logger()


def locate(pod: Pod, entry: Entry, scan: Scan, *, thorough: bool) -> Netns | None:
    """With `thorough`, a namespace that we hold must also be in use on the host, as far as we can see it."""
    is_published = bool(pod.ips) and pod.ips != entry.outdated_ips
    ips = pod.ips if is_published else entry.ips or pod.ips
    held = entry.netns
    fits = held is not None and (set(ips) <= set(entry.ips) or holds_address(held, ips))
    if held is not None and fits and (not thorough or scan.is_in_use(held.identity)):
        entry.ips = entry.ips if set(ips) <= set(entry.ips) else ips
    elif found := scan.find(pod, ips, entry.mount_name):
        if held is not None:
            log.warning("pod.netns_replaced", pod=pod.key)
            entry.container_id, entry.mount_name, entry.older_connections = "", "", frozenset()
        entry.hold(found)
        entry.ips = ips
    elif not fits or (is_published and scan.sees_mounts):
        entry.hold(None)
    return entry.netns


def not_found(scan: Scan) -> str:
    unreadable = f" (cannot read {scan.unreadable})" if scan.unreadable else ""
    return f"its network namespace was not found under --host-proc-dir or --host-netns-dir{unreadable}"
