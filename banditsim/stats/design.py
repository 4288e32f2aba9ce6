"""The one check of a log's design: do the actions fit the propensities, and are the rows independent?

Given all that was known before a decision, an action is played with its propensity. So in any group of rows that was
fixed beforehand, plays minus expected plays is a martingale, also on an adaptive log. Three kinds of group are tried:
all rows, the bins of each context column, and the rows whose context has been seen before.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.errors import listing
from banditsim.stats.sums import Codes, Floats

FALSE_ALARM_RATE = 0.006  # of sound logs, shared evenly among the three checks

# The counts use every row. The other two checks use a random sample, which bounds their time.
_SAMPLED_ROWS, _SAMPLED_CELLS = 40_000, 1_000_000
_BINS = 8
_MANY_VALUES = 10  # a column with fewer is judged by its bins alone
_CONSTANT_FROM = 100  # rows that must agree before an action's propensity is taken to be the same everywhere


@dataclass(frozen=True)
class FailedCheck:
    """`name` is "counts", "context", "independence" or "groups". The message gives the cause and the way out."""

    name: str
    message: str
    columns: tuple[str, ...]
    p_value: float

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "message": self.message, "columns": list(self.columns), "p_value": self.p_value}

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class _Plays:
    """`table` has every action's probability, for each row or once for all, or is None if only one is known."""

    actions: int
    action: Codes
    propensity: Floats
    table: Floats | None
    available: NDArray[np.bool_] | None
    weights: Floats | None

    def take(self, rows: Any) -> "_Plays":
        table = self.table if self.table is None or self.table.ndim == 1 else self.table[rows]
        available, weights = (None if part is None else part[rows] for part in (self.available, self.weights))
        return _Plays(self.actions, self.action[rows], self.propensity[rows], table, available, weights)

    @property
    def largest_step(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.max(initial=0.0))

    def inverse(self) -> Floats:
        """One over the propensity. Its mean over the plays of an action is at most 1, and less without support."""
        return 1 / (self.propensity + _rounding(self.propensity))

    def sums(self, bins: Codes | None = None, count: int = 1) -> Floats:
        """The observed plays, the expected ones, and the variance of their difference, each as bins x actions."""
        cells = self.action if bins is None else bins * self.actions + self.action
        weights = np.ones(len(cells)) if self.weights is None else self.weights

        def played(values: Floats | None) -> Floats:
            return np.bincount(cells, values, count * self.actions).reshape(count, -1).astype(np.float64)

        def spread(factors: Floats, table: Any) -> Floats:
            if table.ndim == 1:
                return np.outer(factors.sum() if bins is None else np.bincount(bins, factors, count), table)
            if bins is None:
                return np.einsum("i,ij->j", factors, table)[None]
            return np.column_stack([np.bincount(bins, factors * column, count) for column in table.T])

        if self.table is None:
            scores = weights * self.inverse()
            offered = np.ones(self.actions) if self.available is None else self.available
            return np.array([played(scores), spread(weights, offered), played(scores * np.abs(scores - weights))])
        squares = weights if self.weights is None else weights**2
        noise = spread(squares, self.table * (1 - self.table))
        return np.array([played(self.weights), spread(weights, self.table), noise])


def _rounding(propensity: Floats) -> Floats:
    """How far a probability that was typed with two or three decimals may be off. Multiples of 0.05 are exact."""
    thousandths = propensity * 1000
    whole = np.rint(thousandths)
    typed = np.flatnonzero(np.abs(thousandths - whole) < 1e-4)
    error, digits = np.zeros(len(propensity)), whole[typed].astype(np.int64)
    half_digit = np.where(digits % 10, 0.0005, np.where(digits % 50, 0.005, 0.0))
    error[typed] = np.minimum(half_digit, tuning.OVERLAP_TOLERANCE * propensity[typed])
    return error


def _implied_table(action: Codes, propensity: Floats, actions: int) -> Floats | None:
    """Every action's probability, where those of the played actions settle it."""
    fixed = np.zeros(actions)
    fixed[action[:_SAMPLED_ROWS]] = propensity[:_SAMPLED_ROWS]
    total = fixed.sum()  # less than 1 if the rows of some actions were left out, which harms nothing
    if len(action) >= _CONSTANT_FROM and total <= 1 + tuning.OVERLAP_TOLERANCE and np.all(fixed[action] == propensity):
        return np.asarray(fixed / total)
    if actions == 2:
        second = np.where(action == 1, propensity, 1 - propensity)
        return np.column_stack([1 - second, second])
    return None


def _z_scores(excess: Any, variance: Any, step: float) -> Floats:
    """Standard errors by Bennett's exponent, which unlike excess / sd does not overrate a few rare plays."""
    excess, variance = np.maximum(excess, 0.0), np.maximum(variance, 1e-3 * step * step)
    ratio = excess * step / variance
    return np.asarray(np.sqrt(2 * variance * np.maximum((1 + ratio) * np.log1p(ratio) - ratio, 0.0)) / step)


def _p_value(z: float, tests: int) -> float:
    return min(tests * math.erfc(z / math.sqrt(2)) / 2, 1.0)


def _p_text(p_value: float) -> str:
    return f"p = {p_value:.0e}" if p_value > 1e-300 else "p < 1e-300"


def _repeats(plays: _Plays, keys: NDArray[Any], slack: float = 0.0) -> tuple[float, float, float]:
    """Each row beside the last one with its key: the z score, and the shares that agree and were expected to."""
    order = np.argsort(keys, kind="stable")
    again = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    if not len(again):
        return 0.0, 0.0, 0.0
    later, before = plays.take(order[again + 1]), plays.action[order[again]]
    same = later.action == before
    if later.table is None:
        scores = same * later.inverse() / (1 + slack)
        z = _z_scores(scores.sum() - len(same), scores @ np.abs(scores - 1), 1.0)
        return float(z), float(same.mean()), float(same.mean() / max(scores.mean() * (1 + slack), 1e-300))
    chance = later.table[before] if later.table.ndim == 1 else later.table[np.arange(len(same)), before]
    return float(_z_scores(same.sum() - chance.sum(), chance @ (1 - chance), 1.0)), same.mean(), chance.mean()


def _column_sums(plays: _Plays, column: Floats, ordered: Floats, categorical: bool) -> Floats:
    """For each category, or else for the rows on either side of each quantile. Missing cells are a group too."""
    missing = np.isnan(column)
    if categorical:
        bins = np.where(missing, 0, column + 2).astype(np.intp)
        return plays.sums(bins, int(bins.max()) + 1)
    known = ordered[: len(column) - np.count_nonzero(missing)]
    cuts = np.unique(known[np.arange(_BINS) * len(known) // _BINS]) if len(known) else known
    bins = np.where(missing, len(cuts) + 1, np.sum([column > cut for cut in cuts], axis=0, dtype=np.int8))
    sums = plays.sums(bins.astype(np.intp), len(cuts) + 2)
    below = sums[:, :-1].cumsum(axis=1)
    return np.concatenate([below[:, :-1], below[:, -1:] - below[:, :-1], sums[:, -1:]], axis=1)


class DesignCheck:
    """Give a log to `add`, whole or in pieces, then read `failures`. Memory does not grow with the rows.

    >>> check = DesignCheck(["a", "b"])
    >>> check.add(np.repeat([0, 1], [4700, 5300]), np.full(10_000, 0.5))
    >>> [failure.name for failure in check.failures()]
    ['counts']
    """

    def __init__(self, actions: Sequence[Any], *, adaptive: bool = False, estimated: bool = False) -> None:
        self.actions, self._adaptive, self._estimated = tuple(actions), adaptive, estimated
        self._counts: dict[str, Floats] = {}  # for each way of counting: observed, expected, variance, slack
        self._step = 0.0
        self._found: list[tuple[float, FailedCheck]] | None = None
        self._by_unit: bool | None = None
        self._seen_units = np.zeros(0, bool)

    def add(
        self,
        action: Codes,
        propensity: Floats,
        *,
        probabilities: Floats | None = None,
        available: NDArray[np.bool_] | None = None,
        weights: Floats | None = None,
        units: Codes | None = None,
        context: Floats | None = None,
        columns: Sequence[str] = (),
        categorical: Sequence[bool] = (),
    ) -> None:
        """`context` has the named `columns`, categories as codes. Only the first piece that has one is searched."""
        if not len(action) or len(self.actions) < 2:
            return
        plays, rows = self._plays(action, propensity, probabilities, available, weights, units)
        if not len(plays.action):
            return
        if not self._estimated:
            self._count(plays)
        if context is not None and len(columns) and self._found is None:
            sample = self._sample(len(plays.action), min(_SAMPLED_ROWS, max(_SAMPLED_CELLS // len(columns), 2_000)))
            values = context.take(sample if rows is None else rows[sample], axis=0)
            self._found = list(self._search(plays.take(sample), values, columns, categorical))

    def _plays(
        self,
        action: Codes,
        propensity: Floats,
        table: Floats | None,
        available: NDArray[np.bool_] | None,
        weights: Floats | None,
        units: Codes | None,
    ) -> tuple[_Plays, NDArray[np.intp] | None]:
        """The plays that were drawn independently, and their rows if that is not all of them."""
        if table is None and not self._estimated:
            table = _implied_table(action, propensity, len(self.actions))
        plays = _Plays(len(self.actions), action, propensity, table, available, weights)
        rows = None if units is None else self._independent_rows(plays, units)
        return plays if rows is None else plays.take(rows), rows

    def group_failure(
        self,
        column: str,
        groups: Codes,
        action: Codes,
        propensity: Floats,
        *,
        probabilities: Floats | None = None,
        available: NDArray[np.bool_] | None = None,
        weights: Floats | None = None,
        units: Codes | None = None,
    ) -> FailedCheck | None:
        """The test of a context column, on all rows, for the groups that a log is to be compared within."""
        plays, rows = self._plays(action, propensity, probabilities, available, weights, units)
        sums = plays.sums(groups if rows is None else groups[rows], int(groups.max()) + 1)
        if plays.table is not None:  # rows that leave one group enter another, so each is set against the rest
            observed, expected, variance = sums
            share = expected / np.maximum(expected.sum(axis=0), 1e-300)
            noise = (1 - share) ** 2 * variance + share**2 * (variance.sum(axis=0) - variance)
            sums = np.array([observed, share * observed.sum(axis=0), noise])
        p_value = _p_value(*_largest_excess(plays, sums, tuning.ESTIMATED_PROPENSITY_SLACK * self._estimated))
        if p_value >= FALSE_ALARM_RATE / 3:
            return None
        message = (
            f"No verdict for the groups: {column} predicts the action better than the propensities do "
            f"({_p_text(p_value)}). If it was measured after the action, each action has other people in a group, and "
            "their difference is no effect: group by a column that was known before, or report this one with "
            "--guardrail. If it was known before, the propensities are wrong within its groups."
        )
        return FailedCheck("groups", message, (column,), p_value)

    def _sample(self, rows: int, most: int) -> NDArray[np.intp]:
        """In random order, since a sound file may be sorted by action; on an adaptive log, in the order of decision."""
        sample = np.random.default_rng(0).choice(rows, min(rows, most), replace=False)
        return np.sort(sample) if self._adaptive else sample

    def _independent_rows(self, plays: _Plays, units: Codes) -> NDArray[np.intp] | None:
        """Each unit's first row if actions were drawn for units, and None if they were drawn for rows."""
        if self._by_unit is None:
            sample = self._sample(len(units), 10 * _SAMPLED_ROWS)
            z, agreeing, due = _repeats(plays.take(sample), units[sample])
            self._by_unit = z > 3 or agreeing == 1 or not due  # with no unit seen twice, the safe choice
        if not self._by_unit:
            return None
        codes, first = np.unique(units, return_index=True)
        self._seen_units = np.pad(self._seen_units, (0, max(int(codes[-1]) + 1 - len(self._seen_units), 0)))
        new = ~self._seen_units[codes]
        self._seen_units[codes] = True
        return np.sort(first[new])

    def _count(self, plays: _Plays) -> None:
        observed, expected, variance = plays.sums()[:, 0]
        slack, table = np.zeros(plays.actions), plays.table
        if table is not None and table.ndim == 1 and np.ptp(table):
            slack = _rounding(table) * expected.sum()
        parts = {"inverse" if table is None else "plays": (observed, expected, variance, slack)}
        if table is None and plays.available is None:
            # A shortfall of one action may be missing support, but an excess of all the others together cannot be.
            weights = 1.0 if plays.weights is None else plays.weights
            scores, due = weights * plays.inverse(), (plays.actions - 1) * weights
            squares = np.bincount(plays.action, scores * (scores - 2 * due), plays.actions)
            noise = squares.sum() - squares + np.square(np.broadcast_to(due, len(scores))).sum()
            parts["others"] = (observed.sum() - observed, expected.sum() - expected, noise, slack)
        for name, part in parts.items():
            self._counts[name] = self._counts.get(name, 0.0) + np.array(part)
        self._step = max(self._step, plays.largest_step)

    def _counts_failure(self) -> Iterator[tuple[float, FailedCheck]]:
        tests = sum(2 if name == "plays" and len(self.actions) > 2 else 1 for name in self._counts) * len(self.actions)
        for name, (observed, expected, variance, slack) in self._counts.items():
            excess = np.abs(observed - expected) if name == "plays" else observed - expected
            z = _z_scores(excess - slack, variance, self._step * (len(self.actions) - 1 if name == "others" else 1))
            at = int(z.argmax())
            label, p_value = self.actions[at], _p_value(z[at], tests)
            if name == "plays":
                fact = f"action {label} has {observed[at]:,.0f} rows where {expected[at]:,.0f} were due"
            else:
                who = f"action {label} is" if name == "inverse" else f"all actions but {label} are"
                fact = f"{who} {observed[at] / max(expected[at], 1e-300) - 1:.1%} more common than was due"
            message = (
                f"The counts of the actions contradict the propensities: {fact} ({_p_text(p_value)}). Rows were lost "
                "or filtered out after the action, the propensities are wrong, or actions were drawn for whole groups "
                "of rows. Restore the rows, correct --propensity, or name the groups with --unit."
            )
            yield float(z[at]), FailedCheck("counts", message, (), p_value)

    def _search(
        self, plays: _Plays, values: Floats, columns: Sequence[str], categorical: Sequence[bool]
    ) -> Iterator[tuple[float, FailedCheck]]:
        by_column = np.ascontiguousarray(values.T)
        ordered = np.sort(by_column, axis=1)
        if not self._estimated:  # estimated propensities follow the context by construction
            yield _context_failure(plays, by_column, ordered, columns, categorical)
        distinct = 1 + np.count_nonzero(ordered[:, 1:] > ordered[:, :-1], axis=1)
        slack = tuning.ESTIMATED_PROPENSITY_SLACK if self._estimated else 0.0
        yield from _independence_failure(plays, by_column, distinct, columns, slack)

    def failures(self) -> list[FailedCheck]:
        """The failed checks. One fault often trips several, so only the one with the strongest evidence is given."""
        found = [*self._counts_failure(), *(self._found or ())]
        failed = [(z, check) for z, check in found if check.p_value < FALSE_ALARM_RATE / 3]
        # A bin can hold nearly all rows, and then only repeats what the counts say.
        return [max(failed, key=lambda pair: pair[0] + (pair[1].name == "counts"))[1]] if failed else []


def _largest_excess(plays: _Plays, sums: Floats, slack: float = 0.0) -> tuple[float, int]:
    """The largest z score of any action in any group, and the number of tests that it is the largest of."""
    observed, expected, variance = sums
    two_sided = plays.table is not None and plays.actions > 2
    excess = np.abs(observed - expected) if two_sided else observed - expected
    z = _z_scores(excess - slack * expected, variance, plays.largest_step).max()
    return float(z), int(np.count_nonzero(expected)) * (1 + two_sided)


def _context_failure(
    plays: _Plays, by_column: Floats, ordered: Floats, columns: Sequence[str], categorical: Sequence[bool]
) -> tuple[float, FailedCheck]:
    z, tests = np.zeros(len(columns)), 0
    for at, column in enumerate(by_column):
        z[at], tried = _largest_excess(plays, _column_sums(plays, column, ordered[at], categorical[at]))
        tests += tried
    named = tuple(columns[at] for at in np.argsort(-z) if _p_value(z[at], tests) < FALSE_ALARM_RATE / 3)
    p_value = _p_value(z.max(), tests)
    message = (
        f"The context predicts the action better than the propensities do, through {listing(named)} "
        f"({_p_text(p_value)}). Leave out any column that was measured after the action (--exclude). If it was known "
        "before, the propensities are wrong (try --propensity estimate), or actions were drawn for whole groups of "
        "rows (name them with --unit)."
    )
    return float(z.max()), FailedCheck("context", message, named, p_value)


def _independence_failure(
    plays: _Plays, by_column: Floats, distinct: Codes, columns: Sequence[str], slack: float
) -> Iterator[tuple[float, FailedCheck]]:
    """Rows with one whole context, as of one user; then rows with one value of a column, as of one school."""
    rows, keys = by_column.shape[1], {}
    if distinct.max() < rows:
        multipliers = np.random.default_rng(0).integers(0, 2**63, (len(columns), 1), np.uint64) * 2 + 1
        bits = (by_column + 0.0).view(np.uint64)
        whole = ((bits ^ bits >> 32) * multipliers).sum(axis=0)
        if distinct.max() >= _MANY_VALUES or len(np.unique(whole)) >= _MANY_VALUES:
            keys[""] = whole
    keys |= {
        columns[at]: by_column[at] for at in np.flatnonzero((distinct >= _MANY_VALUES) & (distinct < rows)).tolist()
    }
    found = {name: _repeats(plays, key, slack) for name, key in keys.items()}
    if found:
        name = max(found, key=lambda name: found[name][0] + (not name))
        z, agreeing, due = found[name]
        p_value, alike = _p_value(z, len(found)), f"one value of {name}" if name else "one context"
        message = (
            f"The rows are not independent: those with {alike} share their action in {agreeing:.0%} of pairs, where "
            f"{due:.0%} was due ({_p_text(p_value)}). Name the column of the user, school or other unit that actions "
            f"were drawn for, with --unit.{f' If {name} was measured after the action, use --exclude.' if name else ''}"
        )
        yield z, FailedCheck("independence", message, (name,) if name else (), p_value)
