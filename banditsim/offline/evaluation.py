"""What is a policy worth, how sure is that, and what is left if the population shifts?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from banditsim.data.design import LogGate
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline import sources
from banditsim.offline.choices import uniform
from banditsim.offline.contrast import Contrast
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.covariate import Covariate
from banditsim.offline.estimators.weighting import FullInformation, SelfNormalised, Unnormalised
from banditsim.offline.groups import segments, sites_or_periods
from banditsim.offline.outcomes import first_rows_if_sticky, visits_depend_on_action
from banditsim.offline.population import Population, read_population
from banditsim.offline.radii import check_radii, radii_around, radius_for
from banditsim.offline.results.evaluation import Comparison, Evaluation
from banditsim.offline.results.question import Question, read_guardrails
from banditsim.offline.results.readout import Readout
from banditsim.offline.reward_models import ModelSettings, RewardModels
from banditsim.offline.scanning import scan_policies
from banditsim.offline.target_policy import TargetPolicy, as_target, as_targets
from banditsim.offline.verdicts import Checks
from banditsim.offline.weights import LoadedPolicy, LoggedRows, WeightedPolicy

if TYPE_CHECKING:
    from banditsim.data.streaming import LogScan

_CHECKED_ROWS = 100_000  # of a log that is read in pieces, those whose context is checked
SHIFTS = ("joint", "covariate")
JOINT_ESTIMATORS: dict[str, type[Estimator]] = {
    "stable": SelfNormalised,
    "plain": Unnormalised,
    "full": FullInformation,
}


def evaluate(
    log: Any,
    policy: Any = None,
    *,
    control: Any = None,
    baseline: Any = None,
    across: str | None = None,
    delta: Any = None,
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
    """Compare the actions of an experiment, or estimate what a policy is worth and what is left of that under shift.

    log: a `Log`, or anything that `read_log` takes, with its options. A very large Parquet log is read in pieces.
    policy: an object with `.predict`, a function of the context, one action for each row, a rows x actions table of
        probabilities, a dict of probabilities, "always:ACTION", "uniform", "logged", "column:COL" or a saved policy's
        path. It must not have been fitted on this log. One policy gives an `Evaluation`, a list or dict of them a
        `Comparison`, and none a `Readout` of every action.
    control: in a readout, the action that the others are compared with. By default, the leader.
    baseline, threshold: a policy ("logged" is the status quo) or a number to beat. Each adds the radius at which the
        lead is gone, and a baseline adds the verdict `better`.
    across: a column of sites or times. Adds what a new site or period would reach, and the radius that this amounts to.
    delta: a KL radius or several. The value at a radius is the worst mean over all populations that close to the logged
        one, so 0 is the plain mean. By default, 0 and radii that suit the rewards.
    shift: "joint" lets contexts and rewards move, "covariate" only contexts.
    population: rows of context from a known new population, or a file of them.
    by: a column whose groups each get their own value and difference. It must have been known before the action.
    guardrail: the columns of other outcomes, to report beside the main one.
    action_costs: what each use of an action costs, in units of reward. By default, those of a saved policy.
    estimator: "stable", "plain" (weights not normalised) or "full" (every action's reward is known).
    regressor: any scikit-learn regressor, for the reward models. They are fitted only when something needs them.

    The robust value is that of Si, Zhang, Zhou and Blanchet, "Distributionally robust batch contextual bandits" (2020).

    >>> log = Log(action=["mail", "none"] * 200, reward=[1, 0, 1, 1, 0, 0, 1, 0] * 50, propensity=0.5)
    >>> found = evaluate(log, "always:mail", baseline="logged")
    >>> found.value, found.difference.value, found.better
    (0.75, 0.25, True)
    >>> readout = evaluate(log, control="none")
    >>> readout.winner, readout["mail"].lift.value
    ('mail', 2.0)
    """
    sources.check_reading(evaluate, reading)
    kind = _estimator_kind(shift, estimator)
    settings = ModelSettings(regressor, check_count("seed", seed, at_least=0))
    guardrails = sources.guardrail_names(guardrail)
    reading = sources.reading_options(log, reading, guardrails, across)
    ask = partial(
        Question,
        level=check_number("level", level, above=0, below=1),
        seed=settings.seed,
        radii=None if delta is None else check_radii(delta),
        threshold=None if threshold is None else check_number("threshold", threshold),
        shift=shift,
        estimator=estimator,
    )
    if policy is None:
        _refuse_in_readout(
            baseline=baseline is not None,
            across=across is not None,
            delta=delta is not None,
            threshold=threshold is not None,
            population=population is not None,
            shift=shift != "joint",
            estimator=estimator != "stable",
        )
    elif control is not None:
        raise InputError("--control is for the readout of all actions. With --policy, give --baseline always:ACTION.")

    needs_all_rows = policy is None or guardrails or any(each is not None for each in (population, by, across))
    source = sources.open_log(log, reading, in_pieces=kind is SelfNormalised and not needs_all_rows, seed=settings.seed)
    several = as_targets(policy, len(source) if isinstance(source, Log) else source.rows)
    targets = [] if policy is None else list(several or [as_target(policy)])
    if baseline is not None:
        targets.append(as_target(baseline, unnamed="the baseline"))
    costs = sources.carried_costs(targets, source.actions) if action_costs is None else action_costs

    if not isinstance(source, Log):
        scan = source.settled()
        warnings = sources.check_training(scan, targets)
        scanned, example, checks = _scanned(
            scan, targets, costs, paired=baseline is not None, level=level, progress=progress
        )
        question = ask(log=example, checks=checks, action_costs=costs, policy_warnings=warnings)
        return _results(kind, scanned, question, has_baseline=baseline is not None, is_several=bool(several))

    prepared = sources.PreparedLog.of(source, costs, guardrails, by_unit=policy is None)
    prepared = prepared.by_item("The readout") if policy is None else prepared.by_slot()
    warnings = sources.check_training(prepared.settled, targets)
    if shift == "covariate":
        prepared.log.require_context("the covariate ball")
    models = RewardModels(prepared.log, settings)
    elsewhere = None
    if population is not None:
        logged = prepared.log.require_context("the value in a new population")
        elsewhere = Population.beside(
            models, read_population(population, logged, decimal=reading.get("decimal")), level
        )
        models = elsewhere.models
    all_choices = [prepared.choices(target) for target in targets]
    rows = LoggedRows.for_policies(models, all_choices or [uniform(len(prepared.log.actions), len(prepared.log))])
    question = ask(
        log=prepared.log,
        rows=rows,
        checks=Checks(prepared.whole, level),
        action_costs=costs,
        unit=None if prepared.by_visit is None else reading.get("unit", "unit"),
        in_population=None if elsewhere is None else rows.in_population(elsewhere),
        by=None if by is None else segments(prepared.log, by),
        across=None if across is None else sites_or_periods(prepared.log, across),
        guardrail_values=read_guardrails(prepared.log, guardrails),
        policy_warnings=warnings,
    )
    if policy is None:
        return Readout(question, None if control is None else find_label(source.actions, control), prepared.by_visit)
    loaded = [LoadedPolicy(rows, choices, target) for choices, target in zip(all_choices, targets, strict=True)]
    return _results(kind, loaded, question, has_baseline=baseline is not None, is_several=bool(several))


def _estimator_kind(shift: str, estimator: str) -> type[Estimator]:
    check_choice("estimator", estimator, JOINT_ESTIMATORS)
    if check_choice("shift", shift, SHIFTS) == "joint":
        return JOINT_ESTIMATORS[estimator]
    if estimator != "stable":
        raise InputError(f"The {estimator} estimator is for the joint ball. Leave it out, or use shift joint.")
    return Covariate


def _refuse_in_readout(**is_given: bool) -> None:
    given = [f"--{name}" for name in is_given if is_given[name]]
    if given:
        raise InputError(
            f"{listing(given)} needs a --policy, such as always:ACTION. Without one, every action is compared with "
            "the one that --control names."
        )


def _scanned(
    scan: "LogScan",
    targets: Sequence[TargetPolicy],
    action_costs: Mapping[Any, float],
    *,
    paired: bool,
    level: float,
    progress: Callable[[float], None] | None,
) -> tuple[Sequence[WeightedPolicy], Log, Checks]:
    """The policies on a log that is read in pieces, some of its rows, and its checks."""
    first = next(filter(len, scan.chunks()), None)
    if first is None:
        raise InputError("The log has no rows with a reward.")
    first_rows = first_rows_if_sticky(first)
    if first_rows is not None and visits_depend_on_action(first, first_rows):
        raise InputError(
            "The action changes how many rows a unit has, so units' totals must be compared, and a log this large is "
            "read in pieces. Give one row for each unit, or load the log with read_log first."
        )
    example = first.take(slice(0, _CHECKED_ROWS))
    example.backlog = scan.backlog
    del first
    gate = LogGate(level=level)
    done = 0

    def on_piece(piece: Log) -> None:
        nonlocal done
        gate.add(piece)
        done += len(piece)
        if progress:
            progress(done / scan.rows)

    policies = scan_policies(scan, targets, action_costs, paired=paired, on_piece=on_piece)
    return policies, example, Checks(example, level, gate, done)


def _results(
    kind: type[Estimator],
    policies: Sequence[WeightedPolicy],
    question: Question,
    *,
    has_baseline: bool,
    is_several: bool,
) -> Evaluation | Comparison:
    """With a baseline, it is the last of the policies."""
    estimators = [kind(policy) for policy in policies]
    radii = None if question.radii else _default_radii(estimators, question)
    baseline = estimators.pop() if has_baseline else None
    rivals = [each for each in estimators if baseline is None or each.policy.name != baseline.policy.name]
    question = replace(question, comparisons=len(rivals))
    results = [Evaluation(Contrast(each, baseline), question, radii) for each in estimators]
    for each in results:
        each.values, each.across  # noqa: B018  (so that whatever cannot be evaluated is refused now)
    return Comparison(results) if is_several else results[0]


def _default_radii(estimators: Sequence[Estimator], question: Question) -> tuple[float, ...]:
    """Some that suit every policy's rewards, and that of a new population's contexts."""
    radii = radii_around(min(radius_for(each.sample) for each in estimators))
    population = None if question.in_population is None else question.in_population.population
    if not population or any(each.is_saturated(population.radius) for each in estimators):
        return radii
    return tuple(sorted({*radii, population.radius}))
