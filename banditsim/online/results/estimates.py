"""An experiment's figures. Simulated runs, live experiments and monitored logs are all read through this."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.interval import Interval, defined
from banditsim.jit.calls import run_hook
from banditsim.online.engine import live_kernels, previews
from banditsim.online.engine.decision_log import join
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.schema import Schema
from banditsim.online.estimators import base
from banditsim.online.estimators.base import Figures
from banditsim.online.estimators.registry import BUILT_IN, ESTIMATORS
from banditsim.policies.linear import GreedyPolicy

if TYPE_CHECKING:
    import pandas as pd

_PARTS = ("", "_se", "_lower", "_upper")
_TRACED = ("dream", "current", "ceiling", "baselines")
TRACE_COLUMNS = (
    *(f"{name}{part}" for name in ("dream", "current") for part in _PARTS),
    *("sequence_lower", "sequence_upper", "ceiling", "mean_reward"),
)
# Figures that are in the outcome's own units. For costs each is negated, and its bounds change places.
_OUTCOMES = ("dream", "current", "sequence", "ceiling", "reward", "ipw", "direct", "arm", "difference")


@dataclass(frozen=True)
class Stop:
    """The first monitor that fired: after how many decisions, and which bound passed which threshold."""

    monitor: str
    step: int
    bound: float | None
    threshold: float | None
    action: Any = None  # the winner, or the action among whose decisions a guardrail was broken
    metric: str | None = None


@dataclass(frozen=True)
class Arm:
    """What always taking one action is worth where it was on offer, and how it compares. Bounds hold at any look."""

    action: Any
    count: int
    value: float | None
    se: float | None
    lower: float | None
    upper: float | None
    difference: Interval  # its value less that of `versus`
    versus: Any  # the control; or else the leader, and for the leader the runner-up
    retired: bool

    @property
    def interval(self) -> Interval:
        return Interval(self.value, self.se, self.lower, self.upper)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"difference": self.difference.to_dict()}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


def _interval(figures: Figures, name: str, at: Any = ()) -> Interval:
    return Interval(*(np.asarray(figures[name + part])[at].item() for part in _PARTS))


class Estimates:
    """Reading any of these changes nothing. Whatever the data cannot give is None."""

    sign = 1  # -1 where the outcomes are costs, which the engine sees negated
    engine: Engine

    def _in_own_units(self, figures: Figures) -> Figures:
        if self.sign > 0:
            return figures
        mirrored = dict(figures)
        for name in _OUTCOMES:
            for part, source in (("", ""), ("_lower", "_upper"), ("_upper", "_lower")):
                if name + source in figures:
                    mirrored[name + part] = 0.0 - figures[name + source]
        return mirrored

    def _figures(self, estimator: str) -> Figures:
        engine = self.engine
        with engine.lock:
            options = {"model_variance": engine.model_variance()} if estimator == "dream" else {}
            found = (
                engine.action_figures() if estimator == "actions" else engine.estimators.figures(estimator, **options)
            )
            figures = self._in_own_units(found)
            if not self._gives_bounds(estimator):
                unknown = [name for name in figures if name.endswith((*_PARTS[1:], "ceiling"))]
                figures |= {name: np.full(np.shape(figures[name]), np.nan) for name in unknown}
            return figures

    def _gives_bounds(self, estimator: str) -> bool:
        return True

    @property
    def actions(self) -> tuple[Any, ...]:
        return self.engine.actions

    @property
    def level(self) -> float:
        return self.engine.config.level

    @property
    def steps(self) -> int:
        return self.engine.state.decided

    @property
    def pending(self) -> int:
        """Decisions that wait for their reward."""
        with self.engine.lock:
            return self.engine.pending

    @property
    def scored(self) -> int:
        """Decisions that the intervals rest on: those after the warm-up and before the oldest pending one."""
        return self.engine.state.scored

    @property
    def forced(self) -> int:
        """Decisions that eigenvalue clipping took over."""
        return self.engine.state.clipper.forced

    @property
    def late(self) -> int:
        """Rewards that came after their window. No figure includes them, and no monitor fires if they could undo it."""
        return self.engine.state.late.count

    @property
    def mean_reward(self) -> float | None:
        """Over all decisions before the oldest pending one."""
        with self.engine.lock:
            mean = self.engine.mean_reward
        return None if mean is None else self.sign * mean

    @property
    def dream(self) -> Interval:
        """The average value of the greedy policies used so far."""
        return _interval(self._figures("dream"), "dream")

    @property
    def current(self) -> Interval:
        """The value of the greedy policy as it stands now, over the latest of the `stretches`."""
        return _interval(self._figures("current"), "current")

    @property
    def ceiling(self) -> float | None:
        """The most that more learning could reach, at any look. A calibrated heuristic if the model is wrong."""
        return defined(float(self._figures("ceiling")["ceiling"]))

    @property
    def sequence(self) -> Interval:
        """`dream` with bounds that hold at every step at once."""
        figures = self._figures("dream")
        return Interval(*(float(figures[name]) for name in ("dream", "dream_se", "sequence_lower", "sequence_upper")))

    @property
    def stretches(self) -> dict[str, tuple[int, int] | None]:
        """The first and last decision, counted from 1, that each figure speaks of."""
        engine, state = self.engine, self.engine.state
        with engine.lock:
            start, latest = (
                engine.estimators.start,
                defined(float(engine.estimators.figures("current")["current_from"])),
            )
            firsts = {"current": latest, "dream": state.warmup + 1, "arms": start + 1, "mean_reward": 1}
            firsts |= dict.fromkeys(("sequence", "ceiling"), max(state.warmup, start) + 1)
            return {
                name: (int(at), state.settled) if at and at <= state.settled else None for name, at in firsts.items()
            }

    @property
    def baselines(self) -> dict[str, Interval]:
        """Simpler estimates, for comparison: the mean reward after warm-up, inverse weighting, and the model alone."""
        figures = self._figures("baselines")
        return {
            "mean_reward": _interval(figures, "reward"),
            **{name: _interval(figures, name) for name in ("ipw", "direct")},
        }

    @property
    def estimates(self) -> dict[str, Interval]:
        """Those of your own estimators, by name."""
        names = [
            *(name for name in ESTIMATORS if name not in BUILT_IN),
            *(own.name for own in self.engine.config.estimators),
        ]
        return {name: _interval(self._figures(name), name) for name in names}

    @property
    def gain(self) -> Interval | None:
        """How far the greedy policies beat the action of a `Baseline` monitor, where it was on offer."""
        return _interval(self._figures("gain"), "gain") if "baseline" in self.engine.config.rules else None

    @property
    def arms(self) -> list[Arm]:
        """A row for each action: how often it was played, what it is worth, and how it compares."""
        with self.engine.lock:
            figures, state, actions = self._figures("actions"), self.engine.state, self.actions
            return [
                Arm(
                    action,
                    int(state.played[at]),
                    **_interval(figures, "arm", at).to_dict(),
                    difference=_interval(figures, "difference", at),
                    versus=actions[versus] if (versus := figures["reference"][at]) >= 0 else None,
                    retired=bool(figures["retired"][at]),
                )
                for at, action in enumerate(actions)
            ]

    @property
    def winner(self) -> Any:
        """The action that a `Winner` monitor named, or else the one that is surely the best, at any look; or None."""
        with self.engine.lock:
            stopping = self.engine.state.stopping
            if not self._gives_bounds("actions") or stopping.fired == base.NO_WINNER:
                return None
            action = stopping.action if stopping.fired == base.WINNER else int(self._figures("actions")["winner"])
            return self.actions[action] if action >= 0 else None

    @property
    def personalising(self) -> Interval | None:
        """How far the greedy policies beat the best single action, at any look. None without a context."""
        return _interval(self._figures("actions"), "personalising") if self.engine.features else None

    @property
    def guardrails(self) -> dict[str, dict[str, Any]]:
        """For each guardrail's metric: its limits, and its mean over all decisions and among each action's."""
        table = {}
        with self.engine.lock:
            for rule in self.engine.config.guardrails:
                figures = self._figures(f"guardrail {rule.metric}")
                overall, *others = (_interval(figures, "metric", at) for at in range(len(self.actions) + 1))
                by_action = dict(zip(self.actions, others, strict=True))
                table[rule.metric] = {"above": rule.above, "below": rule.below, "mean": overall, "by_action": by_action}
        return table

    @property
    def support(self) -> float | None:
        """The mean importance weight: about 1 if the greedy action always had a chance of being played."""
        with self.engine.lock:
            return defined(float(self.engine.estimators.figures("dream")["support"]))

    @property
    def supported(self) -> bool:
        with self.engine.lock:
            return bool(self.engine.estimators.figures("dream")["supported"])

    @property
    def stopped(self) -> str | None:
        """The name of the first monitor that fired."""
        return self.engine.stopped

    @property
    def verdict(self) -> Stop | None:
        with self.engine.lock:
            name, stopping = self.stopped, self.engine.state.stopping
            if name is None:
                return None
            sign = self.sign if stopping.fired in (base.FUTILITY, base.SUCCESS) else 1
            has_action = stopping.fired in (base.WINNER, base.GUARDRAIL) and stopping.action >= 0
            return Stop(
                name,
                stopping.decided,
                defined(sign * stopping.bound),
                defined(sign * stopping.threshold),
                self.actions[stopping.action] if has_action else None,
                self.engine.metrics[stopping.metric] if stopping.fired == base.GUARDRAIL else None,
            )

    @property
    def policy(self) -> GreedyPolicy:
        """A copy of the greedy policy as it stands now. It never takes an action that is no longer offered."""
        with self.engine.lock:
            return self.engine.policy()

    @property
    def log(self) -> Log:
        """The decisions so far, ready for `evaluate` and `learn_tree`."""
        engine = self.engine
        with engine.lock:
            return engine.to_log(join(list(engine.chunks()), engine.columns))

    def trace_parts(self, steps: NDArray[np.int64] | None = None) -> Iterator[Figures]:
        """The trace a piece at a time. It is not stored: the log is scored again, by the same code. Hold the lock."""
        for figures in self.engine.estimators.trace(_TRACED, self.engine.chunks(), steps):
            figures = self._in_own_units(figures)
            figures["mean_reward"] = figures["reward"]
            yield {name: figures[name] for name in ("step", *TRACE_COLUMNS)}

    def trace_at(self, steps: NDArray[np.int64] | None = None) -> Figures:
        """The trace's columns at the given steps (rising, counted from 1), or at all."""
        with self.engine.lock:
            parts = list(self.trace_parts(steps))
        return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}

    @property
    def trace(self) -> "pd.DataFrame":
        """The intervals after each decision, up to the oldest pending one."""
        import pandas as pd

        return pd.DataFrame(self.trace_at(), copy=False)

    def _context_schema(self) -> Schema:
        return Schema(self.engine.features, self.engine.has_missing, self.engine.levels, closed=True)

    def _predicted(self, context: Any) -> Engine:
        return previews.look(self.engine, self._context_schema(), context, None, live_kernels.PREDICT)

    def means(self, context: Any = None) -> NDArray[np.float64]:
        """The modelled mean reward of each action at one context."""
        with self.engine.lock:
            return self.sign * self._predicted(context).model.port.means

    def mean_intervals(self, context: Any = None) -> dict[Any, Interval]:
        """Each action's mean reward at one context. The intervals hold only if the reward model is right."""
        with self.engine.lock:
            model, intervals = self._predicted(context).model, {}
            model.offer_residual_variance()
            port = model.port
            for port.action, action in enumerate(self.actions):
                port.variance = port.noise
                if port.residual_variance.address:
                    run_hook(port.residual_variance)
                se = math.sqrt(port.variance * port.leverages[port.action]) or math.nan
                intervals[action] = Interval.wald(self.sign * port.means[port.action], se, self.level)
            return intervals
