"""Netlink plumbing that the back ends share."""
