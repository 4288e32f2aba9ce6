"""Measure how often the intervals of `evaluate` hold the truth, and how often it gives a verdict with no effect.

python tools/calibrate_offline.py [--seed S] [--logs N] [--settings N] [--all] [intervals] [verdicts] [shapes]

Settings are drawn at random from the seed. The exit code is 1 if a rate misses its target beyond Monte Carlo error.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import rates
from scipy.special import expit, ndtr, ndtri

import banditsim as bs
from banditsim.stats.divergences import KL

POPULATION = 1_000_000
FEATURES = 6
SEGMENTS = 10


def _rare(chance, z):
    return (z > ndtri(1 - chance)) * 1.0


class Family(NamedTuple):
    outcome: Callable  # at the signal s and the standard normal noises z and e
    mean: Callable  # given s


FAMILIES = {
    "normal": Family(lambda s, z, e: s + z, lambda s: s),
    "interaction": Family(lambda s, z, e: s + z, lambda s: s),
    "clicks": Family(lambda s, z, e: _rare(expit(s - 1), z), lambda s: expit(s - 1)),
    "rare clicks": Family(lambda s, z, e: _rare(expit(s - 4), z), lambda s: expit(s - 4)),
    "ratings": Family(
        lambda s, z, e: 1.0 + sum(s + z > cut for cut in (-1.5, -1, -0.3, 0.5)),
        lambda s: 1 + sum(ndtr(s - cut) for cut in (-1.5, -1, -0.3, 0.5)),
    ),
    "sales": Family(lambda s, z, e: _rare(expit(s - 2.5), z) * np.exp(e), lambda s: expit(s - 2.5) * np.exp(0.5)),
    "costs": Family(lambda s, z, e: np.exp(0.5 * s + 0.8 * z), lambda s: np.exp(0.5 * s + 0.32)),
    "spikes": Family(lambda s, z, e: 5 + s + z + (e > ndtri(0.99)) * (20 + 5 * z), lambda s: 5.2 + s),
}
COSTS = ("costs", "spikes")


@dataclass(frozen=True)
class Setting:
    family: str
    rows: int
    actions: int
    visits: int  # rows a unit
    sticky: bool  # whether a unit keeps its action
    weighted: bool
    confounding: float  # how strongly the context drives the action; the larger, the worse the overlap
    logging: str  # "logged", "estimated", "adaptive" or "adaptive, played only"
    shift: str
    radius: float
    rule: bool  # whether the policy reads the context
    baseline: str
    seed: int
    effect: float = 1.0  # 0 makes all actions alike

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        family = pick(*FAMILIES)
        logging = pick(*["logged"] * 4, "estimated", "adaptive", "adaptive", "adaptive, played only")
        shift = pick(*["joint"] * 5, "covariate")
        largest = 10_000 if shift == "covariate" or logging == "estimated" else 100_000  # models take longer
        return cls(
            family=family,
            rows=int(round(500 * (largest / 500) ** rng.random(), -2)),
            actions=pick(2, 2, 3, 5),
            visits=1 if "adaptive" in logging else pick(1, 1, 5, 20),
            sticky=pick(True, True, False),
            weighted=pick(False, False, True),
            confounding=pick(0.0, 0.5, 1.0),
            logging=logging,
            shift=shift,
            radius=round(pick(0.01, 0.05, 0.1, 0.2) * {"rare clicks": 0.05, "sales": 0.2}.get(family, 1), 5),
            rule=pick(False, True),
            baseline=pick("always:0", "logged"),
            seed=int(rng.integers(2**31)),
        )

    @property
    def needs_models(self):
        return self.shift == "covariate" or self.logging == "estimated"

    def __str__(self):
        parts = [self.family, f"{self.rows:,} rows", f"{self.actions} actions", self.logging]
        parts += [f"{self.visits} rows a unit{', one action' * self.sticky}"] * (self.visits > 1)
        parts += ["weights"] * self.weighted + [f"confounding {self.confounding:g}"] * ("adaptive" not in self.logging)
        return ", ".join([*parts, f"{self.shift} {self.radius:g}"])

    @cached_property
    def _coefficients(self):
        return np.random.default_rng(self.seed).normal(0, [[0.15], [0.3], [0.2], [0.3]], (4, self.actions))

    def _driver(self, x):
        return np.sign(x[:, 0] * x[:, 1]) if self.family == "interaction" else x[:, 0]

    def signal(self, x):
        """Rows x actions."""
        terms = np.column_stack([np.ones(len(x)), self._driver(x), np.sin(2 * x[:, 1]), np.abs(x[:, 2]) - 0.8])
        return self.effect * terms @ self._coefficients + (0.4 * self._driver(x) + 0.3 * x[:, 3])[:, None]

    def policy(self, x):
        return np.where(x[:, 0] + x[:, 2] > 0, self.actions - 1, 0) if self.rule else np.ones(len(x), int)

    def _table(self, x):
        odds = np.exp(self.confounding * np.clip(self._driver(x), -3, 3)[:, None] * np.linspace(-1, 1, self.actions))
        return odds / odds.sum(axis=1, keepdims=True)

    def _thompson(self, rng, rewards, draws):
        """Batched Thompson sampling without context, with a floor that shrinks."""
        table = np.empty(rewards.shape)
        action = np.empty(self.rows, int)
        totals = np.zeros(self.actions)
        counts = np.ones(self.actions)
        done = 0
        while done < self.rows:
            rows = np.arange(done, min(int(1.1 * done) + 50, self.rows))
            spread = (rewards[:done].std() if done else 0.0) + 1e-3
            samples = rng.normal(totals / counts, spread / np.sqrt(counts), (300, self.actions))
            best = (samples.argmin if self.family in COSTS else samples.argmax)(axis=1)
            floor = min(1.0, 4 * (done + 1) ** -0.35)
            table[rows] = (1 - floor) * np.bincount(best, minlength=self.actions) / 300 + floor / self.actions
            action[rows] = _drawn(table[rows], draws[rows])
            totals += np.bincount(action[rows], rewards[rows, action[rows]], self.actions)
            counts += np.bincount(action[rows], minlength=self.actions)
            done = rows[-1] + 1
        return table, action

    def log(self, number):
        rng = np.random.default_rng([self.seed, number])
        unit = np.arange(self.rows) // self.visits
        x = rng.normal(size=(unit[-1] + 1, FEATURES))[unit]
        x[:, 3] += 0.6 * self.weighted  # a sample that over-represents high x3, with the weights that undo it
        z, e = rng.normal(size=(2, self.rows, 1))
        if self.visits > 1:
            z = np.sqrt(0.3) * rng.normal(size=(self.rows, 1))[unit] + np.sqrt(0.7) * z
        rewards = FAMILIES[self.family].outcome(self.signal(x), z, e)
        draws = rng.random(self.rows)[unit if self.sticky else slice(None)]
        if "adaptive" in self.logging:
            table, action = self._thompson(rng, rewards, draws)
        else:
            table = self._table(x)
            action = _drawn(table, draws)
        rows = np.arange(self.rows)
        return bs.Log(
            context=x,
            action=action,
            actions=range(self.actions),
            propensity="estimate" if self.logging == "estimated" else table[rows, action],
            probabilities=table if self.logging == "adaptive" else None,
            adaptive="adaptive" in self.logging,
            unit=unit if self.visits > 1 else None,
            metrics={"segment": unit * 7 % SEGMENTS},
            weight=np.exp(-0.6 * x[:, 3]) if self.weighted else None,
            **{"cost" if self.family in COSTS else "reward": rewards[rows, action]},
        )

    @property
    def rival(self):
        """An adaptive logging policy changes from log to log, so it has no one true value."""
        return "always:0" if "adaptive" in self.logging else self.baseline

    @property
    def sign(self):
        return -1 if self.family in COSTS else 1

    def _worst(self, outcomes):
        return self.sign * KL.solve(self.sign * outcomes, None, self.radius).value

    @cached_property
    def _population(self):
        """The means of the policy and of its lead in each context; then the outcomes whose worst case is sought.

        In the joint ball, the worst difference is that of outcomes with independent noises: one that could be.
        """
        rng = np.random.default_rng(self.seed)
        family = FAMILIES[self.family]
        x = rng.normal(size=(POPULATION, 4))
        rows = np.arange(POPULATION)
        table = self._table(x) if self.rival == "logged" else np.eye(self.actions)[[0] * POPULATION]
        signal = self.signal(x)
        ours = self.policy(x)
        means = family.mean(signal)
        value = means[rows, ours]
        lead = value - (table * means).sum(axis=1)
        if self.shift == "covariate":
            return value, lead, value, lead
        theirs = _drawn(table, rng.random(POPULATION))
        own, other = (family.outcome(signal[rows, each], *rng.normal(size=(2, POPULATION))) for each in (ours, theirs))
        return value, lead, own, (own - other) * (ours != theirs)

    @cached_property
    def truth(self):
        value, lead, own, gap = self._population
        return {
            "value": value.mean(),
            "difference": lead.mean(),
            "robust value": self._worst(own),
            "robust difference": self._worst(gap),
        }

    @cached_property
    def _quantiles(self):
        _, _, own, _ = self._population
        return np.sort(own).reshape(-1, 50).mean(axis=1)

    def coverage(self, number):
        """For each figure, whether it held the truth in one log; None if it was withheld."""
        log = self.log(number)
        policy = self.policy(log.context.values)
        found = bs.evaluate(log, policy, delta=[0, self.radius], shift=self.shift, baseline=self.rival)
        value, robust_value = found.values
        difference, robust_difference = found.differences
        held = {
            "value": rates.holds(value, self.truth["value"]),
            "difference": rates.holds(difference, self.truth["difference"]),
            "robust value": rates.holds(robust_value, self.truth["robust value"]),
        }
        truth = self.truth["robust difference"]
        if self.shift == "covariate":
            return held | {"robust difference": rates.holds(robust_difference, truth)}
        worse = robust_difference.upper if self.family in COSTS else robust_difference.lower
        held["safe bound"] = None if worse is None else self.sign * (truth - worse) >= -1e-9  # only that side claims
        if held["robust value"] is None and found.capped is not None:
            truth = self._worst(np.clip(self._quantiles, *found.caps))
            held["capped value"] = rates.holds(found.capped.at(self.radius), truth)
        return held

    def verdicts(self, number):
        """Whether each kind of result names a better or a worse one in one log."""
        log = self.log(number)
        found = bs.evaluate(log, self.policy(log.context.values), delta=0, baseline=self.rival, by="segment")
        said = {
            "false verdict": found.better is not None,
            f"false verdict in any of {SEGMENTS} groups": any(group.better is not None for group in found.groups),
        }
        if not self.needs_models:
            log.context = None  # models for every action would take most of the time
        readout = bs.evaluate(log, control=0)
        return said | {"false verdict in a readout": any(arm.better is not None for arm in readout.arms)}


def _drawn(table, draws):
    return np.minimum((draws[:, None] > table.cumsum(axis=1)).sum(axis=1), table.shape[1] - 1)


def _prices(rng, rows):
    """$5 bought by 20%, against $100 bought by 1%."""
    action = rng.integers(2, size=rows)
    bought = rng.random(rows) < np.where(action, 0.01, 0.2)
    return bs.Log(action=action, reward=bought * np.where(action, 100.0, 5.0), propensity=0.5)


def _spreads(rng, rows):
    """Log-normal rewards with one mean, and sigma 0.3 against 1.5."""
    action = rng.integers(2, size=rows)
    sigma = np.where(action, 1.5, 0.3)
    return bs.Log(action=action, reward=rng.lognormal(-(sigma**2) / 2, sigma), propensity=0.5)


def _baskets(rng, rows):
    """Log-normal baskets, bought by 10% against 2% at five times the size."""
    action = rng.integers(2, size=rows)
    bought = rng.random(rows) < np.where(action, 0.02, 0.1)
    return bs.Log(action=action, reward=bought * np.where(action, 5, 1) * rng.lognormal(size=rows), propensity=0.5)


def _visits(rng, rows):
    """Users keep their action, and have 4 visits at 9% against 3 at 12%."""
    action = rng.integers(2, size=rows // 3)
    user = np.repeat(np.arange(len(action)), 1 + rng.poisson(2 + action))
    reward = rng.random(len(user)) < np.where(action[user], 0.09, 0.12)
    return bs.Log(action=action[user], reward=reward, propensity=0.5, unit=user)


SHAPES = {"prices": _prices, "spreads": _spreads, "baskets": _baskets, "visits": _visits}


def measured(cell, measure, logs, kind):
    outcomes = [measure(number) for number in range(logs)]
    figures = dict.fromkeys(figure for each in outcomes for figure in each)
    return [kind(str(cell), figure, [each[figure] for each in outcomes if figure in each]) for figure in figures]


def intervals(seed, settings, logs):
    for number in range(settings):
        setting = Setting.draw([seed, number])
        yield from measured(setting, setting.coverage, logs, rates.Rate.of_coverage)


def verdicts(seed, settings, logs):
    """At the boundary: all actions are alike."""
    for number in range(settings // 2):
        setting = Setting.draw([seed, 1, number])
        setting = replace(setting, effect=0.0, rows=min(setting.rows, 10_000))
        yield from measured(setting, setting.verdicts, logs, rates.Rate.of_errors)


def shapes(seed, settings, logs):
    """Two actions that earn the same, from rewards of different shapes."""
    for name, make in SHAPES.items():
        for rows in (200, 1_000, 10_000):
            rng = np.random.default_rng([seed, rows])
            named = [bs.evaluate(make(rng, rows), control=0).winner is not None for _ in range(2 * logs)]
            yield rates.Rate.of_errors(f"{name}, {rows:,} rows", "false winner between shapes", named)


def main():
    parts = {"intervals": intervals, "verdicts": verdicts, "shapes": shapes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=int, default=24)
    parser.add_argument("--logs", type=int, default=400, help="for each setting")
    parser.add_argument("--all", action="store_true", help="print every cell, not just the worst")
    asked = parser.parse_args()
    failed = []
    for name in asked.parts or parts:
        found = list(parts[name](asked.seed, asked.settings, asked.logs))
        rates.print_summary(found)
        ranked = sorted(
            (rate for rate in found if rate.claims), key=lambda rate: rate.share, reverse=name != "intervals"
        )
        rates.print_cells(ranked if asked.all else ranked[:6])
        failed += rates.failures(found)
    rates.finish(failed)


if __name__ == "__main__":
    main()
