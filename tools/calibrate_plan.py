"""Check `plan` against real simulations, resamples of a real log, and the other half of that log.

    python tools/calibrate_plan.py [hillstrom.csv]

The last two checks need the CSV file of Kevin Hillstrom's MineThatData e-mail challenge. It exits with 1 on a failure.
"""

import argparse

import numpy as np
from rates import finish, print_table

import banditsim as bs
from banditsim.online.simulation.replicate import run_replications

CONTROL = "No E-Mail"
DAYS = 14
MOST_ERRORS = 3  # standard errors between two simulations of one power
MOST_REGRET_GAP = 0.1
MOST_POWER_GAP = 0.02
COVERED = 0.834  # how often a 95% interval covers an independent estimate of the same precision
MOST_COVERAGE_GAP = 0.05

REVENUE = bs.worlds.Rates([2.0, 2.7], noise=bs.worlds.LogNormal(0.8, basket=20))
DESIGNS = [  # the last action is the best
    ("10% against 12.5%", bs.worlds.Rates([0.1, 0.125]), "ab"),
    ("0.5% against 1.2%", bs.worlds.Rates([0.005, 0.012]), "ab"),
    ("Revenue", REVENUE, "ab"),
    ("Normal rewards", bs.worlds.Rates([0.0, 0.08], noise=1.0), "ab"),
    ("Four rates", bs.worlds.Rates([0.1, 0.1, 0.11, 0.14]), "toptwo"),
    ("10% against 15%", bs.worlds.Rates([0.1, 0.15]), "ts"),
]


def against_real_runs(runs, seed, per_day=400):
    """A plan draws counts of rewards. Here each design is also run decision by decision."""
    rows = []
    failed = []
    for name, world, design in DESIGNS:
        planned = bs.plan(world, per_day=per_day, max_days=DAYS, designs=[design], replications=runs, seed=seed)[design]
        options = {"batch": per_day, "monitors": [bs.monitors.Winner(horizon=per_day * DAYS)], "seed": seed}
        real = run_replications(world, design, range(runs), figures=(), truth=False, **options)
        power = np.mean(real["winner"] == len(world.actions) - 1)
        regret = real["regret"].mean()
        rows.append([name, design, f"{planned.power:.1%}", f"{power:.1%}", f"{planned.regret:.1f}", f"{regret:.1f}"])
        if abs(planned.power - power) > MOST_ERRORS * np.sqrt(planned.power_se**2 + power * (1 - power) / runs):
            failed.append(f"{name}, {design}: the planned power is {planned.power:.1%}, and the real one {power:.1%}")
        if abs(planned.regret / regret - 1) > MOST_REGRET_GAP:
            failed.append(
                f"{name}, {design}: the planned regret is {planned.regret:.1f}, and the real one {regret:.1f}"
            )
    print_table(["World", "Design", "Planned power", "Real power", "Planned regret", "Real regret"], rows)
    return failed


def resampled(rewards, rows, rng, runs=10_000):
    """The mean of each of many resamples, and its estimated variance."""
    values, counts = np.unique(rewards, return_counts=True)
    seen = rng.multinomial(rows, counts / counts.sum(), runs)
    mean = seen @ values / rows
    return mean, (seen @ values**2 / rows - mean**2) / (rows - 1)


def power_gaps(log, horizons, rng):
    """The planned power of one test, less that of Welch's test on resamples of the log itself."""
    for steps in horizons:
        control, control_variance = resampled(log.reward[log.action == CONTROL], steps // 3, rng)
        for effect in bs.plan(log, per_day=steps / 60, max_days=60, control=CONTROL, designs=["ab_fixed"]).effects:
            mean, variance = resampled(log.reward[log.action == effect["action"]], steps // 3, rng)
            is_found = np.abs(mean - control) > 1.96 * np.sqrt(variance + control_variance)
            yield effect["power_at_horizon"] - is_found.mean()


def covered(log, rng, splits):
    for _ in range(splits):
        half = rng.random(len(log)) < 0.5
        effects = bs.worlds.FromLog(log.take(half), control=CONTROL).effects
        other = log.take(~half)
        means = np.bincount(other.action_index, other.reward) / np.bincount(other.action_index)
        for action, interval in enumerate(effects.differences):
            if action != effects.reference:
                yield interval.covers(means[action] - means[effects.reference])


def on_hillstrom(path, splits, seed):
    rows = []
    failed = []
    for reward, horizons in (("visit", (600, 1_500, 3_000, 60_000)), ("spend", (10_000, 30_000, 60_000, 150_000))):
        log = bs.read_log(path, action="segment", reward=reward, propensity="uniform")
        gap = max(power_gaps(log, horizons, np.random.default_rng(seed)), key=abs)
        share = np.mean(list(covered(log, np.random.default_rng(seed), splits)))
        rows.append([reward, f"{100 * gap:+.1f} points", f"{share:.1%}"])
        if abs(gap) > MOST_POWER_GAP:
            failed.append(f"{reward}: the power of one test is {100 * gap:+.1f} points from the resamples'")
        if abs(share - COVERED) > MOST_COVERAGE_GAP:
            failed.append(f"{reward}: intervals cover the other half in {share:.1%} of splits")
    print_table(["Outcome", "Largest gap from the resamples' power", "Other half covered"], rows)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hillstrom", nargs="?")
    parser.add_argument("--runs", type=int, default=1_000)
    parser.add_argument("--splits", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    failed = against_real_runs(chosen.runs, chosen.seed)
    if chosen.hillstrom:
        failed += on_hillstrom(chosen.hillstrom, chosen.splits, chosen.seed)
    finish(failed)


if __name__ == "__main__":
    main()
