import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cni_agent._capture.cache import SizedCache


def test_the_least_recently_used_value_goes_first():
    cache = SizedCache(10, len)
    cache.put("a", "1234")
    cache.put("b", "1234")
    cache.get("a")
    cache.put("c", "1234")
    assert [cache.get(key) for key in "abc"] == ["1234", None, "1234"]


def test_an_oversized_value_stays_only_until_the_next():
    cache = SizedCache(2, len)
    cache.put("a", "1234")
    assert cache.get("a")
    cache.put("b", "1")
    assert cache.get("a") is None


def test_callers_of_one_key_share_the_work_and_hold_up_no_other_key():
    cache, started, finish, calls = SizedCache(100, len), threading.Event(), threading.Event(), []

    def slow():
        calls.append(1)
        started.set()
        assert finish.wait(10)
        return "slow"

    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(cache.fetch, "a", slow) for _ in range(8)]
        assert started.wait(10)
        assert cache.fetch("b", lambda: "quick") == "quick"
        finish.set()
        assert {each.result() for each in waiting} == {"slow"}
    assert len(calls) == 1


def test_a_failure_is_not_kept():
    cache = SizedCache(100, len)
    with pytest.raises(ZeroDivisionError):
        cache.fetch("a", lambda: 1 / 0)
    assert cache.fetch("a", lambda: "fine") == "fine"
