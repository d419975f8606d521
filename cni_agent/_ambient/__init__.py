"""Ambient mode: enrolment, the hand-over of pods to ztunnel, and the host side of kubelet probes."""
