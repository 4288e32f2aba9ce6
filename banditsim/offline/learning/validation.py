"""Cross-validation: each row's action under rules that never saw it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from banditsim.policies.nodes import Indices
from banditsim.policies.search.budget import SearchBudget
from banditsim.stats.crossfit import Folds, Rows
from banditsim.stats.sums import Floats

Actions = Indices  # held in 16 bits
Fit = Callable[
    [Rows, Rows, SearchBudget], Sequence[Actions]
]  # learns rules from its first rows, and acts on its second

_THREADED_ROWS = 3_000_000  # past this, folds take turns, to bound the memory
_FOLD_ROWS = 250_000
_FOLD_EVENTS = 5_000  # for each action, where most rewards are alike, as with clicks


class Rule(NamedTuple):
    """One of the procedures that are compared. At depth 0 it picks a single action."""

    robust: bool
    depth: int


class Split(NamedTuple):
    """A fold that is judged, and how many rows it is judged from."""

    fold: int
    training_rows: int


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A rule's actions on the judged rows: from fits that never saw each row, and from the fit to all rows."""

    folds: Actions
    final: Actions

    @property
    def fixed(self) -> "HeldOut":
        """The fit to all rows, taken as given."""
        return HeldOut(self.final, self.final)


class CrossValidation:
    """The rows that are judged, and the rows that each of them is judged from."""

    def __init__(self, folds: Folds, rewards: Floats, actions: int, least_rows: float = 1) -> None:
        self.folds = folds
        self._judged = [fold for fold, _ in folds if len(folds.training(fold)) >= least_rows]
        self.rows = np.flatnonzero(np.isin(folds.of_row, self._judged))
        # A fold's tree only stands in for the returned one, so in a huge log part of the rows will do.
        probed = rewards[:: len(rewards) // _FOLD_ROWS + 1]
        unusual = max(int(np.count_nonzero(probed != np.median(probed))), 1) / len(probed)
        self._most_rows = max(_FOLD_ROWS, len(rewards) // 10, int(_FOLD_EVENTS * actions / unusual))

    @property
    def training_shares(self) -> Floats:
        """For each judged row, the share of the log that it is judged from."""
        shares = [len(self.folds.training(fold)) / len(self.folds.of_row) for fold in range(self._judged[-1] + 1)]
        return np.take(shares, self.folds.of_row[self.rows])

    def _training(self, fold: int) -> Rows:
        rows = self.folds.training(fold)
        if len(rows) <= self._most_rows:
            return rows
        return np.sort(np.random.default_rng(fold).choice(rows, self._most_rows, replace=False))

    def actions(self, fit: Fit, budget: SearchBudget, known: dict[Split, Sequence[Actions]]) -> list[Actions]:
        """The actions of each rule on the judged rows. `known` keeps them, so that no split is fitted twice."""
        fold_of_row = self.folds.of_row

        def one_fold(fold: int) -> Sequence[Actions]:
            split = Split(fold, len(self.folds.training(fold)))
            if split not in known:
                judged = np.flatnonzero(fold_of_row == fold)
                known[split] = fit(self._training(fold), judged, SearchBudget(1, budget.deadline))
            return known[split]

        threads = budget if len(self.rows) <= _THREADED_ROWS else replace(budget, jobs=1)
        found = threads.map(one_fold, self._judged, size=10 * len(self.rows))
        actions = np.empty((len(found[0]), len(self.rows)), np.int16)
        for fold, parts in zip(self._judged, found, strict=True):
            actions[:, fold_of_row[self.rows] == fold] = parts
        return list(actions)
