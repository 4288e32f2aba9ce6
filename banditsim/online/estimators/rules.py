"""When each built-in monitor fires, and whether its verdict still stands. Every verdict passes the gate here."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from banditsim.online.estimators.actions import ActionValues
from banditsim.online.estimators.base import Figures, Setting
from banditsim.online.estimators.block import Mask, pick
from banditsim.online.estimators.checks import gate_of
from banditsim.online.estimators.outcomes import Tails
from banditsim.online.records import NEVER
from banditsim.stats.gate import Exposure, Gate, Shift
from banditsim.stats.running import Running
from banditsim.stats.sums import Floats

# The estimator behind each monitor. A guardrail has one of its own.
WATCHED_BY = {
    "success": "sequence",
    "futility": "ceiling",
    "baseline": "gain",
    "precision": "sequence",
    "winner": "pairs",
    "drift": "drift",
}


@dataclass(frozen=True)
class Stop:
    """The monitor that fired: after how many decisions, and which bound passed which threshold."""

    monitor: str
    step: int
    bound: float | None = None
    threshold: float | None = None
    action: Any = None  # the winner, or the action that breaks a guardrail
    metric: str | None = None


class Claim(NamedTuple):
    """A verdict, and at which looks it holds."""

    monitor: str
    holds: Any
    bound: Any = np.nan
    threshold: Any = np.nan
    action: Any = -1
    metric: str | None = None

    def stop_at(self, place: Any, step: int) -> Stop:
        """`action` is a position."""

        def at_place(table: Any) -> Any:
            number = np.broadcast_to(table, np.shape(self.holds))[place].item()
            return None if math.isnan(number) else number

        action = at_place(self.action)
        action = action if action >= 0 else None
        return Stop(self.monitor, step, at_place(self.bound), at_place(self.threshold), action, self.metric)


class Excess(NamedTuple):
    """By how much a figure is on a verdict's side of its threshold, and how much of that the gate could take away."""

    value: Any
    least: Any
    shift: Any

    @property
    def is_sure(self) -> Mask:
        return self.least - self.shift > 0

    @property
    def is_undone(self) -> Mask:
        """Late or missing rewards could now reverse even the estimate."""
        return (self.value > 0) & (self.value - self.shift <= 0)

    @property
    def is_reversed(self) -> Mask:
        return self.value < 0


@dataclass(frozen=True)
class Rules:
    """The monitors of a setting, at each end of the totals. `figures` gives those of an estimator by its name."""

    running: Running
    setting: Setting
    figures: Callable[[str], Figures]

    @cached_property
    def gate(self) -> Gate:
        return gate_of(self.running, self.setting)

    @cached_property
    def _tails(self) -> Tails:
        return Tails.of_rewards(self.running, self.setting)

    def _reach(self, mean: Any) -> tuple[Floats, Floats]:
        return self._tails.reach(mean, -1), self._tails.reach(mean, 1)

    def _level_shift(self, mean: Any) -> Shift:
        if not self.gate.may_shift:
            return Shift()
        return self.gate.level_shift(self.gate.of_greedy(self.setting.actions), *self._reach(mean))

    def _difference_shift(self, one: Callable[[Exposure], Exposure], other: Callable[[Exposure], Exposure]) -> Any:
        """Each function takes its policies' part of the actions' exposure."""
        if not self.gate.may_shift:
            return 0.0
        values = ActionValues(self.running, self.setting)
        actions = self.setting.actions
        draws = self.running["values.scores draws"]
        exposure = self.gate.of_actions(actions, np.maximum(values.sums.weight, 1.0) / draws)
        shift = self.gate.difference_shift(one(exposure), other(exposure), *self._reach(values.mean_reward), actions)
        return shift.down * self._tails.count / draws  # a sticky unit's total has all its visits

    def _tolerance(self, tolerance: float) -> Floats:
        """To call one side no worse by more than a tolerance is to bound the other's tail, which must then be known."""
        return np.where((tolerance <= 0) | (self._tails.is_known(-1) & self._tails.is_known(1)), tolerance, 0.0)

    def success(self) -> Excess:
        figures = self.figures("sequence")
        threshold = self.setting.rules["success"].threshold
        value, lower = (figures[name] - threshold for name in ("sequence", "sequence_lower"))
        return Excess(value, lower, self._level_shift(figures["sequence"]).down)

    def futility(self) -> Excess:
        mean = self.running.sums("dream.scores", self.setting.origin).mean
        threshold = self.setting.rules["futility"].threshold
        return Excess(threshold - mean, threshold - self.figures("ceiling")["ceiling"], self._level_shift(mean).up)

    def baseline(self) -> Excess:
        figures = self.figures("gain")
        place = self.setting.named.get("baseline", 0)
        margin = -self._tolerance(-self.setting.rules["baseline"].margin)
        shift = self._difference_shift(lambda _: self.gate.of_greedy(self.setting.actions), lambda each: each.at(place))
        return Excess(figures["gain"] - margin, figures["gain_lower"] - margin, shift)

    def leads(self, tolerance: Any = 0.0) -> Excess:
        """Cell [a, b] is by how much a is better than b less the tolerance."""
        figures = self.figures("pairs")
        shift = self._difference_shift(lambda each: each.at(np.s_[:, None]), lambda each: each.at(None))
        return Excess(figures["pair"] + tolerance, figures["pair_lower"] + tolerance, shift)

    @cached_property
    def _is_rival(self) -> Mask:
        """Cell [a, b] is whether a must be measured against b."""
        contends = self.figures("pairs")["contends"]
        others = ~np.eye(len(contends), dtype=bool)
        return others.reshape(*others.shape, *[1] * (contends.ndim - 1)) & contends[None]

    def _beats_all(self, tolerance: Any) -> Mask:
        is_rival = self._is_rival
        beats_all = (self.leads(tolerance).is_sure | ~is_rival).all(axis=1) & is_rival.any(axis=1)
        return beats_all & self.figures("pairs")["contends"] & self.is_open

    @cached_property
    def is_open(self) -> Mask:
        return ~(self.gate.fails | self.gate.waits)

    def surely_best(self) -> Mask:
        """For each action, whether it surely beats every rival."""
        return self._beats_all(0.0)

    def beats_control(self) -> Mask:
        return self.leads().is_sure[:, self.setting.named["control"]] & self.is_open

    def _winner_claims(self) -> Iterator[Claim]:
        rule = self.setting.rules["winner"]
        figures = self.figures("pairs")
        if "pair" not in figures or (rule.control is not None and "control" not in self.setting.named):
            return
        qualifies = self._beats_all(self._tolerance(rule.margin))
        bound = np.where(self._is_rival, figures["pair_lower"], np.inf).min(axis=1)
        threshold = 0.0 - rule.margin
        if rule.control is not None:
            control = self.setting.named["control"]
            yield Claim("no_winner", qualifies[control], -bound[control], rule.margin)
            if not rule.best:
                qualifies = figures["contends"]
                bound = figures["pair_lower"][:, control]
                threshold = 0.0
            qualifies = qualifies & self.beats_control()
        action = np.where(qualifies, bound, -np.inf).argmax(axis=0)
        yield Claim("winner", qualifies.any(axis=0), pick(bound, action), threshold, action)

    def guardrail_claims(self) -> Iterator[Claim]:
        """The mean over all decisions makes no use of the propensities, so it holds whatever the gate finds."""
        for name, rule in self.setting.rules.items():
            if not name.startswith("guardrail"):
                continue
            figures = self.figures(name)
            for sign, limit, bound in (
                (1, rule.above, figures["metric_lower"]),
                (-1, rule.below, figures["metric_upper"]),
            ):
                if limit is None:
                    continue
                excess = np.nan_to_num(sign * (bound - limit), nan=-np.inf)
                excess[1:] = np.where(self.gate.fails, -np.inf, excess[1:])
                for action, settled in self.setting.retired_after.items():
                    excess[1 + action] = np.where(self.running.ends > settled, -np.inf, excess[1 + action])
                place = excess.argmax(axis=0)
                yield Claim("guardrail", pick(excess, place) > 0, pick(bound, place), limit, place - 1, rule.metric)

    def claims(self) -> Iterator[Claim]:
        """Where two hold at one look, the earlier wins."""
        rules = self.setting.rules
        yield from self.guardrail_claims()
        if "success" in rules:
            bound = self.figures("sequence")["sequence_lower"]
            yield Claim("success", self.success().is_sure & self.is_open, bound, rules["success"].threshold)
        if "futility" in rules:
            bound = self.figures("ceiling")["ceiling"]
            yield Claim("futility", self.futility().is_sure & self.is_open, bound, rules["futility"].threshold)
        if "baseline" in rules:
            bound = self.figures("gain")["gain_lower"]
            yield Claim("baseline", self.baseline().is_sure & self.is_open, bound, rules["baseline"].margin)
        if "precision" in rules:
            figures = self.figures("sequence")
            radius = (figures["sequence_upper"] - figures["sequence_lower"]) / 2
            yield Claim(
                "precision", (radius <= rules["precision"].radius) & self.is_open, radius, rules["precision"].radius
            )
        if "winner" in rules:
            yield from self._winner_claims()
        if "drift" in rules:
            evidence = self.figures("drift")["drift_evidence"]
            needed = 1 / self.setting.error
            yield Claim("drift", (evidence >= needed) & ~self.gate.fails, evidence, needed)
        if (horizon := last_horizon(self.setting.rules)) != NEVER:
            yield Claim("horizon", (self.running.ends >= horizon) & ~self.gate.waits)

    def _behind(self, stop: Stop) -> Excess | None:
        """The comparisons that a verdict rests on."""
        if stop.monitor in ("success", "futility", "baseline"):
            return getattr(self, stop.monitor)()
        if stop.monitor not in ("winner", "no_winner") or "pair" not in self.figures("pairs"):
            return None
        action, rivals, tolerance = self._compared_by(stop)
        leads = self.leads(tolerance)
        return Excess(*(np.broadcast_to(table, leads.value.shape)[action, rivals] for table in leads))

    def _compared_by(self, stop: Stop) -> tuple[int, Any, float]:
        """The action that a `Winner` monitor's verdict favours, its rivals, and how far it may trail them."""
        rule = self.setting.rules["winner"]
        action = self.setting.named["control"] if stop.monitor == "no_winner" else stop.action
        if stop.monitor == "winner" and not rule.best:
            return action, np.array([self.setting.named["control"]]), 0.0
        return action, np.flatnonzero(self._is_rival[action, :, -1]), rule.margin

    def is_withdrawn(self, stop: Stop, has_failed: bool = False) -> bool:
        """Whether the gate, as it now stands, would not let a verdict pass. `has_failed` speaks of other checks."""
        if stop.bound is None or (stop.monitor == "guardrail" and stop.action is None):
            return False
        excess = self._behind(stop) if self.gate.may_shift else None
        return bool(has_failed or self.gate.fails[-1] or (excess is not None and excess.is_undone.any()))

    def is_contradicted(self, stop: Stop) -> bool:
        """Whether the estimate is now on the other side, or the latest stretch or rows past a horizon surely are."""
        excess = self._behind(stop)
        if stop.monitor in ("winner", "no_winner") and "pair_upper_past_horizon" in self.figures("pairs"):
            action, rivals, tolerance = self._compared_by(stop)
            if (self.figures("pairs")["pair_upper_past_horizon"][action, rivals] < -tolerance).any():
                return True
        if stop.monitor in ("success", "futility"):
            lately = self.figures("lately")
            sign, bound = (1, lately["lately_upper"]) if stop.monitor == "success" else (-1, lately["lately_lower"])
            if (sign * (bound - stop.threshold) < 0).any():
                return True
        return bool(excess is not None and excess.is_reversed.any())


def horizons(rules: Any) -> list[int]:
    return sorted({rule.horizon for rule in rules.values() if getattr(rule, "horizon", None)})


def last_horizon(rules: Any) -> int:
    return max(horizons(rules), default=NEVER)
