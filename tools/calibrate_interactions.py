"""Measure how estimated propensities cope with an interaction that drives both the action and the reward.

python tools/calibrate_interactions.py [--seed S] [--logs N] [SHAPE ...]

Each log draws its own columns, thresholds and signs. The two actions are equal, so any verdict is false. The
exit code is 1 if more than 5% of a shape's logs get one, beyond Monte Carlo error.
"""

import argparse

import numpy as np
import rates
from scipy.special import expit

import banditsim as bs

ROWS = 4_000
FEATURES = 10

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


def evaluated(shape, rng):
    context = rng.normal(size=(ROWS, FEATURES))
    columns = context[:, rng.choice(FEATURES, 4, replace=False)]
    x = ((columns - rng.uniform(-0.8, 0.8, 4)) * rng.choice([-1, 1], 4)).T
    driver = SHAPES[shape](x, x > 0)
    action = (rng.random(ROWS) < 0.2 + 0.6 * driver) * 1
    log = bs.Log(context=context, action=action, reward=driver + rng.normal(size=ROWS), propensity="estimate")
    return bs.evaluate(log, 1, baseline=0, delta=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=150)
    asked = parser.parse_args()
    verdicts = []
    rows = []
    for shape in asked.shapes or SHAPES:
        rng = np.random.default_rng([asked.seed, list(SHAPES).index(shape)])
        results = (evaluated(shape, rng) for _ in range(asked.logs))
        better, differences, doubts = zip(*((x.better, x.difference, x.confounding) for x in results), strict=True)
        verdicts.append(rates.Rate.of_errors(shape, "false verdict", [each is not None for each in better]))
        covered = np.mean([each.covers(0) for each in differences])
        bias = np.mean([each.value for each in differences])
        allowed = np.mean([each.allowed for each in doubts])
        rows.append([f"`{shape}`", f"{verdicts[-1].share:.1%}", f"{covered:.0%}", f"{bias:.3f}", f"{allowed:.3f}"])
    rates.print_table(["Shape", "False verdicts", "Interval holds", "Bias", "Bias allowed for"], rows)
    rates.finish(rates.failures(verdicts))


if __name__ == "__main__":
    main()
