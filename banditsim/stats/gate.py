"""The one gate that every verdict passes: simulated, live, served, monitored, evaluated or learnt.

It fails a log whose decisions or answers do not fit their propensities, in all or at any time, or that repeats a step.
And it says how far rewards that came late, or never, could move a figure, so that a verdict must survive them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.stats.late import FIRST_ACTION, FORGOTTEN, GREEDY, late_changes
from banditsim.stats.plays import FailedCheck, p_text, p_value_of, rounding, z_scores
from banditsim.stats.running import Running, padded
from banditsim.stats.sums import Floats


class Draws(NamedTuple):
    """How the actions of a block were drawn. Tables have a row for each action."""

    table: Floats | None  # every action's probability, or None if only the played one's is known
    propensity: Floats
    available: NDArray[np.bool_] | None
    weights: Any  # None, or 0 for a row that keeps its unit's earlier draw


def _by_action(running: Running, action: NDArray[Any], actions: int, terms: Any = None) -> Floats:
    """The sum of the terms in each segment, over the rows that played each action."""
    ends = len(running.ends)
    cells = action.astype(np.intp) * ends + running.segment_of_rows()
    return np.bincount(cells, terms, actions * ends).reshape(actions, ends).astype(np.float64)


def _count_segments(running: Running, action: NDArray[Any], actions: int, draws: Draws) -> dict[str, Floats]:
    """For each way of counting: what was observed, what was expected, and the variance of their difference."""
    weights = np.ones(running.rows) if draws.weights is None else draws.weights

    def over_rows(table: Any, factors: Floats) -> Floats:
        if table.shape[-1] == 1:
            return table * running.segments(factors)
        return running.segments(table * factors)

    if draws.table is not None:
        observed = _by_action(running, action, actions, draws.weights)
        variance = over_rows(draws.table * (1 - draws.table), weights * weights)
        return {"plays": np.array([observed, over_rows(draws.table, weights), variance])}
    scores = weights / (draws.propensity + rounding(draws.propensity))
    observed = _by_action(running, action, actions, scores)
    expected = over_rows(np.ones((actions, 1)) if draws.available is None else draws.available, weights)
    variance = _by_action(running, action, actions, scores * np.abs(scores - weights))
    counts = {"inverse": np.array([observed, expected, variance])}
    if draws.available is None:
        # A shortfall of one action may be missing support, but an excess of all the others together cannot be.
        due = (actions - 1) * weights
        squares = _by_action(running, action, actions, scores * (scores - 2 * due))
        variance = squares.sum(axis=0) - squares + running.segments(due * due)
        counts["others"] = np.array([observed.sum(axis=0) - observed, expected.sum(axis=0) - expected, variance])
    return counts


def _z_of(way: str, counts: Floats, step: Any, estimated: bool) -> Floats:
    """Each action's excess in standard errors, less what rounded or estimated propensities explain."""
    observed, expected, variance = counts
    excess = observed - expected
    if way == "plays":
        total = expected.sum(axis=0)
        shares = expected / np.maximum(total, 1e-300)
        typed = rounding(shares.ravel()).reshape(shares.shape) * (np.ptp(shares, axis=0) > 1e-9)
        excess = np.abs(excess) - typed * total
    excess = excess - estimated * tuning.ESTIMATED_PROPENSITY_SLACK * expected
    return z_scores(excess, variance, step * (max(len(observed) - 1, 1) if way == "others" else 1))


def add_draws(running: Running, action: NDArray[Any], actions: int, draws: Draws, *, estimated: bool = False) -> None:
    """Count the plays, and keep the largest excess in any segment or in all rows up to any end."""
    if not running.rows:
        return
    step = running.add_largest("gate.step", np.ones(running.rows) if draws.weights is None else draws.weights)
    step = np.maximum(step, 1e-300)
    largest = np.zeros(len(running.ends))
    for way, segments in _count_segments(running, action, actions, draws).items():
        largest = np.maximum(largest, _z_of(way, segments, step, estimated).max(axis=0))
        totals = running.add_segments(f"gate.{way}", segments)
        largest = np.maximum(largest, _z_of(way, totals, step, estimated).max(axis=0))
    running.add_largest("gate.largest excess", largest[running.segment_of_rows()])
    running.add_segments("gate.looks", np.ones(len(running.ends)))


def add_answers(
    running: Running, action: NDArray[Any], actions: int, draws: Draws | None, discarded: NDArray[np.bool_], waited: Any
) -> None:
    """Count each action's decisions and discards. `waited` is how many decisions came while a window was open."""
    running.add_segments("gate.decisions", _by_action(running, action, actions))
    running.add_largest("gate.window", waited)
    if discarded.any():
        running.add_segments("gate.discards", _by_action(running, action, actions, discarded))
    if discarded.any() and draws is not None:
        weights = discarded * (1.0 if draws.weights is None else draws.weights)
        for way, segments in _count_segments(running, action, actions, draws._replace(weights=weights)).items():
            running.add_segments(f"gate.discarded {way}", segments)


def add_steps(running: Running, gaps: NDArray[Any]) -> None:
    """`gaps` has the number of steps that are absent before each row, or -1 where a row repeats a step."""
    if gaps.any():
        running.add("gate.absent", np.maximum(gaps, 0).astype(np.float64))
        running.add("gate.repeated", gaps < 0)


class Exposure(NamedTuple):
    """What late and missing rewards could do to the value of one policy."""

    least: Any  # the estimated change by late rewards lies between these two
    most: Any
    variance: Any  # of that estimate
    missing: Any  # the share of its rewards that may be missing for a reason that concerns it alone

    def at(self, index: Any) -> "Exposure":
        return Exposure(*(table[index] for table in self))


class Shift(NamedTuple):
    """How far rewards that are late or missing could lower a figure, and raise it. Neither is below 0."""

    down: Any = 0.0
    up: Any = 0.0


@dataclass(frozen=True)
class Gate:
    """What the gate finds at each end of a `Running`.

    own_draws: banditsim drew the actions, so their counts can go wrong only if the log was changed afterwards.
    ordered: the rows are in the order of decision, so the counts are also tested over time.
    by_chance: the user has said that rows without a reward are missing by chance. Their counts may still refute that.
    """

    running: Running
    level: float = 0.95
    own_draws: bool = False
    estimated: bool = False
    ordered: bool = True
    by_chance: bool = False
    counts_units: bool = False

    def _ways(self, prefix: str = "gate.") -> list[str]:
        return [way for way in ("plays", "inverse", "others") if prefix + way in self.running]

    def _tests(self, prefix: str) -> int:
        """Plays are tested on both sides, but with two actions one's excess is the other's shortfall."""
        actions = {way: self.running[prefix + way].shape[1] for way in self._ways(prefix)}
        return sum(count * (2 if way == "plays" and count > 2 else 1) for way, count in actions.items())

    def _p_values(self, z: Any, tests: Any) -> Floats:
        pairs = np.broadcast(np.atleast_1d(z), tests)
        return np.array([p_value_of(each, count) for each, count in pairs]).reshape(pairs.shape)

    def _count_test(self, prefix: str) -> tuple[Floats, dict[str, Floats]]:
        step = np.maximum(self.running["gate.step"], 1e-300) if "gate.step" in self.running else 1.0
        z = {way: _z_of(way, self.running[prefix + way], step, self.estimated) for way in self._ways(prefix)}
        largest = np.max(np.broadcast_arrays(0.0, *(each.max(axis=0) for each in z.values())), axis=0)
        return (self._p_values(largest, self._tests(prefix)) if z else np.ones(1)), z

    @cached_property
    def _counts(self) -> tuple[Floats, dict[str, Floats]]:
        return self._count_test("gate.")

    @cached_property
    def _discards(self) -> tuple[Floats, dict[str, Floats]]:
        return self._count_test("gate.discarded ")

    @cached_property
    def _time_p_values(self) -> Floats:
        if not self.ordered or "gate.looks" not in self.running:
            return np.ones(1)
        tests = 2 * self.running["gate.looks"] * self._tests("gate.")
        return self._p_values(self.running["gate.largest excess"], tests)

    @cached_property
    def _failures(self) -> dict[str, NDArray[np.bool_]]:
        alarm = tuning.OWN_DRAWS_ALARM_RATE if self.own_draws else tuning.FALSE_ALARM_RATE
        many_discards = self.discarded**2 > self.running.ends  # fewer move no count by more than its own error
        return {
            "steps": np.atleast_1d(self.running.get("gate.repeated") > 0),
            "counts": self._counts[0] < alarm,
            "time": self._time_p_values < alarm,
            "answers": (self._discards[0] < tuning.OWN_DRAWS_ALARM_RATE) & many_discards,
        }

    @property
    def fails(self) -> NDArray[np.bool_]:
        """Whether a check has failed. There is then no verdict, and no bound."""
        return np.any(np.broadcast_arrays(*self._failures.values()), axis=0)

    @property
    def waits(self) -> NDArray[np.bool_]:
        """Whether it is too soon to know of late rewards: none has yet had as long again as its window."""
        return self.running.ends < self.running.get("gate.window")

    @property
    def may_shift(self) -> bool:
        """Whether any reward is late or missing."""
        return any(f"gate.{name}" in self.running for name in ("late", "discards", "absent"))

    @property
    def discarded(self) -> Any:
        return self.running["gate.discards"].sum(axis=0) if "gate.discards" in self.running else 0.0

    @property
    def absent(self) -> Any:
        """Steps that the log lacks."""
        return self.running.get("gate.absent")

    @property
    def late(self) -> Any:
        return self.running.get("gate.late count")

    def failed_checks(self, labels: Sequence[Any]) -> list[FailedCheck]:
        """The first check that fails at the last end. One fault often trips several, so only that one is given."""
        name = next((name for name, failed in self._failures.items() if failed[-1]), None)
        if name is None:
            return []
        if name == "steps":
            repeated = self.running["gate.repeated"][-1]
            message = (
                f"{repeated:,.0f} rows repeat the step of another row, with other contents. The logs of two "
                "experiments were mixed, or a part was changed after it was copied. Give each experiment's log alone."
            )
            return [FailedCheck(name, message, (), 0.0)]
        if name == "time":
            p_value = float(self._time_p_values[-1])
            message = (
                f"The counts of the actions contradict the propensities over time ({p_text(p_value)}): the split was "
                "not the same throughout. A change in the base rate then looks like an effect. Give each row's own "
                "propensity in a column, or keep to a period with one split."
            )
            return [FailedCheck(name, message, (), p_value)]
        p_values, z = self._counts if name == "counts" else self._discards
        p_value = float(p_values[-1])
        if name == "answers":
            fact = self._largest_excess("gate.discarded ", z, labels, "discarded decisions")
            advice = "Find where, or give a default reward if silence means failure."
            if self.by_chance:
                advice = (
                    "So they are not missing by chance. Fill them in or, if the action and the context explain which "
                    "are missing, say --missing-outcome reweight."
                )
            message = (
                f"The counts of the answered decisions contradict the split: {fact} ({p_text(p_value)}). One action's "
                f"rewards are being lost. {advice}"
            )
            return [FailedCheck(name, message, (), p_value)]
        fact = self._largest_excess("gate.", z, labels, "units" if self.counts_units else "rows")
        advice = "Restore the rows, correct --propensity, or name the groups with --unit."
        if self.counts_units:
            advice = "Restore the units, correct --propensity, or give the larger groups as the unit."
        message = (
            f"The counts of the actions contradict the propensities: {fact} ({p_text(p_value)}). Rows were lost or "
            f"filtered out after the action, the propensities are wrong, or actions were drawn for whole groups. "
            + advice
        )
        return [FailedCheck(name, message, (), p_value)]

    def cautions(self) -> list[str]:
        """Sentences on the rewards that are late or missing at the last end."""
        late, discarded, absent = (
            float(np.atleast_1d(count)[-1]) for count in (self.late, self.discarded, self.absent)
        )
        sentences = []
        if late:
            sentences.append(
                f"Rewards that came after their window: {late:,.0f}. Every figure speaks of rewards within the window, "
                "and there is no verdict while the late ones could undo it. A longer window would count them."
            )
        if discarded and not self.by_chance:
            sentences.append(
                f"Decisions discarded without a reward: {discarded:,.0f}. The intervals hold only if their rewards "
                "were like the rest, and there is no verdict while they could undo it. If silence means failure, give "
                "a default reward instead."
            )
        if absent and not self.by_chance:
            sentences.append(
                f"Steps missing from the log: {absent:,.0f}, or {absent / (absent + self.running.ends[-1]):.1%}. Rows "
                "were discarded, filtered out or deleted. The intervals hold only if they were like the rest, and "
                "there is no verdict while they could undo it. If they are missing by chance, say "
                "--missing-outcome drop."
            )
        if self.waits[-1]:
            sentences.append("There is no verdict before two windows have passed, since late rewards could still come.")
        return sentences

    def _largest_excess(self, prefix: str, z: dict[str, Floats], labels: Sequence[Any], noun: str) -> str:
        way = max(z, key=lambda way: z[way][:, -1].max())
        place = int(z[way][:, -1].argmax())
        observed, expected, _ = self.running[prefix + way][:, place, -1]
        label = labels[place] if place < len(labels) else place + 1
        if way == "plays":
            return f"action {label} has {observed:,.0f} {noun} where {expected:,.0f} were due"
        who = f"action {label} is" if way == "inverse" else f"all actions but {label} are"
        return f"among the {noun}, {who} {observed / max(expected, 1e-300) - 1:.1%} more common than was due"

    def of_actions(self, actions: int, offered: Any = 1.0) -> Exposure:
        """That of always taking each action. `offered` is the share of the rows in which each was on offer."""
        least, most, variance = (table[FIRST_ACTION:][:actions] for table in late_changes(self.running, actions))
        missing = np.zeros((actions, 1))
        if not self.by_chance and "gate.decisions" in self.running:
            missing = missing + self.absent
            if "gate.discards" in self.running:  # those that fit the propensities befall all actions alike
                are_uneven = self._discards[0] < tuning.FALSE_ALARM_RATE
                missing = missing + are_uneven * padded(self.running["gate.discards"], (actions,))[:actions]
            decisions = padded(self.running["gate.decisions"], (actions,))[:actions]
            missing = missing / np.maximum(decisions + self.absent, 1.0)
        return Exposure(least / offered, most / offered, variance / np.square(offered), missing)

    def of_policy(self, takes: NDArray[np.bool_]) -> Exposure:
        """That of a policy which may take these actions. With several, it may get any of their late rewards."""
        least, most, variance, missing = self.of_actions(len(takes)).at(takes)
        if len(least) > 1:
            least = np.minimum(least, 0.0)
            most = np.maximum(most, 0.0)
        return Exposure(least.sum(axis=0), most.sum(axis=0), variance.sum(axis=0), missing.max(axis=0, initial=0.0))

    def of_greedy(self, actions: int) -> Exposure:
        """That of the greedy policies that were used."""
        least, most, variance = (table[GREEDY] for table in late_changes(self.running, actions))
        return Exposure(least, most, variance, self.of_actions(actions).missing.max(axis=0, initial=0.0))

    def level_shift(self, own: Exposure, below: Any, above: Any) -> Shift:
        """For a value that lies `below` above the lowest reward and `above` below the highest.

        Every missing reward may have been at either end of that range, which gives Manski's bounds.
        """
        share = (not self.by_chance) * (self.discarded + self.absent) / np.maximum(self.running.ends + self.absent, 1)
        share = np.maximum(share, own.missing)
        down, up = self._late_shift(own.least, own.most, own.variance, 1)
        return Shift(down + share * below, up + share * above)

    def difference_shift(self, one: Exposure, other: Exposure, below: Any, above: Any, actions: int) -> Shift:
        """For one value less another. What befalls both alike cancels."""
        down, up = self._late_shift(
            one.least - other.most, one.most - other.least, one.variance + other.variance, actions
        )
        return Shift(
            down + one.missing * below + other.missing * above, up + one.missing * above + other.missing * below
        )

    def _late_shift(self, least: Any, most: Any, variance: Any, weight: int) -> Shift:
        """Rewards of decisions that are no longer remembered count both ways, with this importance weight."""
        lowest, highest, squares = (table[FORGOTTEN] for table in late_changes(self.running, 0))
        error = np.sqrt(-2 * math.log(1 - self.level) * (variance + weight**2 * squares))
        error = error + weight * np.maximum(-lowest, highest)
        return Shift(np.maximum(error - least, 0.0), np.maximum(error + most, 0.0))
