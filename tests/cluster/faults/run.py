"""Injects the waves while the checks run, and counts what happened."""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.cluster.checks import assert_captures
from tests.cluster.faults import plan
from tests.cluster.faults.churn import Churn
from tests.cluster.faults.injector import Injector
from tests.cluster.faults.primary import PLUGIN, Primary
from tests.lab.wait import until

_RECOVER_WITHIN = 150
_SECONDS_PER_FAULT = 15  # a bound on the whole run; it needs about a quarter of that


class FaultRun:
    """Make it before the chart is installed. The run stops at the first broken promise."""

    def __init__(self, cluster, node, makers, seed):
        self._cluster, self._node, self._seed = cluster, node, seed
        self._primary = Primary(node)
        self._injector = Injector(cluster, node, self._primary)
        self._churn = Churn(cluster, node, makers, seed)
        self._faults = collections.Counter()
        self._recoveries = 0
        self._broken = None  # how the node broke
        self._loops = []
        self._began = time.monotonic()

    def run(self, count):
        self._began, stop = time.monotonic(), threading.Event()
        deadline = self._began + _RECOVER_WITHIN + count * _SECONDS_PER_FAULT

        def repeat(action, period):
            while not stop.wait(period):
                action()

        with ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(3 + len(plan.SHARES)))
            stack.callback(stop.set)
            for action, period in [(self._check_config, 0.01), (self._churn.look, 0.1), (self._churn.step, 0.6)]:
                self._loops.append(pool.submit(repeat, action, period))
            self._wait(self._churn.residents_are_well, "run its first pods")
            for wave in plan.waves(count, self._seed):
                assert time.monotonic() < deadline, "the run is out of time"
                self._inject(wave, pool)
                self._recover()
                kinds = ", ".join(fault.kind for fault in wave)
                done, pods = self._faults.total(), len(self._started())
                print(f"{self._elapsed():4.0f} s  {done:3}/{count} faults  {pods:4} pods  {kinds}", flush=True)
            self._churn.is_draining = True
            self._check_every_node()
            self._wait(lambda: not self._churn.live, "start, capture and stop its last pods")

    def counts(self):
        started = self._started()
        mesh = [each for each in started if each.kind != "plain"]
        late = [each.delay for each in mesh if each.delay is not None]
        plain = [each for each in started if each.kind == "plain"]
        rows = {
            "seed": self._seed,
            "seconds": round(self._elapsed()),
            "faults": _by_kind(self._faults),
            "pods started": _by_kind(collections.Counter(each.kind for each in started)),
            "mesh pods captured from their first instruction": sum(each.verdicts[0] != "uncaptured" for each in mesh),
            "mesh pods captured late, by the audit": f"{len(late)} (longest delay {max(late, default=0):.1f} s)",
            "mesh pods left uncaptured": sum(each.verdicts[-1] == "uncaptured" for each in mesh),
            "plain pods captured": sum("captured" in each.verdicts for each in plain),
            "checks of the config": self._primary.checks,
            "checks that the node recovered": self._recoveries,
            "broken nodes": int(bool(self._broken)),
        }
        return "\n".join(f"{name}: {value}" for name, value in rows.items())

    def _inject(self, wave, pool):
        running = []
        for fault in wave:
            time.sleep(fault.after)
            running.append(pool.submit(self._injector.inject, fault))
        for fault, future in zip(wave, running, strict=True):
            future.result()
            self._faults[fault.kind] += 1

    def _recover(self):
        """With no help, the agent puts its files back, ztunnel has the older pods, and new ones start."""
        self._wait(lambda: self._primary.is_chained() and (self._node.bin_dir / PLUGIN).exists(), "get our files back")
        since = time.time()

        def captures():
            recent = [each for each in self._started() if each.set_up_at > since]
            return any(each.kind != "plain" and not each.slipped for each in recent)

        self._wait(captures, "start a mesh pod through our plugin")
        self._wait(self._churn.residents_are_well, "serve its oldest pods")
        self._recoveries += 1

    def _check_every_node(self):
        try:
            for node in self._cluster.nodes:
                node.wait_ready()
            pods = assert_captures(self._cluster, *self._cluster.nodes)
            for pod in pods:
                pod.delete(wait=False)
            for pod in pods:
                pod.wait_gone()
        except AssertionError as error:
            self._broken = str(error)
            raise

    def _wait(self, condition, what):
        deadline = time.monotonic() + _RECOVER_WITHIN

        def met():
            if time.monotonic() > deadline:
                self._broken = self._broken or f"it did not {what} in {_RECOVER_WITHIN} s: {self._churn.live}"
            self._assert_promises()
            return condition()

        until(met, f"{self._node} to {what}", 2 * _RECOVER_WITHIN, 0.1)
        self._assert_promises()

    def _assert_promises(self):
        for loop in self._loops:
            if loop.done():
                loop.result()
        for history in self._churn.histories:
            assert not history.wrong, f"{history} {history.wrong}: {history.pod.events()}"
        assert not self._broken, f"{self._node} is broken: {self._broken}"

    def _check_config(self):
        if wrong := self._primary.check():
            self._broken = self._broken or wrong

    def _started(self):
        return [each for each in self._churn.histories if each.started_at]

    def _elapsed(self):
        return time.monotonic() - self._began


def _by_kind(counter):
    return f"{counter.total()} ({', '.join(f'{kind} {count}' for kind, count in sorted(counter.items()))})"
