"""The fault run. It is short, with each kind of fault once, unless `bin/test --faults N` asks for more."""

from functools import partial

import pytest

from tests.cluster.faults import plan
from tests.cluster.faults.run import FaultRun
from tests.lab.cluster import ambient

pytestmark = pytest.mark.cluster


@pytest.mark.timeout(0)  # the run bounds itself, by its number of faults
def test_no_fault_breaks_a_node_or_leaves_a_pod_uncaptured(cluster, release, node, pytestconfig, capsys):
    makers = {
        "sidecar": cluster.sidecar_pod,
        "ambient": partial(ambient.ambient_pod, cluster),
        "plain": cluster.plain_pod,
    }
    run = FaultRun(cluster, node, makers, pytestconfig.getoption("seed"))
    release.install({"profile": "ambient"}, wait=False)
    ambient.run_ztunnels(cluster)
    release.wait_ready()
    with capsys.disabled():
        print()
        try:
            run.run(pytestconfig.getoption("faults") or len(plan.SHARES))
        finally:
            print(run.counts())
