"""Ctrl-C that waits for a whole step, so that what was done is left consistent."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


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


def uninterrupted(function: Callable[..., Result]) -> Callable[..., Result]:
    """The function, with the first Ctrl-C held back until it has ended."""

    def wrapped(*arguments: Any) -> Result:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return function(*arguments)
        held: list[Any] = []

        def hold(*signal_arguments: Any) -> None:
            held.append(signal_arguments)
            signal.signal(signal.SIGINT, handler)

        try:
            signal.signal(signal.SIGINT, hold)
            return function(*arguments)
        finally:
            signal.signal(signal.SIGINT, handler)
            if held:
                handler(*held[0])

    return wrapped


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
