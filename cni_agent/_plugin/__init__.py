"""The CNI plugin, a static C program, and the server that answers it."""

from pathlib import Path

PLUGIN_PATH: Path = Path(__file__).with_name("istio-cni")
"""The compiled plugin. The build hook puts it here."""
