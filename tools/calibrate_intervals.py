"""How often the 95% intervals of simulated runs cover, and how well the agents learn. Cells are ucb / ts / eg."""

import itertools

import numpy as np
from calibration import AGENTS, OPENML, arguments, coverage, data_set, heading, row, runs, width

import banditsim as bs

PAPER = {
    "ucb": {"optimism": 1.0},
    "ts": {"spread": 1.0},
    "eg": {"epsilon": bs.Decay(0.1, 0.4)},
}


def optimal(replications):
    heading("Coverage of the optimal value on cosine", "Settings", "200 steps", "2,000 steps")
    defaults = [agent() for agent in AGENTS.values()], {}
    paper = (
        [agent(**PAPER[name], clipping="paper", rescale=False) for name, agent in AGENTS.items()],
        {"variance": "published", "exploration": "share"},
    )
    for name, (agents, options) in {"default": defaults, "the paper's": paper}.items():
        cells = [
            [
                coverage(runs(bs.worlds.Cosine(), agent, replications, steps, **options), "dream", "optimal")
                for agent in agents
            ]
            for steps in (200, 2000)
        ]
        row(name, *cells)


def targets(replications):
    heading("Coverage of each interval's own target, 2,000 steps", "World", "dream", "current", "width ratio")
    worlds = {name: data_set(name) for name in (*OPENML, "ImageSegments", "Phishing", "Bananas")}
    worlds |= {f"cosine, {seen} features": bs.worlds.Cosine(features=seen) for seen in ("mixed", "raw")}
    worlds |= {"sea": bs.worlds.Sea(), "regions": bs.worlds.Regions(), "clicks": bs.worlds.Clicks()}
    worlds["linear, 10 actions, 20 features"] = bs.worlds.Linear(actions=10, features=20)
    for name, world in worlds.items():
        tables = [runs(world, agent(), replications, 2000) for agent in AGENTS.values()]
        covered = [[coverage(table, estimate, estimate) for table in tables] for estimate in ("dream", "current")]
        row(name, *covered, [width(table, "current") / width(table, "dream") for table in tables])


def learning(replications):
    heading("After 3,000 steps", "Data", "accuracy of the greedy policy", "largest share of steps forced")
    for name in ("credit-g", "banknote", "electricity", "ImageSegments"):
        tables = [runs(data_set(name), agent(), replications, 3000) for agent in AGENTS.values()]
        row(name, [np.mean(t["true_current"]) for t in tables], [np.max(t["forced"]) / 3000 for t in tables])


def lateness(replications):
    heading("Late rewards, 2,000 steps", "World and timing", "dream", "current")
    timings = {
        "mean delay 50": {"delay": 50},
        "batches of 100": {"batch": 100},
        "successes after 5, the rest after 100": {"delay": bs.Delay(100, success_mean=5)},
    }
    worlds = {"cosine": bs.worlds.Cosine(), "sea": bs.worlds.Sea()}
    worlds |= {name: data_set(name) for name in ("banknote", "cmc", "ImageSegments")}
    for (name, world), (timing, options) in itertools.product(worlds.items(), timings.items()):
        tables = [runs(world, agent(), replications, 2000, **options) for agent in AGENTS.values()]
        row(f"{name}, {timing}", *([coverage(table, each, each) for table in tables] for each in ("dream", "current")))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (optimal, targets, learning, lateness)}
    chosen = arguments(__doc__, tables)
    for name in chosen.tables:
        tables[name](chosen.replications)
