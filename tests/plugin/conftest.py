import subprocess
import tempfile
from pathlib import Path

import pytest

from cni_agent._plugin import PLUGIN_PATH
from tests.lab import needs
from tests.plugin.rig import Agent, Runtime

SOURCES = PLUGIN_PATH.parent / "c"
SANITIZER_FLAGS = [
    *("-std=c11", "-D_GNU_SOURCE", "-g", "-Wall", "-Wextra", "-Werror"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    "-no-pie",  # older sanitizers crash under the wider address randomisation of newer kernels
]


@pytest.fixture
def run_dir():
    """A directory whose path is short enough for a plain `connect`, and that other users can reach."""
    with tempfile.TemporaryDirectory(prefix="plugin-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def plugin(run_dir):
    return Runtime(run_dir)


@pytest.fixture
def agent(run_dir):
    with Agent(run_dir) as running:
        yield running


@pytest.fixture(scope="session")
def sanitize(tmp_path_factory):
    """Compiles the plugin's sources under AddressSanitizer and UBSan, with `main` as the entry point."""

    def build(main, *flags):
        program = tmp_path_factory.mktemp("sanitized") / "program"
        shared = [path for path in SOURCES.glob("*.c") if path.name != "main.c"]
        options = Path(__file__).with_name("sanitizer_options.c")
        command = [needs.program("cc"), *SANITIZER_FLAGS, *flags, "-iquote", SOURCES, "-o", program]
        subprocess.run([*command, SOURCES / main, options, *shared], check=True)
        return program

    return build
