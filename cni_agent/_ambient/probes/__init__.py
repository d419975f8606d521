"""The host's side of kubelet probes: they get a source address that an ambient pod lets past ztunnel."""

from cni_agent._ambient.probes.host import HostProbes
from cni_agent._ambient.probes.rules import backend_on_node

__all__ = ["HostProbes", "backend_on_node"]
