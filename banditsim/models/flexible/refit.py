"""One refit of the trees and the kernel. It depends on its rows alone, so it may run in any thread, or run again."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.lapack import one_thread
from banditsim.jit.structs import Matrix, prefixed
from banditsim.models.flexible.gaussian import Sample, Tick, fit_kernel
from banditsim.models.flexible.inputs import action_table, fit_action_inputs, fit_inputs, input_table
from banditsim.models.flexible.trees import ROUNDS, fit_trees

ACTION, REWARD, ERROR, PRIORITY, NUMBER, CLOCK, CELLS = range(7)  # the columns of a kept row; its cells come last
STAGES = ROUNDS + 44  # about the most times that a fit reports progress
_OLDEST = 20.0  # half-lives
_LEAST_SURPRISE = 0.2  # of the mean error: what a well predicted row counts for in the draw of centres

Fit = dict[str, Any]


def fit(rows: Matrix, is_category: NDArray[np.bool_], actions: int, tick: Tick = lambda: None) -> Fit | None:
    """The arrays of a new ensemble, or None while rewards or contexts are all alike."""
    random = np.random.default_rng(int(rows[:, NUMBER].max()))
    weights = 0.5 ** (rows[:, CLOCK].max() - rows[:, CLOCK]).clip(max=_OLDEST)
    order = np.argsort(random.exponential(size=len(rows)) / weights)
    rows = rows[order]
    weights = weights[order]
    cells = np.ascontiguousarray(rows[:, CELLS:])
    low = rows[:, REWARD].min()
    high = rows[:, REWARD].max()
    inputs = fit_inputs(cells, is_category)
    action_inputs = fit_action_inputs(actions)
    if low == high or not len(inputs.feature):
        return None
    surprise = weights * (rows[:, ERROR] / (rows[:, ERROR].mean() or 1.0) + _LEAST_SURPRISE)
    sample = Sample(
        inputs=input_table(inputs, cells),
        actions=rows[:, ACTION].astype(np.int64),
        targets=(rows[:, REWARD] - low) / (high - low),
        weights=weights,
        by_surprise=np.argsort(random.exponential(size=len(rows)) / surprise),
    )
    tick()
    with one_thread():
        kernel = fit_kernel(sample, actions, tick)
        tick()
        trees = fit_trees(sample, kernel, action_table(action_inputs, actions), tick)
    scalars = {"offset": low, "scale": high - low, "low": low, "high": high}
    return scalars | kernel | trees | prefixed("inputs", inputs.state()) | prefixed("action", action_inputs.state())


@functools.cache
def compile_fit() -> None:
    """Fit a few rows, so that no live call waits for the compiler."""
    fit(np.eye(CELLS + 1), np.array([False]), actions=2)


class Refit:
    """A fit that runs in a thread of its own, or else when its result is asked for."""

    def __init__(self, *arguments: Any, background: bool) -> None:
        self._arguments = arguments
        self._progress = threading.Semaphore(0)
        self._stages = 0
        self._future: Future[Fit | None] | None = None
        if background:
            pool = ThreadPoolExecutor(1, "banditsim-refit")
            self._future = pool.submit(functools.partial(fit, *arguments), self._progress.release)
            self._future.add_done_callback(lambda _: self._progress.release(STAGES))
            pool.shutdown(wait=False)

    def wait_for(self, share: float) -> None:
        """Callers who outrun the fit each wait for a little more of it, so that none waits for the whole."""
        while self._future is not None and self._stages < min(share, 1) * STAGES:
            self._stages += self._progress.acquire()

    def result(self) -> Fit | None:
        return fit(*self._arguments) if self._future is None else self._future.result()
