"""What runs in a worker. It imports little, so that a new process ignores Ctrl-C before it loads the rest."""

import functools
import os
import pickle
import signal
import threading
import time
from concurrent.futures import BrokenExecutor
from typing import Any

from banditsim.errors import InputError
from banditsim.version import __version__

_given = b""


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def enter(parent: int) -> None:
    """Start a local worker. Ctrl-C is its parent's business, and it does not outlive a parent that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()


@functools.lru_cache(maxsize=1)
def _bench(parcel: bytes) -> Any:
    bench = pickle.loads(parcel)  # from the process that runs the study, never from a file
    if bench.version != __version__:
        raise InputError(f"A worker has banditsim {__version__}, not {bench.version}. Install the same one everywhere.")
    return bench


def get_ready(parcel: bytes) -> None:
    global _given
    _given, bench = parcel, _bench(parcel)
    bench.rehearse(bench.settings[0])


def work(task: Any, parcel: bytes | None = None) -> Any:
    if not (parcel or _given):
        raise BrokenExecutor("joblib has replaced this worker")
    return _bench(parcel or _given).work(task)
