"""How well `plan` agrees with statsmodels' power formula and with the other half of its log, on Hillstrom's data."""

import argparse

import numpy as np
from statsmodels.stats.power import NormalIndPower

import banditsim as bs

CONTROL = "No E-Mail"


def _one_test(log, steps):
    return bs.plan(log, per_day=steps / 60, max_days=60, control=CONTROL, designs=["ab_fixed"])


def power_gaps(log, horizons):
    for steps in horizons:
        for effect in _one_test(log, steps).effects:
            variance = np.mean([log.reward[log.action == effect[side]].var() for side in ("action", "against")])
            yield effect["power_at_horizon"] - NormalIndPower().power(
                effect["planned"] / variance**0.5, steps / 3, 0.05
            )


def covered(log, rng, splits):
    for _ in range(splits):
        half = rng.random(len(log)) < 0.5
        effects, other = bs.worlds.FromLog(log.take(half), control=CONTROL).effects, log.take(~half)
        means = np.bincount(other.action_index, other.reward) / np.bincount(other.action_index)
        for action, interval in enumerate(effects.differences):
            if action != effects.reference:
                yield interval.covers(means[action] - means[effects.reference])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hillstrom", help="the CSV file of the MineThatData e-mail challenge")
    parser.add_argument("--splits", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    print("| Outcome | Largest gap from the formula's power | Other half covered |\n|---|---|---|")
    for reward, horizons in (("visit", (600, 1_500, 3_000, 60_000)), ("spend", (10_000, 30_000, 60_000, 150_000))):
        log = bs.read_log(chosen.hillstrom, action="segment", reward=reward, propensity="uniform")
        gap = max(power_gaps(log, horizons), key=abs)
        share = np.mean(list(covered(log, np.random.default_rng(chosen.seed), chosen.splits)))
        print(f"| {reward} | {100 * gap:+.1f} points | {share:.1%} |", flush=True)
