"""Measure how often the bound of `--across` holds for a new group, and how its tree fares in new groups.

python tools/calibrate_across.py [--seed S] [--logs N] [--tree-logs N] [--survey gss_welfare.csv] [bounds] [trees]

Worlds are drawn at random from the seed. The exit code is 1 if a figure misses its target beyond Monte Carlo error.
"""

import argparse
import warnings
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import rates
from scipy.optimize import brentq
from scipy.special import expit

import banditsim as bs
from banditsim.stats.divergences import KL

LEVEL = 0.95
TOLERANCE = 0.03
LARGEST_RATIO = 1.5  # of the radius to the one that is needed, from 15 groups on
NEW_GROUPS = 4_000
NODES, MASSES = np.polynomial.hermite_e.hermegauss(21)
LOG_ODDS = {"clicks": -0.5, "rare clicks": -3.5, "renewals": 2.5, "sales": -2.0}  # of a success, at a signal of 0


@dataclass(frozen=True)
class World:
    """Groups of one size or of many, which differ in the mean of a feature, in their outcomes or in the effect.

    Action 1 is the bold one: it pays where x is high, and with normal rewards it is three times as noisy.
    """

    groups: int
    differ_in: str
    family: str
    rows: int  # of a typical group
    spread: float  # between groups, on the scale of the signal
    uneven: bool

    @classmethod
    def draw(cls, rng, groups, differ_in, family):
        rows = int(rng.choice([400, 1_000, 2_000]))
        return cls(groups, differ_in, family, rows, round(rng.uniform(0.25, 0.6), 2), bool(rng.integers(2)))

    def __str__(self):
        size = f"{'about ' * self.uneven}{self.rows:,} rows"
        return f"{self.groups} groups of {size}, {self.family}, differing in {self.differ_in}"

    def shifts(self, rng, groups):
        """Each group's mean of x, its level, and its effect of the bold action."""
        kinds = ("contexts", "outcomes", "effects")
        return [rng.normal(0, self.spread * (self.differ_in == kind), groups) for kind in kinds]

    def means(self, x, bold, level, effect):
        signal = 0.5 * x + level + bold * (0.3 + 0.4 * x + effect)
        return signal if self.family == "normal" else expit(signal + LOG_ODDS[self.family])

    def rewards(self, rng, means, bold):
        if self.family == "normal":
            return rng.normal(means, 0.5 + bold)
        sizes = rng.exponential(size=len(means)) if self.family == "sales" else 1.0
        return sizes * (rng.random(len(means)) < means)

    def log(self, rng):
        sizes = np.ceil(self.rows * rng.lognormal(0, 0.5 * self.uneven, self.groups)).astype(int)
        group = np.repeat(np.arange(self.groups), sizes)
        centre, level, effect = (each[group] for each in self.shifts(rng, self.groups))
        context = rng.normal(size=(len(group), 2))
        context[:, 0] += centre
        bold = rng.integers(2, size=len(group))
        reward = self.rewards(rng, self.means(context[:, 0], bold, level, effect), bold)
        return bs.Log(context=context, action=bold, reward=reward, propensity=0.5, metrics={"group": group})

    def new_groups(self, rng):
        """The true value of the bold action in many new groups, and its lead."""
        centre, level, effect = (each[:, None] for each in self.shifts(rng, NEW_GROUPS))
        bold, safe = (self.means(centre + NODES, each, level, effect) @ MASSES / MASSES.sum() for each in (1, 0))
        return bold, bold - safe

    def needed_radius(self, rng, bound):
        """At which the true robust value of the bold action, over all groups, is this bound."""
        centre, level, effect = self.shifts(rng, 200_000)
        rewards = self.rewards(rng, self.means(rng.normal(centre), 1, level, effect), 1)
        return brentq(lambda delta: KL.solve(rewards, None, delta).value - bound, 0, 5)

    def tree_values(self, rng, trees):
        """Each tree's true value in the same new groups."""
        centre, level, effect = (each[:, None] for each in self.shifts(rng, 200))
        context = rng.normal(size=(200, 500, 2))
        context[:, :, 0] += centre
        chosen = (tree.predict(context.reshape(-1, 2)).reshape(200, 500) for tree in trees)
        return [self.means(context[:, :, 0], bold, level, effect).mean(axis=1) for bold in chosen]


def _mean_and_error(values):
    return np.mean(values), np.std(values, ddof=1) / np.sqrt(len(values))


def bounds(seed, asked):
    failed = []
    rows = []
    for family, groups, kind in product(("normal", *LOG_ODDS), (6, 15, 50), ("contexts", "outcomes", "effects")):
        rng = np.random.default_rng([seed, len(rows)])
        world = World.draw(rng, groups, kind, family)
        values, leads = world.new_groups(rng)
        found = [bs.evaluate(world.log(rng), 1, baseline=0, across="group").across for _ in range(asked.logs)]
        held = {"value": _mean_and_error([np.mean(values >= each.value) for each in found])}
        held["lead"] = _mean_and_error([np.mean(leads >= each.difference) for each in found])
        ratio = np.median([each.delta for each in found]) / world.needed_radius(rng, np.quantile(values, 1 - LEVEL))
        rows.append([world, f"{held['value'][0]:.1%}", f"{held['lead'][0]:.1%}", f"{ratio:.2f}"])
        for figure, (share, error) in held.items():
            may_be_higher = figure == "lead" and kind == "outcomes"  # the lead is then about the same in all groups
            if share + 3 * error < LEVEL - TOLERANCE or (share - 3 * error > LEVEL + TOLERANCE and not may_be_higher):
                failed.append(f"{world}: the bound on the {figure} holds for {share:.1%}")
        if groups >= 15 and ratio > LARGEST_RATIO:
            failed.append(f"{world}: the radius is {ratio:.2f} times the one needed")
    rates.print_table(["World", "Value holds", "Lead holds", "Radius over that needed"], rows)
    return failed


def _worst_fifth(values):
    return np.sort(values)[: len(values) // 5].mean()


def trees(seed, asked):
    failed = []
    rows = []
    for kind in ("contexts", "outcomes", "effects", "nothing"):
        for groups in (8, 24):
            rng = np.random.default_rng([seed, 1, len(rows)])
            world = World(groups, kind, "normal", int(rng.choice([200, 400])), round(rng.uniform(0.25, 0.6), 2), True)
            gains = []
            kept = []
            for number in range(asked.tree_logs):
                log = world.log(rng)
                learned = bs.learn_tree(log, across="group", seed=number, jobs=1)
                plain = bs.learn_tree(log, delta=0, seed=number, jobs=1)
                ours, theirs = world.tree_values(rng, [learned.tree, plain.tree])
                gains.append((_worst_fifth(ours) - _worst_fifth(theirs), ours.mean() - theirs.mean()))
                kept.append(learned.trade_off is not None and learned.trade_off.kept == "robust")
            in_worst, on_average = (_mean_and_error(each) for each in np.transpose(gains))
            cells = [f"{gain:+.4f} ({error:.4f})" for gain, error in (in_worst, on_average)]
            rows.append([world, f"{np.mean(kept):.0%}", *cells])
            gain, error = on_average if kind == "nothing" else in_worst
            if gain + 3 * error < 0:
                failed.append(f"{world}: the tree loses {-gain:.4f} to the plain one")
    rates.print_table(["World", "Robust tree kept", "Gain in the worst fifth", "Gain on average"], rows)
    return failed


def survey(path):
    """Leave out each year of the General Social Survey's experiment on the wording of welfare in turn."""
    frame = pd.read_csv(path)
    asked = {"policy": "always:welfare", "baseline": "always:assistance", "action": "wording", "reward": "too_much"}
    held = []
    for year, own in frame.groupby("year"):
        others = bs.evaluate(frame[frame.year != year], across="year", **asked).across
        found = bs.evaluate(own, delta=0, **asked)
        held.append((found.value >= others.value, found.difference.value >= others.difference))
    values, leads = np.sum(held, axis=0)
    print(f"Of {len(held)} years left out, the bound holds for the value in {values} and for the lead in {leads}.\n")
    return [] if min(values, leads) >= len(held) - 2 else ["the bound fails for more than two years of the survey"]


def main():
    parts = {"bounds": bounds, "trees": trees}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=60, help="for each world's bound")
    parser.add_argument("--tree-logs", type=int, default=60, help="for each world's trees")
    parser.add_argument("--survey", metavar="FILE", help="a copy of the survey, with a column year")
    asked = parser.parse_args()
    warnings.filterwarnings("ignore", "This policy was learnt")  # a few sound logs fail the check of their design
    failed = survey(asked.survey) if asked.survey else []
    for name in asked.parts or parts:
        failed += parts[name](asked.seed, asked)
    rates.finish(failed)


if __name__ == "__main__":
    main()
