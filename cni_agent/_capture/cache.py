"""Thread-safe tools for doing a piece of work once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


class KeyedLock:
    """One lock per key, which exists only while somebody holds or awaits it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: dict[Hashable, tuple[threading.Lock, int]] = {}

    @contextmanager
    def holding(self, key: Hashable) -> Iterator[None]:
        with self._guard:
            lock, users = self._locks.get(key) or (threading.Lock(), 0)
            self._locks[key] = (lock, users + 1)
        try:
            with lock:
                yield
        finally:
            with self._guard:
                _, users = self._locks.pop(key)
                if users > 1:
                    self._locks[key] = (lock, users - 1)


class SizedCache(Generic[_K, _V]):
    """Keeps the most recently used values up to a total size, and always the newest one."""

    def __init__(self, limit: int, size_of: Callable[[_V], int]) -> None:
        self._limit = limit
        self._size_of = size_of
        self._size = 0
        self._values: OrderedDict[_K, _V] = OrderedDict()
        self._guard = threading.Lock()
        self._making = KeyedLock()

    def get(self, key: _K) -> _V | None:
        with self._guard:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: _K, value: _V) -> None:
        with self._guard:
            if key in self._values:
                self._size -= self._size_of(self._values.pop(key))
            self._values[key] = value
            self._size += self._size_of(value)
            while self._size > self._limit and len(self._values) > 1:
                self._size -= self._size_of(self._values.popitem(last=False)[1])

    def fetch(self, key: _K, make: Callable[[], _V]) -> _V:
        """Callers that miss the same key at once share one `make`; other keys do not wait for it."""
        if (value := self.get(key)) is None:
            with self._making.holding(key):
                if (value := self.get(key)) is None:
                    value = make()
                    self.put(key, value)
        return value
