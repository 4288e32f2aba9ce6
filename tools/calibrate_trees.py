"""How good learned trees are, and how often the held-out interval covers the returned tree's true value.

python tools/calibrate_trees.py [--logs 100] [--first-seed 2000] [CASE ...]
"""

import argparse
import functools

import numpy as np

import banditsim as bs


def uniform(features):
    return lambda rng, rows: rng.random((rows, features))


def flat(means, features, noise):
    return bs.worlds.Function(context=uniform(features), mean=lambda x: np.tile(means, (len(x), 1)), noise=noise)


def planted(base, lift, noise):
    """The second action helps where x0 > 0.5 and harms as much elsewhere."""

    def mean(x):
        return np.column_stack([np.full(len(x), base), base + lift * np.sign(x[:, 0] - 0.5)])

    return bs.worlds.Function(context=uniform(5), mean=mean, noise=noise)


def minority(share):
    """One split can serve either a worse-off group, x0 < 0.2, or everyone else; `share` is that group's size."""

    def context(rng, rows):
        x = rng.random((rows, 3))
        x[:, 0] = np.where(rng.random(rows) < share, 0.2 * x[:, 0], 0.2 + 0.8 * x[:, 0])
        return x

    def mean(x):
        small = x[:, 0] < 0.2
        effect = np.where(small, 0.5 * np.sign(x[:, 1] - 0.5), 0.2 * np.sign(x[:, 2] - 0.5))
        return np.where(small, 0.0, 1.5)[:, None] + np.column_stack([-effect, effect])

    return bs.worlds.Function(context=context, mean=mean, noise=0.5)


def drawn(world, rows, seed):
    return world.log(rows, seed=seed)


def adaptive(world, rows, seed):
    return bs.simulate(world, bs.Thompson(), steps=rows, seed=seed).log


def favouring(table):
    """Logs that hold only the taken action's propensity. `table` gives every action's probability from the context."""

    def make(world, rows, seed):
        full, at = world.log(rows, seed=seed), np.arange(rows)
        chances = table(full.context.values)
        action = (np.random.default_rng([seed, 1]).random((rows, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        reward, propensity = full.full_rewards[at, action], chances[at, action]
        return bs.Log(context=full.context, action=action, reward=reward, propensity=propensity, actions=full.actions)

    return make


def by_halves(x):
    """Of ten actions, the first where x0 < 0.5 and the second elsewhere."""
    return np.eye(10)[(x[:, 0] >= 0.5).astype(int)]


def main_effect(x):
    return 10 * x[:, :1] + np.sign(x[:, 1:2]) * [0, 1]


HALVES = bs.worlds.Function(context=uniform(4), mean=lambda x: 0.3 * by_halves(x), noise=1.0)
MAIN_EFFECT = bs.worlds.Function(context=lambda rng, rows: rng.normal(size=(rows, 4)), mean=main_effect, noise=1.0)
MOSTLY_FIRST = favouring(lambda x: np.tile([0.94] + [0.01] * 6, (len(x), 1)))
REGIONS = bs.worlds.Regions()
PAPER = {"search": "greedy", "validate": False, "guards": False}
EXACT = {"validate": False, "guards": False}

# name: world, rows, options, and how the log is made
CASES = {
    "regions": (REGIONS, 3000, {"delta": 0.1}, drawn),
    "regions-mean": (REGIONS, 3000, {"delta": 0}, drawn),
    "regions-covariate": (REGIONS, 3000, {"delta": 0.1, "shift": "covariate"}, drawn),
    "regions-small": (REGIONS, 300, {"delta": 0.1}, drawn),
    "regions-adaptive": (REGIONS, 3000, {"delta": 0.1}, adaptive),
    "cosine-adaptive": (bs.worlds.Cosine(), 2000, {"delta": 0.1}, adaptive),
    "noise": (flat([0.0] * 4, 20, 1.0), 400, {"delta": 0.1}, drawn),
    "noise-mean": (flat([0.0] * 2, 20, 1.0), 400, {"delta": 0}, drawn),
    "clicks": (flat([0.005] * 4, 5, "bernoulli"), 3000, {}, drawn),
    "clicks-many": (flat(np.linspace(0.002, 0.008, 30), 3, "bernoulli"), 10_000, {"delta": 0}, drawn),
    "clicks-planted": (planted(0.01, 0.008, "bernoulli"), 5000, {}, drawn),
    "weak": (planted(0.0, 0.15, 1.0), 1000, {"delta": 0.1}, drawn),
    "weak-auto": (planted(0.0, 0.15, 1.0), 1000, {"delta": 0.1, "depth": "auto"}, drawn),
    "risky": (flat([1.0, 0.75], 5, (1.0, 0.1)), 2000, {"delta": 0.1}, drawn),
    "favourite": (HALVES, 3000, {"delta": 0.1}, favouring(lambda x: 0.01 + 0.9 * by_halves(x))),
    "rare-worse": (flat([0.3] + [0.0] * 6, 4, 1.0), 2000, {"delta": 0.1}, MOSTLY_FIRST),
    "rare-better": (flat([0.0, 1.0] + [0.0] * 5, 4, 1.0), 2000, {"delta": 0.1}, MOSTLY_FIRST),
    "main-effect": (MAIN_EFFECT, 2000, {"delta": 0.1}, drawn),
    "stable-exact": (REGIONS, 3000, {"delta": 0.1, "estimator": "stable", **EXACT}, drawn),
    "stable-greedy": (REGIONS, 3000, {"delta": 0.1, "estimator": "stable", **PAPER}, drawn),
    "plain-exact": (REGIONS, 3000, {"delta": 0.1, "estimator": "plain", **EXACT}, drawn),
    "full-exact": (REGIONS, 3000, {"delta": 0.1, "estimator": "full", **EXACT}, drawn),
}


def mean_and_error(values):
    return f"{np.mean(values):.4g} ({np.std(values) / np.sqrt(len(values)):.1g})"


def calibrate(name, seeds):
    world, rows, options, make = CASES[name]
    found = []
    for seed in seeds:
        learned = bs.learn_tree(make(world, rows, seed), seed=seed, jobs=1, **options)
        truth = world.true_value(learned.tree, learned.delta, options.get("shift", "joint"))
        held = learned.held_out
        # An interval that gives no lower bound claims nothing on that side.
        covered = held.upper is not None and (held.lower is None or held.lower <= truth + 1e-6) and truth <= held.upper
        found.append((truth, held.value, learned.in_sample, covered, held.lower is None, learned.fell_back))
    truth, held, inside, covered, unbounded, single = np.array(found, dtype=float).T
    if not options.get("validate", True):
        return [name, f"{rows:,}", mean_and_error(truth), "", f"{inside.mean():.4g}", "", "", ""]
    cells = [mean_and_error(truth), f"{held.mean():.4g}", f"{inside.mean():.4g}"]
    return [name, f"{rows:,}", *cells, *(f"{share.mean():.2f}" for share in (covered, unbounded, single))]


def shifted(seeds):
    """Trees of depth 1 learn where the worse-off group is 20%, and are used where it is 45%."""
    before, after = minority(0.2), minority(0.45)
    learn = functools.partial(bs.learn_tree, depth=1, jobs=1)
    values, covered = {"plain": [], "covariate ball": [], "population": []}, []
    for seed in seeds:
        log, new = before.log(4000, seed=seed), after.log(2000, seed=seed + 10**6).context
        trees = learn(log, delta=0), learn(log, delta=0.15, shift="covariate"), learn(log, population=new)
        for found, learned in zip(values.values(), trees, strict=True):
            found.append(after.true_value(learned.tree))
        covered.append(trees[-1].held_out.covers(values["population"][-1]))
    for name, found in values.items():
        print(f"shifted, {name}: {mean_and_error(found)}")
    print(f"shifted, coverage with population: {np.mean(covered):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}, shifted")
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=2000)
    asked = parser.parse_args()
    seeds = range(asked.first_seed, asked.first_seed + asked.logs)
    print("| Case | Rows | True value (error) | Held out | In sample | Coverage | No lower bound | Single action |")
    for name in asked.cases or [*CASES, "shifted"]:
        if name == "shifted":
            shifted(seeds)
        else:
            print("|", " | ".join(calibrate(name, seeds)), "|", flush=True)


if __name__ == "__main__":
    main()
