"""Measure how estimated propensities cope with an interaction that drives both the action and the reward.

python tools/calibrate_interactions.py [--seed S] [--logs N] [SHAPE ...]

Each log draws its own columns, thresholds and signs. The two actions are equal, so the true difference is 0.
"""

import argparse

import numpy as np
from scipy.special import expit

import banditsim as bs

ROWS, FEATURES = 4_000, 10

# From four columns less their thresholds, and whether each is above 0, to a number between 0 and 1.
SHAPES = {
    "xor2": lambda x, up: up[0] ^ up[1],
    "and2": lambda x, up: up[0] & up[1],
    "band": lambda x, up: (np.abs(x[0]) < 0.7) ^ up[1],
    "two-pairs": lambda x, up: np.mean([up[0] ^ up[1], up[2] ^ up[3]], axis=0),
    "xor3": lambda x, up: up[0] ^ up[1] ^ up[2],
    "switch3": lambda x, up: np.where(up[0], up[1], up[2]),
    "smooth2": lambda x, up: expit(2 * x[0] * x[1]),
    "smooth3": lambda x, up: expit(2 * x[0] * x[1] * x[2]),
    "xor4": lambda x, up: up.sum(axis=0) % 2,
    "slanted": lambda x, up: (x[0] + x[1] > 0) ^ up[2],
}


def difference(shape, rng):
    context = rng.normal(size=(ROWS, FEATURES))
    x = ((context[:, rng.choice(FEATURES, 4, replace=False)] - rng.uniform(-0.8, 0.8, 4)) * rng.choice([-1, 1], 4)).T
    driver = SHAPES[shape](x, x > 0)
    action, reward = (rng.random(ROWS) < 0.2 + 0.6 * driver) * 1, driver + rng.normal(size=ROWS)
    log = bs.Log(context=context, action=action, reward=reward, propensity="estimate")
    return bs.evaluate(log, 1, baseline=0, delta=0).difference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=60)
    asked = parser.parse_args()
    print("| Shape | Held | Bias |\n|---|---|---|")
    for shape in asked.shapes or SHAPES:
        rng = np.random.default_rng([asked.seed, list(SHAPES).index(shape)])
        found = [difference(shape, rng) for _ in range(asked.logs)]
        held, bias = np.mean([each.covers(0) for each in found]), np.mean([each.value for each in found])
        print(f"| `{shape}` | {held:.0%} | {bias:.3f} |", flush=True)


if __name__ == "__main__":
    main()
