"""How soon a monitor stops when it is right to. Each case has the most steps that its median run should take."""

import numpy as np
from online_cells import data_set
from rates import print_table

from banditsim import worlds
from banditsim.online.monitors import Baseline, Drift, Winner
from banditsim.online.simulation.replicate import run_replications

LEARNING_AGENTS = ("ucb", "ts", "eg")
LATENESS = 1.1  # over the medians below, which release 426629d had


def _cases():
    """The name, the world, the options, and the earlier median for each agent."""
    cosine = worlds.Cosine()
    yield "`cosine`, futility 0.3 above the optimum", cosine, {"stop_below": cosine.optimal + 0.3}, (287, 290, 280)
    yield "`cosine`, success 0.3 below it", cosine, {"stop_above": cosine.optimal - 0.3}, (208, 211, 202)
    segments = data_set("ImageSegments")
    final = np.mean(run_replications(segments, "ucb", range(3), steps=20_000)["true_policy"])
    yield "ImageSegments, futility 0.05 above its end", segments, {"stop_below": final + 0.05}, (1_732, 1_702, 1_486)
    yield "No clicks at all, futility at 0.01", worlds.Clicks([0, 0]), {"stop_below": 0.01}, (1_739,)
    for actions, median in ((2, 5_655), (20, 30_936)):
        yield (
            f"{actions} actions at 0.01, futility at 0.02",
            worlds.Clicks([0.01] * actions),
            {"stop_below": 0.02},
            (median,),
        )
    for name, noise, success, drift in (
        ("Log-normal", worlds.LogNormal(1.5), 16_238, 28_540),
        ("Pareto", worlds.Pareto(1.5), 11_159, 28_487),
    ):
        revenue = worlds.Rates([1.0, 1.5], noise=noise, features=2)
        yield f"{name} revenue, success at 60% of the truth", revenue, {"stop_above": 0.9}, (success,)
        halved = worlds.Drift(revenue, worlds.Scaled(revenue, 0.5), at=25_000)
        yield f"{name} revenue halved at step 25,000, `Drift`", halved, {"monitors": [Drift()]}, (drift,)
    yield "Clicks at 0.05 and 0.06, `Baseline`", worlds.Clicks([0.05, 0.06]), {"monitors": [Baseline(0)]}, (19_170,)


def _all_cases():
    for name, world, options, medians in _cases():
        for agent, median in zip(LEARNING_AGENTS, medians, strict=False):
            yield name, world, agent, options, median
    ten = worlds.Rates([0.05] * 5 + [0.06, 0.06, 0.07, 0.075, 0.09])
    for agent, median in (("toptwo", 33_251), ("ab", 98_878)):
        yield "Ten rates from 0.05 to 0.09, `Winner`", ten, agent, {"monitors": [Winner()]}, median


def stopping(chosen):
    """A case fails if well under half of its runs stop in time: by three standard errors of a fair coin."""
    rows, failed = [], []
    for name, world, agent, options, earlier in _all_cases():
        count = min(chosen.runs, max(4_000_000 // earlier, 60))
        settings = {"steps": 2 * earlier, "seed": chosen.seed, "figures": (), "truth": False}
        runs = run_replications(world, agent, range(count), **settings, **options)
        median = np.median(runs["steps"])
        if np.mean(runs["steps"] <= LATENESS * earlier) < 0.5 - 1.5 / np.sqrt(count):
            failed.append(f"{name}, {agent}: the median stop is at {median:,.0f}")
        rows.append([name, agent, count, f"{median:,.0f}", f"{LATENESS * earlier:,.0f}"])
    print_table(["Case", "Agent", "Runs", "Median step", "Target"], rows)
    return failed
