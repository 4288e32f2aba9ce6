"""Which readable rule does best if the population shifts, and how good is it really?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from banditsim.data.design import failed_checks
from banditsim.data.features import UNSEEN, Context
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline.estimators.population import read_population
from banditsim.offline.evaluation import SHIFTS
from banditsim.offline.learning.fitting import TreeConstraints
from banditsim.offline.learning.objectives import ESTIMATORS
from banditsim.offline.learning.procedure import LearnerConfig, TreeLearner
from banditsim.offline.learning.result import Learned
from banditsim.offline.radii import default_radius
from banditsim.offline.sources import (
    check_reading,
    check_training,
    net_of_costs,
    on_settled_rows,
    open_log,
    outcome_log,
)
from banditsim.offline.target_policy import as_target
from banditsim.policies.base import stored_label
from banditsim.policies.search.budget import Progress, SearchBudget
from banditsim.policies.search.methods import check_search, needs_screening, settle_search
from banditsim.policies.training import Fingerprint, Training
from banditsim.tuning import MOST_UNSUPPORTED

AUTO_DEPTH = 3
EXACT_CELLS = 5_000_000  # rows times features; past this, a last exact search would cost more than all the rest
_MATCHES_A_LEAF = 10
_SMALLEST_LEAF_SHARE = 1 / 20  # the default leaf size never asks for more of a small log than this
_USUAL_SEARCHES = 5  # of one fit


def learn_tree(
    log: Any,
    *,
    delta: float | None = None,
    depth: int | str = 2,
    shift: str = "joint",
    population: Any = None,
    action_costs: Mapping[Any, float] | None = None,
    budget: Mapping[Any, float] | None = None,
    baseline: Any = "logged",
    guardrail: str | Sequence[str] = (),
    min_leaf: int | None = None,
    estimator: str = "augmented",
    search: str = "auto",
    validate: bool = True,
    guards: bool = True,
    regressor: Any = None,
    seconds: float | None = None,
    jobs: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    progress: Progress | None = None,
    **reading: Any,
) -> Learned:
    """Learn the tree whose worst mean reward within KL radius `delta` is highest, and estimate that on held-out rows.

    The method is Algorithm 3 of Si, Zhang, Zhou and Blanchet, "Distributionally Robust Policy Evaluation and Learning
    in Offline Contextual Bandits" (ICML 2020), with a reward model to lower its noise.

    log: a `Log`, or anything that `read_log` takes, with its options.
    delta: 0 maximises the plain mean. By default a radius that suits the rewards, or 0 with a `population`.
    depth: the most levels of splits, or "auto" for the shallowest of 0 to 3 that is about as good as any.
    shift: "joint" lets contexts and rewards move, "covariate" only contexts.
    population: rows of context from the population that the tree is for, or a file of them.
    action_costs: what each use of an action costs, in units of reward. The tree keeps them.
    budget: the largest share of rows that may get an action, as {"call": 0.2}.
    baseline: the policy to compare with, in any form that `evaluate` takes. By default, what the log did.
    guardrail: other outcomes to report under the tree and the baseline. They do not change the tree.
    min_leaf: the fewest rows in a leaf. By default ten for each action, and at most a twentieth of the log.
    estimator: "stable" is the paper's Algorithm 3, and "augmented" the same with the reward model.
        For comparison, "plain" is its Algorithm 2 (IPS at radius 0) and "full" knows every action's reward.
    search, seconds, jobs: as in `search_tree`. All searches share the time budget, and "auto" keeps to bins, or first
        screens the features, if the log is too large for an exact search.
    validate: False skips cross-validation, and with it the held-out value and the fallback to a single action.
    guards: False lets leaves be tiny or rest on a few rows, and keeps a tree that is no better than a single action.
    regressor: any scikit-learn regressor, for the reward models.

    >>> age, action = list(range(20, 80)) * 4, [0] * 120 + [1] * 120
    >>> reward = [float(called == (years < 40)) for years, called in zip(age, action)]
    >>> print(learn_tree(Log(context={"age": age}, action=action, reward=reward, propensity=0.5)).tree)
    if age <= 39.5:
        choose 1
    else:
        choose 0
    """
    check_reading(learn_tree, reading)
    depths = _depths(depth, validate, guards)
    check_search(depths[-1], 1 if min_leaf is None else min_leaf, search)
    level, seed = check_number("level", level, above=0, below=1), check_count("seed", seed, at_least=0)
    search_budget = SearchBudget.allow(jobs=jobs, seconds=seconds, progress=progress)
    delta = None if delta is None else check_number("delta", delta, at_least=0)
    guardrails = [guardrail] if isinstance(guardrail, str) else list(guardrail or ())
    if guardrails and not isinstance(log, Log):
        reading.setdefault("metrics", guardrails)

    whole = open_log(log, reading, in_pieces=False, seed=seed)
    source = _checked(whole.settled(), estimator, shift)
    context = source.require_context("learning a tree")
    (target,) = on_settled_rows(whole, [as_target("logged" if baseline is None else baseline, unnamed="the baseline")])
    costs = _by_action("action_costs", "cost", action_costs, source)
    shares = _by_action("budget", "share", budget, source, at_least=0, at_most=1)
    if len(shares) == len(source.actions) and sum(shares.values()) < 1:
        raise InputError(f"The budget covers every action, and its shares add up to {sum(shares.values()):g}, not 1.")
    costs_by_label = {source.actions[action]: cost for action, cost in costs.items()}
    doubts = check_training(source, [target])
    net, rival = net_of_costs(source, costs_by_label), target.choices(source)
    outcomes = {name: outcome_log(source, name).reward for name in guardrails}
    new = None if population is None else _covered(read_population(population, context, decimal=reading.get("decimal")))
    if delta is None:
        delta = default_radius(source.reward) if new is None else 0.0
    if min_leaf is None:
        min_leaf = (
            max(min(_MATCHES_A_LEAF * len(net.actions), int(_SMALLEST_LEAF_SHARE * len(net))), 1) if guards else 1
        )
    method = _method(search, context, len(net.actions), depths[-1], _USUAL_SEARCHES * (6 if validate else 1))
    constraints = TreeConstraints(len(net.actions), depths, min_leaf, method, guards, shares)
    config = LearnerConfig(delta, shift, estimator, constraints, depth == "auto", validate, new, regressor, level, seed)

    failed = failed_checks(source)
    if guards and any(check.name != "counts" for check in failed):  # the context cannot be trusted, so none is used
        config = replace(config, shift="joint", estimator="stable", constraints=replace(constraints, depths=(0,)))
    learner = TreeLearner(net, config)
    if learner.population is not None and (uncovered := learner.population.density.uncovered) >= MOST_UNSUPPORTED:
        raise InputError(f"{uncovered:.0%} of the population has values outside anything in the log. {_UNCOVERED_HINT}")
    learner.fit(search_budget)

    settings = {"delta": delta, "shift": shift, "depth": depth, "min_leaf": min_leaf, "estimator": estimator}
    settings |= {"search": method, "context": listing(context.names, 60) or "none", "level": level, "seed": seed}
    settings |= {"baseline": target.name} | ({"action_costs": costs_by_label} if costs else {})
    settings |= {"budget": {source.actions[action]: share for action, share in shares.items()}} if shares else {}
    result = Learned(
        learner,
        settings,
        baseline=rival,
        outcomes=outcomes,
        failed_checks=failed,
        doubts=doubts,
        out_of_time=search_budget.spent,
    )
    figures = {
        name: getattr(result, name) for name in ("held_out_mean", "held_out", "gain_mean") if result.held_out_rows
    }
    best = None if result.best_action is None else stored_label(result.best_action)
    result.tree.action_costs = costs_by_label
    faults = {check.name: check.columns for check in failed}
    result.tree.training = Training(Fingerprint.of(source), delta, shift, level, best, figures, faults)
    return result


def _depths(depth: int | str, validate: bool, guards: bool) -> tuple[int, ...]:
    """The depths to compare: splits that only fit noise are dropped by preferring a shallower tree that does better."""
    if depth == "auto" and not validate:
        raise InputError("depth auto is chosen by cross-validation. Give a depth, or leave validation on.")
    if isinstance(depth, str) and depth != "auto":
        raise InputError(f"depth must be a whole number or auto, not {depth!r}.")
    most = AUTO_DEPTH if depth == "auto" else check_count("depth", depth, at_least=0)
    return (*range(min(most, AUTO_DEPTH) if guards or depth == "auto" else min(most, 1)), most)


def _checked(log: Any, estimator: str, shift: str) -> Log:
    check_choice("estimator", estimator, ESTIMATORS)
    if check_choice("shift", shift, SHIFTS) == "covariate" and estimator != "augmented":
        raise InputError(f"The {estimator} estimator is for the joint ball. Leave it out, or use shift joint.")
    if len(log) < 2:
        raise InputError(f"Learning a tree needs at least 2 rows with a reward, and the log has {len(log)}.")
    if log.propensity is None:
        raise InputError("The log has no propensities. Give a column, a number, uniform or estimate.")
    if shift == "covariate" and not log.require_context("the covariate ball").features:
        raise InputError("The covariate ball moves the context, and this log has none. Name it, or use shift joint.")
    if estimator == "full" and log.full_rewards is None:
        raise InputError("The full estimator needs every action's reward on every row, which only a simulated log has.")
    assert isinstance(log, Log)
    return log


def _by_action(option: str, what: str, given: Any, log: Log, **bounds: float) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a dict from action to {what}, such as {{{log.actions[0]!r}: 0.1}}.")
    return {
        find_label(log.actions, label): check_number(f"The {what} of action {label}", number, **bounds)
        for label, number in (given or {}).items()
    }


_UNCOVERED_HINT = (
    "The log says nothing about those rows. Leave them out of the population, or the column out of the context."
)


def _covered(population: Context) -> Context:
    """Refuse new categories at once, before any model is fitted."""
    for feature, column in zip(population.features, population.values.T, strict=True):
        if feature.categories is not None and (share := (column == UNSEEN).mean()) >= MOST_UNSUPPORTED:
            raise InputError(
                f"{share:.0%} of the population has a category of {feature.name!r} that the log lacks; it has "
                f"{listing(feature.categories)}. {_UNCOVERED_HINT}"
            )
    return population


def _method(search: str, context: Context, actions: int, depth: int, searches: int) -> str:
    if search == "auto" and needs_screening(context, actions=actions, depth=depth, searches=searches):
        return "screened"
    if search == "auto" and context.values.size > EXACT_CELLS:
        return "binned"
    return settle_search(search, context, actions=actions, depth=depth, searches=searches)
