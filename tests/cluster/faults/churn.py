"""Pods of each kind that come and go on one node, each with its `History`."""

import http.client
import random
import time

from tests.cluster.faults.history import History
from tests.lab.cluster.pods import Pod
from tests.lab.control_plane import ApiError

_MOST_PODS = 12
_LIFETIMES = (0.2, 2.5)


class Churn:
    """`makers` maps each kind to the function that creates such a pod. The first pod of each kind stays to the end."""

    def __init__(self, cluster, node, makers, seed):
        self.histories = []  # of every pod so far
        self.is_draining = False
        self._cluster, self._node, self._makers = cluster, node, makers
        self._chance = random.Random(seed)
        self._lifetimes = {}  # by the history of each pod that is not yet gone
        self._deleted = set()

    @property
    def live(self):
        return list(self._lifetimes)

    def residents_are_well(self):
        return sum(each.is_settled for each in self.histories[: len(self._makers)]) == len(self._makers)

    def look(self):
        for history in self.live:
            history.look()

    def step(self):
        """Delete the pods whose time is up, and create one if there is room."""
        try:
            for history in self.live:
                self._retire(history)
            if not self.is_draining and len(self._lifetimes) < _MOST_PODS:
                self._create()
        except (OSError, http.client.HTTPException):  # the API is down; the next step tries again
            pass
        except ApiError as error:
            if error.status not in (403, 429, 500, 503, 504):  # its answers while it starts
                raise

    def _retire(self, history):
        if history in self._deleted:
            if not history.pod.read():
                del self._lifetimes[history]
        elif history.is_settled and history.started_at:
            is_due = time.monotonic() - history.started_at > self._lifetimes[history]
            if is_due or self.is_draining:
                history.pod.delete(wait=False)
                self._deleted.add(history)

    def _create(self):
        number = len(self.histories)
        kind = list(self._makers)[number % len(self._makers)]
        name = f"{kind}-{number}"
        try:
            pod = self._makers[kind](self._node, name=name)
        except ApiError as error:
            if error.status != 409:
                raise
            # The API was killed between storing it and answering.
            pod = Pod(self._cluster, self._cluster.api.request("GET", f"/api/v1/namespaces/default/pods/{name}"))
        history = History(pod, kind, self._node)
        self._lifetimes[history] = float("inf") if number < len(self._makers) else self._chance.uniform(*_LIFETIMES)
        self.histories.append(history)
