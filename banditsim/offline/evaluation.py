"""What is a policy worth, how sure is that, and what is left if the population shifts?"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from banditsim.data.design import failed_checks, failed_group_check
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline import sources
from banditsim.offline.estimators.population import Population, read_population
from banditsim.offline.estimators.robust import JOINT_ESTIMATORS, DoublyRobust, RobustEstimator, SelfNormalised
from banditsim.offline.radii import check_radii, radii_around, radius_for
from banditsim.offline.results.evaluation import Comparison, Evaluation
from banditsim.offline.results.findings import EvaluationConfig
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.subgroups import rows_by
from banditsim.offline.target_policy import as_target, as_targets
from banditsim.offline.weights import PolicyWeights

SHIFTS = ("joint", "covariate")


def evaluate(
    log: Any,
    policy: Any,
    *,
    delta: Any = None,
    baseline: Any = None,
    threshold: float | None = None,
    shift: str = "joint",
    population: Any = None,
    by: str | None = None,
    guardrail: str | Sequence[str] = (),
    action_costs: Mapping[Any, float] | None = None,
    estimator: str = "stable",
    regressor: Any = None,
    level: float = 0.95,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
    **reading: Any,
) -> Any:
    """Estimate a policy's worst mean reward over all populations within KL radius `delta` of the logged one.

    log: a `Log`, or anything that `read_log` takes, with its options. A very large Parquet log is read in pieces.
    policy: an object with `.predict`, a function of the context, one action for each row, a rows x actions table of
        probabilities, a dict of probabilities, "always:ACTION", "uniform", "logged", "column:COL" or a saved policy's
        path. It must not have been fitted on this log. A list or dict of policies gives a `Comparison`.
    delta: a radius or several; 0 is the plain mean. By default, 0 and radii that suit the rewards.
    baseline, threshold: a policy ("logged" is the status quo) or a number to beat. Each adds the radius at which the
        lead is gone, and a baseline adds the verdict `better`.
    shift: "joint" lets contexts and rewards move, "covariate" only contexts.
    population: rows of context from a known new population, or a file of them.
    by: a column whose groups each get their own value and difference.
    guardrail: the columns of other outcomes, to report beside the main one.
    action_costs: what each use of an action costs, in units of reward. By default, those of a saved policy.
    estimator: "stable", "plain" (weights not normalised) or "full" (every action's reward is known).
    regressor: any scikit-learn regressor, for the reward models. They are fitted only when something needs them.

    The method is that of Si, Zhang, Zhou and Blanchet, "Distributionally robust batch contextual bandits" (2020).

    >>> log = Log(action=["mail", "none"] * 200, reward=[1, 0, 1, 1, 0, 0, 1, 0] * 50, propensity=0.5)
    >>> found = evaluate(log, "always:mail", baseline="logged")
    >>> found.value, found.difference.value, found.better
    (0.75, 0.25, True)
    """
    sources.check_reading(evaluate, reading)
    radii = None if delta is None else check_radii(delta)
    level, seed = check_number("level", level, above=0, below=1), check_count("seed", seed, at_least=0)
    threshold = None if threshold is None else check_number("threshold", threshold)
    kind = _estimator_kind(shift, estimator)
    guardrails = list(dict.fromkeys([guardrail] if isinstance(guardrail, str) else guardrail or ()))
    if guardrails and not isinstance(log, Log):  # which keeps them out of the context
        reading = {"metrics": guardrails, **reading}
    in_pieces = kind is SelfNormalised and population is None and by is None and not guardrails
    source = sources.open_log(log, reading, in_pieces=in_pieces, seed=seed)
    rows = len(source) if isinstance(source, Log) else source.rows
    several = as_targets(policy, rows)
    rivals = [] if baseline is None else [as_target(baseline, unnamed="the baseline")]
    targets, elsewhere = [*(several or [as_target(policy)]), *rivals], None
    targets, source = sources.on_settled_rows(source, targets), source.settled()
    doubts = sources.check_training(source, targets)
    costs = sources.carried_costs(targets, source.actions) if action_costs is None else action_costs

    if isinstance(source, Log):
        models = _models(sources.net_of_costs(source, costs), shift, regressor, seed)
        if population is not None:
            logged = source.require_context("the value in a new population")
            context = read_population(population, logged, decimal=reading.get("decimal"))
            elsewhere = Population.beside(models, context, level=level, seed=seed)
        weightings = PolicyWeights.together(targets, elsewhere.models if elsewhere else models)
        check = partial(failed_checks, source)
    else:
        weightings, source, failed = sources.scan_weights(
            source, targets, costs, paired=bool(rivals), progress=progress
        )
        check = partial(list, failed)

    estimators = [kind(weighting, level) for weighting in weightings]
    groups = [] if by is None else rows_by(source, by)
    config = EvaluationConfig(
        radii=radii or _default_radii(estimators, elsewhere),
        level=level,
        shift=shift,
        estimator=estimator,
        seed=seed,
        context="not used" if source.context is None else listing(source.context.names) or "none",
        threshold=threshold,
        baseline=estimators.pop() if rivals else None,
        population=elsewhere,
        notes=tuple(sources.log_notes(source)),
        cautions=(*sources.log_cautions(source), *doubts),
        outcome_name=source.outcome_name,
        action_costs=dict(costs),
        by=by,
        groups=groups,
        group_check=None if by is None else failed_group_check(source, by, (rows for _, rows in groups)),
        guardrails=[sources.outcome_log(source, name) for name in guardrails],
        check=check,
    )
    results = [Evaluation(each, config) for each in estimators]
    return Comparison(results) if several else results[0]


def _estimator_kind(shift: str, estimator: str) -> type[RobustEstimator]:
    check_choice("estimator", estimator, JOINT_ESTIMATORS)
    if check_choice("shift", shift, SHIFTS) == "joint":
        return JOINT_ESTIMATORS[estimator]
    if estimator != "stable":
        raise InputError(f"The {estimator} estimator is for the joint ball. Leave it out, or use shift joint.")
    return DoublyRobust


def _models(log: Log, shift: str, regressor: Any, seed: int) -> RewardModels:
    if not len(log):
        raise InputError("The log has no rows with a reward.")
    if log.propensity is None:
        raise InputError("The log has no propensities. Give a column, a number, uniform or estimate.")
    if shift == "covariate":
        log.require_context("the covariate ball")
    return RewardModels(log, regressor=regressor, seed=seed)


def _default_radii(estimators: list[RobustEstimator], population: Population | None) -> tuple[float, ...]:
    radii = radii_around(min(radius_for(each.sample) for each in estimators))
    if population is None or any(each.is_saturated(population.density.suggested_radius) for each in estimators):
        return radii
    return tuple(sorted({*radii, population.density.suggested_radius}))
