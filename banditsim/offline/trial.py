"""One policy set against one log. Row-by-row figures, and the models behind them, are made only when asked for."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from banditsim.data.log import Log
from banditsim.offline.choices import Choices, importance_weights
from banditsim.offline.evidence import Evidence, Tally
from banditsim.offline.rewards import Predictions, RewardModels
from banditsim.offline.sample import Floats, Sample
from banditsim.offline.targets import Target

_ROWS_PER_STRATUM = 40
_MOST_STRATA = 100


@dataclass(frozen=True)
class Rows:
    """The rows behind a trial, where the log is in memory."""

    log: Log
    choices: Choices
    models: RewardModels
    stabilisers: Floats | None

    @property
    def is_balanced(self) -> bool:
        log = self.log
        return log.propensity_estimated and log.context is not None and bool(log.context.features)

    @cached_property
    def predictions(self) -> Predictions:
        return self.models.under(self.choices)

    @cached_property
    def weights(self) -> Floats:
        """Importance weights, without the stabilisers."""
        weights = importance_weights(self.choices, self.log.action_index, self.log.propensity)
        return balanced(weights, self.predictions, self.shares) if self.is_balanced and weights.any() else weights

    @cached_property
    def shares(self) -> Floats:
        """How much of the population each row stands for."""
        rows = len(self.log)
        return np.full(rows, 1 / rows) if self.stabilisers is None else self.stabilisers / self.stabilisers.sum()


def balanced(weights: Floats, predictions: Predictions, shares: Floats) -> Floats:
    """Correct estimated weights, so that rows of each predicted reward count as they do in the whole log.

    The estimate is then right if either the propensity model or the reward model is, and the weights stay positive.
    """
    effective = Sample.of(weights, weights).totals.effective_rows
    strata = int(np.clip(effective // _ROWS_PER_STRATUM, 1, _MOST_STRATA))
    edges = np.quantile(predictions.expected, np.arange(1, strata) / strata)
    stratum = np.searchsorted(edges, predictions.expected)
    wanted, found = np.bincount(stratum, shares), np.bincount(stratum, shares * weights)
    return weights * np.divide(wanted, found, out=np.zeros_like(found), where=found > 0)[stratum]


@dataclass(frozen=True)
class Trial:
    """For a log that is read in pieces there are no `rows`, and `shared` serves the comparison with the baseline."""

    target: Target
    evidence: Evidence
    rows: Rows | None = None
    shared: Sample | None = None  # weighted by this policy's weight times the baseline's

    @classmethod
    def in_memory(cls, target: Target, models: RewardModels) -> "Trial":
        log, tally = models.log, Tally()
        choices = target.choices(log)
        block = tally.add(log, choices)
        return cls(
            target, Evidence(tally, Sample(partial(list, [block]))), Rows(log, choices, models, tally.stabilisers)
        )

    @cached_property
    def sample(self) -> Sample:
        """What the robust values are computed from."""
        if self.rows is None or not self.rows.is_balanced:
            return self.evidence.sample
        return Sample.of(self.rows.log.reward, self.rows.weights * self.rows.shares)

    @property
    def limits(self) -> tuple[float, float] | None:
        """The range that a mean cannot leave, if the rewards show one."""
        ends = self.evidence.extremes
        if ends[0] < ends[1] and self.sample.only_takes(*ends):
            return ends
        return (ends[0], np.inf) if self.sample.has_floor else None
