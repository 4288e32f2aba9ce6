"""How often monitors stop a run wrongly, and how soon they stop one rightly. Cells are ucb / ts / eg.

A false stop is read off each run's trace, which holds the very bounds that the monitors check at every step.
"""

import itertools

import numpy as np
from calibration import AGENTS, arguments, data_set, heading, row, runs

import banditsim as bs

STEPS = 5000


def _errors(world, agent, seed, margin):
    """Whether futility and success would have fired wrongly, by the sequences and then by repeated Wald checks."""
    run = bs.simulate(world, agent, steps=STEPS, seed=seed)
    trace = {name: column.to_numpy() for name, column in run.trace.items()}
    wald = slice(STEPS - run.scored + 50, None)
    final, reached = run.truth.current, trace["sequence_lower"]
    return (
        (trace["ceiling"] < final - margin).any(),
        np.fmax.reduce(reached),
        (trace["dream_upper"][wald] < final - margin).any(),
        np.fmax.reduce(trace["dream_lower"][wald]),
        final,
    )


def false_stops(replications):
    columns = "futility", "success", "futility, Wald", "success, Wald"
    heading(f"Share of {STEPS:,}-step runs stopped falsely", "World", *columns)
    cases = {
        "cosine": (bs.worlds.Cosine(), 0.002),
        "sea": (bs.worlds.Sea(), 0.002),
        **{name: (data_set(name), 0.002) for name in ("banknote", "ImageSegments", "anneal", "credit-g")},
        **{f"clicks, all at {rate}": (bs.worlds.Clicks([rate, rate]), 0.0001) for rate in (0.005, 0.995)},
        **{f"clicks at {rates}": (bs.worlds.Clicks(rates), 0.0001) for rates in ((0.002, 0.005), (0.99, 0.995))},
    }
    for name, (world, margin) in cases.items():
        tables = [
            np.array([_errors(world, agent(), seed, margin) for seed in range(replications)])
            for agent in AGENTS.values()
        ]
        # Where the model cannot reach the optimum, the best policy that any run found stands for what is reachable.
        best = max(table[:, 4].max() for table in tables) + margin
        cells = [[np.mean(table[:, at] > (best if at % 2 else 0)) for table in tables] for at in range(4)]
        row(name, *cells)


def _outside_log(rng, shares, draw):
    actions = rng.choice(len(shares), STEPS, p=shares)
    return bs.Log(
        context=rng.normal(size=(STEPS, 2)), action=actions, reward=draw(rng), propensity=np.take(shares, actions)
    )


def outside_logs(replications):
    """All actions are alike, so every policy has the same known value."""
    heading(
        f"Monitored logs of {STEPS:,} rows",
        "Outcomes; logging shares",
        "false futility",
        "false success",
        "dream covers",
        "current covers",
    )
    outcomes = {
        "normal": (0.0, lambda rng: rng.normal(size=STEPS)),
        "0/1 at 0.9": (0.9, lambda rng: rng.random(STEPS) < 0.9),
        "log-normal costs": (-np.exp(0.5), lambda rng: -rng.lognormal(size=STEPS)),
        "log-normal sales at rate 0.05": (
            0.05 * np.exp(0.5),
            lambda rng: rng.lognormal(size=STEPS) * (rng.random(STEPS) < 0.05),
        ),
        "log-normal losses at rate 0.05": (
            -0.05 * np.exp(0.5),
            lambda rng: -rng.lognormal(size=STEPS) * (rng.random(STEPS) < 0.05),
        ),
    }
    for (name, (value, draw)), shares in itertools.product(
        outcomes.items(), ([0.5, 0.5], [0.95, 0.05], [0.98, 0.01, 0.01])
    ):
        found = []
        for seed in range(replications):
            log = _outside_log(np.random.default_rng(seed), shares, draw)
            status = bs.monitor_log(log, stop_below=value - 0.002, stop_above=value + 0.002)
            found.append(
                (
                    status.stopped == "futility",
                    status.stopped == "success",
                    status.dream.covers(value),
                    status.current.covers(value),
                )
            )
        row(f"{name}; {shares}", *np.mean(found, axis=0))


def power(replications):
    heading("Stopping when it is right to", "World and threshold", "share stopped", "median step")
    cosine, segments = bs.worlds.Cosine(), data_set("ImageSegments")
    final = np.mean(runs(segments, bs.UCB(), 20, 20_000)["true_current"])
    cases = {
        "cosine, futility 0.3 above the optimum": (cosine, 2000, "futility", {"stop_below": cosine.optimal + 0.3}),
        "cosine, success 0.3 below the optimum": (cosine, 2000, "success", {"stop_above": cosine.optimal - 0.3}),
        "ImageSegments, futility 0.05 above the final value": (
            segments,
            20_000,
            "futility",
            {"stop_below": final + 0.05},
        ),
        "no clicks at all, futility at 0.01": (bs.worlds.Clicks([0, 0]), 20_000, "futility", {"stop_below": 0.01}),
    }
    for name, (world, steps, monitor, options) in cases.items():
        tables = [runs(world, agent(), replications, steps, **options) for agent in AGENTS.values()]
        medians = " / ".join(f"{np.median(table['steps']):,.0f}" for table in tables)
        shares = " / ".join(f"{np.mean(table['stopped'] == monitor):.3f}" for table in tables)
        print(f"| {name} | {shares} | {medians} |", flush=True)


def other_monitors(replications):
    heading(
        f"Share of {STEPS:,}-step runs stopped by the other monitors", "Monitor and world", "should stop", "stopped"
    )
    cosine, even, apart = bs.worlds.Cosine(), bs.worlds.Clicks([0.3, 0.3]), bs.worlds.Clicks([0.3, 0.4])
    banknote, watch = data_set("banknote"), bs.monitors
    cases = [
        ("baseline, clicks at 0.3 and 0.3", even, "no", {"monitors": [watch.Baseline(0)]}),
        ("baseline, clicks at 0.3 and 0.4", apart, "yes", {"monitors": [watch.Baseline(0)]}),
        ("finite-sample success 0.0001 above 0.3", even, "no", {"stop_above": 0.3001, "sequence": "finite"}),
        ("finite-sample success 0.1 below 0.4", apart, "yes", {"stop_above": 0.3, "sequence": "finite"}),
        ("drift, cosine", cosine, "no", {"monitors": [watch.Drift()]}),
        ("drift, banknote", banknote, "no", {"monitors": [watch.Drift()]}),
        ("drift, ImageSegments", data_set("ImageSegments"), "no", {"monitors": [watch.Drift()]}),
    ]
    collapsing = bs.worlds.Drift(apart, bs.worlds.Clicks([0, 0]), at=STEPS // 2)
    cases.append(("drift, clicks that stop halfway", collapsing, "yes", {"monitors": [watch.Drift()]}))
    for name, world in (("cosine", cosine), ("banknote", banknote)):
        drifting = bs.worlds.Drift(world, bs.worlds.Rotated(world), at=STEPS // 2)
        cases.append(
            (f"drift, {name} with its actions swapped halfway", drifting, "yes", {"monitors": [watch.Drift()]})
        )
    for name, world, expected, options in cases:
        tables = [runs(world, agent(), replications, STEPS, **options) for agent in AGENTS.values()]
        row(f"{name} | {expected}", [np.mean(table["stopped"] != "") for table in tables])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (false_stops, outside_logs, power, other_monitors)}
    chosen = arguments(__doc__, tables)
    for name in chosen.tables:
        tables[name](chosen.replications)
