"""Measure how often the intervals of `evaluate` hold the true value. Prints the tables of docs/calibration/offline.md.

python tools/calibrate_offline.py [STUDY ...] [--logs N] [--first-seed S] [--jobs J]
"""

import argparse
import functools
from collections import defaultdict

import numpy as np
from joblib import Parallel, delayed

import banditsim as bs
from banditsim.stats.divergences import KL

REGIONS, COSINE = bs.worlds.Regions(), bs.worlds.Cosine()
CLICKS = bs.worlds.Clicks((0.2, 0.3, 0.3))


def regions_tree(x):
    x = np.asarray(x)
    return np.where(x[:, 5] < 0.6, np.where(x[:, 7] < 0.3, 2, 1), np.where(x[:, 7] < 0.8, 0, 3))


def second_if_positive(x):
    return (np.asarray(x)[:, 0] > 0).astype(int)


@functools.cache
def truth(world, policy, delta=0.0, shift="joint"):
    return KL.lowest_rate(world.rates[policy], delta) if world is CLICKS else world.true_value(policy, delta, shift)


def curve(label, result, true_value):
    for found in result.values:
        yield label, f"delta {found.delta:g}", found, true_value(found.delta)


def classic(label, result, true_value):
    for name, found in result.estimators.items():
        if found is not None:
            yield label, name, found, true_value


def joint(seed):
    for rows in (200, 1_000, 10_000):
        result = bs.evaluate(REGIONS.log(rows, seed=seed), regions_tree, delta=[0, 0.05, 0.1, 0.2, 0.4, 0.8])
        yield from curve(f"regions, {rows:,} rows", result, lambda delta: truth(REGIONS, regions_tree, delta))


def other_estimators(seed):
    log = REGIONS.log(1_000, seed=seed)
    for estimator in ("stable", "plain", "full"):
        result = bs.evaluate(log, regions_tree, delta=[0.1, 0.2], estimator=estimator)
        yield from curve(estimator, result, lambda delta: truth(REGIONS, regions_tree, delta))


def paired(seed):
    for rows in (1_000, 10_000):
        for name, rival in (("always 0", 0), ("always 1", 1)):
            log = REGIONS.log(rows, seed=seed)
            for found in bs.evaluate(log, regions_tree, delta=[0, 0.1], baseline=rival).differences:
                gap = truth(REGIONS, regions_tree, found.delta) - truth(REGIONS, rival, found.delta)
                yield f"tree minus {name}, {rows:,} rows", f"delta {found.delta:g}", found, gap


def one_arm_log(rng, rewards, chance):
    """Action 1 has these rewards and is played with these chances."""
    action = (rng.random(len(rewards)) < chance).astype(int)
    return bs.Log(action=action, reward=rewards, propensity=np.where(action, chance, 1 - chance), actions=[0, 1])


def clicks(seed):
    rng = np.random.default_rng(seed)
    for rate, rows in ((0.005, 2_000), (0.005, 20_000), (0.18, 1_000), (0.18, 10_000), (0.9, 1_000)):
        log = one_arm_log(rng, (rng.random(rows) < rate).astype(float), np.full(rows, 0.5))
        for part in (0, 0.5, 0.8, 0.95, 1.1):
            delta = -np.log1p(-rate) * part
            true_value = KL.solve([0, 1], [1 - rate, rate], delta).value
            yield f"rate {rate:g}, {rows:,} rows", f"{part:g} of it", bs.evaluate(log, 1, delta=delta)[0], true_value


REWARDS = {
    "normal": lambda rng, u: u + rng.normal(0, 1, len(u)),
    "rare clicks, mostly on heavy rows": lambda rng, u: (rng.random(len(u)) < 0.02 * (1 - u)).astype(float),
    "rare clicks, mostly on light rows": lambda rng, u: (rng.random(len(u)) < 0.02 * u).astype(float),
    "clicks at 0.3": lambda rng, u: (rng.random(len(u)) < 0.5 - 0.4 * u).astype(float),
    "ratings 1 to 5": lambda rng, u: 1.0 + rng.binomial(4, 0.5 + 0.3 * u),
    "rare sales": lambda rng, u: (rng.random(len(u)) < 0.02) * rng.lognormal(4, 0.8, len(u)),
}
CHANCES = {"even": lambda u: np.full(len(u), 0.5), "heavy": lambda u: 0.5 * 250.0 ** (u - 1)}


@functools.cache
def population_value(kind, delta):
    rng = np.random.default_rng(0)
    return KL.solve(REWARDS[kind](rng, rng.random(8_000_000)), None, delta).value


def hard(seed):
    rng = np.random.default_rng(seed)
    for kind, draw in REWARDS.items():
        for weights, chance in CHANCES.items():
            u, radius = rng.random(5_000), 0.002 if kind.startswith("rare") else 0.1
            log = one_arm_log(rng, draw(rng, u), chance(u))
            result, label = bs.evaluate(log, 1, delta=[0, radius], baseline=0), f"{kind}; {weights} weights"
            yield label, "no shift", result[0], population_value(kind, 0)
            yield label, "shift", result[1], population_value(kind, radius)
            yield label, "ips", result.estimators["ips"], population_value(kind, 0)
            yield label, "difference", result.difference, 0.0


def adaptive(seed):
    for agent in (bs.UCB(), bs.Thompson(), bs.EpsilonGreedy()):
        for world, name, policy in (
            (COSINE, "cosine, always 0", 0),
            (COSINE, "cosine, a good rule", second_if_positive),
            (REGIONS, "regions, the tree", regions_tree),
            (REGIONS, "regions, always 1", 1),
            (CLICKS, "clicks, the worse action", 0),
            (CLICKS, "clicks, one of two equal best", 1),
        ):
            log = bs.simulate(world, agent, steps=2_000, seed=seed).log
            result, label = bs.evaluate(log, policy, delta=[0, 0.1]), f"{type(agent).__name__}, {name}"
            yield from curve(label, result, functools.partial(truth, world, policy))


def adaptive_models(seed):
    agent = (bs.UCB(), bs.Thompson(), bs.EpsilonGreedy())[seed % 3]
    for world, policy in ((COSINE, 0), (REGIONS, regions_tree)):
        log = bs.simulate(world, agent, steps=2_000, seed=seed).log
        result = bs.evaluate(log, policy, delta=0.1, shift="covariate")
        yield from classic(world.name, result, truth(world, policy))
        yield world.name, "covariate 0.1", result[0], truth(world, policy, 0.1, "covariate")


def waves(x):
    return np.column_stack([np.zeros(len(x)), 0.5 * np.sin(3 * x[:, 0]) * x[:, 1] + 0.3 * np.abs(x[:, 2])])


def square(rng, rows):
    return rng.uniform(-1, 1, (rows, 6))


WAVES = bs.worlds.Function(context=square, mean=waves, noise=1.0, name="waves")
VISITS = bs.worlds.Function(context=square, mean=lambda x: 0.15 + 0.15 * waves(x).clip(-0.9), noise="bernoulli")


def covariate(seed):
    for name, world, policy, rows in (
        ("regions", REGIONS, regions_tree, 10_000),
        ("regions", REGIONS, regions_tree, 1_000),
        ("noisy waves", WAVES, 1, 3_000),
        ("visits", VISITS, 1, 5_000),
    ):
        result = bs.evaluate(world.log(rows, seed=seed), policy, delta=[0, 0.1, 0.2], shift="covariate")
        label = f"{name}, {rows:,} rows"
        yield from curve(label, result, functools.partial(truth, world, policy, shift="covariate"))
        yield label, "dm", result.estimators["dm"], truth(world, policy)


def tilted(rng, rows):
    """`regions` with more of low x7 and high x5: KL distance 2 (log 2 - 1/2)."""
    x = rng.random((rows, 10))
    x[:, 5], x[:, 7] = np.sqrt(x[:, 5]), 1 - np.sqrt(x[:, 7])
    return x


def regions_means(x):
    x5, x7 = x[:, 5], x[:, 7]
    inner, outer = 1 - (x5 / 0.6) ** 2 - (x7 / 0.35) ** 2, 1 - ((x5 - 1) / 0.4) ** 2 - ((x7 - 1) / 0.35) ** 2
    return np.column_stack([np.zeros(len(x)), 1 - np.maximum((1 - x7) / 0.65, x5 / 0.6), inner, outer])


TILTED = bs.worlds.Function(context=tilted, mean=regions_means)


def population(seed):
    log, new = REGIONS.log(3_000, seed=seed), tilted(np.random.default_rng(seed), 2_000)
    results = bs.evaluate(log, [regions_tree, regions_tree(log.context)], delta=0, population=new)
    for name, result in zip(("a rule", "one action a row"), results, strict=True):
        yield name, "value", result.population, truth(TILTED, regions_tree)


def confounded(x):
    chance = 1 / (1 + np.exp(-1.5 * x[:, 0] - 2 * np.abs(x[:, 2]) + 1))
    return np.column_stack([1 - chance, chance])


SLOPES = bs.worlds.Function(context=square, mean=lambda x: waves(x) + x[:, :1], noise=0.5)


def estimated(seed):
    for name, world, logging, policy in (
        ("regions", REGIONS, None, regions_tree),
        ("confounded", SLOPES, confounded, 1),
    ):
        log = world.log(3_000, logging, seed=seed)
        log = bs.Log(context=log.context, action=log.action, reward=log.reward, propensity="estimate")
        result = bs.evaluate(log, policy, delta=[0, 0.1])
        yield from curve(name, result, functools.partial(truth, world, policy))
        yield from classic(name, result, truth(world, policy))


STUDIES = {
    study.__name__: (study, logs)
    for study, logs in (
        (joint, 2_000),
        (other_estimators, 1_000),
        (paired, 1_000),
        (clicks, 2_000),
        (hard, 2_000),
        (adaptive, 1_000),
        (adaptive_models, 450),
        (covariate, 400),
        (population, 400),
        (estimated, 300),
    )
}


def measure(study, seed):
    return [
        (row, column, found.lower is not None and found.lower - 1e-12 <= true <= found.upper + 1e-12, found.width)
        for row, column, found, true in study(seed)
    ]


def print_table(name, outcomes):
    """Each cell is the coverage, then the median width. An interval with no bounds counts as a miss."""
    cells = defaultdict(list)
    for row, column, covered, width in (entry for outcome in outcomes for entry in outcome):
        cells[row, column].append((covered, np.nan if width is None else width))
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
    print(f"\n| `{name}`, {len(outcomes):,} logs | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in rows:
        found = (np.array(cells[row, column]) for column in columns)
        print(
            f"| {row} | {' | '.join(f'{c[:, 0].mean():.3f} ({np.nanmedian(c[:, 1]):.2g})' for c in found)} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--logs", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    for name in given.studies or STUDIES:
        study, logs = STUDIES[name]
        seeds = range(given.first_seed, given.first_seed + (given.logs or logs))
        print_table(name, Parallel(given.jobs)(delayed(measure)(study, seed) for seed in seeds))


if __name__ == "__main__":
    main()
