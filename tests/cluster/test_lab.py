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


def test_pods_reach_services_on_other_nodes_and_the_api(cluster, node, other_node):
    command = ["httpd", "-f", "-p", "8080", "-h", "/bin"]
    container = {"name": "web", "image": cluster.toolbox.name, "imagePullPolicy": "Never", "command": command}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    server = cluster.create_pod({"spec": spec}, other_node, labels={"app": "web"})
    client = cluster.plain_pod(node).wait_ready()
    services = "/api/v1/namespaces/default/services"
    service = {"metadata": {"name": "web"}, "spec": {"selector": {"app": "web"}, "ports": [{"port": 8080}]}}
    address = cluster.api.request("POST", services, service)["spec"]["clusterIP"]

    def connects(host, port):
        return client.exec("sh", "-c", f"nc -w 1 {host} {port} </dev/null && echo yes", check=False) == "yes\n"

    eventually(lambda: connects(address, 8080), "the Service")
    assert connects(SERVICE_ADDRESS, 443)
    assert cluster.http_get(server.ip, 8080, "/absent")[0] == 404  # the way that a webhook is called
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
