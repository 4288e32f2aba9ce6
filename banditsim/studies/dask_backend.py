"""joblib's backend for Dask, with one fault mended."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib._dask import DaskDistributedBackend


class DaskBackend(DaskDistributedBackend):
    """joblib is never told of a task that Dask itself gave up, as after killed workers, and would wait for ever."""

    def submit(self, func: Any, callback: Callable[[Any], None]) -> Future[Any]:
        def report_failure(done: Future[Any]) -> None:
            if done.exception() is not None:
                callback(done.exception())

        future = super().submit(func, callback)
        future.add_done_callback(report_failure)
        return future
