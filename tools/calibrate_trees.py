"""How good learned trees are, and how often their held-out intervals cover the returned tree's true values.

python tools/calibrate_trees.py [--seed S] [--cells N] [--logs N] [--case-logs N] [random] [CASE ...]

`random` draws every setting from the seed. The cases are those that banditsim/tuning.py names. The exit code is 1
if a rate or a value misses its target beyond Monte Carlo error.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import rates
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import norm, qmc

import banditsim as bs

BUYERS = 0.2  # in the family "spend", the rest spend nothing


@dataclass
class Cell:
    """A world, a way of logging it, and the learner's options. True values come from closed forms, never from a log."""

    seed: int
    rows: int
    actions: int
    features: int
    family: str
    effect: float  # the size of the pattern times the root of the rows; 0 if all actions are alike
    main_effect: float
    visits: int  # rows a unit
    sticky: bool  # whether a unit keeps its action
    weighted: bool
    overlap: str
    propensities: str
    delta: float
    shift: str

    @classmethod
    def draw(cls, seed, has_effect):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        family = pick("normal", "clicks", "spend", "costs")
        propensities = pick("logged", "logged", "estimated", "adaptive")
        return cls(
            seed=int(rng.integers(2**31)),
            rows=int(round(500 * 60 ** rng.random() ** 1.5, -2)),
            actions=pick(2, 2, 3, 4),
            features=pick(3, 5, 8),
            family=family,
            effect=pick(5, 10, 20, 40) * has_effect,
            main_effect=pick(0.0, 0.5, 1.0),
            visits=1 if propensities == "adaptive" else pick(1, 1, 1, 5),
            sticky=pick(False, True),
            weighted=pick(False, False, True),
            overlap="even" if propensities == "adaptive" else pick("even", "uneven", "by context"),
            propensities=propensities,
            delta=pick(0.0, 0.02, 0.1) / (1 if family in ("normal", "costs") else 4),
            shift=pick("joint", "joint", "covariate"),
        )

    def signal(self, x, hidden):
        """Rows x actions, in about the noise's units. The best rule is no tree, but a tree comes close."""
        rng = np.random.default_rng(self.seed)
        first, second = rng.integers(self.features, size=(2, self.actions))
        cuts = rng.uniform(0.3, 0.7, self.actions)
        offsets = rng.normal(0, 0.3, self.actions)
        pattern = np.sign(x[:, first] - cuts) * rng.choice([-1, 1], self.actions) + x[:, second] - 0.5 + offsets
        size = min(self.effect / np.sqrt(self.rows) * (1 if self.family in ("normal", "costs") else 2) / 2, 0.7)
        return size * pattern + (self.main_effect * np.sin(5 * x[:, 0]) + (self.visits > 1) * 0.6 * hidden)[:, None]

    def means(self, x, hidden):
        signal = self.signal(x, hidden)
        if self.family == "normal":
            return signal
        return 1 / (1 + np.exp(2 - signal)) if self.family == "clicks" else np.exp(signal / 2)

    def rewards(self, means, rng):
        """Costs are gamma with shape 4, and come back negated. Buyers' spend is exponential."""
        if self.family == "normal":
            return rng.normal(means)
        if self.family == "clicks":
            return 1.0 * (rng.random(len(means)) < means)
        if self.family == "spend":
            return (rng.random(len(means)) < BUYERS) * rng.exponential(means / BUYERS)
        return -rng.gamma(4, means / 4)

    def log_laplace(self, means, tilt):
        """log E exp(-tilt reward), given each mean."""
        if self.family == "normal":
            return -tilt * means + tilt**2 / 2
        if self.family == "clicks":
            return np.log1p(means * np.expm1(-tilt))
        if self.family == "spend":
            return np.log(1 - BUYERS + BUYERS / (1 + tilt * means / BUYERS))
        return -4 * np.log1p(-tilt * means / 4)

    def weights(self, x):
        return 0.3 + 2 * x[:, 1] ** 2 if self.weighted else np.ones(len(x))

    def probabilities(self, x):
        ranks = np.linspace(1, -1, self.actions)
        slopes = {"even": 0 * x[:, :1], "uneven": 0 * x[:, :1] + 1, "by context": 3 * (x[:, -1:] - 0.5)}[self.overlap]
        odds = np.exp(slopes * ranks)
        return odds / odds.sum(axis=1, keepdims=True)

    def log(self, rng):
        unit = np.arange(self.rows) // self.visits
        x = rng.random((unit[-1] + 1, self.features))[unit]
        means = self.means(x, rng.normal(size=unit[-1] + 1)[unit])
        chances = self.probabilities(x)
        luck = rng.random(unit[-1] + 1)[unit] if self.sticky else rng.random(self.rows)
        action = np.zeros(self.rows, int)
        reward = np.zeros(self.rows)
        for rows in np.array_split(np.arange(self.rows), 20 if self.propensities == "adaptive" else 1):
            if rows[0]:  # Thompson sampling on the earlier batches, with a floor
                counts = np.bincount(action[: rows[0]], minlength=self.actions) + 1
                totals = np.bincount(action[: rows[0]], reward[: rows[0]] - reward[: rows[0]].mean(), self.actions)
                draws = rng.normal(
                    totals / counts, (reward[: rows[0]].std() + 1e-9) / np.sqrt(counts), (500, self.actions)
                )
                chances[rows] = (
                    0.2 / self.actions + 0.8 * np.bincount(draws.argmax(axis=1), minlength=self.actions) / 500
                )
            action[rows] = (luck[rows, None] > chances[rows].cumsum(axis=1)[:, :-1]).sum(axis=1)
            reward[rows] = self.rewards(means[rows, action[rows]], rng)
        return bs.Log(
            context=x,
            action=action,
            actions=range(self.actions),
            propensity="estimate" if self.propensities == "estimated" else chances[np.arange(self.rows), action],
            adaptive=self.propensities == "adaptive",
            unit=unit if self.visits > 1 else None,
            weight=self.weights(x) if self.weighted else None,
            **({"cost": -reward} if self.family == "costs" else {"reward": reward}),
        )

    def truth(self):
        """A function from a tree to its true mean and robust value, in the log's units."""
        points = qmc.Sobol(self.features + 1, seed=0).random(2**15)
        x = points[:, 1:]
        sign = -1 if self.family == "costs" else 1
        table = self.means(x, norm.ppf(points[:, 0]))
        shares = self.weights(x) / self.weights(x).sum()
        if self.shift == "covariate":
            nodes, masses = np.polynomial.hermite_e.hermegauss(9)
            table = sum(
                mass * self.means(x, np.full(len(x), node))
                for node, mass in zip(nodes, masses / masses.sum(), strict=True)
            )

        def values(tree):
            means = table[np.arange(len(x)), tree.predict(x)]

            # A gamma cost has no exponential moment past a tilt of its shape over its mean.
            most = np.log(4 / means.max()) if (self.family, self.shift) == ("costs", "joint") else 9

            def loss(log_tilt):
                tilt = np.exp(log_tilt)
                each = -tilt * sign * means if self.shift == "covariate" else self.log_laplace(means, tilt)
                return (logsumexp(each, b=shares) + self.delta) / tilt

            worst = (
                -sign * minimize_scalar(loss, bounds=(-5, most), options={"xatol": 0.01}).fun if self.delta else None
            )
            return shares @ means, shares @ means if worst is None else worst

        return values

    def __str__(self):
        units = "" if self.visits == 1 else f", {self.visits} rows a unit{' with one action' * self.sticky}"
        logging = "adaptive" if self.propensities == "adaptive" else f"{self.overlap}, {self.propensities}"
        radius = f"{self.delta:g} {self.shift}" if self.delta else "0"
        world = f"{self.family}, {self.actions} actions{units}{', weights' * self.weighted}"
        return f"{self.rows:,} | {world} | {logging} | {self.effect:g} | {radius}"


def _learnt(cell, seed, number, logs):
    for repeat in range(logs):
        log = cell.log(np.random.default_rng([seed, number, repeat]))
        yield bs.learn_tree(log, delta=cell.delta, shift=cell.shift, seed=repeat, jobs=1)


def random_cells(seed, cells, logs):
    """Every other cell has no effect, so that any split or verdict in it is false."""
    found = []
    rows = []
    for number in range(cells):
        cell = Cell.draw([seed, number], has_effect=bool(number % 2))
        truth = cell.truth()
        mean = rates.Rate.of_coverage(str(cell), "mean covered", [])
        worst = rates.Rate.of_coverage(str(cell), "robust value covered", [])
        split = rates.Rate.of_errors(str(cell), "false split", [])
        verdict = rates.Rate.of_errors(str(cell), "false verdict", [])
        for learned in _learnt(cell, seed, number, logs):
            true_mean, true_worst = truth(learned.tree)
            mean.outcomes.append(rates.holds(learned.held_out_mean, true_mean))
            worst.outcomes.append(rates.holds(learned.held_out, true_worst))
            split.outcomes.append(learned.tree.depth > 0)
            verdict.outcomes.append(learned.better is not None)
        found += [mean, worst] if cell.effect else [mean, worst, split, verdict]
        shares = (mean.share, worst.share, worst.withheld, split.share, verdict.share)
        rows.append([cell, *("" if np.isnan(share) else f"{share:.1%}" for share in shares)])
    columns = ["Rows", "World", "Propensities", "Effect", "Radius", "Mean covered", "Robust covered", "Withheld"]
    rates.print_table([*columns, "Split", "Verdict"], rows)
    rates.print_summary(found)
    return rates.failures(found)


def function_world(mean, features, noise):
    return bs.worlds.Function(context=lambda rng, rows: rng.random((rows, features)), mean=mean, noise=noise)


def flat(means, features, noise):
    return function_world(lambda x: np.tile(means, (len(x), 1)), features, noise)


def by_halves(x, actions=10):
    """The first action where x0 < 0.5, and the second elsewhere."""
    return np.eye(actions)[(x[:, 0] >= 0.5).astype(int)]


def drawn(world, rows, seed):
    return world.log(rows, seed=seed)


def thompson(world, rows, seed):
    return bs.simulate(world, bs.Thompson(), steps=rows, seed=seed).log


def favouring(table):
    """Logs that hold only the taken action's propensity. `table` gives every action's probability from the context."""

    def make(world, rows, seed):
        full = world.log(rows, seed=seed)
        at = np.arange(rows)
        chances = table(full.context.values)
        action = (np.random.default_rng([seed, 1]).random((rows, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        reward = full.full_rewards[at, action]
        propensity = chances[at, action]
        return bs.Log(context=full.context, action=action, reward=reward, propensity=propensity, actions=full.actions)

    return make


class ExtremeCosts:
    """One of two actions halves the cost, by x0. One row in 500 costs 20 to 100 times as much, whatever was done."""

    def _costs(self, x, action, rng):
        usual = rng.gamma(4, np.where(action == (x[:, 0] >= 0.5), 0.5, 1.0) / 4)
        return usual * np.where(rng.random(len(x)) < 0.002, rng.uniform(20, 100, len(x)), 1)

    def log(self, rows, seed):
        rng = np.random.default_rng(seed)
        x = rng.random((rows, 4))
        action = rng.integers(2, size=rows)
        return bs.Log(context=x, action=action, cost=self._costs(x, action, rng), propensity=0.5)

    def true_value(self, tree, delta):
        rng = np.random.default_rng(0)
        x = rng.random((200_000, 4))
        costs = self._costs(x, tree.predict(x), rng)
        return minimize_scalar(lambda a: a * (logsumexp(costs / a, b=1 / len(x)) + delta), bounds=(1, 200)).fun


ROBUST = {"delta": 0.1}
PAPER = {"delta": 0.1, "estimator": "stable", "search": "greedy", "validate": False, "guards": False}


class Case(NamedTuple):
    """`target` is the true robust value that the returned trees must keep on average, known to within `tolerance`."""

    world: object
    rows: int
    target: float
    tolerance: float
    make: Callable = drawn
    options: dict = ROBUST


REGIONS = bs.worlds.Regions()
WEAK = function_world(lambda x: 0.15 * np.sign(x[:, :1] - 0.5) * [0, 1], 5, 1.0)
TWO_HALVES = function_world(lambda x: 0.3 * by_halves(x), 4, 1.0)
HARMS_THE_POOR = function_world(lambda x: np.where(x[:, :1] < 0.4, [-2, -3], [0, 1]), 3, 0.25)
MOSTLY_BEST = favouring(lambda x: 0.01 + 0.9 * by_halves(x))
MOSTLY_FIRST = favouring(lambda x: np.tile([0.94] + [0.01] * 6, (len(x), 1)))
POOR_GET_FIRST = favouring(lambda x: np.where(x[:, :1] < 0.4, [0.999, 0.001], 0.5))
CASES = {
    "regions": Case(REGIONS, 3000, 0.092, 0.0),
    "regions-small": Case(REGIONS, 300, 0.069, 0.004),
    "regions-adaptive": Case(REGIONS, 3000, 0.013, 0.01, thompson),
    "regions-paper": Case(REGIONS, 3000, 0.075, 0.0, options=PAPER),
    "cosine-adaptive": Case(bs.worlds.Cosine(), 2000, 2.613, 0.005, thompson),
    "noise": Case(flat([0.0] * 4, 20, 1.0), 400, -0.447, 0.001),
    "weak": Case(WEAK, 1000, -0.434, 0.004),
    "risky": Case(flat([1.0, 0.75], 5, (1.0, 0.1)), 2000, 0.705, 0.0),
    "extreme-costs": Case(ExtremeCosts(), 3000, 2.82, 0.03),
    "favourite": Case(TWO_HALVES, 3000, -0.198, 0.01, MOSTLY_BEST),
    "rare-worse": Case(flat([0.3] + [0.0] * 6, 4, 1.0), 2000, -0.147, 0.001, MOSTLY_FIRST),
    "rare-better": Case(flat([0.0, 1.0] + [0.0] * 5, 4, 1.0), 2000, 0.553, 0.001, MOSTLY_FIRST),
    "untried": Case(HARMS_THE_POOR, 1500, -0.867, 0.001, POOR_GET_FIRST),
}


def named_cases(names, seed, logs):
    failed = []
    rows = []
    for name in names:
        case = CASES[name]
        values = []
        covered = []
        splits = []
        for repeat in range(1000 * seed, 1000 * seed + logs):
            log = case.make(case.world, case.rows, repeat)
            learned = bs.learn_tree(log, seed=repeat, jobs=1, **case.options)
            values.append(case.world.true_value(learned.tree, learned.delta))
            covered.append(rates.holds(learned.held_out, values[-1]))
            splits.append(learned.tree.depth > 0)
        mean = np.mean(values)
        error = np.std(values, ddof=1) / np.sqrt(logs)
        coverage = rates.Rate.of_coverage(name, "robust value covered", covered)
        failed += rates.failures([coverage])[:1]  # the second would be the same rate, pooled
        sign = -1 if isinstance(case.world, ExtremeCosts) else 1
        if sign * (mean - case.target) < -3 * error - case.tolerance:
            failed.append(f"{name}: the true robust value is {mean:.4g}, against a target of {case.target:g}")
        shares = (
            f"{coverage.share:.0%}" if coverage.claims else "",
            f"{coverage.withheld:.0%}",
            f"{np.mean(splits):.0%}",
        )
        rows.append([f"`{name}`", f"{case.rows:,}", f"{mean:.4g} ({error:.1g})", f"{case.target:g}", *shares])
    rates.print_table(["Case", "Rows", "True robust value", "Target", "Covered", "Withheld", "Split"], rows)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"random, or any of {', '.join(CASES)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cells", type=int, default=16)
    parser.add_argument("--logs", type=int, default=300, help="for each random cell")
    parser.add_argument("--case-logs", type=int, default=100, help="for each named case")
    asked = parser.parse_args()
    warnings.filterwarnings("ignore", "This policy was learnt")  # a few sound logs fail the check of their design
    names = asked.cases or ["random", *CASES]
    failed = random_cells(asked.seed, asked.cells, asked.logs) if "random" in names else []
    if names != ["random"]:
        failed += named_cases([name for name in names if name != "random"], asked.seed, asked.case_logs)
    rates.finish(failed)


if __name__ == "__main__":
    main()
