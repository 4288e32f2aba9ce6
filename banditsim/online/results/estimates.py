"""An experiment's figures. Simulated runs, live experiments and monitored logs are all read through this."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.interval import Interval, defined
from banditsim.jit.calls import run_hook
from banditsim.online.engine import previews
from banditsim.online.engine.engine import Engine
from banditsim.online.estimators.base import Figures
from banditsim.online.estimators.registry import BUILT_IN, ESTIMATORS
from banditsim.online.results.arms import Arm, arms_of, interval_of
from banditsim.online.results.figures import agreeing_with, shown_figures
from banditsim.policies.linear import GreedyPolicy
from banditsim.stats.looks import stretch_start
from banditsim.stats.plays import FailedCheck

# Figures that are in the outcome's own units. For costs each is negated, and its bounds change places.
_OUTCOMES = (
    "dream",
    "current",
    "sequence",
    "ceiling",
    "reward",
    "ipw",
    "direct",
    "arm",
    "difference",
    "observed",
    "visit",
)


class Estimates:
    """Reading any of these changes nothing. Whatever the data cannot give is None."""

    sign = 1  # -1 where the outcomes are costs, which the engine sees negated
    engine: Engine
    ends_at_stop = False
    context_failures: Sequence[FailedCheck] = ()  # of a log that someone else wrote

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()

    def in_own_units(self, figures: Figures) -> Figures:
        if self.sign > 0:
            return figures
        mirrored = dict(figures)
        for name in _OUTCOMES:
            for part, source in (("", ""), ("_lower", "_upper"), ("_upper", "_lower")):
                if name + source in figures:
                    mirrored[name + part] = 0.0 - figures[name + source]
        return mirrored

    def _with_gate(self, names: Sequence[str]) -> list[str]:
        """The gate has nothing to find while every decision is our own, and has had its reward in time."""
        engine = self.engine
        is_plain = engine.chooses and not (engine.state.discarded or engine.state.defaulted)
        return [*names] if is_plain else ["outcomes", "gate", *names]

    def figures(self, *names: str) -> Figures:
        """Those of some estimators, each with a last axis of length 1."""
        with self._lock:
            engine = self.engine
            engine.watch()
            is_published = "dream" in names and engine.config.variance == "published"
            more = ["published"] if is_published else []
            if "dream" in names and engine.inference.stop is not None:
                more.append("sequence")
            reading = engine.reading(self._with_gate([*names, *more]))
            variance = engine.model_variance() if is_published else None
            figures = shown_figures(reading, names, variance, bool(self.context_failures))
            stop = engine.inference.stop
            return self.in_own_units(figures if stop is None else agreeing_with(stop, figures, reading))

    def _interval(self, estimator: str, name: str = "") -> Interval:
        return interval_of(self.figures(estimator), name or estimator)

    @property
    def acting_engine(self) -> Engine:
        """The one whose model decides. Only a replay has another beside it, which scores."""
        return self.engine

    @property
    def actions(self) -> tuple[Any, ...]:
        """There are none where each decision brings its own candidates."""
        return self.engine.actions

    @property
    def level(self) -> float:
        return self.engine.config.level

    @property
    def steps(self) -> int:
        with self._lock:
            return self.engine.state.decided

    @property
    def pending(self) -> int:
        """Decisions that wait for their reward."""
        with self._lock:
            return self.engine.pending

    @property
    def reason_to_wait(self) -> str:
        """A sentence on the window that pending decisions wait for, if there is one."""
        return ""

    @property
    def scored(self) -> int:
        """Decisions that the intervals rest on: those after the warm-up and before the oldest pending one."""
        return self.engine.state.scored

    @property
    def forced(self) -> int:
        """Decisions that eigenvalue clipping took over."""
        return self.engine.state.clipper.forced

    @property
    def discarded(self) -> int:
        """Decisions that were given up without a reward."""
        return self.engine.state.discarded

    @property
    def late(self) -> int:
        """Rewards that came after their window. No figure includes them, and no monitor fires if they could undo it."""
        return self.engine.history.late_count

    @property
    def changes(self) -> dict[str, int | None]:
        """How often the reward model has detected a change in the world, and after how many decisions it last did."""
        with self._lock:
            engine = self.acting_engine
            count = engine.model.port.changes
            return {"count": count, "last_step": engine.state.changed_at if count else None}

    @property
    def population(self) -> str:
        """Whom the figures are about.

        "decisions": no units were named, so each decision counts as a new user. "units": each unit keeps its action, so
        the figures hold for new units. "traffic": units draw afresh at each visit, so the figures hold for this mix of
        new and returning units, from whom the model may have learnt tastes that no new unit has.
        """
        return "decisions" if not self.engine.has_units else "units" if self.engine.config.sticky else "traffic"

    @property
    def mean_reward(self) -> float | None:
        """Over all decisions before the oldest pending one."""
        with self._lock:
            state = self.engine.state
            return self.sign * state.reward_sum / state.settled_rewards if state.settled_rewards else None

    @property
    def dream(self) -> Interval:
        """The average value of the greedy policies used so far."""
        return self._interval("dream")

    @property
    def current(self) -> Interval:
        """The average value of the greedy policies used in the latest of the `stretches`."""
        return self._interval("current")

    @property
    def ceiling(self) -> float | None:
        """The most that more learning could reach, at any look. It is the one figure that rests on the reward model."""
        return defined(self.figures("ceiling")["ceiling"].item())

    @property
    def sequence(self) -> Interval:
        """`dream` with bounds that hold at every step at once."""
        return self._interval("sequence")

    @property
    def stretches(self) -> dict[str, tuple[int, int] | None]:
        """The first and last decision, counted from 1, that each figure speaks of."""
        with self._lock:
            engine = self.engine
            settled = self.engine.settled
            since = engine.inference.since
            warmup = engine.state.warmup
            firsts = {
                "current": max(int(stretch_start(settled)), since.get("current", 0), warmup),
                "dream": max(since.get("dream", 0), warmup),
                "arms": since.get("values", 0),
                "mean_reward": 0,
            }
            firsts |= {name: max(since.get(name, 0), warmup) for name in ("sequence", "ceiling")}
            lasts = dict.fromkeys(firsts, settled) | {"arms": min(settled, engine.setting().horizon("winner"))}
            return {name: (first + 1, lasts[name]) if first < lasts[name] else None for name, first in firsts.items()}

    @property
    def baselines(self) -> dict[str, Interval]:
        """Simpler estimates, for comparison: the mean reward after warm-up, inverse weighting, and the model alone."""
        figures = self.figures("baselines")
        names = {"mean_reward": "reward", "ipw": "ipw", "direct": "direct"}
        return {name: interval_of(figures, figure) for name, figure in names.items()}

    @property
    def estimates(self) -> dict[str, Interval]:
        """Those of your own estimators, by name."""
        added = [name for name in ESTIMATORS if name not in BUILT_IN]
        return {name: self._interval(name) for name in (*added, *(own.name for own in self.engine.config.estimators))}

    @property
    def gain(self) -> Interval | None:
        """How far the greedy policies beat the action of a `Baseline` monitor, where it was on offer, at any look."""
        return self._interval("gain") if "baseline" in self.engine.config.rules else None

    @property
    def control(self) -> Any:
        """The control of a `Winner` monitor, or None."""
        place = self.engine.named().get("control")
        return None if place is None else self.actions[place]

    @property
    def arms(self) -> list[Arm]:
        """A row for each action: how often it was played, what it is worth, and how it compares."""
        with self._lock:
            return arms_of(self.engine, self.figures("actions") if self.engine.compared_actions else {})

    @property
    def personalising(self) -> Interval | None:
        """How far the greedy policies beat the best single action, at any look. None without a context."""
        return self._interval("personalising") if self.engine.schema.names and self.engine.compared_actions else None

    @property
    def guardrails(self) -> dict[str, dict[str, Any]]:
        """For each guardrail's metric: its limits, its mean over all decisions, and under always taking each action."""
        table = {}
        with self._lock:
            for rule in self.engine.config.guardrails:
                figures = self.figures(f"guardrail {rule.metric}")
                overall, *others = (interval_of(figures, "metric", place) for place in range(len(figures["metric"])))
                by_action = dict(zip(self.actions, others, strict=False))
                table[rule.metric] = {"above": rule.above, "below": rule.below, "mean": overall, "by_action": by_action}
        return table

    @property
    def support(self) -> float | None:
        """The mean importance weight: about 1 if the greedy action always had a chance of being played."""
        return defined(self.figures("dream")["support"].item())

    @property
    def supported(self) -> bool:
        return bool(self.figures("dream")["supported"].item())

    @property
    def policy(self) -> GreedyPolicy:
        """A copy of the greedy policy as it stands now. It never takes an action that is no longer offered."""
        with self._lock:
            return self.acting_engine.policy()

    @property
    def log(self) -> Log:
        """The decisions so far, ready for `evaluate` and `learn_tree`."""
        with self._lock:
            self.engine.check_all_rows()
            return self.engine.to_log(self.engine.rows(0, self.engine.state.decided))

    def _engine_for(self, candidates: Any) -> Engine:
        return self.acting_engine

    def means(self, context: Any = None, *, candidates: Any = None) -> NDArray[np.float64]:
        """The modelled mean reward of each action, or of each candidate, at one context."""
        with self._lock:
            engine = previews.look(self._engine_for(candidates), context, candidates=candidates)
            return self.sign * previews.by_action(engine, engine.model.port.means, -np.inf)

    def mean_intervals(self, context: Any = None, *, candidates: Any = None) -> dict[Any, Interval]:
        """Each action's mean reward at one context. The intervals hold only if the reward model is right."""
        with self._lock:
            engine = previews.look(self._engine_for(candidates), context, candidates=candidates)
            engine.model.offer_residual_variance()
            port = engine.model.port
            intervals = dict.fromkeys(self.actions, Interval())
            for slot, label in enumerate(candidates or (self.actions[item] for item in port.items.tolist())):
                port.action = slot
                port.variance = port.noise
                if port.residual_variance.address:
                    run_hook(port.residual_variance)
                se = math.sqrt(port.variance * port.leverages[slot]) or math.nan
                intervals[label] = Interval.wald(self.sign * port.means[slot], se, self.level)
            return intervals
