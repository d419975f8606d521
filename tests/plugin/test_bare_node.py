"""The program needs nothing from the machine that it runs on."""

import os
import shutil
import subprocess
import sys
import zipfile

from cni_agent._plugin import PLUGIN_PATH
from tests.lab import needs
from tests.plugin.rig import BRIEFLY, NOBODY, VERSIONS, Agent, Runtime

IN_CHROOT = "import os, sys; os.chroot(sys.argv[1]); os.execv('/istio-cni', ['istio-cni'])"
AGENT_WITHOUT_ROOT = """
import os, pathlib, sys
from cni_agent._plugin.server import PluginServer
os.setuid(int(sys.argv[2]))
server = PluginServer(pathlib.Path(sys.argv[1]), handle=lambda call: None, report=dict, observe=lambda *_: None)
server.serve(lambda: None)
"""


def test_every_verb_works_in_an_empty_chroot(run_dir):
    """With no run directory in the config, so this also shows the default."""
    needs.root()
    shutil.copy(PLUGIN_PATH, run_dir)
    # The working directory stands in for the mount of a netns.
    plugin = Runtime(None, [sys.executable, "-IS", "-c", IN_CHROOT, run_dir], cwd=f"/proc/{os.getpid()}/ns")
    env = {"CNI_NETNS": "net"}
    assert plugin("VERSION").json["supportedVersions"] == VERSIONS
    assert plugin("ADD", "istio-system/istio-cni-node-x7k2p").passed
    assert "/var/run/istio-cni/agent.sock" in plugin("ADD", env=env, **BRIEFLY).error(11)
    with Agent(run_dir / "var/run/istio-cni") as agent:
        assert plugin("ADD", env=env).passed
        assert [plugin(command, env=env).quiet for command in ("CHECK", "DEL", "GC", "STATUS")] == [True] * 4
    assert [call.command for call in agent.calls] == ["ADD", "CHECK", "DEL", "GC"]


def test_the_plugin_and_the_server_work_without_root(run_dir):
    needs.root()
    os.chown(run_dir, NOBODY, NOBODY)
    plugin = Runtime(run_dir, [shutil.copy(PLUGIN_PATH, run_dir)], user=NOBODY)
    with subprocess.Popen([sys.executable, "-c", AGENT_WITHOUT_ROOT, run_dir, str(NOBODY)]) as agent:
        try:
            assert plugin("ADD").passed
        finally:
            agent.kill()


def test_the_sdist_builds_a_platform_wheel_with_a_small_working_plugin(tmp_path):
    needs.program("cc")

    def build(target, source):
        command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", tmp_path / target]
        subprocess.run(command, cwd=source, check=True)
        return next((tmp_path / target).iterdir())

    sdist = build("sdist", needs.REPO)
    subprocess.run([needs.program("tar"), "-xf", sdist, "--strip-components=1"], cwd=tmp_path, check=True)
    assert not (tmp_path / "cni_agent/_plugin/istio-cni").exists()
    wheel = build("wheel", tmp_path)
    assert wheel.name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        member = archive.getinfo("cni_agent/_plugin/istio-cni")
        program = tmp_path / "installed"
        program.write_bytes(archive.read(member))
    assert member.file_size < 1_000_000
    assert member.external_attr >> 16 & 0o777 == 0o755
    program.chmod(0o755)
    assert Runtime(tmp_path, [program])("ADD", "kube-system/dns").passed
