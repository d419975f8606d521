"""Waiting for a condition."""

import time


def until(condition, what, timeout=15.0, interval=0.01):
    """Poll `condition` until it gives a true value, and return that. `what` may be a function."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return value
