"""What other tests take for granted in the cluster itself."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.checks import eventually
from tests.lab import needs
from tests.lab.cluster.enclosure import Enclosure
from tests.lab.control_plane import SERVICE_ADDRESS

pytestmark = pytest.mark.cluster


def test_services_the_api_and_webhooks_can_be_reached(cluster, node, other_node):
    command = ["httpd", "-f", "-p", "8080", "-h", "/bin"]
    container = {"name": "web", "image": cluster.toolbox.name, "imagePullPolicy": "Never", "command": command}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    server = cluster.create_pod({"spec": spec}, other_node, labels={"app": "web"})
    client = cluster.plain_pod(node).wait_ready()
    services = "/api/v1/namespaces/default/services"
    ports = [{"name": "http", "port": 8080}, {"name": "closed", "port": 443}]
    service = {"metadata": {"name": "web"}, "spec": {"selector": {"app": "web"}, "ports": ports}}
    address = cluster.api.request("POST", services, service)["spec"]["clusterIP"]

    def connects(host, port):
        return client.exec("sh", "-c", f"nc -w 1 {host} {port} </dev/null && echo yes", check=False) == "yes\n"

    eventually(lambda: connects(address, 8080), "the Service")
    assert connects(SERVICE_ADDRESS, 443)
    assert cluster.http_get(server.ip, 8080, "/absent")[0] == 404

    webhook = {
        "name": "web.example.test",
        "clientConfig": {"service": {"namespace": "default", "name": "web", "port": 443}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    webhooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    cluster.api.request("POST", webhooks, {"metadata": {"name": "web"}, "webhooks": [webhook]})
    try:
        create = ["kubectl", "create", "secret", "generic", "trial", "--dry-run=server"]
        reached = f"{server.ip}:443: connect: connection refused"
        eventually(lambda: reached in cluster.run(*create, check=False).stderr, "the call to reach the pod")
    finally:
        cluster.api.delete(f"{webhooks}/web")
    cluster.api.delete(f"{services}/web")


OWNER = """
import subprocess, sys
from tests.lab.cluster.enclosure import Enclosure
enclosure = Enclosure()
inside = subprocess.Popen([*enclosure.launcher("node"), "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE)
inside.stdout.readline()
print(enclosure.directory, enclosure.cgroup, flush=True)
sys.stdin.read()
"""


def test_nothing_outlives_an_owner_that_is_killed():
    Enclosure().close()  # skips where there can be none
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=needs.REPO, **pipes) as owner:
        directory, cgroup = map(Path, owner.stdout.readline().split())
        assert (cgroup / "node" / "cgroup.procs").read_text()
        owner.kill()
    eventually(lambda: not directory.exists() and not cgroup.exists(), "the janitor")
