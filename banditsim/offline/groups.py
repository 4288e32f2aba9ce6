"""Dividing a log's rows by a column: into segments to compare within, or into the sites or periods that it spans."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.errors import InputError, listing
from banditsim.interval import format_number
from banditsim.limits import check_limit
from banditsim.stats.crossfit import Rows
from banditsim.stats.sums import Codes, Floats

MOST_SEGMENTS = 200
MOST_SITES = 1_000
FEWEST_SITES = 4
_MOST_NUMBERS = 31  # a column of segments with more is cut at its quartiles
_ROWS_OF_A_LABEL = 10  # numbers that recur less often than this, on average, are times and not the names of sites
_EQUAL_PERIODS = 12
_DAY = 86_400
_NUMPY_UNITS = {"year": "Y", "month": "M", "day": "D", "hour": "h"}


@dataclass(frozen=True)
class Grouping:
    """`codes` has each row's position in `labels`, or -1 for an empty cell. `noun` says what one group is."""

    column: str
    codes: Codes
    labels: tuple[Any, ...]
    noun: str = "group"

    def take(self, rows: Any) -> "Grouping":
        return Grouping(self.column, self.codes[rows], self.labels, self.noun)

    def groups(self) -> list[tuple[Any, Rows]]:
        """Each label that occurs, with its rows. Rows with an empty cell come last, under None."""
        codes = np.where(self.codes < 0, len(self.labels), self.codes)
        ends = np.cumsum(np.bincount(codes, minlength=len(self.labels) + 1))
        parts = np.split(np.argsort(codes, kind="stable"), ends[:-1])
        return [(label, rows) for label, rows in zip((*self.labels, None), parts, strict=True) if len(rows)]


def _numbers(log: Log, column: str) -> Floats | None:
    try:
        return log.metric(column)
    except InputError:  # it holds text, or is not there, which `Log.groups` will say
        return None


def _ranges(column: str, numbers: Floats, cuts: Floats, noun: str) -> Grouping:
    ends = [format_number(cut, np.ptp(cuts) / 1000) for cut in cuts.tolist()]
    middle = (f"over {low}, up to {high}" for low, high in pairwise(ends))
    labels = (f"up to {ends[0]}", *middle, f"over {ends[-1]}")
    return Grouping(column, np.where(np.isnan(numbers), -1, np.searchsorted(cuts, numbers)), labels, noun)


def segments(log: Log, column: str) -> Grouping:
    """The values of a column, or for a number with many values, its quarters."""
    numbers = _numbers(log, column)
    if numbers is not None and len(np.unique(numbers)) > _MOST_NUMBERS:
        quartiles = np.nanquantile(numbers, [0.25, 0.5, 0.75], method="lower")
        return _ranges(column, numbers, np.unique(quartiles), "group")
    codes, labels = log.groups(column)
    check_limit(f"Groups in {column!r}", len(labels), MOST_SEGMENTS, "Give --by a column with fewer values.")
    return Grouping(column, codes, labels)


def _seconds(log: Log, column: str) -> Floats | None:
    """The column as times, if it holds dates."""
    table = log.table
    if table is None or not table.has(column) or not table.column(table.find(column)).holds_dates():
        return None
    return table.seconds(table.find(column))


def _period_starts(seconds: Floats, noun: str) -> Any:
    moments = seconds.astype(np.int64).astype("datetime64[s]")
    if noun == "quarter":
        months = moments.astype("datetime64[M]")
        return months - months.astype(np.int64) % 3
    if noun == "week":
        days = moments.astype("datetime64[D]")
        return days - (days.astype(np.int64) + 3) % 7  # back to Monday; 1 January 1970 was a Thursday
    return moments.astype(f"datetime64[{_NUMPY_UNITS[noun]}]")


def _calendar_periods(column: str, seconds: Floats) -> Grouping:
    """The longest periods of the calendar of which the log spans enough. Each is labelled by its start."""
    nouns = ["year", "quarter", "month", "week", "day"]
    if (seconds % _DAY).any():
        nouns.append("hour")
    for noun in nouns:
        starts, codes = np.unique(_period_starts(seconds, noun), return_inverse=True)
        if len(starts) >= tuning.WANTED_PERIODS:
            break
    return Grouping(column, codes, tuple(np.datetime_as_string(starts).tolist()), noun)


def sites_or_periods(log: Log, column: str) -> Grouping:
    """The values of a column of sites. Dates are cut into periods of the calendar, and other times into equal ones."""
    numbers = _numbers(log, column)
    seconds = _seconds(log, column) if numbers is None else None
    if seconds is not None:
        found = _calendar_periods(column, seconds)
    elif numbers is not None and len(np.unique(numbers)) > max(len(log) / _ROWS_OF_A_LABEL, _MOST_NUMBERS):
        cuts = np.linspace(np.nanmin(numbers), np.nanmax(numbers), _EQUAL_PERIODS + 1)[1:-1]
        found = _ranges(column, numbers, cuts, "period")
    else:
        codes, labels = log.groups(column)
        check_limit(f"Groups in {column!r}", len(labels), MOST_SITES, "Give --across a column of larger groups.")
        found = Grouping(column, codes, labels)
    check_enough_groups(column, [label for label, _ in found.groups() if label is not None], "")
    return found


def check_enough_groups(column: str, labels: list[Any], which: str) -> None:
    """`which` narrows the groups down, as in " with an estimate"."""
    if len(labels) < FEWEST_SITES:
        named = f" ({listing(labels)})" if labels else ""
        raise InputError(
            f"--across needs at least {FEWEST_SITES} groups to learn how much they differ, and {column!r} has only "
            f"{len(labels)}{which}{named}. Use a column with more sites or periods, or see each group with --by."
        )
