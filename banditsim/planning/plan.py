"""`plan`: simulate the designs of an experiment side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.offline.sources import check_reading
from banditsim.planning.comparison import LONGEST_RUN, MOST_STEPS, Comparison
from banditsim.planning.designs import DESCRIPTIONS, TARGET_POWER, Design, Question, Schedule
from banditsim.planning.outcomes import action_values
from banditsim.planning.pilot import Lift, Pilot, open_pilot
from banditsim.planning.result import Duration, Plan
from banditsim.worlds import Rates, World

_PER_DAY = 1_000
_WORTH_PERSONALISING = 0.01  # the least gain, as a share of the best value, for which that design is run unasked


def plan(
    log: Any = None,
    *,
    rates: Sequence[float] | Mapping[Any, float] | None = None,
    lift: float | str | None = None,
    per_day: float | None = None,
    delay_days: float = 0.0,
    update_days: float = 1.0,
    max_days: float = 28,
    control: Any = None,
    best: bool | None = None,
    effect: float = 1.0,
    margin: float = 0.0,
    designs: Sequence[str] | None = None,
    sticky: bool | None = None,
    replications: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
    **reading: Any,
) -> Plan:
    """Which design should an experiment have, and how long will it take? Give a pilot's log, a world, or `rates`.

    rates: each action's rate of a 0/1 outcome. With a `lift`, the control's rate alone will do.
    lift: the improvement worth finding: "5%" of the control's mean, or an amount such as 0.01. One action is given it,
        and the rest are like the control. Without it, a log is planned for as observed, and for half of that.
    per_day: decisions a day. By default, those of a log that has dates, or else 1,000.
    max_days: the longest that the experiment may run. Rewards that come later do not count.
    delay_days: how long after a decision its reward is known.
    update_days: how often rewards are taken in; 0 for at once.
    control, best, margin: those of the `Winner` monitor that stops each run. By default `best` is false only if several
        actions beat the control, and the days are too few to tell them apart.
    effect: multiplies the differences between actions.
    designs: any of "ab_fixed", "ab", "toptwo", "ts" and "ts_context". By default all, the last only if personalising
        gains over 1%.
    sticky: keep each unit on one action. By default, if the log did.
    replications: runs of each design. By default from 30 to 640, as the cost allows.
    Other options are those of `read_log`.

    >>> result = plan(rates=[0.10], lift="20%", per_day=1_000, max_days=7, designs=["ab_fixed"])
    >>> round(result["ab_fixed"].power, 1), round(result.days_needed)
    (0.8, 8)
    """
    check_count("seed", seed, at_least=0)
    check_number("level", level, above=0.5, below=1)
    check_number("effect", effect, at_least=0)
    check_number("margin", margin, at_least=0)
    if replications is not None:
        replications = check_count("replications", replications, at_least=2)
    names = None if designs is None else [check_choice("A design", name, DESCRIPTIONS) for name in designs]
    if names == []:
        raise InputError("designs must name at least one design.")
    wanted = None if lift is None else Lift.of(lift)
    source = _source(log, rates, reading, has_lift=wanted is not None)
    if isinstance(source, World):
        pilot = Pilot.of_world(source, wanted, effect, control)
    else:
        pilot = Pilot.of_log(open_pilot(source, reading, seed), wanted, effect, control, level, seed)
    traffic_source = "given" if per_day is not None else "pilot" if pilot.per_day else "default"
    per_day = (pilot.per_day or _PER_DAY) if per_day is None else per_day
    schedule = _schedule(per_day, delay_days, update_days, max_days)
    sticky = pilot.was_sticky if sticky is None else bool(sticky)
    if sticky and not pilot.plain.has_units:
        raise InputError("sticky needs a log with units (--unit).")
    if "ts_context" in (names or ()) and pilot.personal is None:
        raise InputError("The design ts_context needs a log with context (--context).")

    question = Question(None if control is None else pilot.reference, margin, level, True if best is None else best)
    question.monitor(pilot.plain.actions, schedule.answered)  # which checks its options
    comparison = Comparison(pilot.plain, pilot.personal, schedule, question, sticky, seed, replications, pilot.sign)
    if best is None and _has_close_winners(comparison):
        comparison = replace(comparison, question=replace(question, best=False))
    gain = _gain_from_personalising(pilot)
    if names is None:
        personalises = (gain or 0) > _WORTH_PERSONALISING * abs(pilot.plain.optimal) and schedule.horizon <= LONGEST_RUN
        names = [name for name in DESCRIPTIONS if name != "ts_context" or personalises]
    results = _run(comparison, list(dict.fromkeys(names)), progress or (lambda share: None))

    settings = {"per day": per_day, "max days": max_days, "delay days": delay_days, "update days": update_days}
    settings |= {"control": control, "best": comparison.question.best, "lift": lift, "effect": effect}  # type: ignore[dict-item]
    settings |= {"margin": margin, "sticky": sticky, "level": level, "seed": seed}
    return Plan(
        designs=results,
        actions=pilot.plain.actions,
        values=pilot.sign * comparison.split.outcomes.means + 0.0,
        reference=pilot.reference,
        pairwise_power=comparison.split.power_against(pilot.reference, schedule.answered, level),
        fitted=pilot.fitted,
        personalising=gain,
        durations=_durations(comparison, pilot, results),
        detectable=comparison.split.detectable(schedule.answered, question),
        group=comparison.group,
        schedule=schedule,
        traffic_source=traffic_source,
        settings=settings,
    )


def _source(log: Any, rates: Any, reading: dict[str, Any], *, has_lift: bool) -> Any:
    """A world, or what a log is to be read from."""
    check_reading(plan, reading)
    if rates is None and isinstance(log, list | tuple) and all(isinstance(rate, Real) for rate in log):
        log, rates = None, log
    if (log is None) == (rates is None):
        raise InputError("Give either a log to plan from, or the rates of the actions (--rates 0.10,0.12).")
    source = log if rates is None else Rates(rates)
    if isinstance(source, World) and reading:
        raise InputError(f"{listing(reading)}: these options are for reading a log, and there is none.")
    if rates is not None and has_lift and len(source.actions) == 1:
        name = "control" if source.actions == (0,) else source.actions[0]
        return Rates(dict.fromkeys([name, "other" if name == "variant" else "variant"], source.rates[0]))
    return source


def _schedule(per_day: float, delay_days: float, update_days: float, max_days: float) -> Schedule:
    per_day = check_number("per_day", per_day, above=0)
    max_days = check_number("max_days", max_days, above=0)
    delay = per_day * check_number("delay_days", delay_days, at_least=0, below=max_days)
    batch = per_day * check_number("update_days", update_days, at_least=0, at_most=max_days)
    check_number("per_day times max_days", per_day * max_days, at_most=MOST_STEPS)
    if per_day * max_days - delay < 10:
        raise InputError("Fewer than 10 rewards would arrive by max_days. Raise it, or per_day.")
    return Schedule(per_day, round(per_day * max_days), delay, max(round(batch), 1))


def _has_close_winners(comparison: Comparison) -> bool:
    """Whether several actions beat the control, and one test on the last day would seldom find the best."""
    means = comparison.split.outcomes.means
    control = comparison.question.control
    if control is None or np.count_nonzero(means > means[control] + 1e-9 * np.abs(means).max()) < 2:
        return False
    return comparison.steps_for_one_test is None or comparison.steps_for_one_test > comparison.schedule.answered


def _gain_from_personalising(pilot: Pilot) -> float | None:
    if pilot.personal is None:
        return None
    return max(pilot.personal.optimal - float(action_values(pilot.personal)[1].max()), 0.0)


def _run(comparison: Comparison, names: Sequence[str], progress: Callable[[float], None]) -> list[Design]:
    results: list[Design] = []
    for name in names:
        results.append(comparison.design(name, lambda share: progress((len(results) + share) / len(names))))
    return results


def _durations(comparison: Comparison, pilot: Pilot, results: Sequence[Design]) -> list[Duration]:
    """For the planned effect and, if that is a pilot's, for half of it."""
    has_rivals_to_rank = len(pilot.plain.actions) > 2 and comparison.question.best
    preferred = ("toptwo", "ab") if has_rivals_to_rank else ("ab", "toptwo")
    design = next((name for name in preferred if any(each.design == name for each in results)), None)
    cases = [comparison]
    if pilot.is_observed:
        cases.append(comparison.with_effects_times(0.5, pilot.reference))
    elif any(each.power >= TARGET_POWER for each in results):
        design = None
    durations = []
    for case in cases:
        means = case.split.outcomes.means
        base = float(means[pilot.reference])
        difference = float(np.delete(means, pilot.reference).max()) - base
        horizon = None if design is None else case.horizon_needed(design)
        one_test = case.steps_for_one_test
        durations.append(
            Duration(
                difference=pilot.sign * difference + 0.0,
                lift=pilot.sign * difference / abs(base) if base else None,
                days_needed=None if one_test is None else case.schedule.days_for(one_test),
                design=None if horizon is None else design,
                days=None if horizon is None else case.schedule.days_for(horizon),
            )
        )
    return durations
