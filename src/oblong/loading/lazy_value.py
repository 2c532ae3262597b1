"""Thread-safe lazy initialization."""

import threading
from collections.abc import Callable


class LazyValue[Value]:
    """The first thread that calls `get_value` computes the value, and the other threads wait for it."""

    __slots__ = ("_compute", "_lock", "value")

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute, self._lock = compute, threading.Lock()
        self.value: Value | None = None

    def get_value(self) -> Value:
        with self._lock:
            if self.value is None:
                self.value = self._compute()
            return self.value
