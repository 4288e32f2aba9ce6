"""Do the online intervals cover, and do monitors stop rightly and soon, in settings that nobody chose?

    python tools/calibrate_online.py values --seed 1              # a policy's value, success, futility and drift
    python tools/calibrate_online.py ties --seed 1                # A/A tests, and guardrails right at their limit
    python tools/calibrate_online.py visits --seed 1              # sticky users whose visits depend on the action
    python tools/calibrate_online.py logs --seed 1                # `monitor` on logs of a system with fixed shares
    python tools/calibrate_online.py stopping --seed 1            # how soon right stops come
    python tools/calibrate_online.py values --seed 1 --only 17    # one cell

The exit code is 1 if a cell misses its target by more than Monte Carlo error.
"""

import argparse
import math
import time

import numpy as np
from online_cells import Dice, draw_cell
from online_stopping import stopping
from rates import Rate, failures, finish, print_summary, print_table

import banditsim as bs
from banditsim import worlds
from banditsim.online.monitors import Baseline, Drift, Futility, Guardrail, Precision, Success, Winner
from banditsim.online.simulation.replicate import run_replications

MOST_WIDTH = 1.2
FEWEST_EVENTS = 50  # with fewer clicks than this behind it, a mean is as skewed as a heavy tail makes it


def _runs(cell, count, world=None, **options):
    world = world or cell.world
    return run_replications(world, cell.new_agent(), range(count), steps=cell.steps, **cell.options, **options)


def _holds(lower, upper, truth):
    """For each run, whether the bounds that it gives are right, or None if it gives none."""
    slack = 1e-9 * np.abs(truth)
    is_given = (np.isfinite(lower) | np.isfinite(upper)) & np.isfinite(truth)
    is_wrong = (lower > truth + slack) | (upper < truth - slack)
    return [not wrong if given else None for wrong, given in zip(is_wrong, is_given, strict=True)]


def _covers(cell, table, interval):
    truth = cell.on_time * table[f"true_{'dream' if interval == 'sequence' else interval}"]
    return _holds(table[f"{interval}_lower"], table[f"{interval}_upper"], truth)


def _spread(cell, table, interval):
    errors = table[interval] - cell.on_time * table[f"true_{interval}"]
    return math.sqrt(np.nanmean(errors**2)) if np.isfinite(errors).any() else math.nan


def _width(cell, plain, interval):
    """Over the width that the errors' real spread needs, or NaN for a heavy tail.

    Where a table's rows return as users, the true value is the run's own accuracy, so its errors say nothing of width.
    """
    if cell.factors["family"] == "labels" and cell.factors["users"] in ("pool", "sessions"):
        return math.nan
    rows = cell.steps * (1 if interval == "dream" else 0.2)
    rate = np.nanmean(plain["true_dream"]) * cell.on_time
    has_few_events = cell.world.bounds == (0, 1) and min(rate, 1 - rate) * rows < FEWEST_EVENTS
    widths = plain[f"{interval}_upper"] - plain[f"{interval}_lower"]
    if cell.is_heavy_tailed or has_few_events or not np.isfinite(widths).any():
        return math.nan
    return math.sqrt(np.nanmean(widths**2)) / (2 * 1.96 * _spread(cell, plain, interval))


def _false_thresholds(cell, plain, count):
    """Success just above every run's true value, and futility just below what nine runs in ten go on to reach.

    No monitor here changes the traffic, so a run of `plain` shows what its stopped twin would have reached. Where the
    base rate changes, that is taken at its worst level.
    """
    levels = np.array([part.optimal for part, share in cell.world.mixture(np.arange(cell.steps)) if share.any()])
    reached = (plain["true_policy"][:, None] * levels / plain["true_optimal"][:, None]).min(axis=1)
    above = cell.on_time * np.nanmax(plain["true_dream"])
    below = np.nanquantile(reached, 0.1)
    above += 1e-6 * abs(above)
    below -= 1e-6 * abs(below)
    table = _runs(cell, count, figures=(), stop_above=above, stop_below=below)
    is_below = cell.on_time * table["true_dream"] <= above
    yield Rate.of_errors(cell.name, "false success", (table["stopped"] == "success") & is_below)
    yield Rate.of_errors(cell.name, "false futility", (table["stopped"] == "futility") & (reached > below))


def _at_a_stop(cell, plain, count):
    """A threshold a few standard errors from the truth, so that luck decides which runs stop, and when."""
    spread = _spread(cell, plain, "dream")
    monitor = {
        "success": Success(cell.on_time * np.nanmean(plain["true_dream"]) - 5 * spread),
        "futility": Futility(np.nanmean(plain["true_policy"]) + 10 * spread),
        "precision": Precision(5 * spread),
    }[cell.stop]
    table = _runs(cell, count, figures=("dream", "sequence", "current"), monitors=[monitor])
    for interval in ("dream", "current"):
        # A sequence bounds the chance of stopping with a wrong figure, not the share of stops that have one.
        is_wrong = np.array([holds is False for holds in _covers(cell, table, interval)]) & (table["stopped"] != "")
        yield Rate.of_coverage(cell.name, f"{interval} at a stop", ~is_wrong)


def _false_drift(cell, count):
    """A stale warm start is from another world, so it counts as a change."""
    if cell.factors["change"] == "none" and cell.factors["start"] == "cold":
        table = _runs(cell, count, figures=(), truth=False, monitors=[Drift()])
        yield Rate.of_errors(cell.name, "false drift", table["stopped"] == "drift")


def _show(name, words, rates, started, notes=()):
    figures = [f"{rate.figure} {rate.share:.1%}{' (FAILS)' * rate.fails}" for rate in rates]
    print(
        f"Cell {name} ({time.process_time() - started:.0f} s): {words}\n  {', '.join([*figures, *notes])}", flush=True
    )


def _summarise(rates):
    """Print the summary below the cells, and return the failures."""
    print()
    print_summary(rates)
    return failures(rates)


def values(chosen):
    rates, widths = [], []
    for index in chosen.only or range(chosen.cells or 30):
        started = time.process_time()
        cell = draw_cell(chosen.seed, index)
        plain = _runs(cell, chosen.runs, figures=("dream", "sequence", "current"))
        intervals = ("dream", "current", "sequence")
        found = [Rate.of_coverage(cell.name, name, _covers(cell, plain, name)) for name in intervals]
        if cell.model == "ridge":  # the other models' runs take ten times as long
            found += _false_thresholds(cell, plain, chosen.runs)
            found += _at_a_stop(cell, plain, chosen.runs)
            found += _false_drift(cell, chosen.runs)
        own = [(cell, name, _width(cell, plain, name)) for name in ("dream", "current")]
        own = [each for each in own if np.isfinite(each[2])]
        _show(cell.name, cell.words, found, started, [f"width of {name} {width:.2f}" for _, name, width in own])
        rates += found
        widths += own
    return _summarise(rates) + _too_wide(widths, chosen.runs)


def _too_wide(widths, runs):
    rows = []
    for name in ("dream", "current"):
        for users, is_sticky in (("not sticky", False), ("sticky", True)):
            some = [width for cell, of, width in widths if of == name and cell.options["sticky"] == is_sticky]
            rows += [[name, users, len(some), f"{np.median(some):.2f}", f"{max(some):.2f}"]] if some else []
    print_table(["Width over what the errors need", "Users", "Cells", "Median cell", "Widest cell"], rows)
    most = MOST_WIDTH * (1 + 3 / math.sqrt(2 * runs))  # a spread is known to within 1 / sqrt(2 n)
    return [f"{cell.name}: {name} is {width:.2f} times too wide" for cell, name, width in widths if width > most]


def _false_verdicts(cell, count):
    for label, horizon in (("", None), (" with a horizon", cell.steps)):
        table = _runs(cell, count, figures=(), truth=False, monitors=[Winner(horizon=horizon)])
        yield Rate.of_errors(cell.name, f"false winner{label}", table["stopped"] == "winner")
        table = _runs(cell, count, figures=(), truth=False, monitors=[Baseline(0, horizon=horizon)])
        yield Rate.of_errors(cell.name, f"false baseline{label}", table["stopped"] == "baseline")


def _false_guardrail(cell, count, dice):
    """The metric is higher in one segment than in the other, alike for all actions, and its mean is the limit."""
    limit = dice.between(0.01, 0.2)
    gap = limit * dice.rng.uniform(0, 0.9)
    actions = np.ones(len(cell.world.actions))

    def mean(rows):
        return (limit + gap * np.sign(rows[:, :1])) * actions

    # Where offers follow the segment, an action's mean is that of the segment in which it is on offer.
    world = worlds.WithMetric(cell.world, "harm", mean=limit if cell.factors["offers"] == "by context" else mean)
    table = _runs(cell, count, world, figures=(), truth=False, monitors=[Guardrail("harm", above=limit)])
    return Rate.of_errors(cell.name, "false guardrail", table["stopped"] == "guardrail")


def ties(chosen):
    rates = []
    for index in chosen.only or range(chosen.cells or 16):
        started = time.process_time()
        cell = draw_cell(chosen.seed, index, are_alike=True)
        found = [*_false_verdicts(cell, chosen.runs), _false_guardrail(cell, chosen.runs, Dice(chosen.seed, index))]
        _show(cell.name, cell.words, found, started)
        rates += found
    return _summarise(rates)


def _live_visits(seed, horizon, users, per_round, visits, total):
    """Users keep arriving. After each visit a user comes back with a chance that depends on the action.

    Both actions bring the same `total` a user. The experiment lasts until the last user has left.
    """
    rng = np.random.default_rng(seed)
    experiment = bs.Experiment("ab", [0, 1], sticky=True, monitors=[Winner(horizon=horizon)], seed=seed)
    present = np.zeros(0, np.int64)
    arrived = 0
    while arrived < users or len(present):
        present = np.append(present, np.arange(arrived, min(arrived + per_round, users)))
        arrived += per_round
        made = experiment.decide_batch(len(present), units=present)
        expected = visits[made.action.astype(int)]
        experiment.observe_batch(made.id, 1.0 * (rng.random(len(present)) < total / expected))
        present = present[rng.random(len(present)) > 1 / expected]
    return experiment.stopped == "winner"


def visits(chosen):
    rates = []
    for index in chosen.only or range(chosen.cells or 4):
        started = time.process_time()
        dice = Dice(chosen.seed, index)
        users = dice.whole(2_000, 8_000)
        per_round = users // dice.whole(15, 60)
        counts = dice.between(1.2, 4) * np.array([1, dice.between(1.1, 1.6)])
        total = dice.between(0.05, 0.5)
        found = []
        for label, horizon in (("", None), (" with a horizon", round(users * counts.mean()))):
            seeds = chosen.seed * 1_000_000 + index * 10_000 + np.arange(chosen.runs)
            wins = [_live_visits(int(seed), horizon, users, per_round, counts, total) for seed in seeds]
            found.append(Rate.of_errors(str(index), f"false winner{label}", wins))
        words = f"{users:,} users, {per_round} a round, {counts[0]:.2g} or {counts[1]:.2g} visits, {total:g} a user"
        _show(index, words, found, started)
        rates += found
    return _summarise(rates)


def _monitored(name, world, shares, value, seeds):
    """All actions are alike, so every policy has the same known value."""
    propensities = np.tile(shares, (5_000, 1))
    options = {"stop_below": value - 0.002, "stop_above": value + 0.002}
    runs = [bs.monitor_log(world.log(5_000, propensities, seed=seed), **options) for seed in seeds]
    for monitor in ("futility", "success"):
        yield Rate.of_errors(name, f"false {monitor}", [run.stopped == monitor for run in runs])
    for interval in ("dream", "current"):
        bounds = np.array([(each.lower, each.upper) for each in (getattr(run, interval) for run in runs)], float)
        yield Rate.of_coverage(name, interval, _holds(*bounds.T, np.full(len(runs), value)))


def logs(chosen):
    outcomes = {
        "normal": (0.0, 1.0),
        "0/1 at 0.9": (0.9, "bernoulli"),
        "log-normal costs": (-1.0, worlds.LogNormal(basket=1, losses=True)),
        "log-normal sales at rate 0.05": (0.05, worlds.LogNormal(basket=1)),
        "log-normal losses at rate 0.05": (-0.05, worlds.LogNormal(basket=1, losses=True)),
    }
    seeds = range(chosen.seed * 100_000, chosen.seed * 100_000 + chosen.runs)
    rates = []
    for kind, (value, noise) in outcomes.items():
        for shares in ([0.5, 0.5], [0.98, 0.01, 0.01]):
            started = time.process_time()
            name = f"{kind}, {shares}"
            world = worlds.Rates([value] * len(shares), noise=noise, features=2)
            found = list(_monitored(name, world, shares, value, seeds))
            _show(name, "5,000 rows", found, started)
            rates += found
    return _summarise(rates)


TABLES = {"values": values, "ties": ties, "visits": visits, "logs": logs, "stopping": stopping}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"any of: {', '.join(TABLES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cells", type=int, help="how many to draw")
    parser.add_argument("--runs", type=int, default=300, help="for each rate of each cell")
    parser.add_argument("--only", type=int, nargs="+", metavar="CELL", help="run these cells alone")
    chosen = parser.parse_args(arguments)
    finish([f"{table} {failure}" for table in chosen.tables for failure in TABLES[table](chosen)])


if __name__ == "__main__":
    main()
