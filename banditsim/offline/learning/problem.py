"""Everything that learning a tree starts from, whatever the radius."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from banditsim import tuning
from banditsim.data.features import Context
from banditsim.data.log import Log
from banditsim.offline.choices import uniform
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.weighting import FullInformation
from banditsim.offline.learning.fitting import TreeConstraints
from banditsim.offline.learning.pessimism import Variances, uneven_probabilities, without_extrapolation
from banditsim.offline.learning.validation import CrossValidation
from banditsim.offline.population import Population
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.weights import LoggedRows
from banditsim.policies.search.histogram import Histograms
from banditsim.stats.crossfit import Folds, Rows
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats, Sums


@dataclass(frozen=True, eq=False)
class Problem:
    """The models' log has net rewards."""

    models: RewardModels
    context: Context  # what a tree may split on
    kind: type[Estimator]
    constraints: TreeConstraints
    folds: Folds
    shallowest: bool  # whether a shallower tree wins unless it is outdone
    validate: bool
    population: Population | None

    @property
    def log(self) -> Log:
        return self.models.log

    @cached_property
    def _probabilities(self) -> Floats | None:
        is_guarded = self.constraints.guards and self.kind is not FullInformation
        return uneven_probabilities(self.models) if is_guarded else None

    @cached_property
    def rows(self) -> LoggedRows:
        """Only what the scores need, so that a fold's rows are quick to copy. The mass suits every policy alike."""
        log = self.log
        bare = Log.from_indices(
            actions=log.actions,
            action_index=log.action_index,
            reward=log.reward,
            propensity=log.propensity,
            available=log.available,
            full_rewards=log.full_rewards if self.kind is FullInformation else None,
        )
        bare.unit_index = log.unit_index
        means = self.models.table() if issubclass(self.kind, Augmented) else None
        if means is not None and self._probabilities is not None:
            means = without_extrapolation(means, self._probabilities)
        rows = LoggedRows.for_policies(self.models, [uniform(len(log.actions), len(log))])
        if self.population is not None:
            rows = rows.in_population(self.population)
        return LoggedRows(RewardModels(bare, table=means), rows.mass)

    @cached_property
    def variances(self) -> Variances | None:
        """None if no action is rare."""
        if self._probabilities is None:
            return None
        rewards = self.log.reward
        foreseen = self.rows.logged_means if issubclass(self.kind, Augmented) else rewards.mean()
        return Variances.of(self.log, self._probabilities, rewards - foreseen, self.rows.weights)

    def part(self, positions: Rows | None) -> tuple[LoggedRows, Variances | None]:
        """`rows` and `variances` at these positions, or at all."""
        if positions is None or len(positions) == len(self.log):
            return self.rows, self.variances
        return self.rows.take(positions), None if self.variances is None else self.variances.take(positions)

    @cached_property
    def binned(self) -> Histograms:
        return Histograms(self.context, tested=self.constraints.guards)

    def release_bins(self) -> None:
        """They take as much memory as the context, and only a budget's curve needs them again."""
        vars(self).pop("binned", None)

    @cached_property
    def validation(self) -> CrossValidation:
        """Each fold is judged from all the others, or on an adaptive log from the earlier ones."""
        least_rows = tuning.FORWARD_SHARE * len(self.log) if self.folds.forward else 1
        return CrossValidation(self.folds, self.log.reward, len(self.log.actions), least_rows)

    @cached_property
    def sequential_validation(self) -> CrossValidation:
        """Each fold is judged from the earlier ones alone."""
        if self.folds.forward:
            return self.validation
        return CrossValidation(replace(self.folds, forward=True), self.log.reward, len(self.log.actions))

    def radius_matters(self, delta: float) -> bool:
        """With two possible rewards, every radius of the joint ball ranks trees as the mean does."""
        return bool(delta) and not (self.kind is Augmented and Sample.of(self.log.reward).is_two_valued)

    def aims(self, budget: Mapping[int, float]) -> dict[int, float]:
        """In a small log a tree aims below its budget, since its share of new rows is uncertain."""
        aims = {}
        for action, share in budget.items():
            draws = Sums.of(self.log.reward, self.rows.weights, self.log.unit_index).effective_rows
            margin = max(2 * math.sqrt(share * (1 - share) / draws) - tuning.BUDGET_TOLERANCE, 0.0)
            if share < 1:
                aims[action] = max(share - margin, 0.0)
        return aims
