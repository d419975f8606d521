"""Every metric. Those that begin with `cni_agent_` are ours; the rest have upstream's names and labels."""

import prometheus_client
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4 as CONTENT_TYPE
from prometheus_client import Counter, Gauge, Histogram

__all__ = ["CONTENT_TYPE"]

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

INSTALLS = Counter("istio_cni_installs_total", "Installs and reinstalls, by result", ["result"])
INSTALL_READY = Gauge("istio_cni_install_ready", "1 while the plugin and its config are in place")
PODS_REPAIRED = Counter("istio_cni_repair_pods_repaired_total", "Actions on broken pods", ["type", "result"])
AMBIENT_REQUESTS = Counter("istio_cni_plugin_requests_total", "ADD calls for ambient pods", ["response_code"])
RECONCILE_EVENTS = Counter("nodeagent_reconcile_events_total", "Pod and namespace events", ["type"])
ZTUNNEL_CONNECTED = Gauge("ztunnel_connected", "Open connections from ztunnel")

READY = Gauge("cni_agent_ready", "1 while /readyz answers 200")
REPAIRS = Counter("cni_agent_repairs_total", "Drift that was repaired on the node, by cause", ["cause"])
PLUGIN_CALLS = Counter("cni_agent_plugin_calls_total", "Plugin calls that reached the agent", ["command", "result"])
PLUGIN_SECONDS = Histogram(
    "cni_agent_plugin_call_seconds",
    "Time that the agent took to answer a plugin call",
    ["command"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10, 30),
)
PODS = Gauge("cni_agent_pods", "Mesh pods on this node", ["mode", "state"])
API_REQUESTS = Counter("cni_agent_api_requests_total", "Requests to the Kubernetes API", ["method", "code"])


def observe_plugin_call(command: str, result: str, seconds: float) -> None:
    PLUGIN_CALLS.labels(command, result).inc()
    PLUGIN_SECONDS.labels(command).observe(seconds)


def render() -> bytes:
    return prometheus_client.generate_latest()
