"""Choosing among rules by their held-out actions. The simpler rule stands until the other is shown to be better."""

import math
from collections.abc import Iterable, Mapping
from statistics import NormalDist

import numpy as np

from banditsim import tuning
from banditsim.interval import Interval, z_score
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.intervals import allowing_for_learning, errors_interval
from banditsim.offline.estimators.weighting import FullInformation
from banditsim.offline.learning.fitting import Objective
from banditsim.offline.learning.pessimism import Variances
from banditsim.offline.learning.validation import Actions, HeldOut, Rule
from banditsim.offline.verdicts import level_for_each, verdict
from banditsim.stats.divergences import Dual
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats
from banditsim.stats.tails import floor_for, has_light_tail

_DRAWS = 20_000


def _test_level() -> float:
    """Of the interval whose one side is the test."""
    return 1 - 2 * tuning.FALSE_SPLIT_RATE


def _level_for_the_largest(errors: Floats) -> float:
    """The level at which the largest of several correlated estimates is tested, from the law of the largest normal.

    `errors` has a row for each estimate.
    """
    normalised = errors / np.linalg.norm(errors, axis=1, keepdims=True)
    correlations = normalised @ normalised.T
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal(np.zeros(len(errors)), correlations, _DRAWS, check_valid="ignore", method="eigh")
    critical = np.quantile(draws.max(axis=1), 1 - tuning.FALSE_SPLIT_RATE)
    return 2 * NormalDist().cdf(critical) - 1


def _scores(estimator: Estimator, dual: Dual) -> Floats:
    """Each row's score, such that their mean is the value."""
    return estimator.row_scores(dual) + dual.value * estimator.rows.weights


def _are_light(*estimators: Estimator) -> bool:
    return all(has_light_tail(each.searched_sample) for each in estimators)


class Selector:
    """Values held-out actions by the learner's own objectives, on the rows that were judged."""

    def __init__(self, robust: Objective, variances: Variances | None) -> None:
        self._variances = variances
        self._objectives = {False: robust.plain, True: robust}

    def value(self, actions: Actions, robust: bool) -> float:
        objective = self._objectives[robust]
        estimator = objective.of(actions)
        return estimator.objective(estimator.dual(objective.delta))

    def _duals(self, ours: Estimator, theirs: Estimator, robust: bool) -> tuple[Dual, Dual]:
        """Where two rules are scored: each at its own dual, or under a heavy tail both at the more neutral one.

        A worst case that a few extreme outcomes decide has no standard error to speak of. On one table of scores, a
        lone outcome is worth one standard error however extreme it is.
        """
        objective = self._objectives[robust]
        our_dual, their_dual = (each.dual(objective.delta) for each in (ours, theirs))
        known = [dual for dual in (our_dual, their_dual) if not math.isnan(dual.value)]
        if len(known) == 2 and (not objective.delta or _are_light(ours, theirs)):
            return our_dual, their_dual
        shared = max(known, key=lambda dual: dual.alpha, default=objective.neutral)
        return shared, shared

    def _paired_scores(self, ours: Actions, theirs: Actions, robust: bool) -> tuple[Floats, Floats]:
        first, second = (self._objectives[robust].of(each) for each in (ours, theirs))
        our_dual, their_dual = self._duals(first, second, robust)
        return _scores(first, our_dual), _scores(second, their_dual)

    def _errors(self, scores: Floats) -> Floats:
        return self._objectives[False].rows.errors_of(scores)

    def lead(self, held: HeldOut, other: HeldOut, robust: bool, level: float) -> Interval:
        """One rule's value less another's, each in its own worst case."""
        objective = self._objectives[robust]
        ours = objective.of(held.folds)
        theirs = objective.of(other.folds)
        our_dual, their_dual = self._duals(ours, theirs, robust)
        scores = _scores(ours, our_dual) - _scores(theirs, their_dual)
        refitted = _scores(objective.of(held.final), our_dual) - _scores(objective.of(other.final), their_dual)
        instability = self._errors(scores - refitted)
        found = errors_interval(float(scores.mean()), self._errors(scores), level)
        return allowing_for_learning(found, float(instability @ instability), 1, level)

    def best_rule(self, held: Mapping[Rule, HeldOut], robust: bool, *, shallowest: bool) -> Rule:
        """The tree with the best held-out value; with `shallowest`, the first that this one does not surely beat."""
        trees = sorted(rule for rule in held if rule.robust == robust and rule.depth)
        best = max(trees, key=lambda rule: self.value(held[rule].folds, robust), default=Rule(robust, 0))
        for rule in trees if shallowest else ():
            if rule == best or not verdict(self.lead(held[best], held[rule], robust, _test_level())):
                return rule
        return best

    def is_safer(self, tree: HeldOut, single: HeldOut, robust: bool) -> bool:
        """Whether the tree is ahead of the action that is best on all rows; where actions are rare, by lower bounds."""
        ours, theirs = self._paired_scores(tree.folds, single.final, robust)
        lead = float(ours.mean() - theirs.mean())
        if self._variances is not None:
            our_error, their_error = (math.sqrt(self._variances.mean(each)) for each in (tree.folds, single.final))
            lead -= z_score(_test_level()) * self._variances.unit_error * (our_error - their_error)
        return lead > 0

    def _gain_scores(self, tree: Actions, single: Actions, robust: bool) -> Floats:
        """Each row's gain over the single action, or if the log says too little about that, over a mixture of all."""
        variances = self._variances
        if variances is None or variances.mean(tree) >= tuning.LEAST_RIVAL_ROWS * variances.mean(single):
            ours, theirs = self._paired_scores(tree, single, robust)
            return ours - theirs
        estimator = self._objectives[robust].of(tree)
        dual, _ = self._duals(estimator, estimator, robust)
        return estimator.row_scores(dual) - estimator.scores(dual) @ variances.best_measured

    def _with_capped_rewards(self) -> "Selector | None":
        plain = self._objectives[False]
        rewards = plain.rows.log.reward
        sample = Sample.of(rewards)
        capped = np.clip(rewards, floor_for([sample]), -floor_for([-sample]))
        if plain.kind is FullInformation or np.array_equal(capped, rewards):
            return None
        table = np.clip(plain.rows.models.table(), capped.min(), capped.max()) if plain.kind is Augmented else None
        return Selector(Objective(plain.kind, plain.rows.with_outcome(capped, table=table), 0.0), self._variances)

    def any_gains(self, actions: Mapping[Rule, Actions], weights: Floats) -> bool:
        """The sequential test that some tree gains over a single action.

        Each row's actions come from earlier folds alone. So with no gain, the differences of its scores form a
        martingale, and their mean is normal whatever the search did. Any `weights` that are fixed beforehand keep that
        so, and later rows, whose trees are better, should count more. A few extreme rewards can hide any gain, so under
        a heavy tail the capped ones are tested too.
        """
        tests = [(self, rule) for rule in actions if rule.depth]
        capped = self._with_capped_rewards()
        if capped is not None:
            tests += [(capped, rule) for rule in actions if rule.depth and not rule.robust]
        gains = []
        errors = []
        for selector, rule in tests:
            scores = weights * selector._gain_scores(actions[rule], actions[rule._replace(depth=0)], rule.robust)
            if np.ptp(scores) > 1e-12 * self._objectives[False].rows.spread:  # or every fold's tree was its rival
                gains.append(float(scores.mean()))
                errors.append(self._errors(scores))
        if not gains or not np.all(np.any(errors, axis=1)):
            return False
        level = _level_for_the_largest(np.array(errors))
        return any(verdict(errors_interval(gain, own, level)) for gain, own in zip(gains, errors, strict=True))

    def prefers_robust(self, robust: HeldOut, plain: HeldOut, drops_splits: bool) -> bool:
        """Whether to return the robust rule, and not the one for the plain mean.

        It is the better one on its own rows, so it is kept unless it is surely worse. If it drops splits that the mean
        supports, or could have dodged a few heavy rows of rare actions, it must be ahead. Under a heavy tail a tree can
        dodge the extreme outcomes by luck, so it must then be surely better.
        """
        lead = self.lead(robust, plain, True, _test_level())
        objective = self._objectives[True]
        if not _are_light(objective.of(robust.folds), objective.of(plain.folds)):
            return verdict(lead) is True
        if drops_splits or self._variances is not None:
            return (lead.value or 0.0) > 0
        return verdict(lead) is not False

    def unbeaten(self, held: HeldOut, others: Iterable[HeldOut], robust: bool, level: float, comparisons: int) -> int:
        """How many of the others a rule does not surely beat, allowing for so many comparisons."""
        each_level = level_for_each(level, comparisons)
        return sum(not verdict(self.lead(held, other, robust, each_level)) for other in others)
