"""What `clipping="earn"` gives up, and whether `replay` covers, on worlds drawn at random. Prints Markdown tables.

    python tools/calibrate_learning.py [earn] [replay] [--worlds N] [--seed N]

Each world is run once. An interval that is withheld counts neither as covering nor as missing.
"""

import argparse
import warnings

import numpy as np
import pandas as pd

import banditsim as bs

AGENTS = {"UCB": bs.UCB, "Thompson": bs.Thompson, "Epsilon-greedy": bs.EpsilonGreedy}


class RandomWorld(bs.worlds.Function):
    """2 to 10 actions and 1 to 6 features. Effects are constant, linear or curved, and rewards 0/1 or normal."""

    reference_rows = 2**15
    probes_per_step = 2

    def __init__(self, rng):
        actions = rng.choice([2, 3, 5, 10])
        features = rng.integers(1, 7)
        self.shape = rng.choice(["constant", "linear", "curved"])
        self.levels = rng.normal(size=actions)
        self.slopes = rng.normal(size=(features, actions)) * np.sqrt(3 / features) * (self.shape != "constant")
        self.size = np.exp(rng.uniform(np.log(0.1), 0))
        self.log_odds = rng.uniform(-3.5, 0) if rng.random() < 0.5 else None
        noise = 1.0 if self.log_odds is None else "bernoulli"
        super().__init__(context=lambda own, n: own.uniform(-1, 1, (n, features)), mean=self.means_at, noise=noise)

    def means_at(self, rows):
        signal = rows @ self.slopes
        if self.shape == "curved":
            signal = 2 * np.abs(signal) - 1.5 + np.sign(rows[:, -1:]) * signal
        signal = self.size * (self.levels + signal) + 0.4 * rows[:, :1]
        return signal if self.log_odds is None else 1 / (1 + np.exp(-self.log_odds - signal))


def judged(name, interval, truth):
    is_given = interval is not None and interval.width is not None
    return {
        f"{name}: given": is_given,
        f"{name}: covers": float(interval.covers(truth)) if is_given else np.nan,
        f"{name}: width": interval.width if is_given else np.nan,
    }


def other_policy(log, action):
    try:
        with warnings.catch_warnings(action="ignore"):
            return bs.evaluate(log, f"always:{action}", delta=0).at(0)
    except bs.InputError:
        return None


def earn(rng):
    """The other policy always takes one action, which is drawn at random."""
    world = RandomWorld(rng)
    name = rng.choice(list(AGENTS))
    options = {"steps": int(rng.choice([1_000, 5_000, 20_000])), "seed": int(rng.integers(2**31))}
    action = int(rng.choice(world.actions))
    chance = options["steps"] * world.shortfalls.mean()
    for clipping in ("default", "earn"):
        run = bs.simulate(world, AGENTS[name](clipping=clipping), **options)
        yield {
            "group": f"{name}, {clipping}",
            "regret over random play's": run.regret / chance,
            "last policy's shortfall over random play's": (world.optimal - run.policy_value) / world.shortfalls.mean(),
            **judged("dream", run.dream, run.truth.dream),
            **judged("current", run.current, run.truth.current),
            **judged("another policy", other_policy(run.log, action), world.true_value(action)),
        }


def replay(rng):
    """The truth is the optimal value, less the greedy actions' mean shortfall on the rows that were scored."""
    world = RandomWorld(rng)
    rows = int(rng.choice([5_000, 20_000, 100_000]))
    seed = int(rng.integers(2**31))
    logger = rng.choice(["uniform", "fixed and uneven", *AGENTS])
    if logger in AGENTS:
        log = bs.simulate(world, AGENTS[logger](), steps=rows, seed=seed).log
    else:
        tilts = rng.normal(size=world.slopes.shape) * 2 * (logger != "uniform")
        log = world.log(rows, lambda at: np.exp(at @ tilts) / np.exp(at @ tilts).sum(axis=1, keepdims=True), seed=seed)
    result = bs.replay_log(log, AGENTS[rng.choice(list(AGENTS))](), seed=seed + 1)
    scored = result.engine.rows(0, result.rows)
    means = world.means_at(scored.contexts)
    values = world.optimal - means.max(axis=1) + means[np.arange(len(means)), scored.decisions["greedy"]]
    figures = {"group": f"Log: {logger}", "rows learnt from": result.steps / result.rows}
    for name, (first, last) in result.to_dict()["stretches"].items():
        if name in ("dream", "current"):
            figures |= judged(name, getattr(result, name), values[first - 1 : last].mean())
    yield figures


def show(records):
    """Shares and regrets are means, and widths are medians."""
    table = pd.DataFrame(records)
    groups = table.groupby("group")
    summary = groups.agg({name: "median" if name.endswith("width") else "mean" for name in table.columns[1:]})
    summary.insert(0, "worlds", groups.size())
    print(f"\n| | {' | '.join(summary.index)} |\n{'|---' * (len(summary) + 1)}|")
    for name, column in summary.items():
        print(f"| {name} | {' | '.join(f'{value:.4g}' for value in column)} |", flush=True)


def main():
    parts = {"earn": earn, "replay": replay}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of: {', '.join(parts)}")
    parser.add_argument("--worlds", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        generators = (np.random.default_rng([options.seed, number]) for number in range(options.worlds))
        show([record for rng in generators for record in parts[part](rng)])


if __name__ == "__main__":
    main()
