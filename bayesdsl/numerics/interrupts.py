"""Ctrl-C during work that must not be left half done."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def intercepted(heard: Callable[[Callable[[], Any]], None]) -> Iterator[None]:
    """Each Ctrl-C calls `heard`, with a function that passes it on."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *details: heard(partial(handler, *details)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def unbroken() -> Iterator[None]:
    """Ctrl-C waits until the end."""
    waiting: list[Callable[[], Any]] = []
    with intercepted(waiting.append):
        yield
    if waiting:
        waiting[0]()
