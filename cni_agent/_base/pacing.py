"""Ways of not doing something too often."""

import random
import time


class Bucket:
    """Allows `burst` actions at once, and then one every `period` seconds."""

    __slots__ = ("_burst", "_period", "_refilled_at", "_tokens")

    def __init__(self, burst: int, period: float) -> None:
        self._burst = burst
        self._period = period
        self._tokens = float(burst)
        self._refilled_at = time.monotonic()

    def has_room(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._refilled_at) / self._period)
        self._refilled_at = now
        return self._tokens >= 1

    def take(self) -> bool:
        has_room = self.has_room()
        self._tokens -= has_room
        return has_room

    def top_up(self, tokens: int) -> None:
        self._tokens = max(self._tokens, tokens)


def backoff(failures: int, *, first: float, most: float) -> float:
    """Seconds to wait after this many failures in a row. The jitter keeps many nodes from moving in step."""
    return min(most, first * 2.0 ** min(failures - 1, 30)) * random.uniform(0.5, 1.0)
