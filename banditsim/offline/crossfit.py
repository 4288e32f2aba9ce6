"""Folds that keep a model from seeing the rows it predicts, and the default models that are fitted in them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context
from banditsim.offline.sample import Floats

Rows = NDArray[np.intp]

FOLDS = 5
_FORWARD_STARTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
_MOST_TRAINING_ROWS = 25_000  # the small default models gain little from more
_MOST_TRAINING_CELLS = 4_000_000
_FEWEST_BOOSTING_ROWS = 60
_FEWEST_BOOSTING_EVENTS = 15


@dataclass(frozen=True)
class Folds:
    """Each row's fold. A fold's model learns from all other folds, or if `forward` from the earlier ones only."""

    of_row: NDArray[np.int8]
    forward: bool = False

    @classmethod
    def split(cls, rows: int, *, forward: bool = False, seed: int = 0) -> "Folds":
        if forward:
            return cls(np.searchsorted(np.multiply(_FORWARD_STARTS, rows), np.arange(rows)).astype(np.int8), True)
        return cls(np.random.default_rng(seed).permutation((np.arange(rows) % FOLDS).astype(np.int8)))

    def take(self, rows: Rows) -> "Folds":
        return Folds(self.of_row[rows], self.forward)

    def training(self, fold: int) -> Rows:
        return np.flatnonzero(self.of_row < fold if self.forward else self.of_row != fold)

    def __iter__(self) -> Iterator[tuple[int, Rows]]:
        """Each fold that has rows, with its rows."""
        for fold in np.flatnonzero(np.bincount(self.of_row)).tolist():
            yield fold, np.flatnonzero(self.of_row == fold)


def encoded(context: Context) -> Floats:
    from banditsim.data.encoding import one_hot  # loads numba, which evaluations without a model never need

    return one_hot(context)


def one_thread() -> AbstractContextManager[Any]:
    """Many small fits are slower on several threads, and far slower on a busy machine."""
    import sklearn.ensemble  # noqa: F401  (only libraries that are loaded can be limited)
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def thinned(rows: Rows, columns: int = 1) -> Rows:
    """Evenly spaced rows, as many as a default model learns from."""
    most = min(_MOST_TRAINING_ROWS, _MOST_TRAINING_CELLS // max(columns, 1))
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(np.intp)]


def can_boost(target: Floats) -> bool:
    unusual = int(np.count_nonzero(target != np.median(target)))
    return len(target) >= _FEWEST_BOOSTING_ROWS and unusual >= _FEWEST_BOOSTING_EVENTS


def boosting_options(rows: int) -> dict[str, Any]:
    """Small trees, and more of them as the data allows."""
    return {
        "max_iter": int(np.clip(0.7 * np.sqrt(rows), 15, 100)),
        "learning_rate": 0.2,
        "max_leaf_nodes": 4 if rows < 5_000 else 8,
        "min_samples_leaf": 15,
        "max_bins": 127,
        "early_stopping": False,
        "random_state": 0,
    }


def standardised(design: Floats) -> Floats:
    spread = design.std(axis=0)
    return (design - design.mean(axis=0)) / np.where(spread > 0, spread, 1.0)
