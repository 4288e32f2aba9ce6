"""Checks that need a log's context: does a column predict the action, and are the rows independent?

They test the plays in the bins of each context column, and among the rows whose context has been seen before. A
random sample of the rows bounds their time.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.errors import listing
from banditsim.stats.plays import FailedCheck, Plays, p_text, p_value_of, z_scores
from banditsim.stats.sums import Codes, Floats

_SAMPLED_ROWS = 40_000
_SAMPLED_CELLS = 1_000_000
_BINS = 8
_MANY_VALUES = 10  # a column with fewer is judged by its bins alone


def sampled_rows(rows: int, adaptive: bool, most: int = _SAMPLED_ROWS) -> NDArray[np.intp]:
    """In random order, since a sound file may be sorted by action; on an adaptive log, in the order of decision."""
    sample = np.random.default_rng(0).choice(rows, min(rows, most), replace=False)
    return np.sort(sample) if adaptive else sample


def is_drawn_by_unit(plays: Plays, units: Codes, adaptive: bool) -> bool:
    """Whether units keep their action, and do not draw afresh. With no unit seen twice, that is the safe answer."""
    sample = sampled_rows(len(units), adaptive, 10 * _SAMPLED_ROWS)
    z, agreeing, due = _repeats(plays.take(sample), units[sample])
    return bool(z > 3 or agreeing == 1 or not due)


def context_failures(
    plays: Plays,
    context: Floats,
    columns: Sequence[str],
    categorical: Sequence[bool],
    *,
    adaptive: bool,
    estimated: bool,
    has_units: bool,
) -> list[FailedCheck]:
    """The failed check with the strongest evidence, if there is one. `context` has categories as codes."""
    most = min(_SAMPLED_ROWS, max(_SAMPLED_CELLS // len(columns), 2_000))
    sample = sampled_rows(len(plays.action), adaptive, most)
    plays = plays.take(sample)
    by_column = np.ascontiguousarray(context.take(sample, axis=0).T)
    ordered = np.sort(by_column, axis=1)
    distinct = 1 + np.count_nonzero(ordered[:, 1:] > ordered[:, :-1], axis=1)
    slack = tuning.ESTIMATED_PROPENSITY_SLACK if estimated else 0.0
    found = list(_independence_failure(plays, by_column, distinct, columns, slack, has_units))
    if not estimated:  # estimated propensities follow the context by construction
        found.append(_context_failure(plays, by_column, ordered, columns, categorical))
    failed = [(z, check) for z, check in found if check.p_value < tuning.FALSE_ALARM_RATE]
    return [max(failed, key=lambda pair: pair[0])[1]] if failed else []


def id_failures(plays: Plays, ids: Mapping[str, Codes], estimated: bool) -> list[FailedCheck]:
    """The test of independence, for columns of ids that have no role. A row with no id has the code -1.

    A column with too few ids to be the units of an experiment is passed over: it may name variants of the actions.
    """
    slack = tuning.ESTIMATED_PROPENSITY_SLACK * estimated
    for name, codes in ids.items():
        named = np.flatnonzero(codes >= 0)
        if len(np.unique(codes[named])) < tuning.LEAST_UNITS * plays.actions:
            continue
        z, agreeing, due = _repeats(plays.take(named), codes[named], slack)
        p_value = p_value_of(z, len(ids))
        if p_value < tuning.FALSE_ALARM_RATE:
            advice = (
                f"If {name} names users, give it as --unit. If it names decisions, and some were exported twice, give "
                "it as --id. If the action determined it, name the --context, and leave it out with --exclude."
            )
            return [_not_independent(name, agreeing, due, p_value, advice)]
    return []


def group_failure(plays: Plays, column: str, groups: Codes, estimated: bool) -> FailedCheck | None:
    """The test of a context column, on all rows, for the groups that a log is to be compared within."""
    sums = plays.sums(groups, int(groups.max()) + 1)
    if plays.table is not None:  # rows that leave one group enter another, so each is set against the rest
        observed, expected, variance = sums
        share = expected / np.maximum(expected.sum(axis=0), 1e-300)
        noise = (1 - share) ** 2 * variance + share**2 * (variance.sum(axis=0) - variance)
        sums = np.array([observed, share * observed.sum(axis=0), noise])
    p_value = p_value_of(*_largest_excess(plays, sums, tuning.ESTIMATED_PROPENSITY_SLACK * estimated))
    if p_value >= tuning.FALSE_ALARM_RATE:
        return None
    message = (
        f"No verdict for the groups: {column} predicts the action better than the propensities do "
        f"({p_text(p_value)}). If it was measured after the action, each action has other people in a group, and "
        "their difference is no effect: group by a column that was known before, or report this one with "
        "--guardrail. If it was known before, the propensities are wrong within its groups."
    )
    return FailedCheck("groups", message, (column,), p_value)


def _repeats(plays: Plays, keys: NDArray[Any], slack: float = 0.0) -> tuple[float, float, float]:
    """Each row beside the last one with its key: the z score, and the shares that agree and were expected to."""
    order = np.argsort(keys, kind="stable")
    again = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    if not len(again):
        return 0.0, 0.0, 0.0
    later = plays.take(order[again + 1])
    before = plays.action[order[again]]
    same = later.action == before
    if later.table is None:
        scores = same * later.inverse() / (1 + slack)
        z = z_scores(scores.sum() - len(same), scores @ np.abs(scores - 1), 1.0)
        return float(z), float(same.mean()), float(same.mean() / max(scores.mean() * (1 + slack), 1e-300))
    chance = later.table[before] if later.table.ndim == 1 else later.table[np.arange(len(same)), before]
    return float(z_scores(same.sum() - chance.sum(), chance @ (1 - chance), 1.0)), same.mean(), chance.mean()


def _column_sums(plays: Plays, column: Floats, ordered: Floats, categorical: bool) -> Floats:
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


def _largest_excess(plays: Plays, sums: Floats, slack: float = 0.0) -> tuple[float, int]:
    """The largest z score of any action in any group, and the number of tests that it is the largest of."""
    observed, expected, variance = sums
    two_sided = plays.table is not None and plays.actions > 2
    excess = np.abs(observed - expected) if two_sided else observed - expected
    z = z_scores(excess - slack * expected, variance, plays.largest_step).max()
    return float(z), int(np.count_nonzero(expected)) * (1 + two_sided)


def _context_failure(
    plays: Plays, by_column: Floats, ordered: Floats, columns: Sequence[str], categorical: Sequence[bool]
) -> tuple[float, FailedCheck]:
    z = np.zeros(len(columns))
    tests = 0
    for at, column in enumerate(by_column):
        z[at], tried = _largest_excess(plays, _column_sums(plays, column, ordered[at], categorical[at]))
        tests += tried
    named = tuple(columns[at] for at in np.argsort(-z) if p_value_of(z[at], tests) < tuning.FALSE_ALARM_RATE)
    p_value = p_value_of(z.max(), tests)
    message = (
        f"The context predicts the action better than the propensities do, through {listing(named)} "
        f"({p_text(p_value)}). Leave out any column that was measured after the action (--exclude). If it was known "
        "before, the propensities are wrong (try --propensity estimate), or actions were drawn for whole groups of "
        "rows (name them with --unit)."
    )
    return float(z.max()), FailedCheck("context", message, named, p_value)


def _independence_failure(
    plays: Plays, by_column: Floats, distinct: Codes, columns: Sequence[str], slack: float, has_units: bool
) -> Iterator[tuple[float, FailedCheck]]:
    """Rows with one whole context, as of one user; then rows with one value of a column, as of one school."""
    rows = by_column.shape[1]
    keys = {}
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
        p_value = p_value_of(z, len(found))
        advice = "Name the column of the user, school or other unit that actions were drawn for, with --unit."
        if has_units:
            advice = "If actions were drawn for larger groups than the units, give that column as the unit."
        if name:
            advice += f" If {name} was measured after the action, leave it out with --exclude."
        yield z, _not_independent(name, agreeing, due, p_value, advice)


def _not_independent(column: str, agreeing: float, due: float, p_value: float, advice: str) -> FailedCheck:
    alike = f"one value of {column}" if column else "one context"
    message = (
        f"The rows are not independent: those with {alike} share their action in {agreeing:.0%} of pairs, where "
        f"{due:.0%} was due ({p_text(p_value)}). {advice}"
    )
    return FailedCheck("independence", message, (column,) if column else (), p_value)
