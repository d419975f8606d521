"""Files that must stay in step with the chart."""

import subprocess

import yaml

from cni_agent import __version__
from tests.lab import needs
from tests.lab.cluster.release import CHART


def test_the_plain_manifests_are_current(tmp_path):
    needs.program("helm")
    subprocess.run([CHART.parent / "render", tmp_path], check=True)
    for name in ("cni-agent.yaml", "cleanup.yaml"):
        assert (CHART.parent / name).read_text() == (tmp_path / name).read_text(), "run daemonset/render"


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_the_chart_passes_helms_lint():
    done = subprocess.run([needs.program("helm"), "lint", "--strict", CHART], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
