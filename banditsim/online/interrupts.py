"""Ctrl-C that waits for a whole step, so that what was done is left consistent."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the work. `run` holds the steps that were done."""

    def __init__(self, run: Any) -> None:
        super().__init__(f"stopped after {run.steps:,} steps")
        self.run = run


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """An event that the first Ctrl-C sets. A second one interrupts at once."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield asked
        return

    def note(*_: Any) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class DeferringLock:
    """A lock that also holds back the first Ctrl-C, for code that cannot be taken back halfway."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._entered: list[tuple[Any, list[Any]]] = []  # the handler that was replaced, and the signals since

    def __enter__(self) -> None:
        self._lock.acquire()
        handler = signal.getsignal(signal.SIGINT)
        held = list[Any]()
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            self._entered.append((None, held))
            return

        def hold(*arguments: Any) -> None:
            held.append(arguments)
            signal.signal(signal.SIGINT, handler)

        self._entered.append((handler, held))
        signal.signal(signal.SIGINT, hold)

    def __exit__(self, *_: object) -> None:
        handler, held = self._entered.pop()
        self._lock.release()
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def to_the_end(function: Callable[..., None], *arguments: Any) -> None:
    """Run a function that is safe to repeat. If it is interrupted, run it again before the interrupt goes on."""
    try:
        function(*arguments)
    except Exception:
        function(*arguments)  # a signal's handler may raise anything; an error of the function's own comes again
        raise
    except BaseException:
        to_the_end(function, *arguments)
        raise
