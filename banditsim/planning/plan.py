"""`plan`: simulate the designs of an experiment side by side."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.offline.sources import check_reading, open_log
from banditsim.planning.designs import (
    DESCRIPTIONS,
    Design,
    Question,
    Runs,
    Schedule,
    action_values,
    sequential_runs,
    summarise,
)
from banditsim.planning.even_split import EvenSplit
from banditsim.planning.result import TARGET_POWER, Plan
from banditsim.worlds import FromLog, Rates, ScaledEffects, World
from banditsim.worlds.shifts import WithoutContext

_BUDGET = 3e6  # steps for one design; half as many go to its runs with no effect
_LONGEST_RUN = 300_000  # past this horizon, a step stands for a group of visitors
_GROUPED_RUN = 100_000
_WORTH_PERSONALISING = 0.01  # the least gain, as a share of the best value, for which that design is run unasked
_MOST_STEPS = 10**13


def plan(
    log: Any = None,
    *,
    rates: Sequence[float] | Mapping[Any, float] | None = None,
    per_day: float = 1_000,
    delay_days: float = 0.0,
    update_days: float = 1.0,
    max_days: float = 28,
    control: Any = None,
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
    """Which design names the best action soonest, and at what cost? Give a log, a world, or just `rates`.

    per_day, max_days: decisions a day, and the longest that the experiment may run.
    delay_days: how long after a decision its reward is known.
    update_days: how often rewards are taken in; 0 for at once.
    control, margin: those of the `Winner` monitor that stops each run.
    effect: multiplies the differences between actions.
    designs: any of "ab_fixed", "ab", "toptwo", "ts" and "ts_context". By default all, the last only if the log shows
        that personalising pays.
    sticky: keep each unit on one action. By default, if the log did.
    replications: runs of each design. By default, as many as a budget of steps allows, from 30 to 400.
    Other options are those of `read_log`.

    >>> result = plan(rates=[0.10, 0.12], per_day=1_000, max_days=7, designs=["ab_fixed"])
    >>> round(result["ab_fixed"].power, 1), round(result.days_needed)
    (0.8, 8)
    """
    check_reading(plan, reading)
    schedule = _schedule(per_day, delay_days, update_days, max_days)
    check_count("seed", seed, at_least=0)
    check_number("level", level, above=0.5, below=1)
    replications = None if replications is None else check_count("replications", replications, at_least=2)
    if rates is None and isinstance(log, list | tuple) and all(isinstance(rate, Real) for rate in log):
        log, rates = None, log
    if (log is None) == (rates is None):
        raise InputError("Give either a log to plan from, or the rates of the actions (--rates 0.10,0.12).")
    names = None if designs is None else [check_choice("A design", name, DESCRIPTIONS) for name in designs]
    if names == []:
        raise InputError("designs must name at least one design.")
    source = log if rates is None else Rates(rates)
    plain, personal, fitted = _worlds(source, reading, effect, control, level, seed)
    place = None if control is None else find_label(plain.actions, control)
    question = Question(place, check_number("margin", margin, at_least=0), level)
    gain = 0.0 if personal is None else max(personal.optimal - float(action_values(personal)[1].max()), 0.0)
    if names is None:
        names = [
            name for name in DESCRIPTIONS if name != "ts_context" or gain > _WORTH_PERSONALISING * abs(plain.optimal)
        ]
    if "ts_context" in names and personal is None:
        raise InputError("The design ts_context needs a log with context (--context).")
    sticky = (fitted is not None and _was_sticky(fitted)) if sticky is None else bool(sticky)
    if sticky and not plain.has_units:
        raise InputError("sticky needs a log with units (--unit).")
    sign = -1.0 if fitted is not None and fitted.source.is_cost else 1.0
    comparison = _Comparison(plain, personal, schedule, question, sticky, seed, replications, sign)
    if comparison.group > 1 and designs is None:
        names = [name for name in names if name != "ts_context"]
    report = progress or (lambda share: None)
    results = [
        comparison.design(name, lambda share, at=at: report((at + share) / len(names)))  # type: ignore[misc]
        for at, name in enumerate(dict.fromkeys(names))
    ]
    reference = place if place is not None else 0 if fitted is None else fitted.effects.reference
    needed = comparison.split.steps_for(TARGET_POWER, question)
    settings = {"per day": per_day, "max days": max_days, "delay days": delay_days, "update days": update_days}
    settings |= {"control": control, "effect": effect, "margin": margin, "sticky": sticky, "level": level, "seed": seed}
    return Plan(
        designs=results,
        actions=plain.actions,
        values=sign * comparison.split.means + 0.0,
        reference=reference,
        pairwise_power=comparison.split.power_against(reference, schedule.answered, level),
        fitted=fitted,
        personalising=gain if personal is not None else None,
        days_needed=None if needed is None else (needed + schedule.delay) / schedule.per_day,
        detectable=comparison.split.detectable(TARGET_POWER, schedule.answered, question),
        group=comparison.group,
        settings=settings,
    )


def _schedule(per_day: float, delay_days: float, update_days: float, max_days: float) -> Schedule:
    per_day, max_days = check_number("per_day", per_day, above=0), check_number("max_days", max_days, above=0)
    delay = per_day * check_number("delay_days", delay_days, at_least=0, below=max_days)
    batch = per_day * check_number("update_days", update_days, at_least=0, at_most=max_days)
    check_number("per_day times max_days", per_day * max_days, at_most=_MOST_STEPS)
    if per_day * max_days - delay < 10:
        raise InputError("Fewer than 10 rewards would arrive by max_days. Raise it, or per_day.")
    return Schedule(per_day, round(per_day * max_days), delay, max(round(batch), 1))


def _worlds(
    source: Any, reading: dict[str, Any], effect: float, control: Any, level: float, seed: int
) -> tuple[World, World | None, FromLog | None]:
    """The world without its context, the one with it, and the fit if there is a log."""
    if isinstance(source, World) and reading:
        raise InputError(f"{', '.join(reading)}: these options are for reading a log, and there is none.")
    log = None if isinstance(source, World) else open_log(source, reading, in_pieces=False, seed=seed).settled()
    count = len((source if log is None else log).actions)
    limits.check_limit("Actions in a plan", count, limits.COMPARED_ACTIONS, "Plan for the likeliest of them.")
    if count < 2:
        raise InputError("A plan needs at least two actions to compare.")
    if isinstance(log, Log):
        options = {"effect": effect, "control": control, "level": level, "seed": seed}
        plain, has_context = FromLog(log, context=False, **options), log.context is not None and log.context.features
        if not has_context:
            return plain, None, plain
        personal = FromLog(log, **options)
        personal.probes_per_step = 1  # only the mean of true values over runs is wanted
        return plain, personal, personal
    if any(part is not source for part, _ in source.mixture(np.zeros(1, np.int64))) or source.most_steps is not None:
        raise InputError(f"A plan needs a world that does not change over time, and {source.name} does.")
    world = source if effect == 1 else ScaledEffects(source, effect, control=control)
    fitted = source if isinstance(source, FromLog) else None
    return (WithoutContext(world), world, fitted) if world.features else (world, None, fitted)


def _was_sticky(world: FromLog) -> bool:
    """Whether the log has units that return, and each kept one action."""
    log = world.source
    if log.unit_index is None:
        return False
    pairs = log.unit_index.astype(np.int64) * len(log.actions) + log.action_index
    return len(np.unique(pairs)) == len(np.unique(log.unit_index)) < len(log)


class _Comparison:
    """Runs each design twice: with the planned effects, and with all actions alike."""

    def __init__(
        self,
        plain: World,
        personal: World | None,
        schedule: Schedule,
        question: Question,
        sticky: bool,
        seed: int,
        replications: int | None,
        sign: float,
    ) -> None:
        self.plain, self.personal, self.schedule, self.question = plain, personal, schedule, question
        self.sticky, self.seed, self.replications, self.sign = sticky, seed, replications, sign
        self.split, self.null_split = (EvenSplit(world, sticky=sticky, seed=seed) for world in self._pair(plain))
        self.group = 1 if schedule.horizon <= _LONGEST_RUN else math.ceil(schedule.horizon / _GROUPED_RUN)

    def _pair(self, world: World) -> tuple[World, World]:
        control = self.question.control
        return world, ScaledEffects(world, 0.0, control=None if control is None else world.actions[control])

    def _grouped(self, split: EvenSplit) -> World:
        """A world whose rewards are the means of groups of visitors who get the same action.

        They are centred on 0. Beside a group's small noise, a base rate would slow an untrained model as it does not
        slow the real one.
        """
        deviations = np.sqrt(split.variances * split.design_effect / self.group / (split.shares * len(split.shares)))
        return Rates(
            dict(zip(self.plain.actions, split.means - self.split.means.mean(), strict=True)), noise=deviations.tolist()
        )

    def _sequential(self, name: str, tick: Callable[[float], None]) -> list[Runs]:
        contextual, group, schedule = name == "ts_context", self.group, self.schedule
        worlds = self._pair(self.personal if contextual and self.personal else self.plain)
        if group > 1 and contextual:
            raise InputError(f"The design ts_context can be planned for at most {_LONGEST_RUN:,} decisions.")
        if group > 1:
            worlds = self._grouped(self.split), self._grouped(self.null_split)
            batch = max(round(schedule.batch / group), 1)
            schedule = Schedule(schedule.per_day / group, schedule.horizon // group, schedule.delay / group, batch)
        work = max(len(self.plain.actions) * (len(worlds[0].features) + 3) / 12, 1)
        pair = [
            sequential_runs(
                *(world, name.removesuffix("_context"), schedule, self.question),
                budget=_BUDGET / work / (1 + at),
                replications=self.replications,
                tick=lambda share, at=at: tick((at + min(share, 1)) / 2),  # type: ignore[misc]
                seed=self.seed,
                sticky=self.sticky and group == 1,
            )
            for at, world in enumerate(worlds)
        ]
        base = self.split.means.mean() if group > 1 else 0.0
        return [Runs(runs.named, runs.steps * group, runs.regret * group, runs.shipped + base) for runs in pair]

    def design(self, name: str, tick: Callable[[float], None]) -> Design:
        splits = self.split, self.null_split
        if name == "ab_fixed":
            runs, null = (split.runs(self.schedule, self.question) for split in splits)
        else:
            runs, null = self._sequential(name, tick)
        right, null_right = (self.question.is_right(split.means) for split in splits)
        return summarise(name, runs, null, right, null_right, self.schedule, self.sign)
