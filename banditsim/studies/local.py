"""A study on this machine's cores.

The calling process starts on the work at once. Workers, which are joblib's, start only when enough is left to pay for
them, and get work only once they are ready. Nobody therefore ever waits for a worker to start.
"""

import functools
import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

from banditsim.studies import remote
from banditsim.studies.backlog import Backlog, Task
from banditsim.studies.bench import Bench

START_SECONDS = 1.0  # about what it takes a worker to load numba and the compiled code
_GLANCE_SECONDS = 0.1
_LIVES = 3
_THREAD_LIMITS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_log = logging.getLogger("banditsim")


def _shield_from_interrupts() -> None:
    """A process inherits the signal mask of the thread that starts it, and so cannot be interrupted while it loads."""
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # its start would lift the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


class _Crew:
    """A thread feeds each worker. Each has an executor of its own, so that losing one does not break the others."""

    def __init__(self, bench: Bench, backlog: Backlog, jobs: int | None) -> None:
        self._bench, self._backlog, self._jobs = bench, backlog, jobs
        self._closed, self._lock, self._executors = threading.Event(), threading.Lock(), list[Any]()
        self._complain = functools.cache(_log.warning)  # once for each message

    def recruit(self) -> None:
        backlog, hired = self._backlog, 0
        while not self._closed.wait(_GLANCE_SECONDS):
            while hired + 1 < self._most_hands() and backlog.has_work_for(hired + 1, START_SECONDS):
                if not self._parcel:
                    return
                hired += 1
                backlog.hands = hired + 1
                threading.Thread(target=self._employ, daemon=True).start()

    def _most_hands(self) -> int:
        if self._jobs is None and self._backlog.has_work_for(1, START_SECONDS):
            import joblib

            self._jobs = joblib.cpu_count()
        return self._jobs or 1

    @functools.cached_property
    def _parcel(self) -> bytes:
        import cloudpickle

        try:
            return cloudpickle.dumps(self._bench)
        except Exception as error:
            self._complain(f"This study runs on one core, because it cannot be sent to workers: {error}.")
            return b""

    def _employ(self) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        for _ in range(_LIVES):
            held: deque[tuple[Task, Any]] = deque()
            try:
                with self._lock:
                    if self._closed.is_set():
                        return
                    start = {"initializer": remote.enter, "initargs": (os.getpid(),)}
                    self._executors.append(executor := ProcessPoolExecutor(1, env=_THREAD_LIMITS, **start))
                    _shield_from_interrupts()
                    # Not among the initargs: starting would then block for ever on a worker that died unread.
                    ready = executor.submit(remote.get_ready, self._parcel)
                ready.result()
                return self._feed(executor, held)
            except Exception as error:  # if the study is at fault, the calling process meets the same error
                if self._closed.is_set():
                    return
                if not isinstance(error, BrokenExecutor):
                    return self._complain(f"A worker failed ({type(error).__name__}: {error}). Its work is redone.")
                self._complain("A worker was lost. Its work is redone.")
            finally:
                self._backlog.give_back(task for task, _ in held)

    def _feed(self, executor: Any, held: deque[tuple[Task, Any]]) -> None:
        """A second piece waits at the worker, so that it is not idle while this thread waits for its turn."""
        while True:
            while len(held) < 2 and (task := self._backlog.take(in_advance=bool(held))):
                held.append((task, None))
                held[-1] = task, executor.submit(remote.work, task)
            if not held:
                return
            self._backlog.finish(held[0][0], *held[0][1].result())
            held.popleft()

    def dismiss(self) -> None:
        with self._lock:
            self._closed.set()
        for executor in self._executors:
            executor.shutdown(kill_workers=True)


def run_here(bench: Bench, backlog: Backlog, jobs: int | None, between: Callable[[], None]) -> None:
    crew = _Crew(bench, backlog, jobs)
    if jobs != 1:
        threading.Thread(target=crew.recruit, daemon=True).start()
    try:
        while not backlog.finished:
            with backlog.changed:
                if (task := backlog.take()) is None and not backlog.finished:
                    backlog.changed.wait(_GLANCE_SECONDS)
            if task is not None:
                backlog.finish(task, *bench.work(task))
            between()
    finally:
        crew.dismiss()
