"""What a test needs from the machine. A lack skips the test with the reason, and fails it when CI=true."""

import os
import shutil
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("CNI_AGENT_CACHE") or Path.home() / ".cache" / "cni-agent")
TOOLS = CACHE / "tools"
REFERENCE_PLUGINS = Path("/usr/lib/cni")
SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), str(TOOLS / "bin"), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
)


def lacking(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason} (with CI=true this is not skipped)")
    pytest.skip(reason)


def root():
    if os.geteuid() != 0:
        lacking("needs root")


def program(name):
    """The path of a program."""
    return shutil.which(name, path=SEARCH_PATH) or lacking(f"needs the program {name}")


def reference_plugin(name):
    path = REFERENCE_PLUGINS / name
    return path if path.exists() else lacking(f"needs the reference CNI plugin {path}")


def upstream_program(name):
    """One of Istio's programs. They are optional, so this skips in CI too."""
    path = _upstream_directory("ISTIO_BIN_DIR") / name
    return path if path.exists() else pytest.skip(f"needs {name} in ISTIO_BIN_DIR")


def upstream_charts():
    """Istio's `manifests/charts` directory. It is optional, so this skips in CI too."""
    return _upstream_directory("ISTIO_CHART_DIR")


def _upstream_directory(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"needs {variable}"))
