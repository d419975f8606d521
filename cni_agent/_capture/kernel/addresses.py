"""Reading a namespace's addresses."""

import socket
from ipaddress import IPv4Address, IPv6Address

from pyroute2.netlink import NLM_F_DUMP
from pyroute2.netlink.rtnl import RTM_GETADDR
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg

from cni_agent._capture.families import Address
from cni_agent._capture.kernel.netlink import Netlink, attributes, encode

_DUMP = encode(ifaddrmsg, RTM_GETADDR, NLM_F_DUMP)
_HEADER_SIZE = 8
_IFA_ADDRESS, _IFA_LOCAL = 1, 2


def read_addresses(route: Netlink) -> tuple[Address, ...]:
    found: list[Address] = []
    for payload in route.query(_DUMP):
        if payload[0] in (socket.AF_INET, socket.AF_INET6):
            attrs = attributes(payload, _HEADER_SIZE)
            # On a point-to-point link, IFA_ADDRESS is the other end.
            if packed := attrs.get(_IFA_LOCAL) or attrs.get(_IFA_ADDRESS):
                found.append(IPv4Address(packed) if len(packed) == 4 else IPv6Address(packed))
    return tuple(found)
