"""How good learned trees are, and how often their held-out intervals cover the returned tree's true values.

python tools/calibrate_trees.py random [--seed 1] [--cells 24] [--logs 100]
python tools/calibrate_trees.py CASE ... [--seed 1] [--logs 100]

`random` draws every setting from the seed. The cases are those that banditsim/tuning.py names.
"""

import argparse
from dataclasses import dataclass

import numpy as np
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
    def draw(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        family, propensities = (
            pick("normal", "clicks", "spend", "costs"),
            pick("logged", "logged", "estimated", "adaptive"),
        )
        return cls(
            seed=int(rng.integers(2**31)),
            rows=int(round(500 * 200 ** rng.random() ** 1.5, -2)),
            actions=pick(2, 2, 3, 4),
            features=pick(3, 5, 8),
            family=family,
            effect=pick(0, 0, 0, 5, 10, 20, 40),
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
        cuts, offsets = rng.uniform(0.3, 0.7, self.actions), rng.normal(0, 0.3, self.actions)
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
        x, hidden = rng.random((unit[-1] + 1, self.features))[unit], rng.normal(size=unit[-1] + 1)[unit]
        means, chances = self.means(x, hidden), self.probabilities(x)
        luck = rng.random(unit[-1] + 1)[unit] if self.sticky else rng.random(self.rows)
        action, reward = np.zeros(self.rows, int), np.zeros(self.rows)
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
        x, sign = points[:, 1:], -1 if self.family == "costs" else 1
        table, shares = self.means(x, norm.ppf(points[:, 0])), self.weights(x) / self.weights(x).sum()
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


def covers(interval, truth):
    """A bound that is withheld claims nothing."""
    return (interval.lower is None or interval.lower <= truth + 1e-9) and (
        interval.upper is None or truth <= interval.upper + 1e-9
    )


def random_cells(seed, cells, logs):
    print(
        "| Rows | World | Propensities | Effect | Radius | Logs | Mean covered | Robust covered | Unbounded | Split |"
    )
    print("|---" * 10 + "|")
    rows = []
    for number in range(cells):
        cell = Cell.draw([seed, number])
        truth, found = cell.truth(), []
        for repeat in range(max(int(logs * min(1, (10_000 / cell.rows) ** 0.5)), 1)):
            log = cell.log(np.random.default_rng([seed, number, repeat]))
            learned = bs.learn_tree(log, delta=cell.delta, shift=cell.shift, seed=repeat, jobs=1)
            mean, worst = truth(learned.tree)
            figures = (
                covers(learned.held_out_mean, mean),
                covers(learned.held_out, worst),
                learned.held_out.width is None,
            )
            found.append([*figures, learned.tree.depth > 0])
        rows.append([len(found), cell.effect, *np.mean(found, axis=0)])
        print(f"| {cell} | {len(found)} |", " | ".join(f"{share:.2f}" for share in rows[-1][2:]), "|", flush=True)
    counts, effects, plain, robust, _, split = np.array(rows).T
    for name, shares in (("Mean", plain), ("Robust", robust)):
        pooled = np.average(shares, weights=counts)
        print(f"{name} covered: median {np.median(shares):.3f}, pooled {pooled:.3f}, least {shares.min():.2f}")
    if (null := effects == 0).any():
        pooled = np.average(split[null], weights=counts[null])
        print(f"Splits with no effect: pooled {pooled:.3f}, most {split[null].max():.2f}")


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
        full, at = world.log(rows, seed=seed), np.arange(rows)
        chances = table(full.context.values)
        action = (np.random.default_rng([seed, 1]).random((rows, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        reward, propensity = full.full_rewards[at, action], chances[at, action]
        return bs.Log(context=full.context, action=action, reward=reward, propensity=propensity, actions=full.actions)

    return make


class ExtremeCosts:
    """One of two actions halves the cost, by x0. One row in 500 costs 20 to 100 times as much, whatever was done."""

    def _costs(self, x, action, rng):
        usual = rng.gamma(4, np.where(action == (x[:, 0] >= 0.5), 0.5, 1.0) / 4)
        return usual * np.where(rng.random(len(x)) < 0.002, rng.uniform(20, 100, len(x)), 1)

    def log(self, rows, seed):
        rng = np.random.default_rng(seed)
        x, action = rng.random((rows, 4)), rng.integers(2, size=rows)
        return bs.Log(context=x, action=action, cost=self._costs(x, action, rng), propensity=0.5)

    def true_value(self, tree, delta):
        x = (rng := np.random.default_rng(0)).random((200_000, 4))
        costs = self._costs(x, tree.predict(x), rng)
        return minimize_scalar(lambda a: a * (logsumexp(costs / a, b=1 / len(x)) + delta), bounds=(1, 200)).fun


REGIONS, ROBUST = bs.worlds.Regions(), {"delta": 0.1}
PAPER = {"delta": 0.1, "estimator": "stable", "search": "greedy", "validate": False, "guards": False}
MOSTLY_FIRST = favouring(lambda x: np.tile([0.94] + [0.01] * 6, (len(x), 1)))
POOR_GET_FIRST = favouring(lambda x: np.where(x[:, :1] < 0.4, [0.999, 0.001], 0.5))
CASES = {  # world, rows, options, and how the log is made
    "regions": (REGIONS, 3000, ROBUST, drawn),
    "regions-small": (REGIONS, 300, ROBUST, drawn),
    "regions-adaptive": (REGIONS, 3000, ROBUST, thompson),
    "regions-paper": (REGIONS, 3000, PAPER, drawn),
    "cosine-adaptive": (bs.worlds.Cosine(), 2000, ROBUST, thompson),
    "noise": (flat([0.0] * 4, 20, 1.0), 400, ROBUST, drawn),
    "weak": (function_world(lambda x: 0.15 * np.sign(x[:, :1] - 0.5) * [0, 1], 5, 1.0), 1000, ROBUST, drawn),
    "risky": (flat([1.0, 0.75], 5, (1.0, 0.1)), 2000, ROBUST, drawn),
    "extreme-costs": (ExtremeCosts(), 3000, ROBUST, drawn),
    "favourite": (
        function_world(lambda x: 0.3 * by_halves(x), 4, 1.0),
        3000,
        ROBUST,
        favouring(lambda x: 0.01 + 0.9 * by_halves(x)),
    ),
    "rare-worse": (flat([0.3] + [0.0] * 6, 4, 1.0), 2000, ROBUST, MOSTLY_FIRST),
    "rare-better": (flat([0.0, 1.0] + [0.0] * 5, 4, 1.0), 2000, ROBUST, MOSTLY_FIRST),
    "untried": (
        function_world(lambda x: np.where(x[:, :1] < 0.4, [-2, -3], [0, 1]), 3, 0.25),
        1500,
        ROBUST,
        POOR_GET_FIRST,
    ),
}


def named_cases(names, seed, logs):
    print("| Case | Rows | True robust value | Of the `delta=0` tree | Held out | Covered | Unbounded | Split |")
    print("|---" * 8 + "|")
    for name in names:
        (world, rows, options, make), found = CASES[name], []
        for repeat in range(1000 * seed, 1000 * seed + logs):
            log = make(world, rows, repeat)
            learned, plain = (bs.learn_tree(log, seed=repeat, jobs=1, **options | more) for more in ({}, {"delta": 0}))
            truth, rival = (world.true_value(each.tree, learned.delta) for each in (learned, plain))
            held = learned.held_out
            found.append([truth, rival, held.value, covers(held, truth), held.width is None, learned.tree.depth > 0])
        truth, rival, held, *shares = np.array(found, dtype=float).T
        cells = [f"{each.mean():.4g} ({each.std() / np.sqrt(logs):.1g})" for each in (truth, rival)]
        cells += ["" if np.isnan(held).all() else f"{np.nanmean(held):.4g}", *(f"{each.mean():.2f}" for each in shares)]
        print(f"| `{name}` | {rows:,} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"random, or any of {', '.join(CASES)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cells", type=int, default=24)
    parser.add_argument("--logs", type=int, default=100, help="a cell; fewer past 10,000 rows")
    asked = parser.parse_args()
    names = asked.cases or ["random", *CASES]
    if "random" in names:
        random_cells(asked.seed, asked.cells, asked.logs)
    if named := [name for name in names if name != "random"]:
        named_cases(named, asked.seed, asked.logs)


if __name__ == "__main__":
    main()
