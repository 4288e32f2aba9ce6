"""What every estimator gives: a policy's value at any radius, its interval, and a table of scores for tree search.

A robust value is not a sum over rows. But with the dual held at that of the policy in hand, any policy with a larger
total of -exp(-reward / alpha) has a larger robust value. So a learner searches the table and then refits the dual.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import allowing_for_learning, within
from banditsim.offline.weights import LoadedPolicy, LoggedRows, WeightedPolicy
from banditsim.stats.divergences import KL, Dual, WorstCase
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats

_SMALLEST_ALPHA = 1 / 50  # in standard deviations: at 0 the scores would say nothing but "lowest or not"


class Estimator(ABC):
    """One policy on one log. Values and scores are in units of reward; costs are turned back only in the result."""

    uses_every_row: ClassVar[bool] = False  # whether rows on which the log took another action count too
    scores_follow_alpha: ClassVar[bool] = True  # whether the best tree for the scores depends on alpha alone

    def __init__(self, policy: WeightedPolicy) -> None:
        self.policy = policy
        self._worst_cases: dict[float, WorstCase] = {}

    @property
    def loaded(self) -> LoadedPolicy:
        assert isinstance(self.policy, LoadedPolicy), "only the stable estimator reads a log in pieces"
        return self.policy

    @property
    def rows(self) -> LoggedRows:
        return self.loaded.rows

    # --- The value, and its interval.

    @property
    def sample(self) -> Sample:
        """The rewards whose worst case is sought."""
        return self.policy.sample

    def worst_case(self, delta: float) -> WorstCase:
        if delta not in self._worst_cases:
            self._worst_cases[delta] = KL.worst_case(self.sample, delta)
        return self._worst_cases[delta]

    def value(self, delta: float) -> float:
        """The estimate alone, which is quicker than its interval."""
        return self.worst_case(delta).value

    def is_saturated(self, delta: float) -> bool:
        """Whether the radius is so large that the value is just the lowest reward."""
        return self.worst_case(delta).alpha == 0

    def worst_case_rows(self, delta: float) -> float:
        """How many equally weighted rows the worst case rests on."""
        ratios = self.worst_case(delta).ratios
        powers = np.zeros(2)
        for block in self.sample:
            weights = block.weights * ratios(block.rewards)
            powers += (weights.sum(), weights @ weights)
        total, squares = powers.tolist()
        return total**2 / squares if squares else 0.0

    def errors(self, delta: float) -> Floats:
        """Each independent row's or unit's part of the error of `value`."""
        return self.rows.errors_of(self.row_scores(self.worst_case(delta)))

    @abstractmethod
    def fixed_interval(self, delta: float, level: float) -> Interval:
        """For a policy that was chosen before the log was seen."""

    def interval(self, delta: float, level: float) -> Interval:
        found = self.fixed_interval(delta, level)
        if self._refitted is None:
            return found
        extra_variance = float(np.sum(np.square(self.instability(delta))))
        return within(allowing_for_learning(found, extra_variance, self.contenders, level), *self.policy.limits)

    @property
    def contenders(self) -> int:
        return self.policy.contenders if isinstance(self.policy, LoadedPolicy) else 1

    @cached_property
    def _refitted(self) -> "Estimator | None":
        if not isinstance(self.policy, LoadedPolicy) or self.policy.refitted is None:
            return None
        return type(self)(LoadedPolicy(self.rows, self.policy.refitted))

    def instability(self, delta: float) -> Floats | float:
        """For cross-validated choices, the part of the errors that comes of their differing from the refitted rule's.

        The rules of the folds learn from each other's rows. That part is therefore a degenerate U-statistic, whose
        variance is twice what the rows show, so it is counted a second time. Where all the rules agree it is 0.
        """
        if self._refitted is None or not (self.sample.count and self._refitted.sample.count):
            return 0.0
        return self.errors(delta) - self._refitted.errors(delta)

    # --- The scores. They are weighted by the rows' mass, scaled to a mean of 1.

    @property
    def spread(self) -> float:
        return self.rows.spread

    @property
    def searched_sample(self) -> Sample:
        """The rewards whose dual the scores are linearised at."""
        return self.sample

    def dual(self, delta: float) -> Dual:
        """Where the scores are linearised. Its value is NaN if no row matches."""
        sample = self.searched_sample
        alpha = KL.best_alpha(sample, delta) if sample.count else math.inf
        if alpha == math.inf:
            return Dual(sample.mean)
        return Dual(KL.value_at(sample, alpha, delta), max(alpha, _SMALLEST_ALPHA * self.spread), delta)

    @abstractmethod
    def scores(self, dual: Dual) -> Floats:
        """Rows x actions: how far each action would pull the value up."""

    def row_scores(self, dual: Dual) -> Floats:
        """The scores of the policy's own choices."""
        return self.loaded.choices.average(self.scores(dual))

    def objective(self, dual: Dual) -> float:
        """What a learner maximises, given the policy's own `dual`."""
        return -math.inf if math.isnan(dual.value) else dual.value

    def _add_at_logged(self, scores: Floats, table: Floats | None = None) -> Floats:
        """Add each row's score, over its propensity, to the cell of its logged action."""
        log = self.loaded.log
        table = np.zeros((len(log), len(log.actions))) if table is None else table
        cells = np.arange(0, table.size, table.shape[1]) + log.action_index
        table.ravel()[cells] += scores * self.rows.inverse_propensities
        return table
