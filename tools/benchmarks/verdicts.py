"""The users that `Winner` needs for 80% power, beside three other tests on the same rows.

The others read the log of an even split: Welch's test at the end, an O'Brien-Fleming design with 14 looks, and
GrowthBook's sequential test at its default tuning, looked at as often. They compare users' totals, after CUPED where
there is a covariate. Like `Winner`, each must put the best action ahead of every rival, one-sided at 5% over the number
of actions. A seed gives every method the same visitors, and with two actions the very same rows.

These are counts, so they do not depend on the machine.
"""

from dataclasses import dataclass

import numpy as np
from gbstats.frequentist.tests import SequentialConfig, SequentialTwoSidedTTest
from gbstats.models.statistics import SampleMeanStatistic
from scipy.stats import binom, norm

import banditsim as bs
from banditsim import worlds
from banditsim.online.simulation.replicate import run_replications

POWER = 0.8
ERROR = 0.05
LOOKS = 14
GRID = 10 * LOOKS  # points at which a log is summed, up to the fixed test's size
REACH = 2.6  # the length of a log, over that size
AGENTS = ("ab", "toptwo", "ts", "ucb", "eg")
NULL_RUNS = 200
RESAMPLES = 50


@dataclass
class Case:
    """The last action is the best. `size` is roughly the decisions that the fixed test needs."""

    name: str
    world: worlds.World
    size: int
    runs: int
    target: float
    agent: str = "ab"

    @property
    def one_sided_error(self):
        return ERROR / len(self.world.actions)

    def grid(self):
        return self.size / GRID * np.arange(1, round(REACH * GRID) + 1)


def cases():
    revenue = worlds.Rates([2.0, 2.4], noise=worlds.LogNormal(0.8, basket=20))
    returning = worlds.Returning(worlds.Rates([0.1, 0.125]), users=25, visits=4)
    effects = np.array([0, 0.06])
    predicted = worlds.Function(context=lambda rng, n: rng.normal(size=(n, 1)), mean=lambda x: x + effects, noise=1.0)
    ten = worlds.Rates([0.05] * 5 + [0.06, 0.06, 0.07, 0.075, 0.09])
    return [
        Case("Clicks, 5% against 6%", worlds.Rates([0.05, 0.06]), 16_300, 600, 1.15),
        Case("Revenue, 2.0 against 2.4", revenue, 15_500, 600, 1.15),
        Case("Sticky users, 10% against 12.5%", returning, 14_000, 400, 1.15),
        Case("A covariate that explains half, against CUPED", predicted, 8_700, 600, 1.15),
        Case("Four at 5% and one at 6%, `TopTwo`", worlds.Rates([0.05] * 4 + [0.06]), 73_000, 100, 1.0, "toptwo"),
        Case("Ten from 5% to 9%, the second at 7.5%, `TopTwo`", ten, 80_000, 80, 0.35, "toptwo"),
    ]


def simulate(case, agent, seed, **options):
    return bs.simulate(case.world, agent, seed=seed, sticky=case.world.has_units, **options)


def even_split_sums(case, seed):
    """Each action's count of users, and the sum and the sum of squares of their outcomes, at each point of the grid."""
    grid = case.grid()
    log = simulate(case, "ab", seed, steps=int(grid[-1])).log
    arrival = np.arange(len(log))
    outcome = log.reward
    if case.world.has_units:
        _, arrival, user = np.unique(log.unit_index, return_index=True, return_inverse=True)
        outcome = np.bincount(user, log.reward)
    if case.world.features:
        covariate = log.context.values[:, 0]
        outcome = outcome - np.cov(covariate, outcome)[0, 1] / covariate.var() * covariate
    shape = len(case.world.actions), len(grid)
    cell = log.action_index[arrival].astype(np.int64) * len(grid) + grid.searchsorted(arrival, "right")
    return [np.bincount(cell, outcome**power, np.prod(shape)).reshape(shape).cumsum(axis=1) for power in range(3)]


def least_z(sums):
    """Welch's statistic of the best action against its closest rival, for each run and point."""
    count, total, squares = sums.swapaxes(0, 1)
    with np.errstate(all="ignore"):
        mean = total / count
        variance = (squares / count - mean**2) / (count - 1)
        return np.nan_to_num((mean[:, -1:] - mean[:, :-1]) / np.sqrt(variance[:, -1:] + variance[:, :-1])).min(axis=1)


def obrien_fleming_wins(case, z):
    """For each run, whether it wins with each multiple of `LOOKS` points as its last."""
    fractions = np.arange(1, LOOKS + 1) / LOOKS
    paths = np.random.default_rng(0).normal(size=(400_000, LOOKS)).cumsum(axis=1) / np.sqrt(LOOKS)
    boundary = np.quantile(paths.max(axis=1), 1 - case.one_sided_error) / np.sqrt(fractions)
    gaps = range(1, z.shape[1] // LOOKS + 1)
    return np.column_stack([(z[:, gap - 1 :: gap][:, :LOOKS] > boundary).any(axis=1) for gap in gaps])


def growthbook_wins(case, sums):
    """Whether one run has won by each look."""
    config = SequentialConfig(alpha=2 * case.one_sided_error, difference_type="absolute")
    looks = sums[..., GRID // LOOKS - 1 :: GRID // LOOKS].transpose(2, 1, 0).tolist()
    for place, actions in enumerate(looks):
        *rivals, best = (SampleMeanStatistic(n=int(n), sum=total, sum_squares=squares) for n, total, squares in actions)
        if all(SequentialTwoSidedTTest(rival, best, config).confidence_interval[0] > 0 for rival in rivals):
            return np.arange(len(looks)) >= place
    return np.zeros(len(looks), bool)


def decisions_for_power(sizes, wins):
    """From a straight line through the normal quantiles of the powers near the target, against the root of the size."""
    power = wins.mean(axis=0)
    near = np.abs(power - POWER) < 0.12
    if power.max() < POWER or len(np.unique(power[near])) < 2:
        return np.nan
    return np.polyval(np.polyfit(norm.ppf(power[near]), np.sqrt(sizes[near]), 1), norm.ppf(POWER)) ** 2


def our_wins(case, horizon, seeds):
    monitors = [bs.monitors.Winner(horizon=horizon)]
    runs = (simulate(case, case.agent, seed, monitors=monitors, log=False) for seed in seeds)
    return np.array([run.stopped == "winner" and run.winner == case.world.actions[-1] for run in runs])


def corrected(case, horizon, wins):
    """The horizon that would have given the target power, from one that came near it."""
    critical = norm.isf(case.one_sided_error)
    return horizon * ((critical + norm.ppf(POWER)) / (critical + norm.ppf(np.clip(wins.mean(), 0.2, 0.99)))) ** 2


def measure(case):
    """The fixed test's decisions, those of the other three over that, and the standard error of our ratio."""
    seeds = range(case.runs)
    sums = np.array([even_split_sums(case, seed) for seed in seeds])
    grid = case.grid()
    z = least_z(sums)
    fixed_wins = z > norm.isf(case.one_sided_error)
    fixed = decisions_for_power(grid, fixed_wins)
    grouped = decisions_for_power(grid[LOOKS - 1 :: LOOKS], obrien_fleming_wins(case, z))
    looks = grid[GRID // LOOKS - 1 :: GRID // LOOKS]
    growthbook = decisions_for_power(looks, np.array([growthbook_wins(case, run) for run in sums]))
    horizon = round(case.target * fixed)
    wins = our_wins(case, horizon, seeds)
    if abs(wins.mean() - POWER) > 0.06:
        horizon = round(corrected(case, horizon, wins))
        wins = our_wins(case, horizon, seeds)
    resamples = np.random.default_rng(0).integers(case.runs, size=(RESAMPLES, case.runs))
    ratios = [corrected(case, horizon, wins[some]) / decisions_for_power(grid, fixed_wins[some]) for some in resamples]
    return fixed, grouped / fixed, growthbook / fixed, corrected(case, horizon, wins) / fixed, np.nanstd(ratios)


def false_winners(case, agent):
    alike = worlds.ScaledEffects(case.world, 0.0)
    options = {"monitors": [bs.monitors.Winner(horizon=case.size)], "sticky": alike.has_units}
    runs = run_replications(alike, agent, range(NULL_RUNS), figures=(), truth=False, **options)
    return int(np.sum(runs["stopped"] == "winner"))


def evenly_spaced_ten():
    """A million rows a run are too many, so this one comes from `plan`, which gives the same monitor counts of rows."""
    found = bs.plan(rates=np.linspace(0.05, 0.09, 10), per_day=1_000, designs=["toptwo"], replications=300).durations[0]
    return 1_000 * found.days_needed, found.days / found.days_needed


def target_cell(ratio, target):
    return f"{target:g}{'' if ratio <= target else ' (missed)'}"


def report():
    """Print the tables, and give the number of targets missed."""
    missed = 0
    print("| Case | Runs | Fixed test, decisions | O'Brien-Fleming | GrowthBook | Ours | Target |\n" + "|---" * 7 + "|")
    for case in cases():
        fixed, grouped, growthbook, ours, error = measure(case)
        peers = " | ".join(f"{ratio:.2f}" if ratio > 0 else f"over {REACH:g}" for ratio in (grouped, growthbook))
        cells = f"{case.runs} | {fixed:,.0f} | {peers} | {ours:.2f} ± {error:.2f} | {target_cell(ours, case.target)}"
        print(f"| {case.name} | {cells} |", flush=True)
        missed += not ours <= case.target
    fixed, ours = evenly_spaced_ten()
    cells = f"300 | {fixed:,.0f} | | | {ours:.2f} | {target_cell(ours, 0.35)}"
    print(f"| Ten evenly spaced from 5% to 9%, `TopTwo`, by `plan` | {cells} |")
    missed += ours > 0.35

    print(f"\n| False winners in {NULL_RUNS} runs | {' | '.join(AGENTS)} |\n" + "|---" * (1 + len(AGENTS)) + "|")
    for case in cases()[:4]:
        counts = np.array([false_winners(case, agent) for agent in AGENTS])
        fails = binom.sf(counts - 1, NULL_RUNS, ERROR) < 0.002  # more than chance explains, in twenty cells
        cells = (
            f"{count / NULL_RUNS:.1%}{' (missed)' * bool(fail)}" for count, fail in zip(counts, fails, strict=True)
        )
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
        missed += int(fails.sum())
    return missed
