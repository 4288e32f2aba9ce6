"""Do the online intervals cover, and do monitors stop rightly and soon, in settings that nobody chose?

Every cell is screened on a small budget. The cells that look worst are then run again on fresh replications, and only
those count against the targets, so that picking the worst of many does not make a finding out of chance.

    python tools/calibrate_online.py --seed 1                    # 200 cells
    python tools/calibrate_online.py --seed 1 --only 17 42       # these cells in full, with 400 replications
    python tools/calibrate_online.py --where users=pool agent=ts # the cells of one kind
    python tools/calibrate_online.py usefulness                  # stopping times
    python tools/calibrate_online.py logs                        # `monitor` on logs of a system with fixed shares
"""

import argparse
import json
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from online_cells import FACTORS, data_set, draw_cell
from scipy import stats

import banditsim as bs
from banditsim import worlds
from banditsim.online.simulation.replicate import run_replications

COVERAGES = ("dream", "current", "sequence", "dream at a stop", "current at a stop")
FALSE_STOPS = ("success", "futility", "drift", "baseline", "winner")
INTERVALS = COVERAGES[:2]
ALLOWED = dict.fromkeys(COVERAGES, 0.08) | dict.fromkeys(FALSE_STOPS, 0.05)  # the share of runs that may err
RUNS = {"plain": 0.4, "thresholds": 0.25, "comparisons": 0.2, "stop": 0.15}  # kinds of run, and their part of a budget
RUN_OF = {"dream at a stop": "stop", "current at a stop": "stop", "baseline": "comparisons", "winner": "comparisons"}
RUN_OF |= dict.fromkeys(FALSE_STOPS[:3], "thresholds") | dict.fromkeys(COVERAGES[:3], "plain")
LEAST_REPLICATIONS, MOST_REPLICATIONS = 4, 400
ENOUGH = 20  # runs, below which a cell's own share or width says too little to be listed


@dataclass
class Outcome:
    name: str
    words: str
    factors: dict
    errors: dict = field(default_factory=dict)  # by measure: (runs that erred, runs that could have)
    width: dict = field(default_factory=dict)  # by interval: its width over that of the errors' real spread
    withheld: dict = field(default_factory=dict)  # by interval: the share of its bounds that were not given
    replications: int = 0
    seconds: float = 0.0
    failure: str = ""

    def count(self, measure, erred):
        self.errors[measure] = int(np.sum(erred)), len(erred)

    def p_value(self, measure):
        """The chance of this many errors or more at the allowed rate."""
        erred, runs = self.errors[measure]
        return float(stats.binom.sf(erred - 1, runs, ALLOWED[measure]))


def replications_for(cell, budget):
    """The budget counts steps of the smallest model, with weights fitted to how long larger ones take."""
    size = len(cell.world.actions) * (len(cell.world.features) + 3) / 25
    step = {"flexible": 400, "shared": 4 + size}.get(cell.model, 1 + size)
    step *= 4 if cell.factors["effects"] == "table" else 1
    return budget / (cell.steps * step + 2_000)


def _runs(cell, replications, **options):
    return run_replications(cell.world, cell.new_agent(), replications, steps=cell.steps, **cell.options, **options)


def _misses(table, interval, truth, rows=True):
    """For each run that gives a bound, whether one of its bounds is wrong."""
    lower, upper, slack = table[f"{interval}_lower"], table[f"{interval}_upper"], 1e-9 * np.abs(truth)
    given = (np.isfinite(lower) | np.isfinite(upper)) & np.isfinite(truth) & rows
    return ((lower > truth + slack) | (upper < truth - slack))[given]


def _spread(cell, table, interval):
    errors = table[interval] - cell.on_time * table[f"true_{interval}"]
    return math.sqrt(np.nanmean(errors**2)) if np.isfinite(errors).any() else math.nan


def _measure_plain(cell, plain, outcome):
    outcome.count("sequence", _misses(plain, "sequence", cell.on_time * plain["true_dream"]))
    for interval in INTERVALS:
        bounds = np.array([plain[f"{interval}_lower"], plain[f"{interval}_upper"]])
        outcome.count(interval, _misses(plain, interval, cell.on_time * plain[f"true_{interval}"]))
        outcome.withheld[interval] = float(np.mean(~np.isfinite(bounds)))
        widths, spread = np.diff(bounds[:, np.isfinite(bounds).all(axis=0)], axis=0)[0], _spread(cell, plain, interval)
        if len(widths) >= ENOUGH and spread > 0:
            outcome.width[interval] = math.sqrt(np.mean(widths**2)) / (2 * 1.96 * spread)


def _parts(cell):
    return [part for part, share in cell.world.mixture(np.arange(cell.steps)) if share.any()]


def _measure_thresholds(cell, plain, replications, outcome):
    """Success just above every run's true value, and futility just below what the runs go on to reach.

    No monitor here changes the traffic, so a run of `plain` shows what its stopped twin would have reached. Where the
    base rate changes, that is taken at its worst level.
    """
    if not np.isfinite(plain["true_dream"]).any():
        return
    above = cell.on_time * np.nanmax(plain["true_dream"])
    levels = np.array([part.optimal for part in _parts(cell)])
    reached = (plain["true_current"][:, None] * levels / plain["true_optimal"][:, None]).min(axis=1)
    below = np.nanquantile(reached, 0.1)
    above, below = above + 1e-6 * abs(above), below - 1e-6 * abs(below)
    still = cell.factors["change"] == "none"
    table = _runs(cell, replications, stop_above=above, stop_below=below, monitors=[bs.monitors.Drift()] * still)
    outcome.count("success", (table["stopped"] == "success") & (cell.on_time * table["true_dream"] <= above))
    outcome.count("futility", (table["stopped"] == "futility") & (reached[: len(replications)] > below))
    if still:
        outcome.count("drift", table["stopped"] == "drift")


def _measure_comparisons(cell, replications, outcome):
    """`Baseline` with a margin that no policy can beat, and `Winner`, which errs unless it beats every rival."""
    rows = cell.world.reference
    offered = np.ones(rows.means.shape) if rows.available is None else 1.0 * rows.available
    gains = [np.mean(part.shortfalls, axis=0, where=np.isfinite(part.shortfalls)) for part in _parts(cell)]
    margins = np.max(gains, axis=0)
    baseline = bs.monitors.Baseline(cell.world.actions[margins.argmin()], margin=float(margins.min()))
    totals = ((rows.means - rows.means.mean(axis=1, keepdims=True)) * offered).T @ offered  # where both are on offer
    leads = (totals - totals.T) / len(offered) + np.diag(np.full(len(totals), np.inf))
    is_best = (leads > 1e-9 * np.abs(rows.means).mean()).all(axis=1)
    table = _runs(cell, replications, truth=False, monitors=[baseline, bs.monitors.Winner()])
    outcome.count("baseline", table["stopped"] == "baseline")
    outcome.count("winner", (table["stopped"] == "winner") & ~is_best[table["winner"]])


def _measure_stop(cell, plain, replications, outcome):
    """A threshold a few standard errors from the truth, so that luck decides which runs stop, and when."""
    if not (spread := _spread(cell, plain, "dream")) > 0:
        return
    monitor = {
        "success": bs.monitors.Success(cell.on_time * np.nanmean(plain["true_dream"]) - 5 * spread),
        "futility": bs.monitors.Futility(np.nanmean(plain["true_current"]) + 10 * spread),
        "precision": bs.monitors.Precision(5 * spread),
    }[cell.stop]
    table = _runs(cell, replications, monitors=[monitor])
    for interval in INTERVALS:
        misses = _misses(table, interval, cell.on_time * table[f"true_{interval}"], table["stopped"] != "")
        # A sequence bounds the chance of stopping with a wrong figure, not the share of stops that have one.
        outcome.errors[f"{interval} at a stop"] = int(misses.sum()), len(replications)


def measure(cell, counts, first=0):
    """`counts` gives the replications for each kind of run. The plain runs set the thresholds of the others."""
    outcome, started = Outcome(cell.name, cell.words, cell.factors), time.process_time()
    spans = {kind: range(first, first + count) for kind, count in counts.items()}
    outcome.replications = counts["plain"]
    try:
        plain = _runs(cell, spans["plain"])
        _measure_plain(cell, plain, outcome)
        if "thresholds" in spans:
            _measure_thresholds(cell, plain, spans["thresholds"], outcome)
        if "comparisons" in spans:
            _measure_comparisons(cell, spans["comparisons"], outcome)
        if "stop" in spans:
            _measure_stop(cell, plain, spans["stop"], outcome)
    except bs.InputError as error:
        outcome.failure = str(error)
    outcome.seconds = time.process_time() - started
    return outcome


def _counts(cell, budget, shares, most=MOST_REPLICATIONS):
    total = replications_for(cell, budget) / sum(shares.values())
    return {kind: int(np.clip(total * share, LEAST_REPLICATIONS, most)) for kind, share in shares.items()}


def table(title, columns, rows):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)


def _shown(measure, erred, runs):
    """Coverage for an interval, and the rate of false stops for a monitor."""
    return "" if not runs else 1 - erred / runs if measure in COVERAGES else erred / runs


def _median(values):
    return float(np.median(values)) if len(values) else ""


def _summary(outcomes):
    for measure in ALLOWED:
        counts = np.array([o.errors[measure] for o in outcomes if measure in o.errors]).reshape(-1, 2)
        median = _median([_shown(measure, *pair) for pair in counts.tolist() if pair[1] >= ENOUGH])
        widths = [o.width[measure] for o in outcomes if measure in o.width]
        withheld = [o.withheld[measure] for o in outcomes if measure in o.withheld]
        yield (
            *(measure, len(counts), f"{counts[:, 1].sum():,.0f}", _mean_share(measure, outcomes), median),
            *(_median(widths), float(np.mean(withheld)) if withheld else ""),
        )


def _mean_share(measure, outcomes):
    """Over cells, of which those with few runs count for less."""
    counts = [o.errors[measure] for o in outcomes if o.errors.get(measure, (0, 0))[1]]
    weights = [min(runs, ENOUGH) for _, runs in counts]
    return float(np.average([_shown(measure, *pair) for pair in counts], weights=weights)) if counts else ""


def _by_factor(outcomes):
    for factor in FACTORS:
        groups = defaultdict(list)
        for outcome in outcomes:
            groups[outcome.factors[factor]].append(outcome)
        for kind, group in sorted(groups.items()):
            widths = [_median([o.width[interval] for o in group if interval in o.width]) for interval in INTERVALS]
            withheld = float(np.mean([o.withheld.get("dream", 0) for o in group]))
            yield f"{factor}={kind}", len(group), *(_mean_share(each, group) for each in ALLOWED), *widths, withheld


def _suspects(outcomes, most):
    """The cells with the least likely counts of errors, each with its worst measure."""
    worst = [(min(o.errors, key=o.p_value), o) for o in outcomes if o.errors]
    worst = [(measure, o) for measure, o in worst if o.p_value(measure) < 0.2]
    return sorted(worst, key=lambda pair: pair[1].p_value(pair[0]))[:most]


def _confirm(suspects, chosen):
    for name, screened in suspects:
        cell = draw_cell(chosen.seed, int(screened.name))
        shares = {"plain": 1} | {RUN_OF[name]: 1}
        fresh = measure(cell, _counts(cell, 5 * chosen.budget, shares, 2 * MOST_REPLICATIONS), first=1_000_000)
        erred, runs = fresh.errors.setdefault(name, (0, 0))
        verdict = "FAILS" if fresh.p_value(name) < 0.05 / len(suspects) else "within chance"
        verdict = "fine" if erred <= ALLOWED[name] * runs else verdict
        before = f"{_shown(name, *screened.errors[name]):.2f} of {screened.errors[name][1]}"
        yield cell.name, name, before, _shown(name, erred, runs), runs, fresh.failure or verdict, cell.words


def _largest(outcomes, attribute, most):
    values = [(value, name, o) for o in outcomes for name, value in getattr(o, attribute).items() if value]
    by_cell = {o.name: (o.name, name, value, o.words) for value, name, o in sorted(values, key=lambda v: v[0])}
    return sorted(by_cell.values(), key=lambda row: -row[2])[:most]


def _in_full(outcome):
    print(f"\nCell {outcome.name}: {outcome.words} ({outcome.seconds:.1f} s) {outcome.failure}")
    for name, (erred, runs) in outcome.errors.items():
        notes = [f"{_shown(name, erred, runs) or 0:.3f} of {runs}", *["FAILS"] * (outcome.p_value(name) < 0.01)]
        notes += [
            f"{word} {of[name]:.2f}" for word, of in vars(outcome).items() if word in _PER_INTERVAL and name in of
        ]
        print(f"  {name:18} {', '.join(notes)}", flush=True)


_PER_INTERVAL = ("width", "withheld")


def cells(chosen):
    shares = {kind: share for kind, share in RUNS.items() if kind == "plain" or kind in chosen.runs}
    wanted, outcomes = dict(pair.split("=", 1) for pair in chosen.where), []
    for index in chosen.only or range(chosen.cells):
        cell = draw_cell(chosen.seed, index)
        if any(cell.factors[factor] not in kinds.split(",") for factor, kinds in wanted.items()):
            continue
        fixed = chosen.replications or (MOST_REPLICATIONS if chosen.only else None)
        outcomes.append(measure(cell, dict.fromkeys(shares, fixed) if fixed else _counts(cell, chosen.budget, shares)))
        if chosen.only or chosen.verbose:
            _in_full(outcomes[-1])
    if chosen.save:
        with open(chosen.save, "w") as file:
            json.dump([vars(outcome) for outcome in outcomes], file)
    if chosen.only:
        return
    columns = "measure", "cells", "runs", "mean", "median cell", "median width over spread", "withheld"
    table(f"Seed {chosen.seed}: coverage, then false stops", columns, _summary(outcomes))
    columns = "kind", "cells", *ALLOWED, "dream width", "current width", "withheld"
    table("By kind of setting", columns, _by_factor(outcomes))
    for title, attribute in (("Widest, over the real spread of errors", "width"), ("Most bounds withheld", "withheld")):
        table(title, ("cell", "interval", attribute, "setting"), _largest(outcomes, attribute, chosen.worst // 2))
    if refused := [(o.name, o.failure, o.words) for o in outcomes if o.failure]:
        table(f"{len(refused)} cells were refused", ("cell", "error", "setting"), refused[: chosen.worst])
    columns = "cell", "measure", "screened", "afresh", "runs", "verdict", "setting"
    table("Most errors, run afresh", columns, _confirm(_suspects(outcomes, chosen.worst), chosen))


def _stopping_cases():
    """The name, world, agent, horizon, options, and the most steps that the median run should take."""
    cosine, segments, watch = worlds.Cosine(), data_set("ImageSegments"), bs.monitors
    final = np.mean(run_replications(segments, "ucb", range(3), steps=20_000)["true_current"])
    released = {
        "cosine, futility 0.3 above the optimum": (cosine, {"stop_below": cosine.optimal + 0.3}, (252, 254, 255)),
        "cosine, success 0.3 below the optimum": (cosine, {"stop_above": cosine.optimal - 0.3}, (200, 200, 205)),
        "ImageSegments, futility 0.05 above its end": (segments, {"stop_below": final + 0.05}, (3452, 3298, 2834)),
        "no clicks, futility at 0.01": (worlds.Clicks([0, 0]), {"stop_below": 0.01}, (2140, 2140, 2140)),
    }
    for name, (world, options, steps) in released.items():
        for agent, before in zip(("ucb", "ts", "eg"), steps, strict=True):
            yield name, world, agent, 6 * before, options, 1.1 * before
    for actions, most in ((2, 6_000), (20, 110_000)):
        name = f"{actions} actions at 0.01, futility at 0.02"
        yield name, worlds.Clicks([0.01] * actions), "ucb", 2 * most, {"stop_below": 0.02}, most
    for noise in (worlds.LogNormal(1.5), worlds.Pareto(1.5)):
        revenue = worlds.Rates([1.0, 1.5], noise=noise, features=2)
        yield f"{noise}, success at 60% of the truth", revenue, "ucb", 40_000, {"stop_above": 0.9}, 20_000
        halved = worlds.Drift(revenue, worlds.Scaled(revenue, 0.5), at=25_000)
        yield f"{noise}, halved at 25,000: Drift", halved, "ucb", 50_000, {"monitors": [watch.Drift()]}, None


def _stops(world, agent, steps, options, chosen):
    """The share of runs that stop, and their median steps and regret."""
    replications = range(chosen.replications or int(np.clip(2 * chosen.budget / steps, 21, 200)))
    runs = run_replications(world, agent, replications, steps=steps, seed=chosen.seed, truth=False, **options)
    return float(np.mean(runs["stopped"] != "")), float(np.median(runs["steps"])), float(np.median(runs["regret"]))


def _usefulness(chosen):
    def row(name, agent, stopped, value, most=None):
        target = "" if most is None else f"{most:,.0f}" + " MISSED" * (value > most)
        return name, agent, stopped, f"{value:,.0f}", target

    for name, world, agent, steps, options, most in _stopping_cases():
        yield row(name, agent, *_stops(world, agent, steps, options, chosen)[:2], most)
    name, pair, winner = "0.05 and 0.06", worlds.Clicks([0.05, 0.06]), {"monitors": [bs.monitors.Winner()]}
    baseline = {"monitors": [bs.monitors.Baseline(0)]}
    stopped, even, _ = _stops(pair, "ab", 100_000, baseline, chosen)
    yield row(f"{name}, Baseline", "ab", stopped, even)
    for agent in ("ucb", "ts", "eg"):
        yield row(f"{name}, Baseline", agent, *_stops(pair, agent, 100_000, baseline, chosen)[:2], 1.3 * even)
    ten = worlds.Rates([0.05] * 5 + [0.06, 0.06, 0.07, 0.075, 0.09])
    split, top = (_stops(ten, agent, 300_000, winner, chosen) for agent in ("ab", "toptwo"))
    for at, name, share in ((1, "ten rates, Winner", 0.4), (2, "ten rates, conversions lost", 0.25)):
        yield row(name, "ab", split[0], split[at])
        yield row(name, "toptwo", top[0], top[at], share * split[at])


def usefulness(chosen):
    table("Stopping when it is right to", ("case", "agent", "share stopped", "median", "at most"), _usefulness(chosen))


def _monitored(chosen):
    """All actions are alike, so every policy has the same known value."""
    outcomes = {
        "normal": (0.0, 1.0),
        "0/1 at 0.9": (0.9, "bernoulli"),
        "log-normal costs": (-1.0, worlds.LogNormal(basket=1, losses=True)),
        "log-normal sales at rate 0.05": (0.05, worlds.LogNormal(basket=1)),
        "log-normal losses at rate 0.05": (-0.05, worlds.LogNormal(basket=1, losses=True)),
    }
    for name, (value, noise) in outcomes.items():
        for shares in ([0.5, 0.5], [0.95, 0.05], [0.98, 0.01, 0.01]):
            world, errors = worlds.Rates([value] * len(shares), noise=noise, features=2), []
            for replication in range(chosen.replications or 200):
                log = world.log(5_000, np.tile(shares, (5_000, 1)), seed=chosen.seed * 100_000 + replication)
                status = bs.monitor_log(log, stop_below=value - 0.002, stop_above=value + 0.002)
                bounds = np.array([(each.lower, each.upper) for each in (status.dream, status.current)], float)
                misses = (bounds[:, 0] > value) | (bounds[:, 1] < value)
                errors.append(
                    [status.stopped == "futility", status.stopped == "success", *misses, np.isnan(bounds).mean()]
                )
            yield f"{name}; {shares}", *np.mean(errors, axis=0).tolist()


def logs(chosen):
    columns = "outcomes; shares", "false futility", "false success", "dream misses", "current misses", "withheld"
    table("Monitored logs of 5,000 rows", columns, _monitored(chosen))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", choices=("cells", "usefulness", "logs"), default="cells")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cells", type=int, default=200, help="how many to draw")
    parser.add_argument("--budget", type=float, default=2e6, help="steps for a cell, as if its model were the smallest")
    parser.add_argument("--replications", type=int, help="of each kind of run in each cell, in place of the budget")
    parser.add_argument("--only", type=int, nargs="+", metavar="CELL", help="show these cells in full")
    parser.add_argument("--where", nargs="+", default=[], metavar="FACTOR=KIND,KIND", help=", ".join(FACTORS))
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=RUNS, help="plain runs are always made")
    parser.add_argument("--worst", type=int, default=12, help="how many cells to run afresh")
    parser.add_argument("--verbose", action="store_true", help="show every cell in full")
    parser.add_argument("--save", metavar="FILE", help="write every cell's counts as JSON")
    chosen, started = parser.parse_args(arguments), time.process_time()
    {"cells": cells, "usefulness": usefulness, "logs": logs}[chosen.table](chosen)
    print(f"\n{time.process_time() - started:.0f} CPU seconds")


if __name__ == "__main__":
    main()
