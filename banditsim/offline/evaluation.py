"""What is a policy worth, how sure is that, and what is left if the population shifts?"""

from collections.abc import Callable
from typing import Any

from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline.estimators.population import Population, read_population
from banditsim.offline.estimators.robust import JOINT_ESTIMATORS, DoublyRobust, RobustEstimator, SelfNormalised
from banditsim.offline.radii import check_radii, radii_around, radius_for
from banditsim.offline.results.evaluation import Comparison, Evaluation
from banditsim.offline.results.findings import EvaluationConfig
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.sources import check_reading, log_notes, open_log, scan_weights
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
        probabilities, a dict of probabilities, "always:ACTION", "uniform", "column:COL" or a saved policy's path.
        It must not have been fitted on this log. A list or dict of policies gives a `Comparison` of `Evaluation`s.
    delta: a radius or several; 0 is the plain mean. By default, 0 and radii that suit the rewards.
    baseline, threshold: a policy or a number to beat. Each adds the radius at which the lead is gone.
    shift: "joint" lets contexts and rewards move, "covariate" only contexts.
    population: rows of context from a known new population, or a file of them.
    estimator: "stable", "plain" (weights not normalised) or "full" (every action's reward is known).
    regressor: any scikit-learn regressor, for the reward models. They are fitted only when something needs them.
    """
    check_reading(evaluate, reading)
    radii = None if delta is None else check_radii(delta)
    level, seed = check_number("level", level, above=0, below=1), check_count("seed", seed, at_least=0)
    threshold = None if threshold is None else check_number("threshold", threshold)
    kind = _curve_kind(shift, estimator)
    source = open_log(log, reading, in_pieces=kind is SelfNormalised and population is None, seed=seed)
    rows = len(source) if isinstance(source, Log) else source.rows
    several = as_targets(policy, rows)
    rivals = [] if baseline is None else [as_target(baseline, unnamed="the baseline")]
    targets, elsewhere = [*(several or [as_target(policy)]), *rivals], None

    if isinstance(source, Log):
        models, pending = _models(source, shift, regressor, seed), source.pending
        if population is not None:
            logged = source.require_context("the value in a new population")
            context = read_population(population, logged, decimal=reading.get("decimal"))
            elsewhere = Population.beside(models, context, level=level, seed=seed)
        weightings = [PolicyWeights.in_memory(target, elsewhere.models if elsewhere else models) for target in targets]
    else:
        weightings, source = scan_weights(source, targets, paired=bool(rivals), progress=progress)
        pending = rows - weightings[0].overlap.sums.rows

    curves = [kind(weighting, level) for weighting in weightings]
    config = EvaluationConfig(
        radii=radii or _default_radii(curves, elsewhere),
        level=level,
        shift=shift,
        estimator=estimator,
        seed=seed,
        threshold=threshold,
        baseline=curves.pop() if rivals else None,
        population=elsewhere,
        context="not used" if source.context is None else listing(source.context.names) or "none",
        notes=tuple(log_notes(source, pending)),
    )
    results = [Evaluation(curve, config) for curve in curves]
    return Comparison(results) if several else results[0]


def _curve_kind(shift: str, estimator: str) -> type[RobustEstimator]:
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


def _default_radii(curves: list[RobustEstimator], population: Population | None) -> tuple[float, ...]:
    radii = radii_around(min(radius_for(curve.sample) for curve in curves))
    return radii if population is None else tuple(sorted({*radii, population.density.suggested_radius}))
