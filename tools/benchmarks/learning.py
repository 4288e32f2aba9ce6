"""How well and how fast the reward models learn, beside Vowpal Wabbit in one run. Prints Markdown tables.

    python tools/benchmarks/learning.py [PART ...] [--data FOLDER] [--seed N]

The folder, by default $BANDITSIM_TEST_DATA, holds Parquet files in `bakeoff`, with the class in `label`, and OpenML's
electricity data as `openml/151/dataset.arff`. Vowpal Wabbit has the best of several settings on each stream. Our
agents have their defaults. The exit code is 1 if a target is missed.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import banditsim as bs

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks import ratings, streams, vowpal
from benchmarks.online import vowpal_step
from benchmarks.timing import timed

# The best of twelve settings on the twenty sets of the bakeoff.
CLASSIFYING = "--cb_type mtr --squarecb --gamma_scale 1000 --gamma_exponent 0.5 -b 20"
FOLLOWING = [  # with `--power_t 0` its learning rate does not decay
    "--squarecb --gamma_scale 1000",
    "--squarecb --gamma_scale 1000 -l 4",
    "--squarecb --gamma_scale 10",
    "--squarecb --gamma_scale 10 --power_t 0 -l 0.2",
    "--epsilon 0.05",
    "--epsilon 0.03 --power_t 0 -l 0.05",
]
RANKING = [
    *(f"--squarecb --gamma_scale {scale}" for scale in (10, 100, 1_000, 10_000)),
    *(f"--squarecb --gamma_scale 1000 -l {rate}" for rate in (0.1, 2.5)),
    *(f"--epsilon {epsilon}" for epsilon in (0.005, 0.02, 0.1)),
]
AGENTS = {  # each with the most mistakes that it should make, as a share of Vowpal Wabbit's
    "Flexible UCB": (bs.UCB(model="flexible"), 0.55),
    "Flexible Thompson": (bs.Thompson(model="flexible"), 0.6),
    "Flexible epsilon-greedy": (bs.EpsilonGreedy(model="flexible"), 1.1),
    "Ridge UCB": (bs.UCB(), 0.97),
    "Ridge Thompson": (bs.Thompson(), 1.1),
    "Ridge epsilon-greedy": (bs.EpsilonGreedy(), 1.1),
}


@dataclass
class Figure:
    name: str
    ratio: float
    target: float  # the most that the ratio may be

    @property
    def is_missed(self):
        return not self.ratio <= self.target


def head(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def line(*values):
    cells = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    print(f"| {' | '.join(cells)} |", flush=True)


def geometric_mean(ratios):
    return float(np.exp(np.log(ratios).mean()))


def simulate(world, agent, seed, **options):
    return bs.simulate(world, agent, steps=world.most_steps, seed=seed, **options)


def vowpal_regrets(stream, settings, seed):
    contexts = vowpal.lines_of(stream.table.to_frame())
    offers = [[f"|i action{action}" for action in stream.actions]] * len(contexts)
    rewards = stream.log(len(contexts), seed=seed).full_rewards.tolist()
    shortfalls = stream.means.max(axis=1, keepdims=True) - stream.means
    taken = (vowpal.choices(setting, contexts, offers, rewards, seed)[0] for setting in settings)
    return [shortfalls[np.arange(len(actions)), actions].sum() for actions in taken]


def drift(options):
    """With no context, a run's regret turns on a few early rewards, so those streams get more runs."""
    ratios = []
    flexible_ratios = []
    head("Drifting stream", "Vowpal Wabbit", "Ridge", "Ratio", "Ridge, never forgetting", "Flexible", "Ratio")
    for name, make in (streams.DRIFTING | {"Electricity": lambda _: streams.electricity(options.data)}).items():
        runs = 2 if make(options.seed).features else 10
        worlds = {seed: make(seed) for seed in range(options.seed, options.seed + runs)}
        theirs = np.mean([vowpal_regrets(world, FOLLOWING, seed) for seed, world in worlds.items()], axis=0).min()
        ours, never, flexible = (
            np.mean([simulate(world, agent, seed).regret for seed, world in worlds.items()])
            for agent in (bs.UCB(), bs.UCB(half_life=None), bs.UCB(model="flexible"))
        )
        ratios.append(ours / theirs)
        flexible_ratios.append(flexible / theirs)
        line(name, round(theirs), round(ours), ratios[-1], round(never), round(flexible), flexible_ratios[-1])
    yield Figure("Drift, ridge: regret, geometric mean", geometric_mean(ratios), 0.5)
    yield Figure("Drift, ridge: regret on the worst stream", max(ratios), 1.1)
    yield Figure("Drift, flexible: regret, geometric mean", geometric_mean(flexible_ratios), 0.5)


def still(options, runs=100):
    ratios = []
    head("Still stream", "Regret, never forgetting", "By default", "Ratio", f"Runs of {runs} with a false alarm")
    for name, (make, timing) in streams.STILL.items():
        regrets = []
        alarms = 0
        for seed in range(options.seed, options.seed + runs):
            never, default = (simulate(make(seed), bs.UCB(half_life=life), seed, **timing) for life in (None, "auto"))
            regrets.append([never.regret, default.regret])
            alarms += default.changes["count"] > 0
        without, by_default = np.mean(regrets, axis=0)
        ratios.append(by_default / without)
        line(name, round(without), round(by_default), ratios[-1], alarms)
    yield Figure("Forgetting on the worst still stream: regret", max(ratios), 1.05)
    world = bs.worlds.Linear(actions=2, features=3)
    seconds = [[step_time(world, bs.UCB(half_life=life), 500_000) for life in (None, "auto")] for _ in range(15)]
    without, by_default = np.min(seconds, axis=0)
    yield Figure("Forgetting, K=2, d=3: time of a step", by_default / without, 1.1)


def ids(options, runs=3):
    """Our live experiment is told nothing of the shops in advance."""
    ours = []
    theirs = []
    for seed in range(options.seed, options.seed + runs):
        stream = streams.shops(seed)
        log = stream.log(stream.most_steps, seed=seed)
        live = bs.Experiment(bs.UCB(), actions=3, seed=seed)
        for context, rewards in zip(stream.table.to_frame().to_dict("records"), log.full_rewards, strict=True):
            decision = live.decide(context)
            live.observe(decision.id, rewards[decision.action])
        ours.append((stream.means.max(axis=1) - stream.means[np.arange(len(log)), live.log.action_index]).sum())
        theirs.append(vowpal_regrets(stream, RANKING, seed))
    best = np.mean(theirs, axis=0).min()
    head("500 shop ids, 30,000 steps", "Ridge UCB", "Vowpal Wabbit")
    line("Regret", round(np.mean(ours)), round(best))
    yield Figure("Shop ids: regret", np.mean(ours) / best, 1.0)


def live_ranking(agent, requests, seed):
    """Its hit rate, and its time for a decision and its reward."""
    live = bs.Experiment(agent, seed=seed)
    hits = 0.0
    started = time.process_time()
    for request in requests:
        decision = live.decide(request.context, candidates=request.candidates)
        hit = request.hits[decision.action]
        live.observe(decision.id, hit)
        hits += hit
    return hits / len(requests), (time.process_time() - started) / len(requests)


def vowpal_ranking(requests, seed):
    """The same for each of its settings."""
    contexts = vowpal.lines_of([request.context for request in requests])
    described = iter(vowpal.lines_of([cells for request in requests for cells in request.candidates.values()]))
    offers = [[f"|i {vowpal.word(item)} {next(described)}" for item in request.candidates] for request in requests]
    hits = np.array([list(request.hits.values()) for request in requests])
    answers = (vowpal.choices(setting, contexts, offers, hits.tolist(), seed) for setting in RANKING)
    return [(hits[np.arange(len(hits)), slots].mean(), seconds) for slots, seconds in answers]


def films(options, steps=20_000, runs=3):
    head(
        "Ratings of 1,000 films, given", "Vowpal Wabbit's hit rate", "Ridge", "Flexible", "Its µs", "Ridge", "Flexible"
    )
    for form in ratings.FORMS:
        drawn = {
            seed: ratings.requests(form, steps, seed, films=1_000) for seed in range(options.seed, options.seed + runs)
        }
        their_rate, their_time = max(
            np.mean([vowpal_ranking(each, seed) for seed, each in drawn.items()], axis=0).tolist()
        )
        results = []
        for agent in (bs.UCB(), bs.UCB(model="flexible")):
            live_ranking(agent, drawn[options.seed][:100], 0)
            results.append(np.mean([live_ranking(agent, each, seed) for seed, each in drawn.items()], axis=0))
        (rate, seconds), (flexible_rate, flexible_seconds) = results
        times = (round(each * 1e6) for each in (their_time, seconds, flexible_seconds))
        line(form, f"{their_rate:.1%}", f"{rate:.1%}", f"{flexible_rate:.1%}", *times)
        yield Figure(f"Ratings, {form}: its hit rate over ours", their_rate / rate, 1.0)
        yield Figure(f"Ratings, {form}: ridge's hit rate over flexible's, but for chance", rate / flexible_rate, 1.005)
        yield Figure(f"Ratings, {form}: time of a decision", seconds / their_time, 0.5)


def step_time(world, agent, steps):
    bs.simulate(world, agent, steps=100)
    return timed(lambda: bs.simulate(world, agent, steps=steps), 1)[0] / steps


def vowpal_catalogue(world, steps, seed):
    """Its regret and its time a decision, with each setting."""
    log = world.log(steps, seed=seed)
    offered = np.nonzero(log.available)[1].reshape(steps, -1)
    means = np.take_along_axis(world.coefficients[:, 0] + log.context.values @ world.coefficients[:, 1:].T, offered, 1)
    rewards = np.take_along_axis(log.full_rewards, offered, axis=1).tolist()
    contexts, described = (vowpal.lines_of(table.to_frame()) for table in (log.context, world.action_features))
    offers = [[f"|i item{item} {described[item]}" for item in items] for items in offered]
    answers = (vowpal.choices(setting, contexts, offers, rewards, seed) for setting in RANKING)
    return [((means.max(axis=1) - means[np.arange(steps), slots]).sum(), seconds) for slots, seconds in answers]


def catalogue(options, steps=6_000, runs=3):
    worlds = {
        seed: bs.worlds.Catalogue(items=100, on_offer=20, seed=seed)
        for seed in range(options.seed, options.seed + runs)
    }
    theirs = np.mean([vowpal_catalogue(world, steps, seed) for seed, world in worlds.items()], axis=0)
    results = {"Vowpal Wabbit": min(theirs.tolist())}
    for name in ("Ridge UCB", "Ridge Thompson", "Flexible UCB"):
        agent, _ = AGENTS[name]
        regret = np.mean([bs.simulate(world, agent, steps=steps, seed=seed).regret for seed, world in worlds.items()])
        results[name] = regret, step_time(worlds[options.seed], agent, steps)
    head(f"100 items, 20 on offer, {steps:,} steps", "Regret", "µs a decision")
    for name, (regret, seconds) in results.items():
        line(name, round(regret), round(seconds * 1e6))
    regret_ratio, time_ratio = np.divide(results["Ridge UCB"], results["Vowpal Wabbit"])
    yield Figure("Catalogue, UCB: regret", regret_ratio, 0.6)
    yield Figure("Catalogue, UCB: time of a decision", time_ratio, 0.5)


def mistakes(options):
    """One pass over each set, in file order. The peer has indicators standardised or raw, whichever suits it there."""
    paths = sorted((options.data / "bakeoff").glob("*.parquet"))
    ratios = []
    if not paths:
        sys.exit(f"There is no Parquet file in {options.data / 'bakeoff'}. Name the folder above it with --data.")
    head("Set", "Vowpal Wabbit's mistakes", *AGENTS)
    for path in paths:
        context = pd.read_parquet(path)
        labels = pd.factorize(context.pop("label"), sort=True)[0]
        world = bs.worlds.Classification(context, labels, order="file")
        theirs = min(
            vowpal.mistakes(CLASSIFYING, vowpal.lines_of(context, raw_indicators=raw), labels) for raw in (False, True)
        )
        ratios.append([simulate(world, agent, options.seed).regret / theirs for agent, _ in AGENTS.values()])
        line(path.stem, theirs, *ratios[-1])
    table = pd.DataFrame(ratios, columns=list(AGENTS))
    for name, (_, target) in AGENTS.items():
        yield Figure(f"{name}: mistakes, geometric mean", geometric_mean(table[name]), target)
    worst = (table["Flexible UCB"] / table["Ridge UCB"]).max()
    yield Figure("Flexible UCB over ridge UCB, on the worst set", worst, 1.1)


def speed(_):
    world = bs.worlds.Linear(actions=2, features=20)
    agent = bs.UCB(model="flexible")
    head("K=2, d=20", "Flexible UCB, µs a step", "Vowpal Wabbit")
    for steps, repeats, target in ((5_000, 3, 15.0), (1_000_000, 1, 3.0)):
        theirs = vowpal_step(world.log(20_000))
        ours = min(step_time(world, agent, steps) for _ in range(repeats))
        line(f"{steps:,} steps", ours * 1e6, theirs * 1e6)
        yield Figure(f"Flexible UCB: time of {steps:,} steps", ours / theirs, target)


def main():
    parts = {part.__name__: part for part in (drift, still, ids, films, catalogue, mistakes, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of: {', '.join(parts)}")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BANDITSIM_TEST_DATA", ".")))
    parser.add_argument("--seed", type=int, default=1_000, help="the first of the seeds that draw streams and runs")
    options = parser.parse_args()
    unknown = set(options.parts) - set(parts)
    if unknown:
        parser.error(f"there is no part called {min(unknown)}")
    figures = [figure for part in options.parts for figure in parts[part](options)]
    head("Figure", "Ratio", "Target")
    for figure in figures:
        line(figure.name, float(figure.ratio), f"{figure.target:g}{' (missed)' if figure.is_missed else ''}")
    sys.exit(any(figure.is_missed for figure in figures))


if __name__ == "__main__":
    main()
