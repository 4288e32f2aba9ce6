"""Each design is run twice: with the planned effects, and with all actions alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

from banditsim import tuning
from banditsim.errors import InputError
from banditsim.planning.decisions import runs_by_decision
from banditsim.planning.designs import (
    TARGET_POWER,
    Design,
    Question,
    Runs,
    Schedule,
    agent_of,
    share_naming,
    summarise,
)
from banditsim.planning.even_split import EvenSplit
from banditsim.planning.outcomes import Outcomes
from banditsim.planning.stretches import STRETCHES, runs_by_stretch
from banditsim.worlds import ScaledEffects, World

LONGEST_RUN = 300_000  # the most decisions that are simulated one by one
MOST_STEPS = 10**12
_FIRST_GUESS = 1.1  # a test that may stop early needs about this many times the decisions of one that may not
_SEARCH_STEPS = 6
_SEARCH_RUNS = 1_280  # which give the horizon to about 3%
_NEAR_ENOUGH = 0.06  # to the target power, for a correction to need no check

Tick = Callable[[float], None]


@dataclass(frozen=True)
class Comparison:
    """`plain` is the world without its context, and `personal` the one with it. `sign` is -1 for costs."""

    plain: World
    personal: World | None
    schedule: Schedule
    question: Question
    sticky: bool
    seed: int
    replications: int | None
    sign: float
    _done: dict[str, Design] = field(default_factory=dict, init=False)

    @cached_property
    def split(self) -> EvenSplit:
        return EvenSplit(Outcomes.of(self.plain, sticky=self.sticky, seed=self.seed), self.seed)

    @cached_property
    def steps_for_one_test(self) -> float | None:
        return self.split.steps_needed(self.question)

    @cached_property
    def _null(self) -> "Comparison":
        return self.with_effects_times(0.0, self.question.control)

    def with_effects_times(self, factor: float, anchor: int | None) -> "Comparison":
        """The `anchor` is the action that keeps its mean."""
        control = None if anchor is None else self.plain.actions[anchor]
        personal = self.personal and ScaledEffects(self.personal, factor, control=control)
        return replace(self, plain=ScaledEffects(self.plain, factor, control=control), personal=personal)

    @property
    def _visitors_matter(self) -> bool:
        return (self.plain.has_units or self.plain.has_availability) and self.schedule.horizon <= LONGEST_RUN

    @property
    def group(self) -> int:
        """About how many decisions are drawn at once."""
        return 1 if self._visitors_matter else math.ceil(self.schedule.answered / STRETCHES)

    def _same_as(self, name: str) -> str:
        return "ab" if name == "toptwo" and len(self.plain.actions) == 2 else name

    def _runs(self, name: str, tick: Tick) -> Runs:
        if name == "ab_fixed":
            return self.split.runs(self.schedule, self.question)
        if name != "ts_context" and not self._visitors_matter:
            return self._runs_by_stretch(name, self.schedule, tick=tick)
        if self.schedule.horizon > LONGEST_RUN:
            raise InputError(f"The design ts_context can be planned for at most {LONGEST_RUN:,} decisions.")
        return runs_by_decision(
            self.personal if name == "ts_context" and self.personal else self.plain,
            agent_of(name),
            self.schedule,
            self.question,
            sticky=self.sticky,
            replications=self.replications,
            seed=self.seed,
            tick=tick,
        )

    def _runs_by_stretch(self, agent: str, schedule: Schedule, **options: Any) -> Runs:
        options |= {"replications": self.replications, "seed": self.seed}
        return runs_by_stretch(self.split.outcomes, agent, schedule, self.question, **options)

    def design(self, name: str, tick: Tick) -> Design:
        same = self._same_as(name)
        if same not in self._done:
            runs = self._runs(same, lambda share: tick(share / 2))
            null = self._null._runs(same, lambda share: tick((1 + share) / 2))
            right = self.question.is_right(self.split.outcomes.means)
            null_right = self.question.is_right(self._null.split.outcomes.means)
            self._done[same] = summarise(same, runs, null, right, null_right, self.schedule, self.sign)
        return replace(self._done[same], design=name)

    def horizon_needed(self, name: str) -> float | None:
        """The horizon at which a design that stops early has the target power, or None if none is found.

        The root of a horizon is nearly proportional to the critical value plus the normal quantile of its power. Each
        simulation corrects the horizon by that, within the range that the earlier ones have left.
        """
        if self.steps_for_one_test is None:
            return None
        right = self.question.is_right(self.split.outcomes.means)
        critical = self.split.critical(self.question)
        quantile = NormalDist().inv_cdf
        too_few = 0.0
        enough = math.inf
        horizon = max(_FIRST_GUESS * self.steps_for_one_test, tuning.LEAST_SCORES)
        for _ in range(_SEARCH_STEPS):
            if horizon > MOST_STEPS:
                break
            schedule = replace(self.schedule, horizon=math.ceil(horizon + self.schedule.delay))
            named = self._runs_by_stretch(self._same_as(name), schedule, most_runs=_SEARCH_RUNS).named
            power = share_naming(named, right)
            if power < TARGET_POWER:
                too_few = horizon
            else:
                enough = horizon
            reached = max(critical + quantile(min(max(power, 0.01), 0.99)), 1.0)
            horizon *= ((critical + quantile(TARGET_POWER)) / reached) ** 2
            if not too_few <= horizon <= enough:
                horizon = (too_few + enough) / 2
            if abs(power - TARGET_POWER) < _NEAR_ENOUGH:
                return horizon
        return enough if enough < math.inf else None
