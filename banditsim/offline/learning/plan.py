"""The steps of learning, in order: cross-validate, settle the depth, and fit the tree to all rows."""

from dataclasses import dataclass, replace
from typing import Any

from banditsim.data.features import Context
from banditsim.data.log import Log
from banditsim.offline.estimators.population import Population
from banditsim.offline.estimators.robust import (
    DoublyRobust,
    FullInformation,
    RobustEstimator,
    SelfNormalised,
)
from banditsim.offline.learning.fitting import Rules
from banditsim.offline.learning.judging import Judge
from banditsim.offline.learning.objectives import ESTIMATORS, Augmented, Covariate
from banditsim.offline.learning.training import KeptModels, Trainer
from banditsim.offline.learning.validation import Validation, reconsidered, validated
from banditsim.offline.reward_models import RewardModels
from banditsim.policies.nodes import Leaf, Node, choices
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.tree import Tree
from banditsim.stats.sample import Sample

_FOLDS_SHARE = 0.8  # of the work


@dataclass(frozen=True)
class Outcome:
    """Values are rewards here. Costs are turned back only in the result."""

    tree: Tree
    in_sample: float
    single: int  # the best action for everyone
    judge: Judge
    validation: Validation | None


@dataclass(frozen=True)
class Plan:
    delta: float
    shift: str
    estimator: str
    depths: tuple[int, ...]
    frugal: bool  # whether a shallower tree wins unless it is clearly worse
    rules: Rules
    validate: bool
    population: Context | None
    regressor: Any
    level: float
    seed: int

    def carry_out(self, log: Log, effort: SearchBudget) -> Outcome:
        context, models = log.require_context("learning a tree"), self._models(log)
        judge = self._judge(models)
        trainer = self._trainer(models, judge)
        fitter = trainer.on_all_rows()
        alone = fitter.fit(0, SearchBudget())
        single = int(choices(alone.root, context.values[:1])[0])
        validation, depth = None, self.depths[-1]
        if self.validate:
            held, chosen = trainer.cross_validate(
                self.depths, effort.part(0, _FOLDS_SHARE).with_time_share(_FOLDS_SHARE)
            )
            later = self._judge(self._models(log.take(held))) if log.adaptive else judge
            validation = validated(later, chosen, single, self.level, guards=self.rules.guards, frugal=self.frugal)
            depth, effort = validation.depth, effort.part(_FOLDS_SHARE, 1)
        fitted = fitter.fit(depth, effort)
        if validation is not None and log.adaptive:
            own = (self._own_rows(judge, root) for root in (fitted.root, Leaf(single)))
            validation = reconsidered(validation, judge, *own, guards=self.rules.guards)
            fitted = fitted if validation.depth else alone
        tree = Tree(fitted.root, actions=log.actions, features=context.features, optimal=fitted.optimal)
        scorer = replace(judge, kind=trainer.objective.estimator) if self.estimator == "plain" else judge
        return Outcome(tree, self._own_rows(scorer, fitted.root).value(self.delta), single, judge, validation)

    def _own_rows(self, judge: Judge, root: Node) -> RobustEstimator:
        values = judge.models.log.require_context("learning a tree").values
        return judge.curve(judge.trial("the tree", choices(root, values)), self.level)

    def _models(self, log: Log) -> KeptModels:
        return KeptModels(log, regressor=self.regressor, seed=self.seed)

    def _judge(self, models: RewardModels) -> Judge:
        if self.shift == "covariate" and self.delta:  # it needs models that learn only where the tree acts
            models = RewardModels(models.log, regressor=self.regressor, seed=self.seed)
        kind, modelled = self._curve(models.log), self._is_modelled(models.log)
        if self.population is None:
            return Judge(models, kind, self.delta, None, modelled)
        there = Population.beside(models, self.population, level=self.level, seed=self.seed)
        return Judge(there.models, kind, self.delta, there, modelled)

    def _is_modelled(self, log: Log) -> bool:
        return self.estimator == "augmented" and bool(log.require_context("learning a tree").features)

    def _curve(self, log: Log) -> type[RobustEstimator]:
        """At radius 0 the covariate ball's estimator is the doubly robust one."""
        if self._is_modelled(log) and (self.shift == "covariate" or not self.delta):
            return DoublyRobust
        return FullInformation if self.estimator == "full" else SelfNormalised

    def _trainer(self, models: KeptModels, judge: Judge) -> Trainer:
        objective = Covariate if self.shift == "covariate" else ESTIMATORS[self.estimator]
        # With two possible rewards, every radius of the joint ball ranks trees as the mean does.
        delta = 0.0 if objective is Augmented and Sample.of(models.log.reward).is_two_valued else self.delta
        ratios = 1.0 if judge.population is None else judge.population.density.ratios
        return Trainer(models, objective, delta, self.rules, ratios)
