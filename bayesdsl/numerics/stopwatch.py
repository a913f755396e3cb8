"""Where the time of a call went."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Stopwatch:
    """Charges each moment to one phase, so that the phases add up to the whole."""

    def __init__(self, first: str) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase = first
        self._started = self._switched = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def switch(self, name: str) -> str:
        """Go on to another phase, and name the one that ended."""
        now, ended = time.perf_counter(), self._phase
        self.seconds[ended] += now - self._switched
        self._phase, self._switched = name, now
        return ended

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


_running: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Charge a stretch of work to this phase of the running stopwatch, if there is one."""
    watch = _running.get() or Stopwatch(name)
    outer = watch.switch(name)
    try:
        yield
    finally:
        watch.switch(outer)
