"""Running a study's tasks: in this process while little work is left, and otherwise through joblib."""

import contextlib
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
import uuid
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from typing import Any

import numpy as np

from banditsim.errors import InputError
from banditsim.studies.tasks import Finished, Schedule, Task, Worker
from banditsim.version import __version__

WORTHWHILE_SECONDS = 3.0  # of work; a new process takes a third of that to load numba and the compiled code
CONNECT_SECONDS = 10

_TRIES = 3  # of a set of processes, of which one may be killed for lack of memory
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))

_log = logging.getLogger("banditsim")
_unpacked: dict[str, Worker] = {}  # in a worker process: the study that it last worked on


def run_locally(schedule: Schedule, worker: Worker, jobs: int | None) -> Generator[Finished, None, None]:
    """Every task that is left, as it finishes. Whatever other processes cannot do is done in this one."""
    for task in schedule.tasks():
        if jobs != 1 and schedule.seconds_left > WORTHWHILE_SECONDS and schedule.runs_left > 1:
            yield from _in_processes(schedule, worker, jobs)
            break
        yield worker.run(task)
    yield from map(worker.run, schedule.tasks())


def _in_processes(schedule: Schedule, worker: Worker, jobs: int | None) -> Iterator[Finished]:
    import joblib

    count = int(min(jobs or joblib.cpu_count(), schedule.runs_left, 3 * schedule.seconds_left / WORTHWHILE_SECONDS))
    if count < 2:
        return
    try:
        study = np.frombuffer(_packed(worker), np.uint8)  # joblib hands a large array to its processes only once
    except Exception as error:
        _log.warning(f"This study runs on one core, because it cannot be sent to workers: {error}.")
        return
    for _ in range(_TRIES):
        try:
            with joblib.parallel_config(
                "loky", inner_max_num_threads=1, initializer=_start_process, initargs=(os.getpid(),)
            ):
                parallel = joblib.Parallel(count, return_as="generator_unordered", batch_size=1)
            yield from _results(parallel, schedule.tasks(count), study)
        except InputError:
            raise
        except BrokenExecutor:
            _log.warning("A worker was lost. Its work is redone.")
            continue
        except Exception as error:  # if the study is at fault, this process will meet the same error
            _log.warning(f"A worker failed ({type(error).__name__}: {error}). Its work is redone.")
        return


def run_on_dask(schedule: Schedule, worker: Worker, client: Any) -> Generator[Finished, None, None]:
    """Every task that is left, as it finishes. Dask's scheduler runs again whatever a lost worker had in hand."""
    import joblib
    from distributed import KilledWorker

    from banditsim.studies.dask_backend import DaskBackend

    try:
        packed = _packed(worker, with_modules=True)
    except Exception as error:
        raise InputError(f"This study cannot be sent to Dask workers: {error}.") from error
    if not client.nthreads():
        _log.warning("The Dask scheduler has no workers yet. Waiting for some.")
        client.wait_for_workers(1)
    with warnings.catch_warnings():  # as a task, and not as scattered data, it survives the worker that holds it
        warnings.filterwarnings("ignore", "Sending large graph")
        study = client.submit(bytes, packed, pure=False)
    parallel = joblib.Parallel(-1, backend=DaskBackend(client=client), return_as="generator_unordered", batch_size=1)
    try:
        yield from _results(parallel, schedule.tasks(sum(client.nthreads().values())), study)
    except (KilledWorker, CancelledError, ImportError) as error:
        advice = "Each worker needs banditsim installed, and the scheduler must stay up."
        raise InputError(f"The Dask cluster could not go on ({type(error).__name__}: {error}). {advice}") from error


def _results(parallel: Any, tasks: Iterator[Task], study: Any) -> Iterator[Finished]:
    from joblib import delayed

    name = uuid.uuid4().hex
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*You could benefit from adjusting")  # joblib's word on an interrupted run
        with _interrupts_held():
            results = parallel(delayed(_run_task)(task, name, study) for task in tasks)
        yield from results


def _run_task(task: Task, name: str, study: Any) -> Finished:
    worker = _unpacked.get(name)
    if worker is None:
        worker = pickle.loads(study)  # from the process that runs the study, never from a file
        if worker.version != __version__:
            raise InputError(f"A worker has banditsim {__version__}, not {worker.version}. Install one version on all.")
        _unpacked.clear()
        _unpacked[name] = worker
    return worker.run(task)


def _is_users_own(module: types.ModuleType | None) -> bool:
    path = getattr(module, "__file__", None) or ""
    if module is None or module.__name__.partition(".")[0] == "banditsim":
        return False
    return path.endswith(".py") and not path.startswith(_INSTALLED)


def _packed(worker: Any, *, with_modules: bool = False) -> bytes:
    """`with_modules` sends the code of users' own modules along, since other machines do not have their files."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if with_modules and isinstance(item, type | types.FunctionType):
                module = sys.modules.get(item.__module__)
                if _is_users_own(module) and item.__module__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
            return super().reducer_override(item)

    file = io.BytesIO()
    with contextlib.ExitStack() as undo:
        Pickler(file).dump(worker)
    return file.getvalue()


def _start_process(parent: int) -> None:
    """Ctrl-C is the parent's business, and a worker does not outlive a parent that is killed."""

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A process inherits the signal mask of the thread that starts it, and so cannot be interrupted while it loads."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # its start would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def dask_client(scheduler: Any) -> Iterator[Any]:
    """A client for an address or a cluster, and None for None. A client that the user made stays open."""
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask. In banditsim's source folder, run pip install '.[dask]'.") from error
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
