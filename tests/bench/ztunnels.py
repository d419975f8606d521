"""Istio's ztunnel or the lab's on a contender's node, with the time that its snapshot took."""

import time
from datetime import datetime

from tests.lab.upstream import RealZtunnel
from tests.lab.wait import until
from tests.lab.ztunnel import Ztunnel


class Real(RealZtunnel):
    def __init__(self, node):
        super().__init__(node.agent.run / "ztunnel.sock", node.directory)

    def _times(self, words):
        lines = self.log().split("\n")[:-1]
        return [datetime.fromisoformat(line.split()[0]).timestamp() for line in lines if words in line]

    def snapshot(self):
        """The seconds from connecting to the end of the snapshot, and the pods in it, by its own log."""
        ends = until(lambda: self._times("received snapshot sent"), lambda: f"a snapshot:\n{self.log()}", 60, 0.1)
        return ends[0] - self._times("handling new stream")[0], len(self._times("starting proxy"))


class StandIn(Ztunnel):
    def __init__(self, node):
        def record(event):
            self.events.append({**event, "time": time.monotonic()})

        super().__init__(node.agent.run / "ztunnel.sock", forward=False, report=record)

    def snapshot(self):
        seconds = self.wait("snapshot_sent", timeout=60)["time"] - self.wait("connected")["time"]
        return seconds, len(self.seen("started"))
