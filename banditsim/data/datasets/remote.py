"""Waiting on a server, but not for ever."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Answer = TypeVar("Answer")

SILENCE_SECONDS = 15.0
DOWNLOAD_SECONDS = 1800.0


def within(seconds: float, work: Callable[[], Answer]) -> Answer:
    """Raise TimeoutError rather than wait longer. The libraries that download set no time-out of their own."""
    future: Future[Answer] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a daemon cannot hold up the exit
    return future.result(seconds)
