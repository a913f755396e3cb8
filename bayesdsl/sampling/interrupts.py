"""Ctrl-C once there are draws to lose."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    """Ctrl-C ends the work under `allowed`. All else under `held` is short, and keeps the draws, so it runs on."""

    def __init__(self) -> None:
        self._is_allowed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return

        def heard(number: int, frame: FrameType | None) -> None:
            if self._is_allowed:
                self._is_allowed = False  # a second press must not break the mending of the first
                handler(number, frame)
                self._is_allowed = True

        signal.signal(signal.SIGINT, heard)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False
