"""One refit of the trees and the kernel. It depends on its rows alone, so it may run in any thread, or run again."""

import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from banditsim.jit.lapack import one_thread
from banditsim.jit.structs import Integers, Matrix, prefixed
from banditsim.models.flexible.gaussian import Sample, fit_kernel
from banditsim.models.flexible.inputs import fit_inputs, input_table
from banditsim.models.flexible.trees import ROUNDS, fit_trees

ACTION, REWARD, ERROR, PRIORITY, NUMBER, CELLS = range(6)  # the columns of a kept row; its context comes last
STAGES = ROUNDS + 44  # about the most times that a fit reports progress
_LEAST_SURPRISE = 0.2  # of the mean error: what a well predicted row counts for in the draw of centres

Fit = dict[str, Any]


def fit(
    rows: Matrix,
    categories: Integers,
    action_cells: Matrix,
    action_categories: Integers,
    half_life: float,
    tick: Callable[[], None] = lambda: None,
) -> Fit | None:
    """The arrays of a new ensemble, or None while rewards or contexts are all alike.

    `action_cells` has a row for each action: its own number, then any features.
    """
    last = rows[:, NUMBER].max()
    random = np.random.default_rng(int(last))
    weights = 0.5 ** ((last - rows[:, NUMBER]) / half_life)
    order = np.argsort(random.exponential(size=len(rows)) / weights)
    rows, weights = rows[order], weights[order]
    cells, low, high = np.ascontiguousarray(rows[:, CELLS:]), rows[:, REWARD].min(), rows[:, REWARD].max()
    inputs, action_inputs = fit_inputs(cells, categories), fit_inputs(action_cells, action_categories)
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
        kernel = fit_kernel(sample, len(action_cells), tick)
        tick()
        trees = fit_trees(sample, kernel, input_table(action_inputs, action_cells), action_cells.shape[1] > 1, tick)
    scalars = {"offset": low, "scale": high - low, "low": low, "high": high}
    return scalars | kernel | trees | prefixed("inputs", inputs.state()) | prefixed("action", action_inputs.state())


@functools.cache
def compile_fit() -> None:
    """Fit a few rows, so that no live call waits for the compiler."""
    fit(np.eye(CELLS + 1), np.array([-1]), np.arange(2.0)[:, None], np.array([2]), math.inf)


class Refit:
    """A fit that runs in a thread of its own, or else when its result is asked for."""

    def __init__(self, *arguments: Any, background: bool) -> None:
        self._arguments, self._progress, self._stages = arguments, threading.Semaphore(0), 0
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
