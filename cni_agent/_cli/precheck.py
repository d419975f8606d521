"""`precheck`: what would go wrong with an install on this cluster."""

import dataclasses
import json
from collections.abc import Callable, Iterator

from cni_agent._cli.api_setup import build_api
from cni_agent._cli.output import echo, table
from cni_agent._cli.settings import Settings
from cni_agent._cluster import daemonset
from cni_agent._cluster.api import Api, ApiError, Json, Request, path_of

OK, WARNING, ERROR = "ok", "warning", "error"
_RBAC, _ADMISSION = "rbac.authorization.k8s.io", "admissionregistration.k8s.io"
_NODES_SAMPLED = 20
# Verb, group, resource, and whether it is in the agent's namespace.
_TO_INSTALL = (
    ("create", "apps", "daemonsets", True),
    ("create", "", "serviceaccounts", True),
    ("create", "", "configmaps", True),
    ("create", _RBAC, "clusterroles", False),
    ("create", _RBAC, "clusterrolebindings", False),
    ("create", _ADMISSION, "validatingadmissionpolicies", False),
)
_AMBIENT_NEEDS = (("list", "namespaces"), ("watch", "namespaces"), ("patch", "pods/status"))
_NODE_NEEDS = (("list", "nodes"), ("watch", "nodes"), ("patch", "nodes"), ("patch", "nodes/status"))
_BASE_NEEDS = (("get", "pods"), ("list", "pods"), ("watch", "pods"), ("get", "nodes"), ("create", "events"))
_PLATFORM_SIGNS = {
    "gke": ("-gke.", "cloud.google.com/gke-"),
    "k3d": ("k3d-",),
    "k3s": ("+k3s",),
    "microk8s": ("microk8s.io/",),
    "minikube": ("minikube.k8s.io/",),
    "openshift": ("node.openshift.io/",),
}


@dataclasses.dataclass(frozen=True, slots=True)
class _Finding:
    result: str
    check: str
    message: str


def precheck(settings: Settings, namespace: str, *, as_json: bool) -> bool:
    api = build_api(settings)
    version = api.get("/version", within=5)["gitVersion"]
    findings = [_Finding(OK, "API server", f"Kubernetes {version}")]
    checks: dict[str, Callable[[], Iterator[tuple[str, str]]]] = {
        "Permissions": lambda: _permissions(api, settings, namespace),
        "Platform": lambda: _platform(api, version),
        "Conflicts": lambda: _conflicts(api, settings, namespace),
    }
    for check, run in checks.items():
        try:
            for result, message in run():
                findings.append(_Finding(result, check, message))
        except ApiError as error:
            findings.append(_Finding(WARNING, check, f"Not checked: {error}"))
    is_fit = all(finding.result != ERROR for finding in findings)
    if as_json:
        echo(json.dumps({"ok": is_fit, "findings": [dataclasses.asdict(each) for each in findings]}, indent=2))
    else:
        echo(table([dataclasses.astuple(finding) for finding in findings]))
        echo("precheck passed" if is_fit else "precheck failed")
    return is_fit


def _permissions(api: Api, settings: Settings, namespace: str) -> Iterator[tuple[str, str]]:
    """An installer must hold what it grants. In the agent's own pod, only the agent's needs are tested."""
    needs = [*_BASE_NEEDS, *(_AMBIENT_NEEDS if settings.ambient_enabled else ())]
    in_pod = bool(settings.kubernetes_service_host and settings.node and not settings.kubeconfig)
    needs += _NODE_NEEDS if settings.node_readiness or not in_pod else ()
    wanted = [(verb, "", resource, False) for verb, resource in needs] + ([] if in_pod else list(_TO_INSTALL))
    lacking = []
    for verb, group, resource, is_namespaced in wanted:
        kind, _, subresource = resource.partition("/")
        attributes = {"verb": verb, "group": group, "resource": kind, "subresource": subresource}
        attributes["namespace"] = namespace if is_namespaced else ""
        attributes["name"] = settings.node if in_pod and kind == "nodes" else ""
        path = path_of("selfsubjectaccessreviews", group="authorization.k8s.io")
        if not api.call(Request("POST", path, {"spec": {"resourceAttributes": attributes}}))["status"]["allowed"]:
            lacking.append(f"{verb} {resource}")
    if lacking:
        yield ERROR, f"These credentials may not: {', '.join(lacking)}"
    else:
        yield OK, f"These credentials may {'run' if in_pod else 'install'} the agent"


def _platform(api: Api, version: str) -> Iterator[tuple[str, str]]:
    nodes = api.call(Request("GET", path_of("nodes"), query={"limit": str(_NODES_SAMPLED)}))["items"]
    evidence = " ".join([version, *(word for node in nodes for word in _node_words(node))])
    platform = next((name for name, signs in _PLATFORM_SIGNS.items() if any(sign in evidence for sign in signs)), None)
    if platform is None:
        yield OK, "No platform with special paths was recognised; the defaults should fit"
    else:
        yield WARNING, f"This looks like {platform}: install with --set global.platform={platform}"


def _node_words(node: Json) -> list[str]:
    kubelet = node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "")
    return [node["metadata"]["name"], kubelet, *node["metadata"].get("labels", ())]


def _conflicts(api: Api, settings: Settings, namespace: str) -> Iterator[tuple[str, str]]:
    found = []
    for cilium in api.list(path_of("configmaps"), fieldSelector="metadata.name=cilium-config"):
        data = cilium.get("data", {})
        if data.get("cni-exclusive") == "true":
            found.append((ERROR, "Cilium removes other programs' CNI config: set cni.exclusive=false in its chart"))
        if data.get("kube-proxy-replacement") in ("true", "strict") and data.get("bpf-lb-sock-hostns-only") != "true":
            found.append(
                (WARNING, "Cilium balances Services before the proxy sees them: set socketLB.hostNamespaceOnly")
            )
        if settings.ambient_enabled and data.get("enable-bpf-masquerade") == "true":
            found.append((WARNING, "Cilium's bpf.masquerade breaks kubelet probes of ambient pods: turn it off"))
    for other in api.list(path_of("daemonsets", group="apps"), fieldSelector=f"metadata.name={daemonset.NAME}"):
        if (where := other["metadata"]["namespace"]) != namespace:
            found.append((ERROR, f"{daemonset.NAME} runs in {where}: upgrade it there (--namespace), or remove it"))
    space = api.list(path_of("namespaces"), fieldSelector=f"metadata.name={namespace}")
    levels = {each["metadata"].get("labels", {}).get("pod-security.kubernetes.io/enforce") for each in space}
    if levels & {"baseline", "restricted"}:
        found.append((ERROR, f"Pod Security in {namespace} forbids host mounts: set its enforce label to privileged"))
    yield from found or [(OK, "None known")]
