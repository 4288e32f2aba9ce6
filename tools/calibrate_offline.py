"""Measure how often the intervals of `evaluate` hold the truth, on settings drawn at random from a seed.

python tools/calibrate_offline.py [--seed S] [--settings N] [--logs N] [--model-logs N] [--set NAME=VALUE] [--all]

A cell is one figure in one setting. A bound that is withheld claims nothing, so it holds; its share is printed too.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from joblib import Parallel, delayed
from scipy.special import expit, ndtr, ndtri

import banditsim as bs
from banditsim import tuning
from banditsim.stats.divergences import KL

POPULATION, FEATURES = 1_000_000, 6


def _rare(chance, z):
    return (z > ndtri(1 - chance)) * 1.0


# Each family has the outcome at signal s and standard normal noises z and e, then its mean given s.
FAMILIES = {
    "normal": (lambda s, z, e: s + z, lambda s: s),
    "interaction": (lambda s, z, e: s + z, lambda s: s),
    "clicks": (lambda s, z, e: _rare(expit(s - 1), z), lambda s: expit(s - 1)),
    "rare clicks": (lambda s, z, e: _rare(expit(s - 4), z), lambda s: expit(s - 4)),
    "ratings": (
        lambda s, z, e: 1.0 + sum(s + z > cut for cut in (-1.5, -1, -0.3, 0.5)),
        lambda s: 1 + sum(ndtr(s - cut) for cut in (-1.5, -1, -0.3, 0.5)),
    ),
    "sales": (lambda s, z, e: _rare(expit(s - 2.5), z) * np.exp(e), lambda s: expit(s - 2.5) * np.exp(0.5)),
    "costs": (lambda s, z, e: np.exp(0.5 * s + 0.8 * z), lambda s: np.exp(0.5 * s + 0.32)),
    "spikes": (lambda s, z, e: 5 + s + z + (e > ndtri(0.99)) * (20 + 5 * z), lambda s: 5.2 + s),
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

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        family, rows = pick(*FAMILIES), round(500 * 200 ** rng.random(), -2)
        logging = pick(*["logged"] * 4, "estimated", "adaptive", "adaptive", "adaptive, played only")
        visits = 1 if "adaptive" in logging else pick(1, 1, 5, 20)
        radius = pick(0.01, 0.05, 0.1, 0.2) * {"rare clicks": 0.05, "sales": 0.2}.get(family, 1)
        design = pick(2, 2, 3, 5), visits, pick(True, True, False), pick(False, False, True), pick(0.0, 0.5, 1.0)
        asked = pick(*["joint"] * 5, "covariate"), round(radius, 5), pick(False, True), pick("always:0", "logged")
        return cls(family, int(rows), *design, logging, *asked, int(rng.integers(2**31)))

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
        return terms @ self._coefficients + (0.4 * self._driver(x) + 0.3 * x[:, 3])[:, None]

    def policy(self, x):
        return np.where(x[:, 0] + x[:, 2] > 0, self.actions - 1, 0) if self.rule else np.ones(len(x), int)

    def _table(self, x):
        odds = np.exp(self.confounding * np.clip(self._driver(x), -3, 3)[:, None] * np.linspace(-1, 1, self.actions))
        return odds / odds.sum(axis=1, keepdims=True)

    def _thompson(self, rng, rewards, draws):
        """Batched Thompson sampling without context, with a floor that shrinks."""
        table, action, done = np.empty(rewards.shape), np.empty(self.rows, int), 0
        totals, counts = np.zeros(self.actions), np.ones(self.actions)
        while done < self.rows:
            rows = np.arange(done, min(int(1.1 * done) + 50, self.rows))
            spread = (rewards[:done].std() if done else 0.0) + 1e-3
            samples = rng.normal(totals / counts, spread / np.sqrt(counts), (300, self.actions))
            best = (samples.argmin if self.family in COSTS else samples.argmax)(axis=1)
            floor = min(1.0, 4 * (done + 1) ** -0.35)
            table[rows] = (1 - floor) * np.bincount(best, minlength=self.actions) / 300 + floor / self.actions
            action[rows] = _drawn(table[rows], draws[rows])
            totals += np.bincount(action[rows], rewards[rows, action[rows]], self.actions)
            counts, done = counts + np.bincount(action[rows], minlength=self.actions), rows[-1] + 1
        return table, action

    def log(self, number):
        rng, unit = np.random.default_rng([self.seed, number]), np.arange(self.rows) // self.visits
        x = rng.normal(size=(unit[-1] + 1, FEATURES))[unit]
        x[:, 3] += 0.6 * self.weighted  # a sample that over-represents high x3, with the weights that undo it
        z, e = rng.normal(size=(2, self.rows, 1))
        if self.visits > 1:
            z = np.sqrt(0.3) * rng.normal(size=(self.rows, 1))[unit] + np.sqrt(0.7) * z
        rewards = FAMILIES[self.family][0](self.signal(x), z, e)
        draws = rng.random(self.rows)[unit if self.sticky else slice(None)]
        if "adaptive" in self.logging:
            table, action = self._thompson(rng, rewards, draws)
        else:
            action = _drawn(table := self._table(x), draws)
        rows = np.arange(self.rows)
        return bs.Log(
            context=x,
            action=action,
            actions=range(self.actions),
            propensity="estimate" if self.logging == "estimated" else table[rows, action],
            probabilities=table if self.logging == "adaptive" else None,
            adaptive="adaptive" in self.logging,
            unit=unit if self.visits > 1 else None,
            weight=np.exp(-0.6 * x[:, 3]) if self.weighted else None,
            **{"cost" if self.family in COSTS else "reward": rewards[rows, action]},
        )

    @property
    def rival(self):
        """An adaptive logging policy changes from log to log, so it has no one true value."""
        return "always:0" if "adaptive" in self.logging else self.baseline

    @cached_property
    def truth(self):
        """In the joint ball, the worst difference is that of outcomes with independent noises: one that could be."""
        rng, sign = np.random.default_rng(self.seed), -1 if self.family in COSTS else 1
        x, rows, (outcome, mean) = rng.normal(size=(POPULATION, 4)), np.arange(POPULATION), FAMILIES[self.family]
        table = self._table(x) if self.rival == "logged" else np.eye(self.actions)[[0] * POPULATION]
        signal, ours, theirs = self.signal(x), self.policy(x), _drawn(table, rng.random(POPULATION))
        means = mean(signal)
        value, lead = means[rows, ours], means[rows, ours] - (table * means).sum(axis=1)
        plain = {"value": value.mean(), "difference": lead.mean()}
        if self.shift == "joint":
            value, other = (outcome(signal[rows, each], *rng.normal(size=(2, POPULATION))) for each in (ours, theirs))
            lead = (value - other) * (ours != theirs)
        worst = (sign * KL.solve(sign * each, None, self.radius).value for each in (value, lead))
        return plain | dict(zip(("robust value", "robust difference"), worst, strict=True))

    def measure(self, number):
        """For each figure: whether it held, whether a bound was withheld, and its width."""
        log = self.log(number)
        found = bs.evaluate(
            log, self.policy(log.context.values), delta=[0, self.radius], shift=self.shift, baseline=self.rival
        )
        figures = dict(
            zip(
                ("value", "robust value", "difference", "robust difference"),
                (*found.values, *found.differences),
                strict=True,
            )
        )
        outcomes = {"design": (not found.failed_checks, False, np.nan)}
        for name, each in figures.items():
            truth, lower, upper = self.truth[name], each.lower, each.upper
            above, below = lower is None or lower <= truth + 1e-9, upper is None or truth - 1e-9 <= upper
            if name == "robust difference" and self.shift == "joint":  # a bound, so only its worse side claims anything
                worse = upper if self.family in COSTS else lower
                outcomes["safe bound"] = below if self.family in COSTS else above, worse is None, np.nan
            else:
                outcomes[name] = (
                    above and below,
                    None in (each.value, each.width),
                    np.nan if each.width is None else each.width,
                )
        return outcomes


def _drawn(table, draws):
    return np.minimum((draws[:, None] > table.cumsum(axis=1)).sum(axis=1), table.shape[1] - 1)


def run(setting, logs, changes=()):
    """Each figure's coverage, share withheld and median width."""
    for name, value in changes:
        setattr(tuning, name, value)
    outcomes = defaultdict(list)
    for number in range(logs):
        for name, outcome in setting.measure(number).items():
            outcomes[name].append(outcome)
    columns = {name: np.array(each, dtype=float).T for name, each in outcomes.items()}
    return {
        name: (held.mean(), withheld.mean(), np.sort(width)[logs // 2])
        for name, (held, withheld, width) in columns.items()
    }


def report(cells, every):
    print("| Figure | Cells | Lowest | Median | Highest | Bound withheld |\n|---|---|---|---|---|---|")
    intervals = ("value", "robust value", "difference", "robust difference")
    for label, names in [
        *((name, [name]) for name in intervals),
        ("all four", intervals),
        ("safe bound", ["safe bound"]),
    ]:
        if chosen := [cell for cell in cells if cell[1] in names]:
            held, withheld = np.array([cell[3:5] for cell in chosen]).T
            shares = held.min(), np.median(held), held.max(), withheld.mean()
            print(f"| {label} | {len(held)} | {' | '.join(f'{share:.1%}' for share in shares)} |")
    logs, passed = np.array([cell[2:4] for cell in cells if cell[1] == "design"]).T
    print(f"\nThe check of the design failed {logs @ (1 - passed):.0f} of {logs.sum():,.0f} sound logs.\n")
    print("| Setting | Figure | Logs | Held | Withheld | Width |\n|---|---|---|---|---|---|")
    ranked = sorted(cells, key=lambda cell: cell[3])
    for setting, name, logs, held, withheld, width in ranked if every else ranked[:8]:
        print(f"| {setting} | {name} | {logs} | {held:.1%} | {withheld:.0%} | {width:.2g} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=int, default=60)
    parser.add_argument("--logs", type=int, default=400, help="for each setting that fits no model")
    parser.add_argument("--model-logs", type=int, default=100, help="for each of the others")
    parser.add_argument("--only", choices=["plain", "models"], help="the settings that fit no model, or the others")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="change a tuned constant")
    parser.add_argument("--all", action="store_true", help="print every cell, not just the worst")
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    settings = [Setting.draw([given.seed, number]) for number in range(given.settings)]
    settings = [each for each in settings if given.only in (None, "models" if each.needs_models else "plain")]
    counts = [given.model_logs if each.needs_models else given.logs for each in settings]
    changes = [(name, float(value)) for name, value in (text.split("=") for text in given.set)]
    results = Parallel(given.jobs, verbose=10)(
        delayed(run)(*pair, changes) for pair in zip(settings, counts, strict=True)
    )
    found = zip(settings, counts, results, strict=True)
    report([(setting, name, logs, *cell) for setting, logs, each in found for name, cell in each.items()], given.all)


if __name__ == "__main__":
    main()
