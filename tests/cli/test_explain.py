"""`explain` on manifest files."""

import json
from pathlib import Path

import pytest
import yaml

from tests.lab.agent import cli

POD = Path(__file__).with_name("pod.yaml").read_text()
DEPLOYMENT = """
kind: Namespace
metadata: {name: shop, labels: {istio.io/dataplane-mode: ambient}}
---
kind: Deployment
metadata: {name: cart, namespace: shop}
spec: {template: {spec: {containers: [{name: app}]}}}
---
"""


@pytest.mark.parametrize(
    "data",
    [
        POD.encode(),
        POD.replace("\n", "\r\n").encode("utf-8-sig"),
        POD.encode("utf-16"),
        json.dumps({"kind": "List", "items": [yaml.safe_load(POD)]}, indent="\t").encode(),
    ],
    ids=["plain", "windows", "utf-16", "json-list"],
)
def test_a_captured_pod_shows_its_rules(tmp_path, data):
    (tmp_path / "pod").write_bytes(data)
    done = cli("explain", tmp_path / "pod")
    assert (done.returncode, done.stdout.startswith("shop/web: captured (rule sidecar)")) == (0, True)
    assert all(port in done.stdout for port in ("5432", "6379", "15001", "15006"))


@pytest.mark.parametrize(
    ("text", "env", "code", "expected"),
    [
        (POD, {"EXCLUDE_NAMESPACES": "shop"}, 0, "not captured (rule excluded-namespace)"),
        (POD.replace("sidecar]", "router]"), {}, 0, "not captured (rule not-a-sidecar)"),
        (DEPLOYMENT, {}, 0, "Ambient mode is off"),
        (DEPLOYMENT, {"AMBIENT_ENABLED": "true"}, 0, "shop/cart: captured (rule ambient)"),
        (POD.replace("6379", "redis"), {}, 1, "would fail to start: annotation traffic.sidecar.istio.io/exclude"),
        (POD.replace("|\n      5432,", ""), {}, 1, "excludeOutboundPorts must be a string; put it in quotes"),
        (POD.replace("  name: web", "\tname: web"), {}, 1, "-:4:1: not valid YAML"),
        (POD + '  hostNetwork: "false"', {}, 1, "hostNetwork must be true or false"),
        (POD + "status: {podIP: nope}", {}, 1, "'nope' does not appear to be"),
        ("kind: Service", {}, 1, "holds no Pod"),
        ("[1]", {}, 1, "not shaped like a Kubernetes manifest"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_other_verdicts_and_bad_manifests(text, env, code, expected):
    done = cli("explain", "-", stdin=text, env=env)
    assert (done.returncode, expected in done.stdout + done.stderr, "Traceback" in done.stderr) == (code, True, False)
