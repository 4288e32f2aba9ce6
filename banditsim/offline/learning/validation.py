"""Cross-validation: each row's action under trees that never saw it, and the rule that those actions support."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from banditsim import tuning
from banditsim.offline.learning.objectives import Objective, pick
from banditsim.policies.nodes import Indices
from banditsim.policies.search.budget import SearchBudget
from banditsim.stats.crossfit import Folds
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats, unit_totals

Actions = Indices  # held in 16 bits

_THREADED_ROWS = 3_000_000  # past this, folds take turns, to bound the memory
_FOLD_ROWS = 250_000
_FOLD_EVENTS = 5_000  # for each action, where most rewards are alike, as with clicks


class Rule(NamedTuple):
    """One of the procedures that are compared. At depth 0 it picks a single action."""

    robust: bool
    depth: int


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

    def __init__(self, folds: Folds, rewards: Floats, actions: int) -> None:
        least = tuning.FORWARD_SHARE * len(rewards) if folds.forward else 1
        self._folds, self._judged = folds, [fold for fold, _ in folds if len(folds.training(fold)) >= least]
        self.rows = np.flatnonzero(np.isin(folds.of_row, self._judged)).astype(np.int32)
        # A fold's tree only stands in for the returned one, so in a huge log part of the rows will do.
        probed = rewards[:: len(rewards) // _FOLD_ROWS + 1]
        unusual = max(int(np.count_nonzero(probed != np.median(probed))), 1) / len(probed)
        self._most = max(_FOLD_ROWS, len(rewards) // 10, int(_FOLD_EVENTS * actions / unusual))

    def _training(self, fold: int) -> Indices:
        rows = self._folds.training(fold)
        return rows if len(rows) <= self._most else np.sort(np.random.default_rng(fold).choice(rows, self._most, False))

    def actions(
        self, fit: Callable[[Indices, Indices, SearchBudget], Sequence[Indices]], budget: SearchBudget
    ) -> list[Actions]:
        """`fit` learns some rules from its first rows, and gives the actions of each on its second."""

        def one_fold(fold: int) -> list[Actions]:
            judged, own = np.flatnonzero(self._folds.of_row == fold), SearchBudget(1, budget.deadline)
            return [each.astype(np.int16, copy=False) for each in fit(self._training(fold), judged, own)]

        threads = budget if len(self.rows) <= _THREADED_ROWS else replace(budget, jobs=1)
        found = threads.map(one_fold, self._judged, size=10 * len(self.rows))
        actions, of_row = np.empty((len(found[0]), len(self.rows)), np.int16), self._folds.of_row[self.rows]
        for fold, parts in zip(self._judged, found, strict=True):
            actions[:, of_row == fold] = parts
        return list(actions)


@dataclass(frozen=True)
class Estimate:
    """A held-out value, with each unit's part of its error.

    The trees of the folds learn from each other's rows, and none is the returned tree. Where they all act alike, that
    does not matter. The part of the error that comes of their differing is a degenerate U-statistic, whose variance is
    twice what the rows show, so `instability`, that part, is counted a second time.
    """

    value: float
    influence: Floats
    instability: Floats

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.value - other.value, self.influence - other.influence, self.instability - other.instability
        )

    @property
    def extra_variance(self) -> float:
        return float(np.square(self.instability).sum())

    @property
    def se(self) -> float:
        return math.sqrt(np.square(self.influence).sum() + self.extra_variance)


class Selector:
    """Values held-out actions by the learner's own objectives, and prefers the simpler rule until it is outdone."""

    def __init__(self, plain: Objective, robust: Objective) -> None:
        self.plain, self.robust = plain, robust

    def value(self, actions: Actions, robust: bool) -> float:
        objective = self.robust if robust else self.plain
        dual = objective.dual(actions)
        return -math.inf if math.isnan(dual.value) else objective.value(actions, dual)

    def estimate(self, held: HeldOut, robust: bool) -> Estimate:
        objective = self.robust if robust else self.plain
        dual, units = objective.dual(held.folds), objective.rows.units
        if math.isnan(dual.value):
            return Estimate(-math.inf, *[unit_totals(np.zeros(len(held.folds)), units)] * 2)
        influence = final = objective.influence(held.folds, dual)
        if held.final is not held.folds and not math.isnan((own := objective.dual(held.final)).value):
            final = objective.influence(held.final, own)
        return Estimate(
            objective.value(held.folds, dual), *(unit_totals(x, units) for x in (influence, influence - final))
        )

    def _effective_rows(self, held: HeldOut) -> float:
        """As the log has them, and as its propensities imply: they also know of actions that it never tried."""
        found, variances = self.plain.sample(held.folds).totals.effective_rows, self.plain.rows.variances
        return found if variances is None else min(found, len(variances) / float(pick(variances, held.folds).mean()))

    def _outdoes(self, held: HeldOut, simpler: HeldOut, errors: float, robust: bool) -> bool:
        lead = self.estimate(held, robust) - self.estimate(simpler, robust)
        ours, theirs = self._effective_rows(held), self._effective_rows(simpler)
        if theirs < min(tuning.THIN_ROWS, ours / tuning.THIN_RATIO):  # no safe fallback, so lower bounds are compared
            return bool(lead.value > tuning.CONTENDER_ERRORS * self.plain.noise * (ours**-0.5 - max(theirs, 1) ** -0.5))
        return lead.value > errors * lead.se + 1e-12 * self.plain.spread

    def depth(self, held: Mapping[Rule, HeldOut], robust: bool, *, errors: float | None, shallowest: bool) -> int:
        """The depth with the best held-out value, if it leads a single action by so many standard `errors`.

        With `shallowest` it must outdo each lesser depth too. The single action is the one that is best on all rows.
        Folds that each pick their own would be too easy a rival: between close actions, each fold picks the one that
        does worse on its own rows.
        """
        own = {rule.depth: actions for rule, actions in held.items() if rule.robust == robust}
        best = max((depth for depth in own if depth), key=lambda depth: self.value(own[depth].folds, robust), default=0)
        rivals = {depth: (actions, tuning.LEAD_ERRORS) for depth, actions in own.items() if shallowest}
        if errors is not None and 0 in own:
            rivals[0] = own[0].fixed, errors
        return next(
            (at for at in sorted(rivals) if at < best and not self._outdoes(own[best], *rivals[at], robust)), best
        )

    def contenders(self, own: Estimate, others: Iterable[HeldOut], robust: bool) -> int:
        """How many rules could have been returned: this one, and the others that it does not clearly beat."""
        leads = (own - self.estimate(each, robust) for each in others)
        return 1 + sum(lead.value < tuning.CONTENDER_ERRORS * lead.se for lead in leads)

    def _extreme_rows(self, held: HeldOut) -> float:
        """About how many outcomes make the variance of the worst case, whatever their weights: 1 for a lone outlier."""
        dual, rewards = self.robust.dual(held.folds), self.robust.sample(held.folds)
        if math.isnan(dual.value):
            return math.inf
        squares = np.square(
            np.concatenate([self.robust.utility(part, dual) for part, _ in rewards]) / self.robust.spread
        )
        return Sample.of(squares, squares).totals.effective_rows

    def prefers_robust(self, robust: HeldOut, plain: HeldOut, *, lost_splits: bool) -> bool:
        """Whether to return the robust rule, or the one for the plain mean because its robust value is better.

        The robust rule is the better one on its own rows, so it is kept unless it is outdone. It must be ahead if it
        gives up splits that the mean supports, and far ahead if a few extreme outcomes decide the worst case.
        """
        errors = 0.0 if lost_splits else -tuning.LEAD_ERRORS
        if min(self._extreme_rows(robust), self._extreme_rows(plain)) < tuning.EXTREME_ROWS:
            errors = tuning.EXTREME_ERRORS
        lead = self.estimate(robust, True) - self.estimate(plain, True)
        return lead.value > errors * lead.se + 1e-12 * self.plain.spread
