"""Which readable rule does best if the population shifts, and how good is it really?"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline.estimators.population import read_population
from banditsim.offline.evaluation import SHIFTS
from banditsim.offline.learning.fitting import USUAL_SEARCHES, Rules
from banditsim.offline.learning.objectives import ESTIMATORS
from banditsim.offline.learning.plan import Plan
from banditsim.offline.learning.result import Learned
from banditsim.offline.radii import default_radius
from banditsim.offline.sources import check_reading, open_log
from banditsim.policies.search.budget import Progress, SearchBudget
from banditsim.policies.search.methods import check_search, needs_screening, settle_search

AUTO_DEPTH = 3
_MATCHES_A_LEAF = 10
_SMALLEST_LEAF_SHARE = 1 / 20  # the default leaf size never asks for more of a small log than this


def learn_tree(
    log: Any,
    *,
    delta: float | None = None,
    depth: int | str = 2,
    shift: str = "joint",
    population: Any = None,
    action_costs: Mapping[Any, float] | None = None,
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

    log: a `Log`, or anything that `read_log` takes, with its options.
    delta: 0 maximises the plain mean. By default a radius that suits the rewards, or 0 with a `population`.
    depth: the most levels of splits, or "auto" for the shallowest of 0 to 3 that is about as good as any.
    shift: "joint" lets contexts and rewards move, "covariate" only contexts.
    population: rows of context from the population that the tree is for, or a file of them.
    action_costs: what each use of an action costs, in units of reward.
    min_leaf: the fewest rows in a leaf. By default ten for each action, and at most a twentieth of the log.
    estimator: "stable" is Algorithm 3 of Si et al., and "augmented" the same with a reward model to lower its noise.
        For comparison, "plain" is their Algorithm 2 (IPS at radius 0) and "full" knows every action's reward.
    search, seconds, jobs: as in `search_tree`. All searches share the time budget, and "auto" first screens the
        features if there are too many for an exact search.
    validate: False skips cross-validation, and with it the held-out value and the fallback to a single action.
    guards: False lets leaves be tiny or rest on a few rows, and keeps a tree that is no better than a single action.
    regressor: any scikit-learn regressor, for the reward models.
    """
    check_reading(learn_tree, reading)
    depths = _depths(depth, validate, guards)
    check_search(depths[-1], 1 if min_leaf is None else min_leaf, search)
    level, seed = check_number("level", level, above=0, below=1), check_count("seed", seed, at_least=0)
    effort = SearchBudget.allow(jobs=jobs, seconds=seconds, progress=progress)
    delta = None if delta is None else check_number("delta", delta, at_least=0)

    source = _checked(open_log(log, reading, in_pieces=False, seed=seed), estimator, shift)
    context, net = source.require_context("learning a tree"), _net_of_costs(source, action_costs or {})
    new = None if population is None else read_population(population, context, decimal=reading.get("decimal"))
    if delta is None:
        delta = default_radius(source.reward) if new is None else 0.0
    rules = _rules(net, depths[-1], min_leaf=min_leaf, search=search, guards=guards, validate=validate)
    plan = Plan(delta, shift, estimator, depths, depth == "auto", rules, validate, new, regressor, level, seed)

    settings = {"delta": delta, "shift": shift, "depth": depth, "min_leaf": rules.min_leaf, "estimator": estimator}
    settings |= {"search": rules.search, "context": listing(context.names, 60) or "none", "level": level, "seed": seed}
    settings |= {"action_costs": dict(action_costs)} if action_costs else {}
    return Learned(plan.carry_out(net, effort), settings)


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
    return log


def _net_of_costs(log: Log, action_costs: Mapping[Any, float]) -> Log:
    if not isinstance(action_costs, Mapping):
        raise InputError(f"action_costs must be a dict from action to cost, such as {{{log.actions[0]!r}: 0.1}}.")
    costs = np.zeros(len(log.actions))
    for label, cost in action_costs.items():
        costs[find_label(log.actions, label)] = check_number(f"The cost of action {label}", cost)
    net = copy.copy(log)
    net.reward, net.table = log.reward - costs[log.action_index], None  # folds need not copy the source table
    net.full_rewards = None if log.full_rewards is None else log.full_rewards - costs
    return net


def _rules(log: Log, depth: int, *, min_leaf: int | None, search: str, guards: bool, validate: bool) -> Rules:
    if min_leaf is None:
        usual = min(_MATCHES_A_LEAF * len(log.actions), int(_SMALLEST_LEAF_SHARE * len(log)))
        min_leaf = max(usual, 1) if guards else 1
    searches = USUAL_SEARCHES * (6 if validate else 1)
    context = log.require_context("learning a tree")
    if search == "auto" and needs_screening(context, actions=len(log.actions), depth=depth, searches=searches):
        return Rules(min_leaf, "screened", guards)
    return Rules(
        min_leaf, settle_search(search, context, actions=len(log.actions), depth=depth, searches=searches), guards
    )
