"""What containerd leaves on a node's disks. It can be read while containerd and the API are down."""

import base64
import json
from contextlib import suppress

_TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"


def container_pid(node, daemonset):
    """The first process of a DaemonSet's running container, as the node numbers it; or None."""
    for task in node.path(_TASKS).iterdir():
        with suppress(OSError, ValueError):  # it is starting or going
            annotations = json.loads((task / "config.json").read_text())["annotations"]
            pod, kind = (annotations.get(f"io.kubernetes.cri.{key}", "") for key in ("sandbox-name", "container-type"))
            if pod.startswith(f"{daemonset}-") and kind == "container":
                pid = int((task / "init.pid").read_text())
                # Until the container is started, that process is still runc.
                if is_running(node, pid) and not node.path(f"/proc/{pid}/comm").read_text().startswith("runc"):
                    return pid
    return None


def is_running(node, pid):
    try:
        return node.path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def latest_sandbox(node, pod):
    """When the pod's network was last set up, and the types of the plugins that did it, from libcni's cache."""
    calls = []
    for path in (node.directory / "cni" / "results").glob("*-eth0"):
        with suppress(OSError, ValueError):  # it is being written or removed
            call = json.loads(path.read_text())
            if ["K8S_POD_UID", pod.uid] in call["cniArgs"]:
                calls.append((path.stat().st_mtime, call["config"]))
    assert calls, f"the runtime has no record of a sandbox for {pod}"
    when, config = max(calls)
    return when, [plugin["type"] for plugin in json.loads(base64.b64decode(config))["plugins"]]
