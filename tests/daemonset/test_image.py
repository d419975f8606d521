"""The image that the Dockerfile builds."""

import pytest

from cni_agent import __version__
from tests.lab.cluster import images

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

UNCOMPILED = """
import importlib.util, pathlib, sysconfig
for root in ("purelib", "stdlib"):
    for source in pathlib.Path(sysconfig.get_path(root)).rglob("*.py"):
        if not source.is_symlink() and not pathlib.Path(importlib.util.cache_from_source(source)).exists():
            print(source)
"""


@pytest.fixture(scope="module")
def image():
    return images.agent()


def test_both_commands_run(image):
    assert images.run_in(image, "sh", "-c", "cni-agent version && install-cni version").count(__version__) == 2


def test_it_holds_the_rule_tools_and_no_build_tools(image):
    names = "iptables-nft-restore iptables-legacy-restore ipset cc gcc ld pip pip3 hatchling"
    found = images.run_in(
        image, "sh", "-c", f"for name in {names}; do command -v $name; done; ls -A /run/secrets; true"
    )
    assert [path.rpartition("/")[2] for path in found.split()] == names.split()[:3]


def test_every_module_is_compiled(image):
    assert images.run_in(image, "python3", "-c", UNCOMPILED) == ""
