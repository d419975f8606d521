"""Bounds our writes when another program undoes each of them."""

BURST = 30
_SECONDS_PER_WRITE = 2.0
_SETTLED_SECONDS = 3.0


class Damper:
    """A token bucket. Once it runs dry the install is contested, until one write is left standing."""

    def __init__(self, now: float) -> None:
        self.is_contested = False
        self._tokens = float(BURST)
        self._refilled_at = now
        self._disturbed_at = now

    def may_write(self, now: float) -> bool:
        self._tokens = min(BURST, self._tokens + (now - self._refilled_at) / _SECONDS_PER_WRITE)
        self._refilled_at = now
        return self._tokens >= 1

    def record(self, now: float, *, wrote: bool, deferred: bool) -> None:
        self._tokens -= wrote
        if wrote or deferred:
            self._disturbed_at = now
            self.is_contested |= deferred
        elif self.is_contested and now - self._disturbed_at >= _SETTLED_SECONDS:
            self.is_contested = False
            self._tokens = max(self._tokens, BURST / 3)
