"""A study on a Dask cluster, whose scheduler runs again whatever a lost worker had in hand."""

import contextlib
import io
import logging
import site
import sys
import sysconfig
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from banditsim.errors import InputError
from banditsim.studies import remote
from banditsim.studies.backlog import Backlog, Task
from banditsim.studies.bench import Bench

CONNECT_SECONDS = 10
_GLANCE_SECONDS = 0.5
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


class _Packer(cloudpickle.Pickler):
    """Sends the code of users' own modules along, since other machines do not have their files."""

    def __init__(self, file: io.BytesIO, undo: contextlib.ExitStack) -> None:
        super().__init__(file)
        self._undo = undo

    def reducer_override(self, item: Any) -> Any:
        name = item.__module__ if isinstance(item, type | types.FunctionType) else None
        module = sys.modules.get(name or "")
        path = getattr(module, "__file__", None) or ""
        own = path.endswith(".py") and not path.startswith(_INSTALLED) and str(name).split(".")[0] != "banditsim"
        if own and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(item)


def _pack(bench: Bench) -> bytes:
    file = io.BytesIO()
    try:
        with contextlib.ExitStack() as undo:
            _Packer(file, undo).dump(bench)
    except Exception as error:
        raise InputError(f"This study cannot be sent to Dask workers: {error}.") from error
    return file.getvalue()


@contextlib.contextmanager
def connection(scheduler: Any) -> Iterator[Any]:
    """A client for an address or a cluster. A client that the user made stays open."""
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


def _outcome(future: Any) -> Any:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    try:
        return future.result()
    except (KilledWorker, CancelledError, ImportError) as error:
        advice = "Each worker needs banditsim installed, and the scheduler must stay up."
        raise InputError(f"The Dask cluster could not go on ({type(error).__name__}: {error}). {advice}") from error


def run_on(client: Any, bench: Bench, backlog: Backlog, between: Callable[[], None]) -> None:
    if not client.nthreads():
        logging.getLogger("banditsim").warning("The Dask scheduler has no workers yet. Waiting for some.")
    with warnings.catch_warnings():  # as a task, not scattered data, it survives the loss of the worker that holds it
        warnings.filterwarnings("ignore", "Sending large graph")
        parcel = client.submit(bytes, _pack(bench), pure=False)
    running: dict[Any, Task] = {}
    news = threading.Event()
    try:
        while not backlog.finished:
            backlog.hands = max(sum(client.nthreads().values()), 1)
            while len(running) < 2 * backlog.hands and (task := backlog.take()):
                running[future := client.submit(remote.work, task, parcel, pure=False)] = task
                future.add_done_callback(lambda _: news.set())
            news.wait(_GLANCE_SECONDS)
            news.clear()
            for future in [future for future in running if future.done()]:
                backlog.finish(running.pop(future), *_outcome(future))
            between()
    finally:
        for future in (*running, parcel):
            future.release()
