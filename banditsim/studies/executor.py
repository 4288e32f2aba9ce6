"""One loop that runs a study's tasks on a `concurrent.futures` executor: joblib's on this machine, or Dask's."""

import contextlib
import functools
import io
import logging
import os
import pickle
import signal
import site
import sys
import sysconfig
import threading
import time
import types
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

from banditsim.errors import InputError
from banditsim.studies.tasks import Task, TaskQueue, Worker
from banditsim.version import __version__

START_SECONDS = 1.0  # about what it takes a process to load numba and the compiled code
CONNECT_SECONDS = 10
_POLL_SECONDS = 0.25
_RESTARTS = 3
_THREAD_LIMITS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))

_log = logging.getLogger("banditsim")
_received = b""  # in a local worker: the study


def run_tasks(queue: TaskQueue, worker: Worker, pool: "LocalPool | DaskPool", between: Callable[[], None]) -> None:
    """The calling process works while the pool has no workers or they are still starting, and otherwise feeds them."""
    running: dict[Future[Any], Task] = {}
    while not queue.finished:
        n_workers = pool.grow(queue)
        # A short second task waits at each worker. A long one does not, since another worker may be free sooner.
        while len(running) < 2 * n_workers and (task := queue.take(n_workers, only_short=len(running) >= n_workers)):
            running[pool.submit(task)] = task
        own = None if pool.ready else queue.take(n_workers + 1, only_short=n_workers > 0)
        if own is not None:
            queue.finish(own, *worker.run(own))
        try:
            for future in wait(running, 0 if own else _POLL_SECONDS, FIRST_COMPLETED).done:
                rows, task = pool.result(future), running.pop(future)
                queue.give_back(task) if rows is None else queue.finish(task, *rows)
        except BrokenExecutor:
            while running:
                queue.give_back(running.popitem()[1])
        between()


def _payload(worker: Any, *, with_modules: bool = False) -> bytes:
    """`with_modules` sends the code of users' own modules along, since other machines do not have their files."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            name = item.__module__ if with_modules and isinstance(item, type | types.FunctionType) else None
            module = sys.modules.get(name or "")
            path = getattr(module, "__file__", None) or ""
            own = path.endswith(".py") and not path.startswith(_INSTALLED) and str(name).split(".")[0] != "banditsim"
            if own and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
            return super().reducer_override(item)

    with contextlib.ExitStack() as undo:
        Pickler(file := io.BytesIO()).dump(worker)
    return file.getvalue()


@functools.lru_cache(maxsize=1)
def _unpacked(payload: bytes) -> Worker:
    worker = pickle.loads(payload)  # from the process that runs the study, never from a file
    if worker.version != __version__:
        raise InputError(f"A worker has banditsim {__version__}, not {worker.version}. Install the same everywhere.")
    return worker


def _run_on_dask(task: Task, payload: bytes) -> Any:
    return _unpacked(payload).run(task)


def _run_locally(task: Task, payload: bytes) -> Any:
    """A study may hold large data sets, so few tasks bring it along. None says that this process still needs it."""
    global _received
    _received = _received or payload
    return _unpacked(_received).run(task) if _received else None


def _start_local_worker(parent: int) -> None:
    """Ctrl-C is the parent's business, and a worker does not outlive a parent that is killed."""

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


def _block_interrupts() -> None:
    """A process inherits the signal mask of the thread that starts it, and so cannot be interrupted while it loads."""
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # its start would lift the mask
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


class LocalPool:
    """Up to `jobs` processes, started only once enough work is left to pay for them."""

    def __init__(self, worker: Worker, jobs: int | None) -> None:
        self._worker, self._jobs = worker, jobs
        self._n_workers = self._lacking = self._losses = 0
        self.ready = False

    def grow(self, queue: TaskQueue) -> int:
        """Start workers if they are worth it, and return how many there are."""
        if self._n_workers or self._jobs == 1 or queue.seconds_waiting <= 3 * START_SECONDS or queue.runs_waiting < 2:
            return self._n_workers
        import joblib

        self._jobs = self._jobs or joblib.cpu_count()
        try:
            self._study = _payload(self._worker) if self._jobs > 1 else b""
        except Exception as error:
            _log.warning(f"This study runs on one core, because it cannot be sent to workers: {error}.")
            self._jobs = 1
        if self._jobs > 1:
            self._start(int(min(self._jobs, queue.runs_waiting, queue.seconds_waiting / START_SECONDS)))
        return self._n_workers

    def _start(self, n_workers: int) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        options = {"env": _THREAD_LIMITS, "initializer": _start_local_worker, "initargs": (os.getpid(),)}
        self._executor: Any = ProcessPoolExecutor(n_workers, **options)
        self._n_workers = self._lacking = n_workers
        with ThreadPoolExecutor(1, initializer=_block_interrupts) as starter:
            starter.submit(self._executor.submit, int).result()

    def submit(self, task: Task) -> Future[Any]:
        payload, self._lacking = self._study if self._lacking else b"", max(self._lacking - 1, 0)
        try:
            return self._executor.submit(_run_locally, task, payload)
        except BrokenExecutor as error:  # `result` deals with it
            (failed := Future[Any]()).set_exception(error)
            return failed

    def result(self, future: Future[Any]) -> Any:
        try:
            rows = future.result()
        except InputError:
            raise
        except Exception as error:  # if the study is at fault, the calling process meets the same error
            lost, self._losses = isinstance(error, BrokenExecutor), self._losses + 1
            cause = "was lost" if lost else f"failed ({type(error).__name__}: {error})"
            _log.warning(f"A worker {cause}. Its work is redone.")
            self.close()
            self._jobs = self._jobs if lost and self._losses < _RESTARTS else 1
            raise BrokenExecutor from error
        self.ready, self._lacking = self.ready or rows is not None, self._lacking + (rows is None)
        return rows

    def close(self) -> None:
        if self._n_workers:
            self._n_workers, self.ready = 0, False
            self._executor.shutdown(kill_workers=True)


class DaskPool:
    """The workers of a Dask cluster, whose scheduler runs again whatever a lost worker had in hand."""

    ready = True

    def __init__(self, worker: Worker, client: Any) -> None:
        try:
            payload = _payload(worker, with_modules=True)
        except Exception as error:
            raise InputError(f"This study cannot be sent to Dask workers: {error}.") from error
        if not client.nthreads():
            _log.warning("The Dask scheduler has no workers yet. Waiting for some.")
        with warnings.catch_warnings():  # as a task, not scattered data, it survives the loss of the worker that has it
            warnings.filterwarnings("ignore", "Sending large graph")
            self._study = client.submit(bytes, payload, pure=False)
        self._client, self._executor = client, client.get_executor(pure=False)

    def grow(self, _: TaskQueue) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def submit(self, task: Task) -> Future[Any]:
        return self._executor.submit(_run_on_dask, task, self._study)

    def result(self, future: Future[Any]) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except (KilledWorker, CancelledError, ImportError) as error:
            advice = "Each worker needs banditsim installed, and the scheduler must stay up."
            raise InputError(f"The Dask cluster could not go on ({type(error).__name__}: {error}). {advice}") from error

    def close(self) -> None:
        if self._client.status == "running":
            self._executor.shutdown(wait=False)
            self._study.release()


@contextlib.contextmanager
def dask_client(scheduler: Any) -> Iterator[Any]:
    """A client for an address or a cluster, and None for None. A client that the user made stays open."""
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask: install banditsim with its 'dask' extra.") from error
    if isinstance(scheduler, Client):
        yield scheduler
        return
    if not scheduler:
        raise InputError("--scheduler needs the address of a Dask scheduler, such as tcp://127.0.0.1:8786.")
    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot reach the Dask scheduler {scheduler}: {error}.") from error
    with client:
        yield client
