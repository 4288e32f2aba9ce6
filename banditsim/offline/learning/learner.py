"""Which readable rule does best if the population shifts, and how good is it really?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim.data.features import Context
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline import sources
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.covariate import Covariate
from banditsim.offline.estimators.weighting import SelfNormalised
from banditsim.offline.evaluation import JOINT_ESTIMATORS, SHIFTS
from banditsim.offline.groups import Grouping, sites_or_periods
from banditsim.offline.learning.figures import Baseline
from banditsim.offline.learning.fitting import TreeConstraints
from banditsim.offline.learning.problem import Problem
from banditsim.offline.learning.procedure import TreeLearner
from banditsim.offline.learning.result import Learned
from banditsim.offline.learning.trade_off import TradeOff, history_of
from banditsim.offline.population import Coverage, Population, read_population
from banditsim.offline.radii import default_radius
from banditsim.offline.results.question import Question, read_guardrails
from banditsim.offline.reward_models import ModelSettings, RewardModels
from banditsim.offline.target_policy import as_target
from banditsim.offline.verdicts import Checks
from banditsim.policies.base import stored_label
from banditsim.policies.search.budget import Progress, SearchBudget
from banditsim.policies.search.methods import check_search, needs_screening, settle_search
from banditsim.policies.training import Fingerprint, Training
from banditsim.stats.crossfit import Folds
from banditsim.tuning import MOST_UNSUPPORTED

AUTO_DEPTH = 3
EXACT_CELLS = 5_000_000  # rows times features; past this, a last exact search would cost more than all the rest
_MATCHES_A_LEAF = 10
_SMALLEST_LEAF_SHARE = 1 / 20  # the default leaf size never asks for more of a small log than this
_USUAL_SEARCHES = 5  # of one fit
_VALIDATED_FITS = 6  # in rows, as many as fits to the whole log
# A reward model that only takes noise out of the scores need not be the best, so from this size on it gets two folds.
_LARGE_ROWS = 10_000
_ESTIMATORS: dict[str, type[Estimator]] = {"augmented": Augmented, **JOINT_ESTIMATORS}


def learn_tree(
    log: Any,
    *,
    across: str | None = None,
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
    across: a column of sites or times. The radius is then taken from how much those differ, whole ones are held out,
        and the robust tree is kept only if it does better than the plain one in the worst of them.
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
    sources.check_reading(learn_tree, reading)
    depths = _depths(depth, validate, guards)
    check_search(depths[-1], 1 if min_leaf is None else min_leaf, search)
    level = check_number("level", level, above=0, below=1)
    seed = check_count("seed", seed, at_least=0)
    delta = None if delta is None else check_number("delta", delta, at_least=0)
    search_budget = SearchBudget.allow(jobs=jobs, seconds=seconds, progress=progress)
    if across is not None and (population is not None or not validate):
        raise InputError("across holds out whole groups of this log, so it needs validation, and no other population.")

    guardrails = sources.guardrail_names(guardrail)
    reading = sources.reading_options(log, reading, guardrails, across)
    whole = sources.open_log(log, reading, in_pieces=False, seed=seed)
    assert isinstance(whole, Log)
    costs = {whole.actions[at]: cost for at, cost in _by_action("action_costs", "cost", action_costs, whole).items()}
    prepared = sources.PreparedLog.of(whole, costs, guardrails).by_item("A tree")
    net = prepared.log
    kind = _estimator_kind(net, estimator, shift)
    target = as_target("logged" if baseline is None else baseline, unnamed="the baseline")
    question = Question(
        log=net,
        checks=Checks(prepared.whole, level),
        level=level,
        seed=seed,
        radii=None if delta is None else tuple(sorted({0.0, delta})),
        shift=shift,
        estimator="full" if estimator == "full" else "stable",
        action_costs=costs,
        unit=None if prepared.by_visit is None else reading.get("unit", "unit"),
        across=None if across is None else sites_or_periods(net, across),
        guardrail_values=read_guardrails(net, guardrails),
        policy_warnings=sources.check_training(prepared.settled, [target]),
    )
    rival = Baseline(target, prepared.choices(target))

    context = _split_context(net, across)
    constraints = TreeConstraints(
        actions=len(net.actions),
        depths=depths,
        min_leaf=min_leaf or (_usual_leaf(net) if guards else 1),
        search=_method(search, context, len(net.actions), depths[-1], validate),
        guards=guards,
        budget=_shares(budget, net),
    )
    if guards and question.checks.distrusts_context:
        kind = SelfNormalised
        constraints = replace(constraints, depths=(0,))
    model_settings = ModelSettings(regressor, seed)
    if len(net) > _LARGE_ROWS and shift == "joint" and population is None:
        model_settings = replace(model_settings, folds=2, max_rows=_LARGE_ROWS)
    models = RewardModels(net, model_settings)
    elsewhere = None
    if population is not None:
        elsewhere = Population.beside(models, _covered(population, net, reading.get("decimal")), level)
        models = elsewhere.models
    folds = _folds(net, question.across, seed)
    problem = Problem(models, context, kind, constraints, folds, depth == "auto", validate, elsewhere)

    if across is not None and not question.checks.failed:
        result = _learnt_across(problem, question, rival, search_budget)
    else:
        if delta is None:
            delta = default_radius(prepared.settled.reward) if elsewhere is None else 0.0
        result = Learned(TreeLearner(problem, delta).fit(search_budget), question, rival, delta)
    result.out_of_time = search_budget.spent
    problem.release_bins()

    optional = {
        "action_costs": costs,
        "budget": {net.actions[action]: share for action, share in constraints.budget.items()},
        "across": across,
    }
    result.settings = {
        "delta": result.delta,
        "shift": shift,
        "depth": depth,
        "min_leaf": constraints.min_leaf,
        "estimator": estimator,
        "search": constraints.search,
        "context": listing(context.names, 60) or "none",
        "level": level,
        "seed": seed,
        "baseline": target.name,
        **{name: given for name, given in optional.items() if given},
    }
    result.tree.action_costs = costs
    _remember_training(result, prepared.settled, _split_context(prepared.settled, across))
    return result


def _depths(depth: int | str, validate: bool, guards: bool) -> tuple[int, ...]:
    """The depths to compare: splits that only fit noise are dropped by preferring a shallower tree that does better."""
    if depth == "auto" and not validate:
        raise InputError("depth auto is chosen by cross-validation. Give a depth, or leave validation on.")
    if isinstance(depth, str) and depth != "auto":
        raise InputError(f"depth must be a whole number or auto, not {depth!r}.")
    most = AUTO_DEPTH if depth == "auto" else check_count("depth", depth, at_least=0)
    return (*range(min(most, AUTO_DEPTH) if guards or depth == "auto" else min(most, 1)), most)


def _estimator_kind(log: Log, estimator: str, shift: str) -> type[Estimator]:
    check_choice("estimator", estimator, _ESTIMATORS)
    if check_choice("shift", shift, SHIFTS) == "covariate" and estimator != "augmented":
        raise InputError(f"The {estimator} estimator is for the joint ball. Leave it out, or use shift joint.")
    if len(log) < 2:
        raise InputError(f"Learning a tree needs at least 2 rows with a reward, and the log has {len(log)}.")
    features = log.require_context("learning a tree").features
    if shift == "covariate" and not features:
        raise InputError("The covariate ball moves the context, and this log has none. Name it, or use shift joint.")
    if estimator == "full" and log.full_rewards is None:
        raise InputError("The full estimator needs every action's reward on every row, which only a simulated log has.")
    if shift == "covariate":
        return Covariate
    return SelfNormalised if estimator == "augmented" and not features else _ESTIMATORS[estimator]


def _by_action(option: str, what: str, given: Any, log: Log, **bounds: float) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a dict from action to {what}, such as {{{log.actions[0]!r}: 0.1}}.")
    return {
        find_label(log.actions, label): check_number(f"The {what} of action {label}", number, **bounds)
        for label, number in (given or {}).items()
    }


def _shares(budget: Any, log: Log) -> dict[int, float]:
    shares = _by_action("budget", "share", budget, log, at_least=0, at_most=1)
    if len(shares) == len(log.actions) and sum(shares.values()) < 1:
        raise InputError(f"The budget covers every action, and its shares add up to {sum(shares.values()):g}, not 1.")
    return shares


def _usual_leaf(log: Log) -> int:
    return max(min(_MATCHES_A_LEAF * len(log.actions), int(_SMALLEST_LEAF_SHARE * len(log))), 1)


def _split_context(log: Log, across: str | None) -> Context:
    """A tree for new sites or periods cannot ask which of the old ones a row is from."""
    context = log.require_context("learning a tree")
    if across not in context.names:
        return context
    kept = [at for at, name in enumerate(context.names) if name != across]
    return Context(tuple(context.features[at] for at in kept), np.ascontiguousarray(context.values[:, kept]))


def _folds(log: Log, across: Grouping | None, seed: int) -> Folds:
    """With `across`, whole groups are held out, and a unit goes with the group of its first row."""
    if across is None:
        return Folds.split(len(log), forward=log.adaptive, seed=seed, units=log.unit_index)
    codes = across.codes
    if log.unit_index is not None:
        _, first, unit = np.unique(log.unit_index, return_index=True, return_inverse=True)
        codes = codes[first][unit]
    return Folds.split(len(log), seed=seed, units=codes)


def _covered(population: Any, log: Log, decimal: str | None) -> Context:
    """The new population, unless too much of it is unlike the log."""
    logged = log.require_context("learning a tree")
    context = read_population(population, logged, decimal=decimal)
    coverage = Coverage.of(logged, context)
    if coverage.uncovered >= MOST_UNSUPPORTED:
        raise InputError(
            f"{coverage.uncovered:.0%} of the population has a category or a value of "
            f"{listing(map(repr, coverage.columns))} outside anything in the log, which says nothing about those rows. "
            "Leave them out of the population, or the column out of the context."
        )
    return context


def _method(search: str, context: Context, actions: int, depth: int, validate: bool) -> str:
    searches = _USUAL_SEARCHES * (_VALIDATED_FITS if validate else 1)
    if search == "auto" and needs_screening(context, actions=actions, depth=depth, searches=searches):
        return "screened"
    if search == "auto" and context.values.size > EXACT_CELLS:
        return "binned"
    return settle_search(search, context, actions=actions, depth=depth, searches=searches)


def _learnt_across(problem: Problem, question: Question, baseline: Baseline, budget: SearchBudget) -> Learned:
    """Learn the plain tree, take the radius from its held-out groups, learn the robust tree, and keep one."""
    learner = TreeLearner(problem, 0.0).fit(budget.part(0, 0.3).with_time_share(0.3))
    plain = Learned(learner, question, baseline, 0.0)
    delta = question.radii[-1] if question.radii else history_of(plain).radius
    if delta is None:
        raise InputError(
            f"The groups differ so much that no radius of the {question.shift} ball reaches the bound for a new one. "
            f"Give --delta{', or use shift joint' * (question.shift != 'joint')}."
        )
    radius_was_given = question.radii is not None
    question = replace(question, radii=tuple(sorted({0.0, delta})))
    robust = plain = Learned(learner, question, baseline, delta)
    if problem.radius_matters(delta):
        robust = Learned(TreeLearner(problem, delta).fit(budget.part(0.3, 1)), question, baseline, delta)
    trade_off = TradeOff.of(plain, robust, radius_was_given=radius_was_given)
    kept = robust if trade_off.kept == "robust" else plain
    kept.trade_off = trade_off
    budget.report(1.0)
    return kept


def _remember_training(result: Learned, log: Log, features: Context) -> None:
    """So that `evaluate` knows the tree's own log, and whoever uses the tree knows of a failed check."""
    names = ("held_out_mean", "held_out", "gain_mean") if result.held_out_rows else ()
    result.tree.training = Training(
        fingerprint=Fingerprint.of(log, features),
        delta=result.delta,
        shift=result.question.shift,
        level=result.level,
        best_action=None if result.best_action is None else stored_label(result.best_action),
        figures={name: getattr(result, name) for name in names},
        failed_checks={check.name: check.columns for check in result.failed_checks},
    )
