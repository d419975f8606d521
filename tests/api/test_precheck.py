"""`precheck` against a real API server."""

import json

import pytest

from tests.lab.agent import cli
from tests.lab.control_plane import rule


def findings(done):
    return {each["check"]: (each["result"], each["message"]) for each in json.loads(done.stdout)["findings"]}


def test_in_the_agents_pod_it_tests_the_rights_of_the_modes_that_are_on(node):
    token = node.api.token_for(node.name, [rule("get list watch", "pods nodes"), rule("create", "events")])
    account = node.api.write_service_account(node.directory / "account", token)
    env = {"KUBERNETES_SERVICE_HOST": node.proxy.host, "KUBERNETES_SERVICE_PORT": node.proxy.port, "NODE_NAME": "a"}
    done = cli("precheck", "--json", "--repair-delete-pods", f"--service-account-dir={account}", env=env)
    assert done.returncode == 1
    assert findings(done)["Permissions"] == ("error", "These credentials may not: get daemonsets, delete pods")


@pytest.mark.parametrize(("exclusive", "code"), [("true", 1), ("false", 0)])
def test_it_names_the_platform_and_ciliums_exclusive_mode(node, exclusive, code):
    node.api.request("PATCH", node.path, {"metadata": {"labels": {"minikube.k8s.io/name": "a"}}})
    maps = f"/api/v1/namespaces/{node.namespace}/configmaps"
    node.api.request("POST", maps, {"metadata": {"name": "cilium-config"}, "data": {"cni-exclusive": exclusive}})
    node.resources.callback(node.api.delete, maps)
    done = cli("precheck", "--json", "--kubeconfig", node.api.write_kubeconfig(node.directory / "admin"))
    assert (done.returncode, "cni.exclusive=false" in findings(done)["Conflicts"][1]) == (code, bool(code))
    assert "global.platform=minikube" in findings(done)["Platform"][1]
