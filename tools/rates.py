"""Rates over simulated logs or runs, each with the target that it must meet, and the calibration tools' tables."""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

LEAST_COVERAGE = 0.92
MOST_ERRORS = 0.05
CHANCE = 0.002  # that a rate which is right on its target is called a failure; a run has about a hundred rates


def holds(interval, truth):
    """Whether an interval holds the truth, or None if a bound is withheld."""
    if interval.lower is None or interval.upper is None:
        return None
    return interval.lower - 1e-9 <= truth <= interval.upper + 1e-9


@dataclass
class Rate:
    """How often something happened in one cell. Logs in which nothing was claimed are None, and are counted apart."""

    cell: str
    figure: str
    outcomes: list
    least: float = 0.0
    most: float = 1.0

    @classmethod
    def of_coverage(cls, cell, figure, outcomes):
        return cls(cell, figure, list(outcomes), least=LEAST_COVERAGE)

    @classmethod
    def of_errors(cls, cell, figure, outcomes):
        return cls(cell, figure, list(outcomes), most=MOST_ERRORS)

    @property
    def claims(self):
        return sum(outcome is not None for outcome in self.outcomes)

    @property
    def count(self):
        return sum(bool(outcome) for outcome in self.outcomes)

    @property
    def share(self):
        return self.count / self.claims if self.claims else np.nan

    @property
    def withheld(self):
        return 1 - self.claims / len(self.outcomes)

    @property
    def fails(self):
        """Whether it misses its target by more than Monte Carlo error."""
        too_low = binom.cdf(self.count, self.claims, self.least) < CHANCE
        too_high = binom.sf(self.count - 1, self.claims, self.most) < CHANCE
        return bool(too_low or too_high)


def pooled(rates):
    """One rate for each figure, over all cells."""
    found = {}
    for rate in rates:
        found.setdefault(rate.figure, Rate("all cells", rate.figure, [], rate.least, rate.most))
        found[rate.figure].outcomes += rate.outcomes
    return list(found.values())


def print_table(columns, rows):
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def print_cells(rates):
    rows = [
        [rate.cell, rate.figure, rate.claims, f"{rate.share:.1%}{' (fails)' * rate.fails}", f"{rate.withheld:.0%}"]
        for rate in rates
    ]
    print_table(["Cell", "Figure", "Logs", "Rate", "Withheld"], rows)


def print_summary(rates, fewest_claims=100):
    """The lowest and highest cells are among those that made enough claims to say."""
    rows = []
    for whole in pooled(rates):
        cells = [rate for rate in rates if rate.figure == whole.figure]
        shares = [rate.share for rate in cells if rate.claims >= min(fewest_claims, len(rate.outcomes))] or [np.nan]
        figures = (whole.share, min(shares), max(shares), whole.withheld)
        rows.append([whole.figure, len(cells), *(f"{figure:.1%}" for figure in figures)])
    print_table(["Figure", "Cells", "All logs", "Lowest cell", "Highest cell", "Withheld"], rows)


def failures(rates):
    return [f"{rate.cell}: {rate.figure} is {rate.share:.1%}" for rate in [*rates, *pooled(rates)] if rate.fails]


def finish(failed):
    """Exit with 1 if anything failed."""
    for failure in failed:
        print(f"Failed: {failure}")
    print(f"{len(failed)} checks failed.")
    sys.exit(1 if failed else 0)
