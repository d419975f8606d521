"""A real Kubernetes cluster inside private namespaces.

    with Cluster(nodes=2) as cluster:
        cluster.release.install({"ambient": {"enabled": True}})
        node = cluster.nodes[0]
        assert node.chain() == ["bridge", "istio-cni"]
        assert cluster.sidecar_pod(node).first_verdict() == "captured"

Services and webhooks work. There is no DNS, and resource limits are not enforced.
"""

from tests.lab.cluster.cluster import Cluster

__all__ = ["Cluster"]
